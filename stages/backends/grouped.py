"""A stage's KV cache: one for each format of its layers and one for their records, and apart for window blocks."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from math import ceil
from typing import Any

from torch import Tensor

from spd.stages.backends.graphs import PacketBucket
from spd.stages.backends.interface import AttentionLayer, Backend, Bucket, Cache, Chosen, View
from spd.stages.backends.records import Records, RecordView
from spd.stages.backends.windows import WindowCache, WindowMap
from spd.stages.packet import CacheSize, Ints, Packet

Cached = AttentionLayer | Records
PartOf = dict[int | Records, int]  # the place among the parts, for an attention layer's index and for records


def cache_for(
    backend: Backend,
    layers: Sequence[Cached],
    size: CacheSize,
    windows: WindowMap | None = None,
    keeps_tables: bool = True,
) -> Cache:
    """Without `windows`, sliding-window layers have the main blocks too."""
    groups: dict[tuple[bool, Hashable], list[Any]] = {}
    for layer in layers:
        kind = Records if isinstance(layer, Records) else layer.spec.cache_format
        groups.setdefault((bool(windows and layer.spec.window), kind), []).append(layer)
    parts, part_of = list[Cache](), PartOf()
    for (is_windowed, kind), group in groups.items():
        blocks = size.window_blocks if is_windowed else size.blocks
        if kind is Records:
            cache = backend.records(group, blocks, size.spare_blocks, [x for x in layers if isinstance(x, Records)])
        else:
            cache = backend.cache(group, blocks)
        if keeps_tables:
            cache.keep_tables(size.states * size.table_length(backend.block_size))
        part_of |= {layer if kind is Records else layer.index: len(parts) for layer in group}
        parts.append(WindowCache(cache, windows) if windows and is_windowed else cache)
    return parts[0] if len(parts) == 1 else GroupedCache(parts, part_of)


class GroupedCache(Cache):
    """A stage of recurrent layers has no parts."""

    def __init__(self, parts: list[Cache], part_of: PartOf) -> None:
        self._parts, self._part_of = parts, part_of
        self.views_move = all(part.views_move for part in parts)

    def view(self, packet: Packet) -> View:
        return GroupedView([part.view(packet) for part in self._parts], self._part_of)

    def move(self, moves: Ints) -> None:
        for part in self._parts:
            part.move(moves)

    def prepare(self, packet: Packet) -> None:
        for part in self._parts:
            part.prepare(packet)

    def buckets(self, size: CacheSize) -> list[Bucket]:
        if not self._parts:
            return PacketBucket.all(size, lambda *_: GroupedView([], {}))
        # If one part has no graphs, then the group has none.
        by_rows = zip(*(part.buckets(size) for part in self._parts), strict=False)
        return [GroupedBucket(parts, self._part_of) for parts in by_rows]


class GroupedView(View):
    def __init__(self, parts: list[View], part_of: PartOf) -> None:
        self._parts, self._part_of = parts, part_of

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        return self._parts[self._part_of[layer.index]].attend(layer, qkv)

    def attend_chosen(self, layer: AttentionLayer, qkv: Tensor, chosen: Chosen) -> Tensor:
        return self._parts[self._part_of[layer.index]].attend_chosen(layer, qkv, chosen)

    def of(self, records: Records) -> RecordView:
        return self._parts[self._part_of[records]].of(records)

    def move(self) -> None:
        for part in self._parts:
            part.move()


class GroupedBucket(Bucket):
    """Its parts hold the same packets. Each has its own copy in the input buffer, aligned to 16 bytes."""

    def __init__(self, parts: Sequence[Bucket], part_of: PartOf) -> None:
        *starts, self.words = accumulate((4 * ceil(part.words / 4) for part in parts), initial=0)
        self._parts, self._part_of = list(zip(starts, parts, strict=True)), part_of
        self._first, self.rows = parts[0], parts[0].rows

    def holds(self, packet: Packet) -> bool:
        return self._first.holds(packet)

    def write(self, packet: Packet, words: Ints) -> int:
        for start, part in self._parts:
            end = start + part.write(packet, words[start:])
        return end

    def view(self, words: Tensor) -> View:
        return GroupedView([part.view(words[start:]) for start, part in self._parts], self._part_of)
