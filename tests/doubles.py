"""Stand-ins that hold the CUDA path to its libraries' rules on a CPU."""

from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only

from spd.stages.backends.transfers import Downloads
from spd.stages.backends.triton.interpreter import Interpreter

SYNCS = ("_local_scalar_dense", "nonzero", "bincount", "lift_fresh", "masked_select", "unique")


class Recording(TorchDispatchMode):
    """Like a CUDA graph: the operations and launches are fixed once, on fixed tensors, and no Python runs again."""

    def __init__(self, function):
        super().__init__()
        self._operations, self.replays = [], 0
        launch = Interpreter._run

        def record_launch(*arguments):
            self._operations.append((launch, arguments, {}, None))
            with _disable_current_modes():  # the interpreter's own tensors are no part of the graph
                launch(*arguments)

        with self, patch.object(Interpreter, "_run", record_launch):
            self._output = function()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(name in str(operation) for name in SYNCS), f"{operation} cannot be captured"
        result = operation(*args, **kwargs or {})
        self._operations.append((operation, args, kwargs or {}, result))
        return result

    def __call__(self):
        self.replays += 1
        fresh = {}
        for operation, args, kwargs, recorded in self._operations:
            args, kwargs = tree_map_only(torch.Tensor, lambda x, fresh=fresh: fresh.get(id(x), x), (args, kwargs))
            fresh |= zip(map(id, tree_flatten(recorded)[0]), tree_flatten(operation(*args, **kwargs))[0], strict=True)
        return self._output.copy_(fresh[id(self._output)])


def spy_on_host_reads(llm, monkeypatch):
    """Returns a list that gains the tick's number for each read that would wait for a GPU."""
    driver, reads = llm.pipeline.driver, []
    driver.reads_freely = False  # as on a GPU
    for name in ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, f=original: reads.append(driver.ticks) or f(x))
    wait = Downloads.wait
    monkeypatch.setattr(Downloads, "wait", lambda *arguments: reads.append(driver.ticks) or wait(*arguments))
    return reads


def flash_attn_varlen_func(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, causal=False, window_size=(-1, -1)
):
    """flash-attn 2's documented contract for a paged cache. Like the real one, it reads nothing on the host."""
    rows, heads, dim = q.shape
    _, page, kv_heads, _ = k.shape
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert page % 256 == 0 and dim <= 256 and heads % kv_heads == 0 and k.shape == v.shape
    assert all(x.stride(-1) == 1 for x in (q, k, v, block_table, cu_seqlens_q, cu_seqlens_k))
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == block_table.dtype == torch.int32
    assert block_table.dim() == 2 and cu_seqlens_q.shape == cu_seqlens_k.shape == (len(block_table) + 1,)
    assert type(max_seqlen_q) is type(max_seqlen_k) is int and max_seqlen_k <= block_table.shape[1] * page
    lengths = cu_seqlens_k.diff()
    torch._assert_async((cu_seqlens_q.diff() <= max_seqlen_q).all() & (lengths <= max_seqlen_k).all())
    torch._assert_async((cu_seqlens_q[0] == 0) & (cu_seqlens_q[-1] == rows))

    owners = (torch.arange(rows)[:, None] >= cu_seqlens_q[1:]).sum(1)
    k, v = (x[block_table[owners].long()].flatten(1, 2).repeat_interleave(heads // kv_heads, 2).float() for x in (k, v))
    keys = torch.arange(k.shape[1])
    # The mask aligns bottom-right: a sequence's last query sits at its last key.
    distance = (lengths[owners] - cu_seqlens_q[owners + 1] + torch.arange(rows))[:, None] - keys
    visible = (keys < lengths[owners, None]) & (distance >= (0 if causal else -k.shape[1]))
    if window_size[0] >= 0:
        visible &= distance <= window_size[0]
    scores = torch.einsum("qhd,qkhd->qhk", q.float(), k) * dim**-0.5
    return torch.einsum("qhk,qkhd->qhd", scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1), v).to(q.dtype)


def chunk_gated_delta_rule(q, k, v, *, g, beta, scale, initial_state, output_final_state):
    """flash-linear-attention's layout, [batch, time, heads, dim], computed one step at a time."""
    assert output_final_state and g.shape == beta.shape == q.shape[:3] and q.dtype == k.dtype == v.dtype
    state, outputs = initial_state, []
    for step in range(q.shape[1]):
        state = state * g[:, step, :, None, None].exp()
        error = v[:, step] - torch.einsum("bhk,bhkv->bhv", k[:, step], state)
        state = state + k[:, step, :, :, None] * (beta[:, step, :, None] * error)[:, :, None]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, step] * scale, state))
    return torch.stack(outputs, 1), state
