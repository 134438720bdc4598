"""Who sends what to whom. Both rank loops take it from here, so they cannot disagree.

Packets go on the message lane from the driver to stage 0, and on from stage to stage. Tensors only go
forward: hidden states to the next stage, and taps to the driver. With no cycle among the tensors, and
each rank's sends (or receives) for a tick in one group, no order of arrival can deadlock NCCL.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from spd.stages.packet import Packet
from spd.stages.partition import layer_ranges
from spd.stages.stage import output_levels

STOP = b""
_PACKET, _VALUE = b"pack", b"json"


def packet_message(packet: Packet) -> bytes:
    return _PACKET + packet.data.tobytes()


def value_message(value: Any) -> bytes:
    return _VALUE + json.dumps(value).encode()


def read_message(message: bytes) -> Any:
    """A Packet, or a value that the driver shares with every rank."""
    if message.startswith(_PACKET):
        return Packet(np.frombuffer(message, np.int32, offset=len(_PACKET)))
    return json.loads(message[len(_VALUE) :])


class Topology:
    def __init__(self, split: list[int], dedicated_head: bool, taps: Sequence[int]) -> None:
        self.layers = layer_ranges(split)
        self.stages = len(split)
        self.driver = self.stages - 1 + dedicated_head  # its rank. Stage s is on rank s.
        self.taps = taps
        self.first_tap = [sum(tap <= layers.start for tap in taps) for layers in self.layers]
        self.tap_count = [sum(layers.start < tap <= layers.stop for tap in taps) for layers in self.layers]
        # How many of its output levels each worker sends to the driver: its taps, or all from the last one.
        self.to_driver = self.tap_count[: self.driver]
        if self.driver:
            self.to_driver[-1] = len(output_levels(self.layers[self.driver - 1], taps))
