"""The KV cache for the Triton kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakSet

import torch
import triton
from torch import Tensor

from spd.stages.backends.interface import AttentionLayer, Backend, Chosen, View
from spd.stages.backends.paged import PagedCache
from spd.stages.backends.triton.kernels.attention import LOG2_E, attend, fold_parts
from spd.stages.backends.triton.kernels.attention_jobs import JOB_WORDS, NOWHERE, plan_jobs
from spd.stages.backends.triton.kernels.card import Card, aligned, per_program
from spd.stages.backends.triton.kernels.common import MOVES_AT, TABLES_AT, TAILS_AT
from spd.stages.backends.triton.kernels.packets import PacketCache, padded_size
from spd.stages.backends.triton.kernels.writes import rotate_and_store
from spd.stages.mixers import AttentionSpec
from spd.stages.packet import COLUMNS, HEADER, HORIZON, TAIL_LENGTH, TAIL_START

SPAN, PARTS = 256, (16, 32)  # attention_jobs.py explains spans and parts. A model uses one of these numbers of parts.
PROGRAMS_PER_MULTIPROCESSOR = 4
# These bound the scratch memory. A packet's other rows run in whole jobs.
MOST_SPLIT_ROWS, MOST_SPLIT_VALUES = 512, 1 << 22
# The cards on which the start-up check found that narrow and wide jobs round differently.
WIDE_ONLY: WeakSet[Card] = WeakSet()


class Geometry(NamedTuple):
    """How attention is cut into tiles, spans and parts.

    This affects rounding, so it is derived from the model and the GPU, and never chosen by timing.
    """

    padded: int  # a value's size, rounded up to a power of two
    group: int  # the heads that a job serves, which share a KV head
    narrow: int  # the queries of a small job: its heads, for each of its rows
    wide: int  # the queries of any other job
    tile: int  # the positions that are read in each step of the loop
    span: int
    parts: int
    stages: int
    warps: int

    @classmethod
    def of(cls, spec: AttentionSpec, dtype: torch.dtype, card: Card) -> "Geometry":
        padded, group, warps = padded_size(spec.value_dim), spec.heads // spec.kv_heads, 4
        # These are the largest tiles whose loop fits in registers, and that let two programs share a multiprocessor of
        # an A100, an H100 or a B200. The stages keep 32 KB of the cache in flight while a program waits for a tile.
        if padded > 256 or spec.latent is not None:  # The sums of more queries would not fit.
            wide, tile, stages, warps = 16, 16, 3 if dtype.itemsize == 2 else 1, 8 if padded > 256 else 4
            group = max(size for size in range(1, 17) if group % size == 0)
        elif dtype.itemsize != 2:
            wide, tile, stages = 16, 16, 3
        elif padded <= 128:
            wide, tile, stages = 64, 64, 3 if padded == 128 else 4
        elif 100 <= card.capability < 120:  # 64 queries would take all of the tensor memory.
            wide, tile, stages = 32, 32, 3
        else:
            wide, tile, stages = 64, 16, 4
        least = triton.next_power_of_2(group)
        narrow = wide if card in WIDE_ONLY else 16
        # Decoding one request takes a program per part and KV head. Few KV heads need more parts to fill the GPU.
        parts = max(PARTS) if spec.heads // group < 8 else min(PARTS)
        if spec.whole:  # A shard's parts must be those of one rank alone.
            parts = cls.of(replace(spec.with_heads(*spec.whole), whole=None), dtype, card).parts
        return cls(padded, group, max(narrow, least), max(wide, least), min(tile, SPAN), SPAN, parts, stages, warps)


class TritonCache(PacketCache, PagedCache):
    def __init__(self, backend: Backend, card: Card, layers: Sequence[AttentionLayer], blocks: int) -> None:
        super().__init__(backend, layers, blocks)
        spec = self.spec
        self.card, self.geometry = card, Geometry.of(spec, backend.dtype, card)
        self.group_rows = self.geometry.wide // self.geometry.group
        # These two decide which rows are split (see `plan_jobs`), which changes no result.
        self.busy_rows = self.group_rows * card.multiprocessors // (spec.heads // self.geometry.group)
        self.most_split_rows = min(MOST_SPLIT_ROWS, MOST_SPLIT_VALUES // (spec.heads * self.geometry.padded))
        self.keep_tables(1)  # The kernels take a pointer even if no packet uses it.

    def view_of(self, data: Tensor, rows: int) -> View:
        return TritonView(self, data, rows)

    def planes(self) -> list[tuple[int, Tensor]]:
        return [(1, self.entries.flatten(3).flatten(0, 1))]

    def entries_of(self, layer: AttentionLayer) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns a kernel's keys, values and cache scales."""
        keys, values = self.layers[layer.index]
        return keys, values if layer.spec.latent is None else None, layer.cache_scales


class TritonView(View):
    def __init__(self, cache: TritonCache, data: Tensor, rows: int) -> None:
        self._cache, self._data, self._rows = cache, data, rows
        self._cos_sin = {rope: cache.cos_sin(data, rows, rope) for rope in cache.ropes}
        self._sparse: tuple[Chosen, Jobs] | None = None  # the slots that were last chosen, and their jobs

    @cached_property
    def jobs(self) -> "Jobs":
        return Jobs(self._cache, self._data, self._rows)

    def move(self) -> None:
        self._cache.move_as_listed(self._data)

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        return self.jobs.run(layer, self._rotate_and_store(layer, qkv))

    def attend_chosen(self, layer: AttentionLayer, qkv: Tensor, chosen: Chosen) -> Tensor:
        if self._sparse is None or self._sparse[0] is not chosen:
            self._sparse = chosen, Jobs(self._cache, self._with_tails(chosen), self._rows)
        return self._sparse[1].run(layer, self._rotate_and_store(layer, qkv))

    def _with_tails(self, chosen: Chosen) -> Tensor:
        """Returns the array of a packet in which each row sees nothing but a tail, which is its chosen slots."""
        (count, top), tails = chosen.slots.shape, HEADER + COLUMNS * len(chosen.slots)
        # The table lies among the header's zeros, so it names block 0.
        data = torch.cat([self._data[:1], self._data.new_zeros(tails - 1), chosen.slots.flatten()])
        data[TABLES_AT.value].fill_(MOVES_AT.value)
        data[TAILS_AT.value].fill_(tails)
        rows = data[HEADER:tails].view(count, COLUMNS)
        rows[:, HORIZON], rows[:, TAIL_LENGTH] = chosen.counts - 1, chosen.counts
        rows[:, TAIL_START] = torch.arange(0, count * top, top, device=data.device)
        return data

    def _rotate_and_store(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Applies RoPE, and writes k and v to the KV cache. Returns the rotated queries, [rows, heads x dim]."""
        spec, padded = layer.spec, padded_size(layer.spec.head_dim)
        q = qkv.new_empty(len(qkv), spec.queries)
        each = per_program(padded, 1024)
        gains = (layer.q_norm.weight, layer.k_norm.weight) if layer.q_norm and layer.k_norm else (None, None)
        tensors = self._data, aligned(qkv), self._cos_sin[spec.rope], *gains, q, *self._cache.entries_of(layer)
        sizes = spec.heads, spec.kv_heads, spec.head_dim, spec.value_dim, padded, len(spec.rope[0])
        eps, grid = layer.q_norm.eps if layer.q_norm else 0.0, triton.cdiv(len(q) * (spec.heads + spec.kv_heads), each)
        self._cache.card.launch(rotate_and_store, (grid,), *tensors, eps, *sizes, *spec.query_growth, each)
        return q


class Jobs:
    """A packet's attention, cut into jobs once for all layers."""

    def __init__(self, cache: TritonCache, data: Tensor, rows: int) -> None:
        self._cache, self._data, geometry = cache, data, cache.geometry
        self._split_rows = min(rows, cache.most_split_rows)
        self._counters, self.places = data.new_zeros(2), data.new_empty(rows)
        self._jobs = data.new_empty(rows + self._split_rows * (geometry.parts - 1), JOB_WORDS.value)
        arguments = data, self._counters, self._jobs, self.places, self._split_rows, cache.busy_rows
        fixed = cache.group_rows, triton.next_power_of_2(cache.group_rows), geometry.span, geometry.parts
        cache.card.launch(plan_jobs, (triton.cdiv(rows, cache.group_rows),), *arguments, *fixed)

    def run(self, layer: AttentionLayer, q: Tensor) -> Tensor:
        spec, card, geometry = layer.spec, self._cache.card, self._cache.geometry
        dim, parts, (keys, values, scales) = spec.value_dim, geometry.parts, self._cache.entries_of(layer)
        y = q.new_empty(len(q), spec.heads * dim)
        tops = q.new_empty(self._split_rows, spec.heads, parts, dtype=torch.float32)
        results = y, tops.new_empty(*tops.shape, dim), tops, torch.empty_like(tops)

        most = PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors
        grid = (min(len(self._jobs) * spec.heads // geometry.group, most),)
        plan = self._data, self._cache.kept_on_device, self._counters, self._jobs
        tensors = *plan, q, keys, values, scales, layer.sinks, *results
        scalars = spec.window or NOWHERE.value, spec.score_scale * spec.head_dim**-0.5 * LOG2_E.value
        sizes = spec.heads, spec.kv_heads, geometry.group, spec.head_dim, dim
        tiles = geometry.padded, padded_size(spec.head_dim - dim), geometry.narrow, geometry.wide, geometry.tile
        arguments = *tensors, *scalars, *sizes, *tiles, geometry.span, parts
        card.launch(attend, grid, *arguments, warps=geometry.warps, stages=geometry.stages)

        count, each = len(q) * spec.heads, per_program(geometry.padded, 512)
        folded = self._data, self.places, keys, scales, layer.sinks, *results, count
        fixed = spec.heads, dim, geometry.padded, each, geometry.span, parts
        card.launch(fold_parts, (triton.cdiv(count, each),), *folded, *fixed)
        return y
