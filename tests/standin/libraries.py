"""The optional libraries that need a card, as their documentation describes them."""

import torch


def flash_attn_varlen_func(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table,
    softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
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

    owners = (torch.arange(rows, device=q.device)[:, None] >= cu_seqlens_q[1:]).sum(1)
    k, v = (x[block_table[owners].long()].flatten(1, 2).repeat_interleave(heads // kv_heads, 2).float() for x in (k, v))
    keys = torch.arange(k.shape[1], device=q.device)
    # The mask aligns bottom-right: a sequence's last query sits at its last key.
    distance = (lengths[owners] - cu_seqlens_q[owners + 1] + torch.arange(rows, device=q.device))[:, None] - keys
    visible = (keys < lengths[owners, None]) & (distance >= (0 if causal else -k.shape[1]))
    if window_size[0] >= 0:
        visible &= distance <= window_size[0]
    scores = torch.einsum("qhd,qkhd->qhk", q.float(), k) * (softmax_scale or dim**-0.5)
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
