"""How far each request's recurrent state has come on one stage, and so what a packet must replay."""

from typing import NamedTuple

from spd.stages.packet import POSITION, CacheSize, Packet
from spd.stages.spec import ModelSpec


def ring_size(spec: ModelSpec, lookahead: int) -> int:
    """Room for the positions that are not settled, and for those that the convolution sees before them."""
    return lookahead + spec.delta_kernel - 1


class Replay(NamedTuple):
    """One segment's work. The state covers `settled` positions before it, and `keep` after it."""

    first_row: int
    rows: int
    state: int
    position: int  # of the first row
    settled: int
    keep: int


class Progress:
    def __init__(self, size: CacheSize) -> None:
        self._settled, self._lookahead = [0] * size.states, size.lookahead

    def advance(self, packet: Packet) -> list[Replay]:
        replays = []
        for first, count, state, committed in packet.segments.tolist():
            start = int(packet.rows[first, POSITION])
            settled, end = self._settled[state] if start else 0, start + count
            assert committed >= end or end - settled <= self._lookahead, "drafts ran further ahead than the ring allows"
            self._settled[state] = min(committed, end)
            replays.append(Replay(first, count, state, start, settled, self._settled[state]))
        return replays
