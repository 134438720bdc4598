"""Defines what each rank sends, and to which rank. The driver and the workers both use it, so they cannot disagree.

Packets travel as host messages from the driver to stage 0, and then from stage to stage. Tensors only travel
forward: hidden states go to the next stage, and taps (the hidden states that the drafter reads) go to the driver.
NCCL cannot deadlock in any order of arrival, because the tensor transfers form no cycle and each rank issues a
tick's sends (or receives) as one group, with one transfer for each peer.

Under tensor parallelism, each shard passes packets and hidden states to the same shard of the next stage, and the last
one sends the taps. The other shards of the driver's stage are its *followers*: it tells them which packet to run or to
skip, and for which rows it needs their part of the logits. A rank receives, then runs its stage with the collectives,
and then sends. So it never waits on two communicators at once, and a stage's shards all keep one order.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from spd.stages.execution.stage import output_levels
from spd.stages.packet import Packet
from spd.stages.partition import layer_ranges

STOP = b""
_PACKET, _VALUE, _CALL, _STALE, _ROWS = b"pack", b"json", b"call", b"skip", b"rows"


class Call(NamedTuple):
    """A method of every rank's `Keeper`. Each worker sends the driver its outcome."""

    name: str
    argument: Any
    in_turn: bool  # whether a worker passes it on only once it is done


class Stale(NamedTuple):
    packet: Packet


class Rows(NamedTuple):
    """Those of the last packet that need logits."""

    indices: list[int]


def packet_message(packet: Packet, is_stale: bool = False) -> bytes:
    return (_STALE if is_stale else _PACKET) + packet.raw


def rows_message(rows: list[int]) -> bytes:
    return _ROWS + json.dumps(rows).encode()


def value_message(value: Any) -> bytes:
    return _VALUE + json.dumps(value).encode()


def call_message(call: Call) -> bytes:
    return _CALL + json.dumps(call).encode()


def is_call(message: bytes) -> bool:
    return message.startswith(_CALL)


def read_message(message: bytes) -> Any:
    """Decodes a message into a Packet, one of the classes here, or a JSON value that the driver shares."""
    if message.startswith(_PACKET):
        return Packet(message[len(_PACKET) :])
    if message.startswith(_STALE):
        return Stale(Packet(message[len(_STALE) :]))
    value = json.loads(message[len(_VALUE) :])
    return Call(*value) if is_call(message) else Rows(value) if message.startswith(_ROWS) else value


class Coordinate(NamedTuple):
    """A rank's place in the pipeline."""

    stage: int  # A dedicated head comes after the last stage.
    shard: int  # Which of the stage's ranks it is.


class Topology:
    def __init__(self, split: list[int], dedicated_head: bool, taps: Sequence[int], shards: int = 1) -> None:
        self.layers, self.stages, self.lead = layer_ranges(split), len(split), shards - 1
        self.groups = [range(i * shards, (i + 1) * shards) for i in range(self.stages)]  # each stage's ranks
        self.coordinates = [Coordinate(*divmod(rank, shards)) for rank in range(self.stages * shards)]  # by rank
        self.coordinates += [Coordinate(self.stages, self.lead)] * dedicated_head
        self.driver = len(self.coordinates) - 1
        self.followers = range(0) if dedicated_head else self.groups[-1][:-1]
        self.entries = range(0) if self.driver in self.groups[0] else self.groups[0]  # Packets go to these first.
        # For each stage: the index in `taps` of the first tap that it produces, and how many it produces.
        self.first_tap = [sum(tap <= layers.start for tap in taps) for layers in self.layers]
        self.tap_count = [sum(layers.start < tap <= layers.stop for tap in taps) for layers in self.layers]
        # How many output levels each worker's stage sends to the driver. It sends only its taps, except that the last
        # one sends every level, because the driver continues from its final hidden states.
        self.to_driver = self.tap_count[: self.coordinates[self.driver].stage]
        if self.to_driver:
            self.to_driver[-1] = len(output_levels(self.layers[len(self.to_driver) - 1], taps))

    def worker_beside(self, coordinate: Coordinate, step: int) -> int | None:
        """Returns the rank with the same shard `step` stages on, or None if no worker is there."""
        stage = coordinate.stage + step
        rank = self.groups[stage][coordinate.shard] if 0 <= stage < self.stages else None
        return None if rank == self.driver else rank

    @property
    def edges(self) -> list[tuple[int, int]]:
        """Each (source, target) of ranks between which hidden states may travel, in one order for all ranks."""
        onward = [(rank, self.worker_beside(at, 1)) for rank, at in enumerate(self.coordinates)]
        return [(rank, peer) for rank, peer in onward if peer] + [
            (x[-1], self.driver) for x in self.groups if self.driver not in x
        ]
