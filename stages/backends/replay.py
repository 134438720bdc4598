"""Tracks how many positions each request's recurrent state covers on a stage, and so which ones a packet replays."""

from typing import NamedTuple

from spd.stages.packet import POSITION, CacheSize, Packet
from spd.stages.spec import ModelSpec


def ring_size(spec: ModelSpec, lookahead: int) -> int:
    """Returns a ring's length: the unsettled positions, plus the earlier ones that the convolution reads."""
    return lookahead + spec.delta_kernel - 1


class Replay(NamedTuple):
    """The work for one segment. Its state covers `settled` positions before the segment runs, and `keep` afterwards."""

    first_row: int
    rows: int
    state: int
    position: int  # the position of the segment's first row
    settled: int
    keep: int


class SettledPositions:
    def __init__(self, size: CacheSize) -> None:
        self._settled, self._lookahead = [0] * size.states, size.lookahead

    def advance(self, packet: Packet) -> list[Replay]:
        replays = []
        for first, count, state, committed in packet.segments.tolist():
            start = int(packet.rows[first, POSITION])
            settled = self._settled[state] if start else 0  # position 0 starts a new sequence
            end = start + count
            assert committed >= end or end - settled <= self._lookahead, "drafts ran further ahead than the ring allows"
            self._settled[state] = min(committed, end)
            replays.append(Replay(first, count, state, start, settled, self._settled[state]))
        return replays
