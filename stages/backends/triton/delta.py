"""Recurrent states for the Triton kernels. Every packet, even a prefill chunk, can run in a CUDA graph."""

from math import ceil, prod

import numpy as np
import torch
import triton
from torch import Tensor

from spd.stages.backends.interface import Backend, DeltaLayer, RecurrentCache, Shapes
from spd.stages.backends.replay import Replay, SettledPositions, ring_size
from spd.stages.backends.triton.card import Card, aligned, per_program
from spd.stages.backends.triton.recurrence import convolve, gated_norm, recur, remember
from spd.stages.packet import CacheSize, Ints, Packet
from spd.stages.spec import ModelSpec

SEGMENTS_AT_ONCE = 16  # The most segments that run in parallel. Each one already takes hundreds of programs.
ELEMENTS = 1024  # the number of elements that one program handles


def _aligned_layers(backend: Backend, layers: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns zeros, [layers, *shape], in which each layer starts at a multiple of 16 bytes, as the kernels need."""
    return backend.zeros(layers, 16 * ceil(prod(shape) / 16), dtype=dtype)[:, : prod(shape)].unflatten(1, shape)


class TritonRecurrentCache(RecurrentCache):
    """Holds the states and rings, and launches the kernels of `recurrence.py`, which defines raw rows and steps."""

    def __init__(self, backend: Backend, card: Card, spec: ModelSpec, layers: int, size: CacheSize) -> None:
        self._card, self._spec = card, spec
        self._settled = SettledPositions(size)
        self._heads = spec.delta_key_heads, spec.delta_value_heads, spec.delta_key_dim, spec.delta_value_dim
        self._padded = triton.next_power_of_2(max(spec.delta_key_dim, spec.delta_value_dim))
        self._vectors = per_program(self._padded, ELEMENTS)
        self._ring_size = ring_size(spec, size.lookahead)
        self._width = spec.delta_channels + 2 * spec.delta_value_heads
        count = size.states + size.saved_states
        rings = _aligned_layers(backend, 2 * layers, (count, self._ring_size, self._width), backend.dtype)
        self._raw_rings, self._step_rings = rings[:layers].unbind(), rings[layers:].unbind()
        state = spec.delta_value_heads, spec.delta_value_dim, spec.delta_key_dim
        states = _aligned_layers(backend, layers, (count, *state), torch.float32)
        self._states, self._all_layers = states.unbind(), (rings, states)

    def shapes(self, rows: int) -> Shapes:
        return {"delta_counts": (2,), "delta_replays": (rows, len(Replay._fields)), "delta_segments": (rows,)}

    def advance(self, packet: Packet) -> dict[str, Ints]:
        replays = self._settled.advance(packet)
        return {
            "delta_counts": np.array([packet.size, len(replays)]),
            "delta_replays": np.array(replays),
            "delta_segments": np.repeat(np.arange(len(replays)), packet.segments[:, 1]),
        }

    def copy(self, source: int, target: int) -> None:
        self._settled.copy(source, target)
        for each in self._all_layers:
            each[:, target] = each[:, source]

    def mix(self, layer: DeltaLayer, projected: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        projected = aligned(projected)
        counts, replays, segments = (aligned(inputs[f"delta_{name}"]) for name in ("counts", "replays", "segments"))
        steps = self._convolve(layer, projected, counts, replays, segments)
        y = self._gate(layer, self._recur(layer, steps, counts, replays), projected, counts)

        rings = self._raw_rings[layer.number], self._step_rings[layer.number]
        tensors = counts, replays, segments, projected, steps, *rings
        fixed = self._width, projected.shape[1], ELEMENTS
        self._card.launch(remember, (triton.cdiv(steps.numel(), ELEMENTS),), *tensors, self._ring_size, *fixed)
        return y

    def _convolve(self, layer: DeltaLayer, projected: Tensor, *arrays: Tensor) -> Tensor:
        spec = self._spec
        steps = projected.new_empty(len(projected), self._width)
        vectors = len(steps) * (2 * spec.delta_key_heads + spec.delta_value_heads)
        tensors = *arrays, projected, self._raw_rings[layer.number], aligned(layer.convolution), steps
        fixed = *self._heads, spec.delta_kernel, self._padded, self._vectors
        self._card.launch(convolve, (triton.cdiv(vectors, self._vectors),), *tensors, self._ring_size, *fixed)
        return steps

    def _recur(self, layer: DeltaLayer, steps: Tensor, *arrays: Tensor) -> Tensor:
        """Returns float32 [rows, heads, value dim]. Each program is a single warp, so its sums need no barrier."""
        heads, dim = self._spec.delta_value_heads, self._spec.delta_value_dim
        values = min(self._padded, self._vectors)
        y = steps.new_empty(len(steps), heads, dim, dtype=torch.float32)
        grid = triton.cdiv(dim, values), heads, min(len(steps), SEGMENTS_AT_ONCE, self._card.multiprocessors)
        ring, states = self._step_rings[layer.number], self._states[layer.number]
        tensors = *arrays, steps, ring, layer.rate, layer.step_bias, states, y
        self._card.launch(recur, grid, *tensors, self._ring_size, *self._heads, self._padded, values, warps=1)
        return y

    def _gate(self, layer: DeltaLayer, x: Tensor, projected: Tensor, counts: Tensor) -> Tensor:
        rows, heads, dim = x.shape
        y = projected.new_empty(rows, heads * dim)
        tensors = counts, x, projected, layer.norm.weight, y
        scalars = rows * heads, self._spec.delta_key_dim**-0.5, layer.norm.eps
        fixed = heads, dim, projected.shape[1], self._padded, self._vectors
        self._card.launch(gated_norm, (triton.cdiv(rows * heads, self._vectors),), *tensors, *scalars, *fixed)
        return y
