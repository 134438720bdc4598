"""Records: the vectors that layers cache beside attention's keys and values, or in their place.

A record belongs to a *group* of `ratio` consecutive positions. The row at the group's last position *closes* it, and
writes the record to its own slot. So records follow trees, rollback and shared prefixes as keys and values do. To close
a group, a row *pools* the *raw* records of its positions, which are needed only within a window.

Each spare slot has an *entry* of its own. Home slots share one in runs of `stride`, of which only the last may close.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spd.stages.backends.interface import Backend, Cache, Chosen, Norm
from spd.stages.packet import Ints
from spd.stages.parts import RecordSpec
from spd.stages.rotary import ropes_on


@dataclass(frozen=True, eq=False)
class Records:
    """One layer's records of one kind."""

    spec: RecordSpec
    norm: Norm | None = None


class RecordView(ABC):
    """Some records as a packet's rows see them: those of the groups that are closed at each row's horizon.

    An input's rows may be slices of wider ones. A query is [rows, heads x width].
    """

    @abstractmethod
    def write(self, x: Tensor) -> None:
        """Stores the rows that close a group, after the records' norm and RoPE."""

    @abstractmethod
    def rotate(self, q: Tensor, norm: Norm | None = None, undo: bool = False) -> Tensor:
        """Applies a norm to each head, and then the records' RoPE at the row's own position, or its inverse."""

    @abstractmethod
    def recall(self, back: int) -> Tensor:
        """Returns the record that lies `back` positions before each row, or zeros. The ratio must be 1."""

    @abstractmethod
    def pool(self, spec: RecordSpec, bias: Tensor | None) -> Tensor:
        """Pools these records, which are `spec.raw`, into [rows, spec.width]. Only a closing row's result is defined.

        `bias` is added to the logits, by their place in the group.
        """

    @abstractmethod
    def choose(self, q: Tensor, weights: Tensor | None, context: int) -> Tensor:
        """Returns the numbers of each row's best groups, in ascending order: int32 [rows, top].

        A group's score is the sum over the heads of weight x ReLU(q . record), and the earlier one wins a tie. A row
        that sees fewer leaves the rest undefined. None sees past `context`.
        """

    @abstractmethod
    def slots_of(self, groups: Tensor) -> Chosen:
        """Lists the positions of the groups from `choose`, and then those of the group that is still open."""

    @abstractmethod
    def attend(self, q: Tensor, sinks: Tensor, pooled: "RecordView | None", groups: Tensor | None) -> Tensor:
        """Attends over the window of these records, and over the `groups` of `pooled`, or all that it has.

        Each record is both key and value, for every head.
        """


class RecordCache(Cache):
    def __init__(self, backend: Backend, layers: Sequence[Records], blocks: int, spare_blocks: int) -> None:
        self.backend, self._layers, self._most_blocks = backend, layers, blocks
        self.spares = (1 + spare_blocks) * backend.block_size  # the first home slot
        self.ropes = ropes_on(backend.device, (layer.spec for layer in layers))
        self.allocate()
        backend.caches.add(self)

    def allocate(self) -> None:
        backend, alike = self.backend, dict[tuple[int, int, bool], list[Records]]()
        limit = backend.window_block_limit if self.is_windowed else backend.block_limit
        homes = max(0, min(self._most_blocks, limit) * backend.block_size - self.spares)
        for layer in self._layers:
            alike.setdefault((layer.spec.width, layer.spec.stride, layer.spec.fp8), []).append(layer)
        self.stacks: list[tuple[int, Tensor]] = []  # each stride, with [layers, entries, width]
        self.entries: dict[Records, Tensor] = {}
        for (width, stride, fp8), layers in alike.items():
            # A multiple of 16 entries keeps every layer aligned.
            shape = len(layers), self.spares + -(-homes // stride // 16) * 16, width
            self.stacks.append((stride, backend.zeros(*shape, dtype=torch.uint8 if fp8 else backend.dtype)))
            self.entries |= zip(layers, self.stacks[-1][1], strict=True)

    def entry_of(self, slots: Ints, stride: int) -> Ints:
        beyond = (slots - self.spares).clip(0)
        return slots - beyond + beyond // stride
