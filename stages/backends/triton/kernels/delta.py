"""Recurrent states for the Triton kernels. Every packet, even a prefill chunk, can run in a CUDA graph."""

from math import ceil, prod
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from spd.stages.backends.interface import Backend, DeltaLayer, RecurrentCache, Shapes
from spd.stages.backends.replay import Replay, SettledPositions
from spd.stages.backends.triton.kernels.card import Card, aligned, per_program
from spd.stages.backends.triton.kernels.packets import padded_size
from spd.stages.backends.triton.kernels.recurrence import recur, solve_chunks
from spd.stages.backends.triton.kernels.steps import convolve, gated_norm
from spd.stages.mixers import CHUNK, DeltaSpec
from spd.stages.packet import CacheSize, Ints, Packet

SEGMENTS_AT_ONCE = 16  # The most segments that run in parallel. Each one already takes hundreds of programs.
CHUNKS_AT_ONCE = 64  # the same for chunks, each of which takes a program for each head
ELEMENTS = 1024  # the number of elements that one program handles
COPIED = 4096  # the same for a program that only copies
VALUES = 16  # the rows of a head's state that one program carries, which is the height of one warp's product


def _aligned_layers(backend: Backend, layers: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns zeros, [layers, *shape], in which each layer starts at a multiple of 16 bytes, as the kernels need."""
    return backend.zeros(layers, 16 * ceil(prod(shape) / 16), dtype=dtype)[:, : prod(shape)].unflatten(1, shape)


class Segments(NamedTuple):
    """The arrays that describe a packet's chains, or its branches, to the kernels."""

    counts: Tensor  # of segments and of chunks
    replays: Tensor
    of_rows: Tensor  # each row's segment
    first_chunks: Tensor  # for each segment
    of_chunks: Tensor  # each chunk's segment


class Pass(NamedTuple):
    segments: Segments
    rings: list[Tensor]  # a layer's raw rings and step rings, or for branches their pools
    paths: Tensor  # It is not read if `depth` is 0, as it is for chains.
    depth: int


def _arrays(prefix: str, segments: list[Replay], size: int) -> dict[str, Ints]:
    """Returns `Segments` for a packet of `size` rows, by name."""
    replays = np.array(segments)
    first_row, rows, _, position, settled, _ = replays.T
    chunks = np.maximum(1, (position + rows + CHUNK - 1) // CHUNK - settled // CHUNK)
    of_rows = first_row[1:].searchsorted(np.arange(size), "right")
    of_chunks = np.arange(len(replays)).repeat(chunks)
    arrays = np.array([len(replays), len(of_chunks)]), replays, of_rows, chunks.cumsum() - chunks, of_chunks
    return {prefix + name: array for name, array in zip(Segments._fields, arrays, strict=True)}


class TritonRecurrentCache(RecurrentCache):
    """Holds the states and rings, and launches the kernels of `steps.py` and `recurrence.py`, which define them."""

    def __init__(self, backend: Backend, card: Card, spec: DeltaSpec, layers: int, size: CacheSize) -> None:
        self._card, self._spec, self._size = card, spec, size
        self._settled = SettledPositions(size)
        self._heads = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.decays
        self._padded = padded_size(max(spec.key_dim, spec.value_dim))
        self._vectors = per_program(self._padded, ELEMENTS)
        self._queries = spec.key_heads * spec.key_dim
        self._width, self._backend, self._layers = spec.raw_width, backend, layers
        self.allocate()
        backend.recurrent_caches.add(self)

    def allocate(self, is_asleep: bool = False) -> None:
        backend, spec, layers, size = self._backend, self._spec, self._layers, self._size
        count = 1 if is_asleep else size.states + size.saved_states
        shapes = (spec.ring_size(size.lookahead), self._width), spec.step_ring_shape(size.lookahead)
        self._lengths = [length for length, _ in shapes]
        # The raw rows and the steps, each [layers, spare slots and then the states' rings, width].
        self._pools = [
            _aligned_layers(backend, layers, (size.branch_slots + count * length, width), backend.dtype)
            for length, width in shapes
        ]
        state = count, spec.value_heads, spec.value_dim, spec.key_dim
        self._states = _aligned_layers(backend, layers, state, torch.float32)
        rings = (pool[:, size.branch_slots :].unflatten(1, (count, -1)) for pool in self._pools)
        self._by_state = *rings, self._states

    def shapes(self, rows: int) -> Shapes:
        def of_pass(prefix: str, segments: int) -> Shapes:
            # Besides its rows, a segment's chunks hold what it replays, and part of a chunk at either end.
            chunks = (rows + segments * (self._size.lookahead + 2 * (CHUNK - 1))) // CHUNK
            shapes = (2,), (segments, len(Replay._fields)), (rows,), (segments,), (chunks,)
            return {prefix + name: shape for name, shape in zip(Segments._fields, shapes, strict=True)}

        chains = of_pass("delta_", min(rows, self._size.states))
        if not self._size.branch_slots:
            return chains
        return chains | of_pass("branch_", rows) | {"branch_paths": (rows, self._size.lookahead)}

    def advance(self, packet: Packet) -> dict[str, Ints]:
        chains, branches = self._settled.advance(packet)
        arrays = _arrays("delta_", chains, packet.size)
        if branches and self._size.branch_slots:
            arrays |= _arrays("branch_", branches.replays, packet.size) | {"branch_paths": branches.paths}
        return arrays

    def copy(self, source: int, target: int) -> None:
        self._settled.copy(source, target)
        for each in self._by_state:
            each[:, target] = each[:, source]

    def move(self, moves: Ints) -> None:
        slots, states, positions = moves
        entries = (self._size.branch_slots + states * length + positions % length for length in self._lengths)
        sources, *targets = self._backend.upload(np.stack([slots, *entries]))
        for pool, own in zip(self._pools, targets, strict=True):
            pool.index_copy_(1, own, pool.index_select(1, sources))

    def mix(self, layer: DeltaLayer, projected: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        projected, spec, spares = aligned(projected), self._spec, self._size.branch_slots
        pools = [pool[layer.number] for pool in self._pools]
        y = projected.new_empty(len(projected), spec.value_heads * spec.value_dim)

        def run(prefix: str, rings: list[Tensor], paths: Tensor | None = None) -> None:
            own = Segments(*(aligned(inputs[prefix + name]) for name in Segments._fields))
            job = Pass(own, rings, own.counts if paths is None else paths, 0 if paths is None else paths.shape[1])
            queries, steps = self._convolve(layer, job, projected)
            self._gate(layer, job, self._recur(layer, job, queries, steps), projected, steps, y)

        run("delta_", [pool[spares:] for pool in pools])
        if (paths := inputs.get("branch_paths")) is not None:
            pools[0].index_copy_(0, paths[:, 0], projected[:, : self._width])  # The chains' rows go to slot 0.
            run("branch_", pools, aligned(paths))
        return y

    def _convolve(self, layer: DeltaLayer, job: Pass, projected: Tensor) -> tuple[Tensor, Tensor]:
        spec, rows, own = self._spec, len(projected), job.segments
        queries, steps = (projected.new_empty(rows, width) for width in (self._queries, self._width - self._queries))
        grid = rows, triton.cdiv(2 * spec.key_heads + spec.value_heads, self._vectors)
        tensors = own.replays, own.of_rows, job.paths, projected, aligned(layer.convolution.T), queries, steps
        fixed = job.depth, *self._heads, spec.kernel, self._padded, self._vectors
        self._card.launch(convolve, grid, *tensors, *job.rings, *self._lengths, self._size.branch_slots, *fixed)
        return queries, steps

    def _recur(self, layer: DeltaLayer, job: Pass, queries: Tensor, steps: Tensor) -> Tensor:
        """Returns float32 [rows, heads, value dim]."""
        own, heads, dim, floor = job.segments, self._spec.value_heads, self._spec.value_dim, self._spec.decay_floor
        chunks = len(own.of_chunks)
        matrices = steps.new_empty(chunks, heads, 2, CHUNK, CHUNK)
        decays = steps.new_empty(chunks, heads, 2, CHUNK, dtype=torch.float32)
        inputs = own.counts, own.replays, own.first_chunks, job.paths, queries, steps, job.rings[1]
        shared = *inputs, matrices, decays, layer.rate, layer.step_bias
        sizes = self._lengths[1], self._size.branch_slots, job.depth, *self._heads, floor, self._padded
        # On tensor cores a program is one warp, which waits for no other. Float32's products need more registers.
        # So do the channels' decays, which four warps then share.
        warps, stages = (4 if floor else 1, 3) if steps.itemsize == 2 else (8, 1)
        values = VALUES * (2 if floor else 1)
        if job.depth and self._card.capability == 80:  # There, a third stage of a path's addresses would spill.
            stages = min(stages, 2)
        grid = heads, min(chunks, CHUNKS_AT_ONCE)
        self._card.launch(solve_chunks, grid, *shared, own.of_chunks, *sizes, warps=warps)

        y = steps.new_empty(len(steps), heads, dim, dtype=torch.float32)
        slices = triton.cdiv(dim, values), heads, min(len(steps), SEGMENTS_AT_ONCE, self._card.multiprocessors)
        self._card.launch(recur, slices, *shared, self._states[layer.number], y, *sizes, values, stages, warps=warps)
        return y

    def _gate(self, layer: DeltaLayer, job: Pass, x: Tensor, projected: Tensor, steps: Tensor, y: Tensor) -> None:
        """Applies the norm and the gate, and writes the chains to the rings."""
        rows, heads, dim = x.shape
        grid = rows, triton.cdiv(heads, self._vectors) + (0 if job.depth else triton.cdiv(self._width, COPIED))
        tensors = job.segments.replays, job.segments.of_rows, x, projected, steps, layer.norm.weight, y
        scalars = *self._lengths, self._spec.key_dim**-0.5, layer.norm.eps
        sizes = self._queries, heads, dim, self._spec.decays, self._spec.sigmoid_gate
        fixed = job.depth, *sizes, self._padded, self._vectors, COPIED
        self._card.launch(gated_norm, grid, *tensors, *job.rings, *scalars, *fixed)
