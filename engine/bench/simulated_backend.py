"""A device that computes nothing, for benchmarks of the host's work. The host does all that it would do for Triton."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from spd.stages.backends.graphs import PacketBucket
from spd.stages.backends.interface import (
    AttentionLayer,
    Backend,
    Bucket,
    Cache,
    Chosen,
    DeltaLayer,
    ExpertWeights,
    Linear,
    Norm,
    RecurrentCache,
    RoutedExperts,
    View,
)
from spd.stages.backends.records import Records, RecordView
from spd.stages.backends.replay import SettledPositions
from spd.stages.backends.sampler import SamplerKernels, Settings
from spd.stages.mixers import DeltaSpec
from spd.stages.packet import CacheSize, Ints, Packet
from spd.stages.parts import RecordSpec
from spd.stages.spec import Gate, ModelSpec
from spd.stages.weights.packed import Packing, Weight


class SimulatedBackend(Backend):
    name = "a simulated device"
    device = torch.device("cpu")
    dtype = activation_dtype = torch.float32

    def __init__(self, block_size: int) -> None:
        super().__init__()
        self.block_size = block_size
        self.recorder = self._record
        self.on_launch: Callable[[], None] = lambda: None  # called in place of each graph

    def linear(
        self,
        pieces: Iterable[Weight],
        outputs: int,
        inputs: int,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gate: Gate = Gate.NONE,
        packing: Packing | None = None,
        all_outputs: int = 0,
    ) -> Linear:
        _discard(pieces)
        return Weightless(outputs // 2 if gate else outputs, inputs)

    def cache(self, layers: Sequence[AttentionLayer], blocks: int) -> Cache:
        return NoCache(layers[0].spec.heads * layers[0].spec.value_dim)

    def records(self, layers: Sequence[Records], blocks: int, spare_blocks: int, kin: Sequence[Records] = ()) -> Cache:
        return NoCache(0)

    def experts(
        self, spec: ModelSpec, weights: Sequence[ExpertWeights], score_bias: Tensor | None = None
    ) -> RoutedExperts:
        _discard(piece for expert in weights for matrix in [*expert.gate_up, expert.down] for piece in matrix.pieces())
        return NoExperts()

    def recurrent_cache(self, spec: DeltaSpec, layers: int, size: CacheSize) -> RecurrentCache:
        return NoStates(spec.value_heads * spec.value_dim, SettledPositions(size))

    @cached_property
    def sampler(self) -> SamplerKernels:
        return NoSampler()

    def _record(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        output = function()

        def replay() -> Tensor:
            self.on_launch()
            return output

        return replay


def _discard(pieces: Iterable[Weight]) -> None:
    """Takes the pieces, because a loader refuses a checkpoint with tensors that nothing has read."""
    for _ in pieces:
        pass


@dataclass
class Weightless(Linear):
    outputs: int
    inputs: int

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return torch.zeros(1, self.outputs).expand(len(x), -1)

    def rows(self, indices: Tensor) -> Tensor:
        return torch.zeros(*indices.shape, self.inputs)


@dataclass
class NoRecords(RecordView):
    width: int

    def write(self, x: Tensor) -> None:
        pass

    def rotate(self, q: Tensor, norm: Norm | None = None, undo: bool = False) -> Tensor:
        return q

    def recall(self, back: int) -> Tensor:
        return torch.zeros(1, self.width)

    def pool(self, spec: RecordSpec, bias: Tensor | None) -> Tensor:
        return torch.zeros(1, spec.width)

    def choose(self, q: Tensor, weights: Tensor | None, context: int) -> Tensor:
        return q

    def slots_of(self, groups: Tensor) -> Chosen:
        return Chosen(groups, groups)

    def attend(self, q: Tensor, sinks: Tensor, pooled: RecordView | None, groups: Tensor | None) -> Tensor:
        return q


@dataclass
class NoView(View):
    width: int

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        return qkv[:, : self.width]

    def attend_chosen(self, layer: AttentionLayer, qkv: Tensor, chosen: Chosen) -> Tensor:
        return self.attend(layer, qkv)

    def of(self, records: Records) -> RecordView:
        return NoRecords(records.spec.width)

    def move(self) -> None:
        pass


class NoCache(Cache):
    views_move = True

    def __init__(self, width: int) -> None:
        self._view = NoView(width)

    def view(self, packet: Packet) -> View:
        return self._view

    def move(self, moves: Ints) -> None:
        pass

    def prepare(self, packet: Packet) -> None:
        torch.tensor(packet.data)  # stands in for the upload

    def buckets(self, size: CacheSize) -> list[Bucket]:
        return PacketBucket.all(size, lambda *_: self._view)


class NoExperts(RoutedExperts):
    def __call__(self, x: Tensor, router_logits: Tensor, given: Tensor | None = None) -> Tensor:
        return x


@dataclass
class NoStates(RecurrentCache):
    def allocate(self, is_asleep: bool = False) -> None:
        pass

    width: int
    positions: SettledPositions

    def advance(self, packet: Packet) -> dict[str, Ints]:
        self.positions.advance(packet)
        return {}

    def copy(self, source: int, target: int) -> None:
        self.positions.copy(source, target)

    def move(self, moves: Ints) -> None:
        pass

    def mix(self, layer: DeltaLayer, projected: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        return projected[:, : self.width]


class NoSampler(SamplerKernels):
    def penalise(self, logits: Tensor, edits: Tensor) -> Tensor:
        return logits

    def filtered(self, logits: Tensor, settings: Settings) -> Tensor:
        return logits

    def perturbed(self, scores: Tensor, settings: Settings, tokens: Tensor) -> Tensor:
        return scores

    def choose(self, logits: Tensor, settings: Settings) -> Tensor:
        return self.greedy(logits)

    def greedy(self, logits: Tensor) -> Tensor:
        return torch.zeros(len(logits), dtype=torch.int64)

    def likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return torch.zeros(len(logits), count, dtype=torch.int64), logits[:, :1]
