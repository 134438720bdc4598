"""Recurrent states under the Triton kernels. Any packet, a prefill chunk too, can be replayed as a graph."""

import numpy as np
import torch
import triton
from torch import Tensor

from spd.stages.backends.interface import Backend, DeltaLayer, RecurrentCache, Shapes
from spd.stages.backends.progress import Progress, Replay, ring_size
from spd.stages.backends.triton.card import Card, aligned, per_program
from spd.stages.backends.triton.recurrence import convolve, gated_norm, recur, remember
from spd.stages.packet import CacheSize, Ints, Packet
from spd.stages.spec import ModelSpec

SEGMENTS_AT_ONCE = 16  # each already takes hundreds of programs


class TritonRecurrentCache(RecurrentCache):
    def __init__(self, backend: Backend, card: Card, spec: ModelSpec, layers: int, size: CacheSize) -> None:
        self._card, self._spec, self._progress = card, spec, Progress(size)
        self._ring_size, self._width = ring_size(spec, size.lookahead), spec.delta_channels + 2 * spec.delta_value_heads
        ring = size.states * self._ring_size, self._width
        states = size.states, spec.delta_value_heads, spec.delta_value_dim, spec.delta_key_dim
        # For each layer: the ring of raw rows, the ring of steps, and the states.
        self._layers = [
            (
                *(backend.zeros(*ring, dtype=backend.dtype) for _ in range(2)),
                backend.zeros(*states, dtype=torch.float32),
            )
            for _ in range(layers)
        ]

    def shapes(self, rows: int) -> Shapes:
        return {"delta_counts": (2,), "delta_replays": (rows, len(Replay._fields)), "delta_segments": (rows,)}

    def advance(self, packet: Packet) -> dict[str, Ints]:
        replays = self._progress.advance(packet)
        return {
            "delta_counts": np.array([packet.size, len(replays)]),
            "delta_replays": np.array(replays),
            "delta_segments": np.repeat(np.arange(len(replays)), packet.segments[:, 1]),
        }

    def mix(self, layer: DeltaLayer, projected: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        spec, launch, projected = self._spec, self._card.launch, aligned(projected)
        counts, replays, segments = (aligned(inputs[f"delta_{name}"]) for name in ("counts", "replays", "segments"))
        raw_ring, step_ring, states = self._layers[layer.number]
        (rows, projected_width), heads, value_dim = projected.shape, spec.delta_value_heads, spec.delta_value_dim
        shape = spec.delta_key_heads, heads, spec.delta_key_dim, value_dim
        padded = triton.next_power_of_2(max(spec.delta_key_dim, value_dim))
        each = per_program(padded, 1024)

        steps = projected.new_empty(rows, self._width)
        grid: tuple[int, ...] = (triton.cdiv(rows * (2 * spec.delta_key_heads + heads), each),)
        tensors = counts, replays, segments, projected, raw_ring, aligned(layer.convolution), steps
        launch(convolve, grid, *tensors, self._ring_size, *shape, spec.delta_kernel, padded, each)

        mixed, values = (
            steps.new_empty(rows, heads * value_dim, dtype=torch.float32),
            min(padded, per_program(padded, 1024)),
        )
        grid = triton.cdiv(value_dim, values), heads, min(rows, SEGMENTS_AT_ONCE, self._card.multiprocessors)
        arguments = counts, replays, steps, step_ring, layer.rate, layer.step_bias, states, mixed, self._ring_size
        launch(recur, grid, *arguments, *shape, padded, values, warps=1)

        y, scalars = steps.new_empty(mixed.shape), (rows * heads, spec.delta_key_dim**-0.5, layer.norm.eps)
        fixed = heads, value_dim, projected_width, padded, each
        launch(
            gated_norm,
            (triton.cdiv(rows * heads, each),),
            counts,
            mixed,
            projected,
            layer.norm.weight,
            y,
            *scalars,
            *fixed,
        )

        tensors = counts, replays, segments, projected, steps, raw_ring, step_ring
        launch(
            remember, (triton.cdiv(steps.numel(), 1024),), *tensors, self._ring_size, self._width, projected_width, 1024
        )
        return y
