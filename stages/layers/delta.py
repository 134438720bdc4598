"""Gated delta net layers (Qwen3.5), which can be rolled back although they are recurrent.

A request's recurrent state covers only its *settled* positions: committed ones, which are never rolled back. The inputs
of later positions are kept in a small ring buffer, indexed by position, where a corrected token overwrites a rejected
draft as it would in a KV cache. Each segment starts from the settled state, replays the inputs in the ring, and then
runs its own rows. The stored state advances only as far as the driver has committed. The Triton kernels advance it
in whole chunks, and so replay a few committed positions too.

In a tree, the ring has the one chain that lies in home slots. Any other draft keeps its input in its spare slot, and
replays its own path from the settled state. If it is committed, the move that takes it home also puts it into the ring.
"""

import torch
from torch import Tensor

from spd.stages.backends.interface import AttentionLayer, DeltaLayer, Norm, Recur
from spd.stages.backends.joined import linear_of
from spd.stages.loading.loader import Loader
from spd.stages.mixers import DeltaSpec
from spd.stages.weights.matrix import Matrix


class DeltaNet:
    def __init__(self, layer: Loader, cache_index: int, spec: DeltaSpec) -> None:
        backend, hidden = layer.backend, layer.spec.hidden_size
        load = layer.under("linear_attn")
        heads = spec.value_heads
        values = heads * spec.value_dim
        parts = {"in_proj_qkv": spec.channels, "in_proj_b": heads, "in_proj_a": heads, "in_proj_z": values}
        norm = layer.norm("input_layernorm", hidden)
        if layer.spec.delta_by_head:
            self.project = linear_of(backend, _by_kind(load, spec), norm)
        else:
            self.project = load.linear(parts, hidden, norm)
        self.cached: list[AttentionLayer] = []
        self.output = load.linear({"out_proj": hidden}, values)

        def vector(name: str, *shape: int) -> Tensor:
            return load.tensor(name, *shape).to(backend.device, backend.precise_dtype)

        filters = vector("conv1d.weight", spec.channels, 1, spec.kernel)[:, 0]
        self.layer = DeltaLayer(
            cache_index,
            convolution=filters.T.contiguous().T,  # Each tap's weights lie together, as the inputs that they meet do.
            rate=-vector("A_log", heads).exp(),
            step_bias=vector("dt_bias", heads),
            norm=Norm(vector("norm.weight", spec.value_dim), layer.spec.eps),
        )

    def __call__(self, x: Tensor, recur: Recur) -> Tensor:
        return self.output(recur(self.layer, self.project(x)), x)


def _by_kind(load: Loader, spec: DeltaSpec) -> list[Matrix]:
    """Returns the maps for (q k v), (b a) and z. The checkpoint has (q, k, v, z) and (b, a) by key head."""
    hidden, group = load.spec.hidden_size, spec.value_heads // spec.key_heads

    def dealt(name: str, *widths: int) -> tuple[Matrix, list[Tensor]]:
        rows = torch.arange(spec.key_heads * sum(widths)).view(spec.key_heads, -1)
        return load.matrix(f"{name}.weight", rows.numel(), hidden), [each.flatten() for each in rows.split(widths, 1)]

    qkvz, (*qkv, z) = dealt("in_proj_qkvz", spec.key_dim, spec.key_dim, *[group * spec.value_dim] * 2)
    ba, both = dealt("in_proj_ba", group, group)
    qkv_map, z_map = qkvz.taken(torch.cat(qkv), z)
    return [qkv_map, *ba.taken(torch.cat(both)), z_map]
