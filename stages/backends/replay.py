"""The host's record of a stage's recurrent caches: what each state covers, and so what a packet replays."""

from typing import NamedTuple

import numpy as np

from spd.stages.packet import POSITION, SLOT, TAIL_LENGTH, TAIL_START, CacheSize, Ints, Packet


class Replay(NamedTuple):
    """The work for a chain of rows. Its state covers `settled` positions before they run, and `keep` afterwards."""

    first_row: int
    rows: int
    state: int
    position: int  # the position of the first row
    settled: int
    keep: int


class Branches(NamedTuple):
    """A packet's rows in spare slots. Each replays its own path, once the chains have run and settled."""

    replays: list[Replay]  # one for each such row
    # [the packet's rows, lookahead]. Entry k is the spare slot of the row's k-th ancestor, from the row itself on, or 0
    # if that lies in the ring.
    paths: Ints


class SettledPositions:
    def __init__(self, size: CacheSize) -> None:
        self._settled, self._lookahead = [0] * (size.states + size.saved_states), size.lookahead
        self._back = np.arange(size.lookahead)

    def copy(self, source: int, target: int) -> None:
        self._settled[target] = self._settled[source]

    def advance(self, packet: Packet) -> tuple[list[Replay], Branches | None]:
        """Returns each segment's chain: its rows in home slots, which must come first, and may be none."""
        chains, branches = [], []
        positions, lengths = packet.rows[:, POSITION], packet.rows[:, TAIL_LENGTH] if len(packet.tails) else None
        for first, rows, state, committed in packet.segments.tolist():
            count = rows if lengths is None else rows - np.count_nonzero(lengths[first : first + rows])
            start = int(positions[first]) if count else committed
            # A count beyond `start` is the state's previous owner's. Either the sequence is new, or it was aborted and
            # this stage has skipped its earlier rows. Only then can a count also be further back than the ring reaches.
            settled = min(max(self._settled[state], start - self._lookahead), start)
            end = start + count
            assert committed >= end or end - settled <= self._lookahead, "drafts ran further ahead than the ring allows"
            self._settled[state] = keep = min(committed, end)
            chains.append(Replay(first, int(count), state, start, settled, keep))
            for row in range(first + count, first + rows):
                branches.append(Replay(row, 1, state, int(positions[row]), keep, keep))
        return chains, Branches(branches, self._paths(packet)) if branches else None

    def _paths(self, packet: Packet) -> Ints:
        starts, lengths, back = packet.rows[:, TAIL_START, None], packet.rows[:, TAIL_LENGTH, None], self._back
        return (packet.tails.take(starts + lengths - 1 - back, mode="clip") * (back < lengths)).astype(np.int64)


class SpareOwners:
    """A move names only two slots. This remembers the state and the position that each spare slot was written for."""

    def __init__(self, slots: int) -> None:
        self._owners = np.zeros((slots, 2), np.int64)

    def note(self, packet: Packet) -> None:
        """Call it for every packet, also one that is skipped, after its moves."""
        if len(packet.tails):
            segments, is_spare = packet.segments, packet.rows[:, TAIL_LENGTH] > 0
            slots = packet.rows[is_spare, SLOT]
            self._owners[slots, 0] = segments[:, 2].repeat(segments[:, 1])[is_spare]
            self._owners[slots, 1] = packet.rows[is_spare, POSITION]

    def moves(self, packet: Packet) -> Ints:
        """Returns [3, moves]: the spare slots, their states and their positions."""
        slots = packet.moves[:, 0]
        return np.vstack([slots, self._owners[slots].T])
