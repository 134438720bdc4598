"""Qwen's n-gram embeddings. A row's last few tokens are hashed several times, and each hash picks a row of a table.

The table is larger than a card, so it stays in host memory. The host looks the rows up, and they go to the device with
the packet's other arrays. There they are gated by the streams, convolved over the latest positions, and added.
"""

from math import ceil

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn import functional as F

from spd.stages.backends.grouped import Cached
from spd.stages.backends.interface import View
from spd.stages.backends.precision import widened
from spd.stages.backends.records import Records
from spd.stages.errors import InputError
from spd.stages.loading.loader import Loader
from spd.stages.mixers import NgramSpec
from spd.stages.packet import Ints

LEAST_AGREEMENT = 1e-6


class NgramTable:
    def __init__(self, load: Loader, spec: NgramSpec) -> None:
        self._spec, self._dtype = spec, load.backend.activation_dtype
        offsets, own = np.cumsum([0, *spec.sizes]), load.shards.span(len(spec.sizes))
        self._own, self._sizes = np.array(own), np.array(spec.sizes)[own]  # the hashes that this shard looks up
        self._offsets = offsets[own] - offsets[own.start]
        self.widths = [len(each.span(len(spec.sizes))) * spec.width // len(spec.sizes) for each in load.shards.all]
        self.words = ceil(max(self.widths) * self._dtype.itemsize / 8)  # of a row's embedding, in int64
        constants = {"layer_multipliers": spec.multipliers, "ngram_heads_vocab_sizes": spec.sizes}
        for name, numbers in (constants | {"ngram_heads_offsets": offsets[:-1].tolist()}).items():
            _require_as_configured(load, name, list(numbers))
        self._table, self._scale = _read_table(load.under("ngram_embedding"), spec, *offsets[[own.start, own.stop]])

    def __call__(self, tokens: Ints) -> Ints:
        """Takes each row's token and the earlier ones, -1 before a text's start. Returns its embedding as `words`."""
        spec = self._spec
        tokens = np.where(tokens < 0, spec.separator, tokens).astype(np.int64)
        tokens[:, 1:][np.logical_or.accumulate(tokens[:, 1:] == spec.separator, 1)] = spec.separator
        hashes = np.bitwise_xor.accumulate(tokens * np.array(spec.multipliers), 1)
        lengths = 1 + self._own * (len(spec.multipliers) - 1) // len(spec.sizes)
        rows = torch.from_numpy(hashes[:, lengths] % self._sizes + self._offsets)
        found = self._table[rows].flatten(1)
        found = (found if self._scale is None else found.float() * self._scale).to(self._dtype).view(torch.uint8)
        return F.pad(found, (0, 8 * self.words - found.shape[1])).view(torch.int64).numpy()


def _require_as_configured(load: Loader, name: str, numbers: list[int]) -> None:
    weights, name = load.weights, load.prefix + name
    if name in weights.names:
        weights.waive(name)
        if not (stored := weights.read(name)).is_floating_point() and stored.tolist() != numbers:
            raise InputError(f"{name} in {weights.origin} does not follow from config.json. Download both again.")


def _read_table(load: Loader, spec: NgramSpec, first: int, stop: int) -> tuple[Tensor, Tensor | None]:
    """Returns these rows of the table, and its scale if it is in FP8."""
    weights, rows, width = load.weights, spec.table_rows, spec.width // len(spec.sizes)
    scale, step = None, ceil(rows / spec.shards)
    if (name := f"{load.prefix}weight_scale") in weights.names:
        weights.waive(name)
        scale = weights.read(name).float().reshape(())
    dtype = load.backend.dtype if scale is None else torch.float8_e4m3fn
    if (size := (stop - first) * width * dtype.itemsize) > (free := psutil.virtual_memory().available):
        raise InputError(
            f"The model's n-gram table needs {size / 1e9:.0f} GB of host memory, and {free / 1e9:.0f} GB is free. "
            "Use a machine with more, or a checkpoint that has the table in FP8."
        )
    shards = {f"shard_{index}.weight": min(step, rows - start) for index, start in enumerate(range(0, rows, step))}
    table, filled = torch.empty(stop - first, width, dtype=dtype), -first
    for name, count in (shards if load.either("", "shard_0") else {"weight": rows}).items():
        for piece in (weights.pieces if scale is None else weights.stored_pieces)(load.prefix + name, count, width):
            own = piece[max(0, -filled) : max(0, len(table) - filled)]
            table[max(0, filled) :][: len(own)] = own
            filled += len(piece)
    return table, scale


class Ngrams:
    def __init__(self, load: Loader, spec: NgramSpec) -> None:
        width, self._hidden, self._spec = load.spec.width, load.spec.hidden_size, spec
        self.table, self.input = NgramTable(load.under("ple_embedding"), spec), load.prefix
        self._key = load.linear({"key_proj": width}, spec.width)
        self._value = load.linear({"value_proj": self._hidden}, spec.width)
        self._key_norm, self._query_norm, self._norm = (load.stream_norm(f"norm_{x}") for x in ("key", "query", "conv"))
        self._taps = load.precise("conv1d.weight", width, 1, spec.kernel)[:, 0].T.flip(0).contiguous()
        self._history, self._shards = Records(spec.history), load.shards
        self.cached: list[Cached] = [self._history]

    def __call__(self, streams: Tensor, view: View, inputs: dict[str, Tensor]) -> Tensor:
        embedding = inputs[self.input].view(streams.dtype)[:, : max(self.table.widths)]
        embedding = self._shards.gather(embedding, self.table.widths)
        key, query = (x.unflatten(1, (-1, self._hidden)) for x in (self._key(embedding), streams))
        # A GPU's sums have an order that depends on the batch. From float64, that is lost again.
        agreement = (self._key_norm(key).double() * self._query_norm(query)).sum(2, True) * self._hidden**-0.5
        gate = (agreement.abs().clamp(min=LEAST_AGREEMENT).sqrt() * agreement.sign()).sigmoid()
        gated = gate.to(streams.dtype) * self._value(embedding)[:, None]

        history, dilation = view.of(self._history), len(self._spec.multipliers)
        history.write(self._norm(gated).flatten(1))
        first, *others = (widened(history.recall(back * dilation)) * tap for back, tap in enumerate(self._taps))
        return streams + gated.flatten(1) + F.silu(sum(others, first)).to(streams.dtype)
