"""Records for the Triton kernels."""

from collections.abc import Sequence
from functools import cache, partial

import torch
import triton
from torch import Tensor

from spd.stages.backends.interface import Backend, Chosen, Norm, View
from spd.stages.backends.records import RecordCache, Records, RecordView
from spd.stages.backends.triton.kernels.attention import LOG2_E
from spd.stages.backends.triton.kernels.card import Card, aligned, per_program
from spd.stages.backends.triton.kernels.compressed import attend_records, fold_records
from spd.stages.backends.triton.kernels.indexer import list_best, list_slots, score_groups
from spd.stages.backends.triton.kernels.packets import PacketCache, padded_size
from spd.stages.backends.triton.kernels.pooling import pool_groups, recall_records, rotate_vectors
from spd.stages.parts import RecordSpec

ELEMENTS = 2048  # what one program takes of a row
MOST_RANKS = 1 << 26  # The indexer takes as many rows at once as have this many groups in the longest context.
INDEX_TILE, INDEX_STEP, INDEX_PROGRAMS = 64, 1024, 4  # The programs are for each multiprocessor.
QUERIES, TILE, PARTS = 16, 16, 9  # of attention


class TritonRecordCache(PacketCache, RecordCache):
    def __init__(self, backend: Backend, card: Card, layers: Sequence[Records], blocks: int, spare_blocks: int) -> None:
        super().__init__(backend, layers, blocks, spare_blocks)
        self.card = card
        self.most_split_programs = card.multiprocessors  # Attention splits a packet with no more. No result changes.
        self.keep_tables(1)  # The kernels take a pointer even if no packet uses it.

    def view_of(self, data: Tensor, rows: int) -> View:
        return TritonRecordsView(self, data, rows)

    def planes(self) -> list[tuple[int, Tensor]]:
        return self.stacks


class TritonRecordsView(View):
    def __init__(self, records: TritonRecordCache, data: Tensor, rows: int) -> None:
        self.cache, self.data, self.rows = records, data, rows
        self.cos_sin = cache(partial(records.cos_sin, data, rows))

    def move(self) -> None:
        self.cache.move_as_listed(self.data)

    def of(self, records: Records) -> RecordView:
        return TritonRecords(self, records)


class TritonRecords(RecordView):
    def __init__(self, view: TritonRecordsView, records: Records) -> None:
        self._view, self._cache, self._card, self._rows = view, view.cache, view.cache.card, view.rows
        self._spec, self._norm, self._entries = records.spec, records.norm, view.cache.entries[records]
        self._source = view.data, view.cache.kept_on_device, self._entries, view.cache.spares

    def write(self, x: Tensor) -> None:
        self._rotate(x, self._norm, self._entries, 1.0, self._spec.ratio, self._spec.stride)

    def rotate(self, q: Tensor, norm: Norm | None = None, undo: bool = False) -> Tensor:
        if not (norm or self._spec.rope[0]):
            return q
        return self._rotate(q, norm, q.new_empty(q.shape), -1.0 if undo else 1.0, 1, 0)

    def recall(self, back: int) -> Tensor:
        width = self._spec.width
        y = self._entries.new_empty(self._rows, width)
        self._card.launch(
            recall_records, (len(y), triton.cdiv(width, ELEMENTS)), self._source, y, back, width, ELEMENTS
        )
        return y

    def pool(self, spec: RecordSpec, bias: Tensor | None) -> Tensor:
        y, positions = self._entries.new_empty(self._rows, spec.width), triton.next_power_of_2(self._spec.window)
        columns = min(per_program(positions, ELEMENTS), triton.next_power_of_2(spec.width))
        fixed = spec.width, spec.ratio, 1 + spec.overlaps, positions, columns
        self._card.launch(pool_groups, (len(y), triton.cdiv(spec.width, columns)), self._source, bias, y, *fixed)
        return y

    def choose(self, q: Tensor, weights: Tensor | None, context: int) -> Tensor:
        spec, card, data = self._spec, self._card, self._view.data
        most = max(1, context // spec.ratio)
        at_once, tensors = min(len(q), max(1, MOST_RANKS // most)), (aligned(q), weights)
        ranks, chosen = data.new_empty(at_once, most), data.new_zeros(len(q), spec.top)
        pitch, sizes = 0 if weights is None else weights.stride(0), (spec.heads, spec.width)
        shape = spec.stride, pitch, *sizes, *map(padded_size, sizes), INDEX_TILE
        for first in range(0, len(q), at_once):
            rows, shared = min(at_once, len(q) - first), (ranks, first, most, spec.top, spec.ratio)
            grid = rows, triton.cdiv(INDEX_PROGRAMS * card.multiprocessors, rows)
            card.launch(score_groups, grid, self._source, *tensors, *shared, *shape, stages=3)
            card.launch(list_best, (rows,), self._source, chosen, *shared, INDEX_STEP, warps=8)
        return chosen

    def slots_of(self, groups: Tensor) -> Chosen:
        (rows, top), ratio = groups.shape, self._spec.ratio
        chosen = Chosen(groups.new_empty(rows, (top + 1) * ratio - 1), groups.new_empty(rows))
        grid = rows, triton.cdiv(chosen.slots.shape[1], INDEX_STEP)
        self._card.launch(list_slots, grid, self._source, groups, *chosen, top, ratio, INDEX_STEP)
        return chosen

    def attend(self, q: Tensor, sinks: Tensor, pooled: RecordView | None, groups: Tensor | None) -> Tensor:
        assert pooled is None or isinstance(pooled, TritonRecords)
        card, width, heads, rows = self._card, self._spec.width, len(sinks), len(q)
        other, padded, shares = (pooled or self)._spec, padded_size(width), triton.cdiv(heads, QUERIES)
        is_split = pooled is not None and rows * shares <= self._cache.most_split_programs
        tops = q.new_empty(rows if is_split else 1, heads, PARTS, dtype=torch.float32)
        results = sinks, q.new_empty(q.shape), tops.new_empty(*tops.shape, width), tops, torch.empty_like(tops)
        sources = self._source, pooled._source if pooled else None, groups
        sizes = self._spec.window, other.ratio, other.stride, 0 if groups is None else groups.shape[1], TILE
        arguments = *sources, aligned(q), *results, width**-0.5 * LOG2_E.value, heads, width, padded, QUERIES, PARTS
        options = {"warps": 8 if padded > 256 else 4, "stages": 3 if q.itemsize == 2 else 1}
        card.launch(attend_records, (rows, shares, PARTS if is_split else 1), *arguments, *sizes, **options)
        if is_split:
            card.launch(fold_records, (rows * heads,), self._entries, *results, heads, width, padded, PARTS)
        return results[1]

    def _rotate(self, x: Tensor, norm: Norm | None, y: Tensor, sign: float, ratio: int, stride: int) -> Tensor:
        spec, heads, padded = self._spec, x.shape[1] // self._spec.width, triton.next_power_of_2(self._spec.width)
        each = min(per_program(padded, ELEMENTS), triton.next_power_of_2(heads))
        tensors = self._view.data, x, norm.weight if norm else None, self._view.cos_sin(spec.rope, ratio - 1), y
        scalars = self._cache.spares, norm.eps if norm else 0.0, sign, x.stride(0), heads, spec.width, padded
        fixed = spec.rotated_from, len(spec.rope[0]), spec.interleaved, ratio, stride, each
        self._card.launch(rotate_vectors, (len(x), triton.cdiv(heads, each)), *tensors, *scalars, *fixed)
        return y
