"""Multi-head latent attention (DeepSeek), and sparse attention over it.

A token caches one *latent* and one rotated key for all heads. A head's key and value are linear maps of the latent. So
the key's map is applied to the query, transposed, and the value's to the result. What is left is attention with one
wide KV head. Prefill has this form too, because the other one would round differently.

In a sparse layer, a row reads only the positions that an indexer has chosen.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from spd.stages.backends.interface import AttentionLayer, Norm, View
from spd.stages.backends.joined import linear_of
from spd.stages.layers.dense import cache_scales
from spd.stages.layers.indexers import LatentIndexer
from spd.stages.loading.loader import Loader
from spd.stages.mixers import LatentSpec


class LatentAttention:
    def __init__(self, layer: Loader, cache_index: int, spec: LatentSpec) -> None:
        backend, load, hidden = layer.backend, layer.under("self_attn"), layer.spec.hidden_size
        self._spec, heads, rotary, plain = spec, spec.heads, spec.rotary_dim, spec.plain_dim
        pairs = torch.arange(rotary)  # in the order in which our RoPE pairs them, j with j + rotary / 2
        pairs = torch.cat([pairs[::2], pairs[1::2]]) if spec.interleaved else pairs
        self._norm, self._adds_input = layer.norm("input_layernorm", hidden), not layer.spec.streams

        def inner_norm(name: str, size: int) -> Norm:
            return backend.norm(load.tensor(f"{name}.weight", size), spec.eps)

        down = {"q_a_proj": spec.query_rank} if spec.query_rank else {}
        self._down = load.linear(down | {"kv_a_proj_with_mqa": spec.latent + rotary}, hidden, bias=spec.bias)
        self._pairs = (spec.query_rank + spec.latent + pairs).to(backend.device)
        self._query_norm = inner_norm("q_a_layernorm", spec.query_rank) if spec.query_rank else None
        self._latent_norm = inner_norm("kv_a_layernorm", spec.latent)

        name = "q_b_proj.weight" if spec.query_rank else "q_proj.weight"
        order = torch.arange(heads)[:, None] * (plain + rotary) + torch.cat([plain + pairs, torch.arange(plain)])
        queries = load.matrix(name, order.numel(), spec.query_rank or hidden)
        self._queries = linear_of(backend, queries.taken(order.flatten()))

        up = replace(load, unpacks=True).matrix("kv_b_proj.weight", heads * (plain + spec.value_dim), spec.latent)
        keys, values = cast(Tensor, up.whole()).unflatten(0, (heads, -1)).split([plain, spec.value_dim], 1)
        self._absorb, self._expand = backend.head_linear(keys.mT), backend.head_linear(values)
        self._output = load.output("o_proj", heads * spec.value_dim, spec.bias)

        scales = cache_scales(load, "k", "k") if spec.fp8 else None
        self.layer = AttentionLayer(cache_index, spec.attention, cache_scales=scales)
        self._indexer = spec.indexer and LatentIndexer(load.under("indexer"), spec.indexer, spec.query_rank)
        self.cached = [self.layer, *(self._indexer.pool.cached if self._indexer else ())]

    def __call__(self, x: Tensor, view: View) -> Tensor:
        spec, normed = self._spec, self._norm(x)
        down = self._down(normed)
        low = self._query_norm(down[:, : spec.query_rank].contiguous()) if self._query_norm else normed
        latent = self._latent_norm(down[:, spec.query_rank : spec.query_rank + spec.latent].contiguous())
        rotary, plain = self._queries(low).unflatten(1, (spec.heads, -1)).split([spec.rotary_dim, spec.plain_dim], 2)
        q = torch.cat([rotary, self._absorb(plain)], 2)
        qk = torch.cat([q.flatten(1), down.index_select(1, self._pairs), latent], 1)
        if self._indexer:
            view.chosen = self._indexer(normed, low, view)
        is_sparse = spec.indexer or spec.shares_indexer
        y = view.attend_chosen(self.layer, qk, view.chosen) if is_sparse else view.attend(self.layer, qk)
        return self._output(self._expand(y.unflatten(1, (spec.heads, -1))).flatten(1), x if self._adds_input else None)
