"""A decoder layer's attention and MLP. Each takes the residual stream, [rows, hidden], and returns it updated."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spd.stages.backends.interface import AttentionLayer, Linear, Norm, View
from spd.stages.backends.joined import linear_of
from spd.stages.backends.precision import evenly
from spd.stages.errors import InputError
from spd.stages.layers.indexers import BlockIndexer
from spd.stages.loading.loader import Loader
from spd.stages.mixers import AttentionSpec


class Attention:
    def __init__(self, layer: Loader, cache_index: int, spec: AttentionSpec) -> None:
        load, hidden = layer.under("self_attn"), layer.spec.hidden_size
        norm, self._adds_input = layer.input_norm("input_layernorm"), not layer.spec.streams
        self.gate: Linear | None = None
        if spec.gated:
            self.qkv, self.gate = _split_gate(load, norm, spec)
        else:
            parts = {"q_proj": spec.queries, "k_proj": spec.keys} | (
                {} if spec.values_from_keys else {"v_proj": spec.keys}
            )
            parts = {"qkv_proj": sum(parts.values())} if layer.spec.fused_projections else parts
            self.qkv = load.linear(parts, hidden, norm, spec.qkv_bias)
        self.output = load.output("o_proj", spec.queries, spec.output_bias)
        self.output_norm = layer.norm("post_attention_layernorm", hidden) if layer.spec.output_norms else None
        q_norm, k_norm = (load.norm(n, spec.head_dim) if spec.qk_norm else None for n in ("q_norm", "k_norm"))
        if q_norm and spec.query_scale != 1:
            q_norm.weight = q_norm.weight * spec.query_scale
        sinks = load.precise("sinks", spec.heads) if spec.sinks else None
        scales = cache_scales(load, "k", "v") if spec.fp8 else None
        self.layer = AttentionLayer(cache_index, spec, q_norm, k_norm, sinks, scales)
        self._indexer = spec.indexer and BlockIndexer(load.under("indexer"), spec.indexer, norm)
        self.cached = [self.layer, *(self._indexer.pool.cached if self._indexer else ())]
        self.outer_norms = OuterNorms(load, spec) if spec.joint_qk_norm or spec.value_norm else None

    def __call__(self, x: Tensor, view: View) -> Tensor:
        qkv = self.outer_norms(self.qkv(x)) if self.outer_norms else self.qkv(x)
        if self._indexer:
            y = view.attend_chosen(self.layer, qkv, self._indexer(x, view))
        else:
            y = view.attend(self.layer, qkv)
        y = y if self.gate is None else y * evenly(torch.sigmoid, self.gate(x))
        if self.output_norm:
            return self.output_norm(self.output(y)) + x
        return self.output(y, x if self._adds_input else None)


class OuterNorms:
    """The norms that the backends' attention does not have: across all heads, and on the values."""

    def __init__(self, load: Loader, spec: AttentionSpec) -> None:
        self._spec, by_shard = spec, [each.heads(*spec.whole or spec.head_groups) for each in load.shards.all]
        heads = {"q_norm": [each.heads for each in by_shard], "k_norm": [each.groups for each in by_shard]}
        self._joint = [JointNorm(load, name, own, spec.head_dim) for name, own in heads.items() if spec.joint_qk_norm]
        self._value = load.backend.norm(torch.ones(spec.head_dim), load.spec.eps) if spec.value_norm else None

    def __call__(self, qkv: Tensor) -> Tensor:
        spec = self._spec
        q, k, v = qkv[:, : spec.queries], qkv[:, spec.queries : spec.queries + spec.keys], qkv[:, -spec.keys :]
        if self._joint:
            q, k = (norm(each.contiguous()) for norm, each in zip(self._joint, (q, k), strict=True))
        if self._value:
            v = self._value(v.contiguous().unflatten(1, (spec.kv_heads, -1))).flatten(1)
        return torch.cat([q, k, v], 1)


class JointNorm:
    """A norm across the `heads` of all shards, some of which may have the same ones."""

    def __init__(self, load: Loader, name: str, heads: Sequence[range], dim: int) -> None:
        self._shards, own = load.shards, heads[load.shards.index]
        self._widths = [len(each) * dim * (heads.index(each) == index) for index, each in enumerate(heads)]
        self._norm, self._own = load.norm(name, sum(self._widths)), slice(own.start * dim, own.stop * dim)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm(self._shards.gather(x, self._widths) if self._shards.count > 1 else x)[:, self._own]


def cache_scales(load: Loader, *planes: str) -> Tensor | None:
    """Returns the checkpoint's scales for an FP8 cache of keys ("k") and values ("v"): the largest of any head."""
    scales, weights = [], load.weights
    for plane in planes:
        places = f"{plane}_scale", f"{plane}_proj.{plane}_scale", f"attn.{plane}_scale", "kv_scale"
        if not (name := next((load.prefix + each for each in places if load.prefix + each in weights.names), None)):
            return None
        scales.append(weights.read(name).float().max())
        if scales[-1] <= 0:
            raise InputError(f"{name} in {weights.origin} is not positive. Leave cache.dtype out.")
    return torch.stack(scales).to(load.backend.device)


def _split_gate(load: Loader, norm: Norm | None, spec: AttentionSpec) -> tuple[Linear, Linear]:
    """Returns the qkv map and the output gate's map. In the checkpoint, q_proj holds each head's query, then gate."""
    hidden, others = load.spec.hidden_size, {"k_proj": spec.keys, "v_proj": spec.keys}
    q, gate = load.matrix("q_proj.weight", 2 * spec.queries, hidden).alternate(spec.head_dim)
    kv = [load.matrix(f"{name}.weight", spec.keys, hidden) for name in others]
    qkv_bias = gate_bias = None
    if spec.qkv_bias:
        q_bias, gate_bias = (
            load.tensor("q_proj.bias", 2 * spec.queries).view(-1, 2, spec.head_dim).transpose(0, 1).flatten(1)
        )
        qkv_bias = torch.cat([q_bias, load.biases(others)])
    return linear_of(load.backend, [q, *kv], norm, qkv_bias), linear_of(load.backend, [gate], norm, gate_bias)


class Mlp:
    routed = None

    def __init__(self, gate_up: Linear, down: Linear) -> None:
        self.gate_up, self.down = gate_up, down
        self.output_norm: Norm | None = None
        self.adds_input = True

    @classmethod
    def load(cls, load: Loader, size: int, norm: Norm | None = None) -> "Mlp":
        spec = load.spec
        parts = {"gate_up_proj": 2 * size} if spec.fused_projections else {"gate_proj": size, "up_proj": size}
        gate_up = load.spread(parts, spec.hidden_size, norm, spec.mlp_bias, spec.gate)
        return cls(gate_up, load.spread({"down_proj": spec.hidden_size}, size, bias=spec.mlp_bias))

    @classmethod
    def of_layer(cls, layer: Loader) -> "Mlp":
        spec = layer.spec
        name = "pre_feedforward_layernorm" if spec.output_norms else "post_attention_layernorm"
        mlp = cls.load(layer.under("mlp"), spec.intermediate_size, layer.input_norm(name))
        mlp.adds_input = not spec.streams
        if spec.output_norms:
            mlp.output_norm = layer.norm("post_feedforward_layernorm", spec.hidden_size)
        return mlp

    def __call__(self, x: Tensor) -> Tensor:
        y = self.gate_up(x)
        return self.output_norm(self.down(y)) + x if self.output_norm else self.down(y, x if self.adds_input else None)
