"""Gated delta net layers (Qwen3.5 and Kimi), which can be rolled back although they are recurrent.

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

from spd.stages.backends.grouped import Cached
from spd.stages.backends.interface import DeltaLayer, Norm, Recur
from spd.stages.backends.joined import linear_of
from spd.stages.loading.loader import Loader
from spd.stages.mixers import DeltaSpec
from spd.stages.weights.matrix import Matrix


class DeltaNet:
    def __init__(self, layer: Loader, cache_index: int, spec: DeltaSpec) -> None:
        load, hidden, heads = layer.under("linear_attn"), layer.spec.hidden_size, spec.value_heads
        values = heads * spec.value_dim
        parts = {"in_proj_qkv": spec.channels, "in_proj_b": heads, "in_proj_a": heads, "in_proj_z": values}
        norm, self._adds_input = layer.input_norm("input_layernorm"), not layer.spec.streams
        if layer.spec.delta_by_head:
            self.project = linear_of(layer.backend, _by_kind(load, spec), norm)
        else:
            self.project = load.linear(parts, hidden, norm)
        self.cached: list[Cached] = []
        self.output = load.output("out_proj", values)
        self.layer = _small_weights(load, load, "norm", cache_index, spec)

    def __call__(self, x: Tensor, recur: Recur) -> Tensor:
        return self.output(recur(self.layer, self.project(x)), x if self._adds_input else None)


class KimiDeltaNet:
    def __init__(self, layer: Loader, cache_index: int, spec: DeltaSpec) -> None:
        load, hidden, rank = layer.under("self_attn"), layer.spec.hidden_size, spec.key_dim
        values, self._adds_input = spec.value_heads * spec.value_dim, not layer.spec.streams
        parts = {"q_proj": values, "k_proj": values, "v_proj": values, "b_proj": spec.value_heads}
        self._widths, low = [sum(parts.values()), rank, rank], {"forget_gate.f_a_proj": rank, "g_a_proj": rank}
        self._project = load.linear(parts | low, hidden, layer.input_norm("input_layernorm"))
        self._decay, self._gate = (load.linear({name: values}, rank) for name in ("forget_gate.f_b_proj", "g_b_proj"))
        self.cached: list[Cached] = []
        self._output = load.output("o_proj", values)
        self.layer = _small_weights(load, load.under("forget_gate"), "o_norm", cache_index, spec)

    def __call__(self, x: Tensor, recur: Recur) -> Tensor:
        direct, decay, gate = self._project(x).split(self._widths, 1)
        projected = torch.cat([direct, self._decay(decay.contiguous()), self._gate(gate.contiguous())], 1)
        return self._output(recur(self.layer, projected), x if self._adds_input else None)


def _small_weights(load: Loader, decay: Loader, norm: str, cache_index: int, spec: DeltaSpec) -> DeltaLayer:
    names = ["conv1d"] if load.either("conv1d", "q_conv1d") == "conv1d" else ["q_conv1d", "k_conv1d", "v_conv1d"]
    filters = torch.cat([load.precise(f"{name}.weight", spec.channels // len(names), 1, spec.kernel) for name in names])
    return DeltaLayer(
        cache_index,
        convolution=filters[:, 0].T.contiguous().T,  # Each tap's weights lie together, as the inputs that they meet do.
        rate=-decay.precise("A_log", spec.value_heads).exp(),
        step_bias=decay.precise("dt_bias", spec.value_heads * spec.decays),
        norm=Norm(load.precise(f"{norm}.weight", spec.value_dim), load.spec.eps),
    )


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
