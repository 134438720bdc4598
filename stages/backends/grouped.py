"""A stage's KV cache: one cache for each format that its layers have, and apart for window blocks."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from math import ceil

from torch import Tensor

from spd.stages.backends.graphs import PacketBucket
from spd.stages.backends.interface import AttentionLayer, Backend, Bucket, Cache, View
from spd.stages.backends.windows import WindowCache, WindowMap
from spd.stages.packet import CacheSize, Ints, Packet


def cache_for(
    backend: Backend,
    layers: Sequence[AttentionLayer],
    size: CacheSize,
    windows: WindowMap | None = None,
    keeps_tables: bool = True,
) -> Cache:
    """Without `windows`, sliding-window layers have the main blocks too."""
    groups: dict[tuple[bool, Hashable], list[AttentionLayer]] = {}
    for layer in layers:
        groups.setdefault((bool(windows and layer.spec.window), layer.spec.cache_format), []).append(layer)
    parts = []
    for (is_windowed, _), group in groups.items():
        cache = backend.cache(group, size.window_blocks if is_windowed else size.blocks)
        if keeps_tables:
            cache.keep_tables(size.states * size.table_length(backend.block_size))
        parts.append(WindowCache(cache, windows) if windows and is_windowed else cache)
    part_of = {layer.index: part for part, group in enumerate(groups.values()) for layer in group}
    return parts[0] if len(parts) == 1 else GroupedCache(parts, part_of)


class GroupedCache(Cache):
    """`part_of` maps each layer's index to its place in `parts`. A stage of recurrent layers has no parts."""

    def __init__(self, parts: list[Cache], part_of: dict[int, int]) -> None:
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
    def __init__(self, parts: list[View], part_of: dict[int, int]) -> None:
        self._parts, self._part_of = parts, part_of

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        return self._parts[self._part_of[layer.index]].attend(layer, qkv)

    def choose(self, layer: AttentionLayer, qk: Tensor, weights: Tensor, top: int, context: int) -> Tensor:
        return self._parts[self._part_of[layer.index]].choose(layer, qk, weights, top, context)

    def attend_chosen(self, layer: AttentionLayer, qk: Tensor, chosen: Tensor) -> Tensor:
        return self._parts[self._part_of[layer.index]].attend_chosen(layer, qk, chosen)

    def move(self) -> None:
        for part in self._parts:
            part.move()


class GroupedBucket(Bucket):
    """Its parts hold the same packets. Each has its own copy in the input buffer, aligned to 16 bytes."""

    def __init__(self, parts: Sequence[Bucket], part_of: dict[int, int]) -> None:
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
