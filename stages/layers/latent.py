"""Multi-head latent attention (DeepSeek), and sparse attention over it.

A token caches one *latent* and one rotated key for all heads. A head's key and value are linear maps of the latent. So
the key's map is applied to the query, transposed, and the value's to the result. What is left is attention with one
wide KV head. Prefill has this form too, because the other one would round differently.

In a sparse layer, an *indexer* with small keys of its own scores every earlier position, and a row reads only the best.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from spd.stages.backends.interface import AttentionLayer, Norm, View
from spd.stages.backends.joined import linear_of
from spd.stages.layers.dense import cache_scales
from spd.stages.loading.loader import Loader
from spd.stages.mixers import AttentionSpec, LatentSpec

EPS = 1e-6  # As in transformers, the inner norms do not follow the config.


def _channels(size: int, rotated: int, interleaved: bool) -> Tensor:
    """Returns the order in which a head's first `rotated` channels pair as our RoPE does, j with j + rotated / 2."""
    order = torch.arange(size)
    return torch.cat([order[:rotated:2], order[1:rotated:2], order[rotated:]]) if interleaved else order


class LatentAttention:
    def __init__(self, layer: Loader, cache_index: int, spec: LatentSpec) -> None:
        backend, load, hidden = layer.backend, layer.under("self_attn"), layer.spec.hidden_size
        self._spec, heads, rotary, plain = spec, spec.heads, spec.rotary_dim, spec.plain_dim
        pairs = _channels(rotary, rotary, spec.interleaved)
        self._norm = layer.norm("input_layernorm", hidden)

        def inner_norm(name: str, size: int) -> Norm:
            return backend.norm(load.tensor(f"{name}.weight", size), EPS)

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
        self._output = load.linear({"o_proj": hidden}, heads * spec.value_dim, bias=spec.bias)

        scales = cache_scales(load, "k", "k") if spec.fp8 else None
        self.layer = AttentionLayer(cache_index, spec.attention, cache_scales=scales)
        self._indexer = spec.indexer and Indexer(load.under("indexer"), ~cache_index, spec, spec.indexer)
        self.cached = [self.layer, self._indexer.layer] if self._indexer else [self.layer]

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
        y = view.attend_chosen(self.layer, qk, view.chosen) if spec.top else view.attend(self.layer, qk)
        return self._output(self._expand(y.unflatten(1, (spec.heads, -1))).flatten(1), x)


class Indexer:
    def __init__(self, load: Loader, cache_index: int, spec: LatentSpec, own: AttentionSpec) -> None:
        backend, hidden, dim = load.backend, load.spec.hidden_size, own.head_dim
        self._top, self._context = spec.top, load.spec.context
        order = _channels(dim, spec.rotary_dim, spec.index_interleaved)
        rows = (torch.arange(own.heads)[:, None] * dim + order).flatten()
        self._queries = linear_of(backend, load.matrix("wq_b.weight", len(rows), spec.query_rank).taken(rows))
        self._key = linear_of(backend, load.matrix("wk.weight", dim, hidden).taken(order))
        self._weights = replace(load, quantization=None).linear({"weights_proj": own.heads}, hidden)
        stored = (load.tensor(f"k_norm.{part}", dim)[order] for part in ("weight", "bias"))
        self._gain, self._bias = (each.to(backend.device, backend.precise_dtype) for each in stored)
        self.layer = AttentionLayer(cache_index, own)

    def __call__(self, x: Tensor, low_rank_query: Tensor, view: View) -> Tensor:
        """The scores' constant factors are left out, since they change no rank."""
        key = F.layer_norm(self._key(x).to(self._gain.dtype), self._gain.shape, self._gain, self._bias, EPS)
        qk = torch.cat([self._queries(low_rank_query), key.to(x.dtype)], 1)
        return view.choose(self.layer, qk, self._weights(x), self._top, self._context)
