"""Some consecutive layers of the target, with their caches."""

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
    """The levels that a stage returns: the taps inside it, and its end. Level j is after j layers."""
    return [layer + 1 for layer in layers if layer + 1 in taps or layer + 1 == layers.stop]


class ExtraRows(ABC):
    """Rows of a drafter's that join a packet in the MLPs, so that those weights are read once for both."""

    @abstractmethod
    def through_mlp(self, layers_left: int, mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Called for each layer, with the packet's rows. Returns mlp(x). The stage's last layer has 1 left."""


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
        """[rows, hidden], or nothing on the first stage -> [output levels, rows, hidden]"""
        self.skip(packet)
        arrays, self._extra = self._advance(packet), extra
        return self.runner(packet, arrays, hidden, eager=bool(extra or (self.recurrent and self.recurrent.needs_eager)))

    def skip(self, packet: Packet) -> None:
        """All that a packet still needs when its rows are known to be wrong."""
        if len(packet.moves):
            self.cache.move(packet.moves)

    def _advance(self, packet: Packet) -> dict[str, Ints]:
        """The arrays that `_compute` reads. Recurrent states count the packet as run from here on."""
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
