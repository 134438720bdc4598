"""A pipeline stage: consecutive layers of the target model, with their KV cache and recurrent states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from spd.stages.backends.graphs import Runner
from spd.stages.backends.interface import DenseLayer, Shapes, View
from spd.stages.layers.delta import DeltaNet
from spd.stages.layers.dense import Attention, Mlp
from spd.stages.layers.experts import Experts
from spd.stages.loading.loader import Target
from spd.stages.packet import TOKEN, CacheSize, Ints, Packet


def output_levels(layers: range, taps: Collection[int]) -> list[int]:
    """Returns the levels whose hidden states a stage outputs. Level j is the hidden state after j layers.

    They are the `taps` (the levels that a drafter reads) that this stage computes, and the stage's last level.
    """
    return [layer + 1 for layer in layers if layer + 1 in taps or layer + 1 == layers.stop]


class ExtraRows(ABC):
    """A drafter's rows that go through each MLP together with a packet's, so the weights are read once for both."""

    @abstractmethod
    def through_mlp(self, layers_left: int, mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Returns mlp(x) for the packet's rows x, and may run the extra rows in the same call.

        It is called once per layer. `layers_left` counts the current layer, so it is 1 at the stage's last layer.
        """


class Stage:
    def __init__(self, target: Target, layers: range, taps: Collection[int], size: CacheSize) -> None:
        spec = target.spec
        self._embedding = target.embedding if layers.start == 0 else None
        self._layers: list[tuple[Attention | DeltaNet, Mlp | Experts, bool]] = []
        attending = [index for index in layers if index not in spec.delta_layers]
        recurrent = [index for index in layers if index in spec.delta_layers]
        self.recurrent = target.backend.recurrent_cache(spec, len(recurrent), size) if recurrent else None
        levels = output_levels(layers, taps)
        for index in layers:
            load = target.under(f"layers.{index}")
            mixer: Attention | DeltaNet
            if self.recurrent and index in recurrent:
                mixer = DeltaNet(load, self.recurrent, recurrent.index(index))
            else:
                mixer = Attention(load, attending.index(index), spec.window_of(index))
            mlp = Experts(load) if index in spec.expert_layers else Mlp.of_layer(load)
            target.weights.require_all_read(load.prefix)
            self._layers.append((mixer, mlp, index + 1 in levels))

        self.cache = target.backend.cache(spec, len(attending), size.blocks)
        self.mlps = [mlp for _, mlp, _ in self._layers]
        dense = [
            DenseLayer(mixer.qkv, mixer.layer, mixer.output, mlp.gate_up, mlp.down, is_output)
            for mixer, mlp, is_output in self._layers
            if isinstance(mixer, Attention) and mixer.gate is None and isinstance(mlp, Mlp)
        ]
        self._fused = self.cache.fuse(dense) if len(dense) == len(layers) else None
        self._extra: ExtraRows | None = None
        limits = [mlp.routed.most_graph_rows for mlp in self.mlps if isinstance(mlp, Experts)]
        self.runner = Runner(
            target.backend,
            self.cache,
            size,
            self._compute,
            self._shapes,
            hidden_size=0 if self._embedding else spec.hidden_size,
            most_graph_rows=min(limits, default=None),
            arrays_of=self._advance,
        )

    def __call__(self, packet: Packet, hidden: Tensor | None, extra: ExtraRows | None = None) -> Tensor:
        """Runs a packet: `hidden` [rows, hidden] -> [output levels, rows, hidden]. The first stage takes None."""
        self.skip(packet)
        arrays = self._advance(packet)
        self._extra = extra
        eager = bool(extra or (self.recurrent and self.recurrent.needs_eager))
        return self.runner(packet, arrays, hidden, eager=eager)

    def skip(self, packet: Packet) -> None:
        """Applies a packet's KV cache moves without running its rows. A packet of rejected drafts needs only this."""
        if len(packet.moves):
            self.cache.move(packet.moves)

    def _advance(self, packet: Packet) -> dict[str, Ints]:
        """Returns the arrays that `_compute` reads, and marks the packet as run in the recurrent cache."""
        arrays: dict[str, Ints] = {"tokens": packet.rows[:, TOKEN]} if self._embedding else {}
        return arrays | self.recurrent.advance(packet) if self.recurrent else arrays

    def _shapes(self, rows: int) -> Shapes:
        return {"tokens": (rows,)} | (self.recurrent.shapes(rows) if self.recurrent else {})

    def _compute(self, view: View, inputs: dict[str, Tensor]) -> Tensor:
        x = self._embedding.rows(inputs["tokens"]) if self._embedding else inputs["hidden"]
        extra = self._extra
        if self._fused and not extra:
            return self._fused(view, x)
        outputs = []
        for index, (mixer, mlp, is_output) in enumerate(self._layers):
            x = mixer(x, view) if isinstance(mixer, Attention) else mixer(x, inputs)
            x = extra.through_mlp(len(self._layers) - index, mlp, x) if extra else mlp(x)
            if is_output:
                outputs.append(x)
        return torch.stack(outputs)
