"""DeepSeek-V4's attention. One vector for each position is every head's key and value.

A row reads a short window of them. In most layers it also reads a pooled vector for each earlier group of positions:
all of these if the groups are large, and else those that an indexer chooses. RoPE has turned the values with the keys,
so the result is turned back by the row's own position.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from spd.stages.backends.interface import View
from spd.stages.layers.indexers import Pool
from spd.stages.loading.loader import Loader
from spd.stages.mixers import CompressedSpec
from spd.stages.parts import RecordSpec


class CompressedAttention:
    def __init__(self, layer: Loader, _: int, spec: CompressedSpec) -> None:
        backend, load, hidden = layer.backend, layer.under("self_attn"), layer.spec.hidden_size
        self._spec, self._context, width = spec, layer.spec.context, spec.latest.width
        self._norm = layer.norm("input_layernorm", hidden)
        self._down = load.linear({"q_a_proj": spec.query_rank, "kv_proj": width}, hidden)
        self._query_norm = load.norm("q_a_norm", spec.query_rank)
        self._queries = load.linear({"q_b_proj": spec.queries}, spec.query_rank)
        self._head_norm = backend.norm(torch.ones(width), layer.spec.eps)
        self._sinks = load.precise("sinks", spec.latest.heads)
        self._latest = Pool(spec.latest, load.norm("kv_norm", width))

        groups, ranks = spec.output_groups, spec.output_groups * spec.output_rank
        grouped = replace(load, unpacks=True).matrix("o_a_proj.weight", ranks, spec.queries // groups)
        self._grouped = backend.head_linear(cast(Tensor, grouped.whole()).unflatten(0, (groups, -1)))
        self._output = load.output("o_b_proj", ranks)

        # Published checkpoints leave the pools' maps unquantised. They are one map here, with the indexer's weights.
        pools = {"compressor": spec.pooled, "compressor.indexer": spec.indexer}
        self._pools = [_pool(load.under(name), own) for name, own in pools.items() if own]
        raw = {name: own.raw.width for name, own in pools.items() if own and own.raw}
        parts = {f"{name}.{part}": size // 2 for name, size in raw.items() for part in ("kv_proj", "gate_proj")}
        self._widths, self._index_queries = list(raw.values()), None
        if keys := spec.indexer:
            parts["compressor.indexer.scorer.weights_proj"] = keys.heads
            self._widths.append(keys.heads)
            self._index_queries = load.linear({"compressor.indexer.q_b_proj": keys.heads * keys.width}, spec.query_rank)
        self._raw = replace(load, quantization=None).linear(parts, hidden) if parts else None
        self.cached = [each for pool in (self._latest, *self._pools) for each in pool.cached]

    def __call__(self, x: Tensor, view: View) -> Tensor:
        normed, rank, pooled, groups = self._norm(x), self._spec.query_rank, None, None
        down = self._down(normed)
        low, latest = self._query_norm(down[:, :rank].contiguous()), self._latest(down[:, rank:], view)
        if self._raw:
            raw = self._raw(normed).split(self._widths, 1)
            pooled = self._pools[0](raw[0], view)
            if self._index_queries:
                keys = self._pools[1](raw[1], view)
                groups = keys.choose(keys.rotate(self._index_queries(low)), raw[2], self._context)
        y = latest.attend(latest.rotate(self._queries(low), self._head_norm), self._sinks, pooled, groups)
        by_group = latest.rotate(y, undo=True).unflatten(1, (self._spec.output_groups, -1))
        return self._output(self._grouped(by_group).flatten(1))


def _pool(load: Loader, spec: RecordSpec) -> Pool:
    bias = load.precise("position_bias", spec.ratio, (1 + spec.overlaps) * spec.width)
    return Pool(spec, load.norm("kv_norm", spec.width), bias)
