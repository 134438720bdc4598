"""What the Triton kernels' caches share. They read the packet's array directly, so one graph serves every context."""

from abc import abstractmethod

import torch
import triton
from torch import Tensor

from spd.stages.backends.graphs import PacketBucket
from spd.stages.backends.interface import Backend, Bucket, Cache, View
from spd.stages.backends.transfers import uploaded
from spd.stages.backends.triton.kernels.card import Card, aligned, per_program
from spd.stages.backends.triton.kernels.writes import move_entries, rotations
from spd.stages.packet import CacheSize, Ints, Packet, PacketBuilder
from spd.stages.parts import Rope


def padded_size(size: int) -> int:
    """Returns the least size that a side of a product's tile can have."""
    return max(16, triton.next_power_of_2(size))


class PacketCache(Cache):
    views_move = True
    backend: Backend
    card: Card
    ropes: dict[Rope, tuple[Tensor, float]]
    spares = 0  # the first slot that may share its entry

    @abstractmethod
    def view_of(self, data: Tensor, rows: int) -> View:
        """`data` is the packet's array on the device. In a graph, `rows` includes the padding rows."""

    @abstractmethod
    def planes(self) -> list[tuple[int, Tensor]]:
        """Returns all that is cached: each stride, with [planes, entries, width]."""

    def keep_tables(self, entries: int) -> None:
        self.kept_on_device = self.backend.zeros(entries, dtype=torch.int32)

    def prepare(self, packet: Packet) -> None:
        self.move_as_listed(self._upload(packet))

    def view(self, packet: Packet) -> View:
        return self.view_of(self._upload(packet), packet.size)

    def move(self, moves: Ints) -> None:
        builder = PacketBuilder()
        for source, target in moves.tolist():
            builder.add_move(source, target)
        self.prepare(builder.build())

    def move_as_listed(self, data: Tensor) -> None:
        """Applies the moves and edits of a packet whose array is on the device."""
        for stride, stack in self.planes():
            count, entries, width = stack.shape
            arguments = stack, self.kept_on_device, data, entries, self.spares
            self.card.launch(move_entries, (count,), *arguments, stride, width, triton.next_power_of_2(width))

    def buckets(self, size: CacheSize) -> list[Bucket]:
        return PacketBucket.all(size, self.view_of)

    def cos_sin(self, data: Tensor, rows: int, rope: Rope, back: int = 0) -> Tensor | None:
        """Returns [rows, 2, pairs] for the position `back` before each row's, or None if nothing is rotated."""
        frequencies, scale = self.ropes[rope]
        if not (pairs := len(frequencies)):
            return None
        cos_sin, padded = data.new_empty(rows, 2, pairs, dtype=torch.float32), triton.next_power_of_2(pairs)
        each = per_program(padded, 128)
        arguments = data, frequencies, cos_sin, scale, back, pairs, padded, each
        self.card.launch(rotations, (triton.cdiv(rows, each),), *arguments)
        return cos_sin

    def _upload(self, packet: Packet) -> Tensor:
        return aligned(uploaded(torch.from_numpy(packet.data.copy()), self.backend.device))
