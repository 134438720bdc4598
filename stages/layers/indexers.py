"""The indexers of sparse attention. Each has small keys of its own, by which a row ranks all earlier groups.

The scores' constant factors are left out, since they change no rank.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from spd.stages.backends.grouped import Cached
from spd.stages.backends.interface import Chosen, Norm, View
from spd.stages.backends.joined import linear_of
from spd.stages.backends.records import Records, RecordView
from spd.stages.loading.loader import Loader
from spd.stages.parts import RecordSpec

KEY_EPS = 1e-6  # As in transformers, a key's layer norm does not follow the config.


class Pool:
    """Keeps a layer's records, and the raw ones from which they are pooled."""

    def __init__(self, spec: RecordSpec, norm: Norm | None = None, bias: Tensor | None = None) -> None:
        self._records, self._raw, self._bias = Records(spec, norm), spec.raw and Records(spec.raw), bias
        self.cached: list[Cached] = [self._records, self._raw] if self._raw else [self._records]

    def __call__(self, x: Tensor, view: View) -> RecordView:
        """Takes each row's raw record, and returns the records with the groups that these rows close."""
        if self._raw:
            raw = view.of(self._raw)
            raw.write(x)
            x = raw.pool(self._records.spec, self._bias)
        records = view.of(self._records)
        records.write(x)
        return records


class LatentIndexer:
    """DeepSeek-V3.2's and GLM's. Its queries come from latent attention's low-rank query."""

    def __init__(self, load: Loader, spec: RecordSpec, query_rank: int) -> None:
        hidden, width, self._context = load.spec.hidden_size, spec.width, load.spec.context
        exact, bias = replace(load, quantization=None), None
        self._queries = load.linear({"wq_b": spec.heads * width}, query_rank)
        self._key = load.linear({"wk": width}, hidden)
        self._gain, self._bias = (load.precise(f"k_norm.{part}", width) for part in ("weight", "bias"))
        self._weights, self._logits = exact.linear({"weights_proj": spec.heads}, hidden), None
        if spec.weighted:
            self._logits = linear_of(load.backend, [exact.matrix("index_kpool_compress_gate", width, hidden)])
            bias = load.precise("index_kpool_compress_ape", spec.ratio, width)
        self.pool = Pool(spec, None, bias)

    def __call__(self, x: Tensor, low_rank_query: Tensor, view: View) -> Chosen:
        key = F.layer_norm(self._key(x).to(self._gain.dtype), self._gain.shape, self._gain, self._bias, KEY_EPS)
        keys = self.pool(torch.cat([key.to(x.dtype), self._logits(x)], 1) if self._logits else key.to(x.dtype), view)
        return keys.slots_of(keys.choose(keys.rotate(self._queries(low_rank_query)), self._weights(x), self._context))


class BlockIndexer:
    """Qwen's. A group's key is its positions' mean, and all heads weigh the same."""

    def __init__(self, load: Loader, spec: RecordSpec, input_norm: Norm | None) -> None:
        self._width, self._context = spec.width, load.spec.context
        self._project = load.linear({"index_qk_proj": (spec.heads + 1) * spec.width}, load.spec.hidden_size, input_norm)
        self._query_norm = load.norm("q_layernorm", spec.width)
        self.pool = Pool(spec, load.norm("k_layernorm", spec.width))

    def __call__(self, x: Tensor, view: View) -> Chosen:
        projected = self._project(x)
        keys = self.pool(projected[:, -self._width :], view)
        q = keys.rotate(projected[:, : -self._width], self._query_norm)
        return keys.slots_of(keys.choose(q, None, self._context))
