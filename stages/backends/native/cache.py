"""The native kernels' KV cache. `AttentionCall` in interface.h has its layout."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends import native
from spd.stages.backends.interface import AttentionLayer, Backend, Cache, Chosen, DenseLayer, Fused, View
from spd.stages.backends.native.arguments import PANEL, SAME_SIZE, STORAGE, address
from spd.stages.packet import HORIZON, TAIL_LENGTH, TAIL_START, Ints, Packet
from spd.stages.rotary import ropes_on
from spd.stages.weights.packed import Code


class NativeCache(Cache):
    def __init__(self, backend: Backend, avx2: bool, layers: Sequence[AttentionLayer], blocks: int) -> None:
        spec = layers[0].spec
        self.widths, self._avx2 = (spec.qkv_width, spec.heads * spec.value_dim), avx2  # of qkv, and of y
        self._storage = Code.FP8 if spec.fp8 else STORAGE[backend.dtype]
        pages, bits = (len(layers), blocks, spec.kv_heads), SAME_SIZE[1 if spec.fp8 else backend.dtype.itemsize]
        # The keys and any values, each seen as [layers, blocks, kv heads, the slot in its block, dim]
        if spec.latent is None:
            keys = backend.zeros(*pages, spec.head_dim, PANEL, dtype=bits).mT
            self._planes = [keys, backend.zeros(*pages, PANEL, ceil(spec.head_dim / PANEL) * PANEL, dtype=bits)]
        else:
            self._planes = [backend.zeros(*pages, PANEL, spec.head_dim, dtype=bits)]
        self._arrays = [plane.numpy() for plane in self._planes]
        self._places = {layer.index: place for place, layer in enumerate(layers)}
        self._ropes = ropes_on(backend.device, (layer.spec for layer in layers))
        self._arguments: dict[AttentionLayer, tuple[Any, ...]] = {}

    def keep_tables(self, entries: int) -> None:
        super().keep_tables(entries)
        self.kept_address = self.kept.ctypes.data

    def view(self, packet: Packet) -> View:
        return NativeView(self, packet)

    def move(self, moves: Ints) -> None:
        for source, target in moves.tolist():
            for plane in self._arrays:
                plane[:, target // PANEL, :, target % PANEL] = plane[:, source // PANEL, :, source % PANEL]

    def fuse(self, layers: Sequence[DenseLayer]) -> Fused | None:
        maps: list[Any] = [each for layer in layers for each in (layer.qkv, layer.output, layer.gate_up, layer.down)]
        if not all(hasattr(each, "fixed") for each in maps):  # One of them is not a single kernel.
            return None

        def plan(qkv: Any, attention: AttentionLayer, output: Any, gate_up: Any, down: Any, is_output: bool) -> bytes:
            fixed = (qkv.fixed, self.arguments(attention), output.fixed, gate_up.fixed, down.fixed)
            return native.kernels.plan_layer(*fixed, is_output)

        plans = b"".join(plan(*layer) for layer in layers)
        count, hidden_size = sum(layer.is_output for layer in layers), maps[0].inputs

        def run(view: View, x: Tensor) -> Tensor:
            assert isinstance(view, NativeView)
            levels = x.new_empty((count, *x.shape))
            source = address(x, hidden_size)
            threads = torch.get_num_threads()
            native.kernels.layers(self._avx2, plans, source, levels.data_ptr(), view.layout, x.shape[0], threads)
            return levels

        return run

    def arguments(self, layer: AttentionLayer) -> tuple[Any, ...]:
        """Returns the arguments of a layer's attention kernel that are the same for every packet."""
        if layer not in self._arguments:
            spec, norms, place = layer.spec, (layer.q_norm, layer.k_norm), self._places[layer.index]
            frequencies, rotary_scale = self._ropes[spec.rope]
            self._arguments[layer] = (
                self._avx2,
                *[*(plane[place].data_ptr() for plane in self._planes), 0][:2],
                *(address(norm.weight, spec.head_dim) if norm else 0 for norm in norms),
                0 if layer.sinks is None else address(layer.sinks, spec.heads),
                frequencies.data_ptr(),
                0 if layer.cache_scales is None else address(layer.cache_scales, 2),
                layer.q_norm.eps if layer.q_norm else 0.0,
                rotary_scale,
                spec.score_scale,
                spec.query_growth[0],
                self._storage,
                spec.heads,
                spec.kv_heads,
                spec.head_dim,
                spec.value_dim,
                len(frequencies),
                spec.window,
                spec.query_growth[1],
            )
        return self._arguments[layer]


class NativeView(View):
    def __init__(self, cache: NativeCache, packet: Packet) -> None:
        self._cache, self._packet = cache, packet
        start, (rows, tables, tails) = packet.data.ctypes.data, packet.starts
        tables = cache.kept_address if packet.uses_kept_tables else start + 4 * tables
        self.layout = start + 4 * rows, tables, start + 4 * tails

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        return self._attend(layer, qkv, self.layout)

    def attend_chosen(self, layer: AttentionLayer, qkv: Tensor, chosen: Chosen) -> Tensor:
        """To the kernels, each row sees nothing but a tail, which is its chosen slots."""
        rows, counts = self._packet.rows.copy(), chosen.counts.numpy()
        rows[:, HORIZON], rows[:, TAIL_LENGTH] = counts - 1, counts
        rows[:, TAIL_START] = np.arange(len(rows)) * chosen.slots.stride(0)
        return self._attend(layer, qkv, (rows.ctypes.data, 0, chosen.slots.data_ptr()))

    def _attend(self, layer: AttentionLayer, qkv: Tensor, layout: tuple[int, int, int]) -> Tensor:
        rows, fixed, (inputs, outputs) = self._packet.size, self._cache.arguments(layer), self._cache.widths
        y = qkv.new_empty((rows, outputs))
        native.kernels.attention(fixed, address(qkv, inputs), y.data_ptr(), layout, rows, torch.get_num_threads())
        return y
