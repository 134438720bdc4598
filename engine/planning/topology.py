"""Defines what each rank sends, and to which rank. The driver and the workers both use it, so they cannot disagree.

Packets travel as host messages from the driver to stage 0, and then from stage to stage. Tensors only travel
forward: hidden states go to the next stage, and taps (the hidden states that the drafter reads) go to the driver.
NCCL cannot deadlock in any order of arrival, because the tensor transfers form no cycle and each rank issues a
tick's sends (or receives) as one group, with one transfer for each peer.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from spd.stages.execution.stage import output_levels
from spd.stages.packet import Packet
from spd.stages.partition import layer_ranges

STOP = b""
_PACKET, _VALUE, _CALL = b"pack", b"json", b"call"


class Call(NamedTuple):
    """A method of every rank's `Keeper`. Each worker sends the driver its outcome."""

    name: str
    argument: Any
    in_turn: bool  # whether a worker passes it on only once it is done


def packet_message(packet: Packet) -> bytes:
    return _PACKET + packet.raw


def value_message(value: Any) -> bytes:
    return _VALUE + json.dumps(value).encode()


def call_message(call: Call) -> bytes:
    return _CALL + json.dumps(call).encode()


def is_call(message: bytes) -> bool:
    return message.startswith(_CALL)


def read_message(message: bytes) -> Any:
    """Decodes a message into a Packet, a Call or a JSON value, such as one that the driver shares with every rank."""
    if message.startswith(_PACKET):
        return Packet(message[len(_PACKET) :])
    value = json.loads(message[len(_VALUE) :])
    return Call(*value) if is_call(message) else value


class Coordinate(NamedTuple):
    """A rank's place in the pipeline."""

    stage: int  # A dedicated head comes after the last stage.
    shard: int = 0  # Which of the stage's ranks it is. So far a stage has only one.


class Topology:
    def __init__(self, split: list[int], dedicated_head: bool, taps: Sequence[int]) -> None:
        self.layers, self.stages = layer_ranges(split), len(split)
        self.coordinates = [Coordinate(stage) for stage in range(self.stages + dedicated_head)]  # by rank
        self.entry, self.driver = self.rank_at(Coordinate(0)), len(self.coordinates) - 1  # Packets go to `entry` first.
        # For each stage: the index in `taps` of the first tap that it produces, and how many it produces.
        self.first_tap = [sum(tap <= layers.start for tap in taps) for layers in self.layers]
        self.tap_count = [sum(layers.start < tap <= layers.stop for tap in taps) for layers in self.layers]
        # How many output levels each worker's stage sends to the driver. It sends only its taps, except that the last
        # one sends every level, because the driver continues from its final hidden states.
        self.to_driver = self.tap_count[: self.coordinates[self.driver].stage]
        if self.to_driver:
            self.to_driver[-1] = len(output_levels(self.layers[len(self.to_driver) - 1], taps))

    def rank_at(self, coordinate: Coordinate) -> int:
        return self.coordinates.index(coordinate)

    def worker_beside(self, coordinate: Coordinate, step: int) -> int | None:
        """Returns the rank with the same shard `step` stages on, or None if no worker is there."""
        stage = coordinate.stage + step
        return self.rank_at(coordinate._replace(stage=stage)) if 0 <= stage < len(self.to_driver) else None

    @property
    def edges(self) -> list[tuple[int, int]]:
        """Each (source, target) of ranks between which tensors may travel, in one order for all ranks."""
        workers = enumerate(self.coordinates[: self.driver])
        return [(rank, peer) for rank, at in workers for peer in (self.worker_beside(at, 1), self.driver) if peer]
