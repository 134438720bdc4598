"""The KV cache under the Triton kernels. They read the packet's own array, so no graph depends on the context."""

from math import ceil, e, log2
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from spd.stages.backends.graphs import row_buckets
from spd.stages.backends.interface import BLOCK_SIZE, AttentionLayer, Backend, Bucket, View
from spd.stages.backends.paged import PagedCache
from spd.stages.backends.triton.attention import NOWHERE, attend, fold_parts, plan_jobs
from spd.stages.backends.triton.card import Card, aligned, per_program
from spd.stages.backends.triton.writes import move_entries, rotate_and_store, rotations
from spd.stages.packet import COLUMNS, HEADER, CacheSize, Ints, Packet
from spd.stages.spec import ModelSpec

SPAN, PARTS = 256, (16, 32)  # see attention.py
PREFILL_GRAPH_ROWS = 512  # beyond this the device is busy for longer than the host takes to launch
PROGRAMS_PER_MULTIPROCESSOR = 4


class Geometry(NamedTuple):
    """How attention is cut up. It decides the bits, so it follows from the model and the card, and is never timed."""

    padded: int  # the head size, as a power of two
    queries: int  # that one program serves: the heads that share a kv head, for some rows
    tile: int  # positions per step
    span: int
    parts: int
    stages: int

    @classmethod
    def of(cls, spec: ModelSpec, dtype: torch.dtype, card: Card) -> "Geometry":
        padded, group = max(16, triton.next_power_of_2(spec.head_dim)), spec.heads // spec.kv_heads
        # The largest tiles that keep the loop in registers, and stages enough for two tiles in shared memory.
        if dtype.itemsize != 2:
            queries, tile, stages = 16, 16, 3
        elif 90 <= card.capability < 120:  # these tensor cores read shared memory directly
            queries, tile, stages = 64, 64 if padded <= 128 else 32, 3
        else:
            queries, tile, stages = 64, 64 if padded <= 128 else 16, 5
        # One request's decoding takes a program for each part and kv head, and should fill the card.
        parts = max(PARTS) if spec.kv_heads < 8 else min(PARTS)
        return cls(padded, max(queries, triton.next_power_of_2(group)), min(tile, SPAN), SPAN, parts, stages)


class TritonCache(PagedCache):
    def __init__(self, backend: Backend, card: Card, spec: ModelSpec, layers: int, blocks: int) -> None:
        super().__init__(backend, spec, layers, blocks)
        self.card, self.geometry = card, Geometry.of(spec, backend.dtype, card)

    def view(self, packet: Packet) -> View:
        data = torch.from_numpy(packet.data.copy()).to(self.backend.device, non_blocking=True)
        return TritonView(self, aligned(data), packet.size)

    def move(self, moves: Ints) -> None:
        layers, _, slots, kv_heads, dim = self.entries.shape
        arguments = self.entries, aligned(self.backend.upload(moves)), len(moves), slots
        width = kv_heads * dim
        self.card.launch(move_entries, (2 * layers,), *arguments, width, triton.next_power_of_2(width))

    def buckets(self, size: CacheSize, tails_only: bool) -> list[Bucket]:
        most = max(size.graph_rows, min(size.max_rows, PREFILL_GRAPH_ROWS))
        return [PacketBucket(self, rows, size) for rows in row_buckets(most)]


class PacketBucket(Bucket):
    """Any packet of up to so many rows, as it is. Zeros are a packet with no rows."""

    def __init__(self, cache: TritonCache, rows: int, size: CacheSize) -> None:
        self._cache, self.rows = cache, rows
        # At most, each row is a segment with a whole block table and a long tail, and each spare slot moves.
        per_row = COLUMNS + 4 + ceil(size.context / BLOCK_SIZE) + 2 * size.lookahead + 2
        self.words = HEADER + rows * per_row + 2 * size.spare_blocks * BLOCK_SIZE

    def holds(self, packet: Packet) -> bool:
        return packet.size <= self.rows and len(packet.data) <= self.words

    def write(self, packet: Packet, words: Ints) -> int:
        words[: len(packet.data)] = packet.data
        return len(packet.data)

    def view(self, words: Tensor) -> View:
        return TritonView(self._cache, words, self.rows)


class TritonView(View):
    def __init__(self, cache: TritonCache, data: Tensor, rows: int) -> None:
        """`data` is the packet's array on the device. `rows` may be more than it has."""
        self._cache, self._data = cache, data
        if not cache.layers:  # a stage may have only recurrent layers
            return
        spec, card, geometry = cache.spec, cache.card, cache.geometry
        pairs = len(cache.frequencies)
        self._turns = data.new_empty(rows, 2, pairs, dtype=torch.float32)
        padded = triton.next_power_of_2(pairs)
        each = per_program(padded, 128)
        arguments = data, cache.frequencies, self._turns, spec.rotary_scale, pairs, padded, each
        card.launch(rotations, (triton.cdiv(rows, each),), *arguments)

        self._jobs = data.new_zeros(1 + 3 * rows * geometry.parts)
        together = geometry.queries // (spec.heads // spec.kv_heads)
        fixed = together, triton.next_power_of_2(together), geometry.span, geometry.parts
        card.launch(plan_jobs, (triton.cdiv(rows, together),), data, self._jobs, *fixed)

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        spec, card, geometry = self._cache.spec, self._cache.card, self._cache.geometry
        q = self._rotate_and_store(layer, aligned(qkv))
        count, dim, parts = len(q) * spec.heads, spec.head_dim, geometry.parts
        totals = q.new_empty(count, parts, dim, dtype=torch.float32)
        sums = totals, totals.new_empty(count, parts), totals.new_empty(count, parts)

        programs = min(len(q) * parts * spec.kv_heads, PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors)
        tensors = self._data, self._jobs, q, *self._cache.layers[layer.index], *sums
        scalars = layer.window or NOWHERE.value, dim**-0.5 * log2(e)
        shape = spec.heads, spec.kv_heads, dim, geometry.padded, geometry.queries, geometry.tile, geometry.span, parts
        card.launch(attend, (programs,), *tensors, *scalars, *shape, stages=geometry.stages)

        y, each = torch.empty_like(q), per_program(parts * geometry.padded, 4096)
        fixed = spec.heads, dim, geometry.padded, each, geometry.span, parts
        card.launch(fold_parts, (triton.cdiv(count, each),), self._data, *sums, y, count, *fixed)
        return y

    def _rotate_and_store(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """-> the rotated queries, [rows, heads x dim]"""
        cache, spec, padded = self._cache, self._cache.spec, self._cache.geometry.padded
        q, each = qkv.new_empty(len(qkv), spec.heads * spec.head_dim), per_program(padded, 1024)
        gains = (layer.q_norm.weight, layer.k_norm.weight) if layer.q_norm and layer.k_norm else (None, None)
        tensors = self._data, qkv, self._turns, *gains, q, *cache.layers[layer.index]
        fixed = spec.heads, spec.kv_heads, spec.head_dim, padded, len(cache.frequencies), each
        grid = (triton.cdiv(len(qkv) * (spec.heads + spec.kv_heads), each),)
        cache.card.launch(rotate_and_store, grid, *tensors, spec.eps, *fixed)
        return q
