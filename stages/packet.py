"""The unit of work of a stage: a few rows, and where their cache entries lie.

A row is one token of one request. It attends to every position up to its *horizon*, which is its own
position unless it belongs to a block that looks both ways. The last few may lie in spare slots (its
*tail*), and the rest in their *home* slots, which the request's block table gives. A segment is the
rows of one request. Block 0 and state 0 belong to nobody, so padding can write there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]

HEADER = 5  # words: the numbers of rows, segments and moves, and where the tables and the tails begin
# Columns of Packet.rows, as `Row` in backends/native/interface.h reads them.
COLUMNS = 7
TOKEN, POSITION, SLOT, TABLE_START, TAIL_START, TAIL_LENGTH, HORIZON = range(COLUMNS)


@dataclass(frozen=True)
class CacheSize:
    """The same on every rank, so that a slot means the same everywhere."""

    blocks: int
    states: int  # requests that may hold recurrent state
    lookahead: int  # most positions that a request can have sent beyond the last ones it committed
    context: int
    graph_rows: int  # of a full batch that is decoding: the most that a graph needs to hold
    spare_blocks: int  # they follow block 0, and hold the tails
    max_rows: int = 1  # of any packet

    def tokens(self, block_size: int) -> int:
        """That requests can have, together."""
        return (self.blocks - 1 - self.spare_blocks) * block_size

    def spare_slots(self, block_size: int) -> range:
        return range(block_size, (1 + self.spare_blocks) * block_size)


class Packet:
    """Views into one int32 array, which is also what travels between ranks."""

    def __init__(self, data: Ints) -> None:
        self.data = data
        rows, segments, moves, tables, tails = data[:HEADER].tolist()
        self.size: int = rows
        self.starts: tuple[int, int, int] = HEADER, tables, tails  # of `rows`, `tables` and `tails` in `data`
        self.rows = data[HEADER : HEADER + COLUMNS * rows].reshape(rows, COLUMNS)
        moves_start = HEADER + COLUMNS * rows + 4 * segments
        # (first row, rows, state, committed): the first `committed` positions will not be taken back.
        self.segments = data[HEADER + COLUMNS * rows : moves_start].reshape(segments, 4)
        # (from slot, to slot): entries that are copied home before the rows run.
        self.moves = data[moves_start:tables].reshape(moves, 2)
        self.tables = data[tables:tails]
        self.tails = data[tails:]


class PacketBuilder:
    def __init__(self) -> None:
        self.size = 0
        self._rows: list[int] = []
        self._segments: list[int] = []
        self._moves: list[int] = []
        self._tables: list[int] = []
        self._tails: list[int] = []
        self._table_start = 0

    def begin_segment(self, table: Sequence[int], state: int, committed: int) -> None:
        self._table_start = len(self._tables)
        self._tables += table
        self._segments += (self.size, 0, state, committed)

    def add_row(self, token: int, position: int, slot: int, tail: Sequence[int] = (), ahead: int = 0) -> None:
        self._rows += (token, position, slot, self._table_start, len(self._tails), len(tail), position + ahead)
        self._tails += tail
        self._segments[-3] += 1
        self.size += 1

    def add_block(self, tokens: Sequence[int], position: int, slots: Sequence[int]) -> None:
        """Rows in spare slots, from `position` on, that all see each other."""
        for index, (token, slot) in enumerate(zip(tokens, slots, strict=True)):
            self.add_row(token, position + index, slot, slots, len(slots) - 1 - index)

    def add_move(self, source: int, target: int) -> None:
        self._moves += (source, target)

    def build(self) -> Packet:
        tables = HEADER + len(self._rows) + len(self._segments) + len(self._moves)
        header = [self.size, len(self._segments) // 4, len(self._moves) // 2, tables, tables + len(self._tables)]
        parts = header + self._rows + self._segments + self._moves + self._tables + self._tails
        return Packet(np.array(parts, dtype=np.int32))


def largest_packets(size: CacheSize, block_size: int, most_rows: int) -> list[Packet]:
    """The packets that need the most memory: one long prefill chunk, and a full batch of up to `most_rows`.

    They address only block 0 and state 0. Their positions start at 0, so that a recurrent layer has nothing
    to replay, but their horizons lie as far out as the context and the cache allow.
    """

    def packet(lengths: list[int], tail: list[int]) -> Packet:
        builder, context = PacketBuilder(), min(size.context, size.blocks * block_size // len(lengths))
        for length in lengths:
            ahead = max(0, context - length)
            builder.begin_segment([0] * ceil((ahead + length) / block_size), 0, length)
            for position in range(length):
                builder.add_row(0, position, 0, tail if position else (), ahead)
        return builder.build()

    # A drafter that has more rows than a packet also has more for each request.
    longest = min(size.lookahead * ceil(most_rows / size.max_rows), most_rows)
    others = min(size.states - 2, most_rows - longest)
    batch = [longest] + [min(longest, (most_rows - longest) // max(1, others))] * others
    return [packet([size.max_rows], []), packet(batch, [0] * bool(size.spare_blocks))]
