"""A packet is a stage's unit of work: a batch of rows, and the KV cache slots that they write and read.

A *row* is one token of one request, and a *segment* is all of one request's rows in the packet. A row attends to every
position up to its *horizon*. That is its own position, unless the row belongs to a block of tokens with bidirectional
attention.

A position's *home* slot is the one that the request's block table gives. Drafts that cannot use it, such as siblings in
a tree, are stored in *spare* slots. A row's *tail* lists the slots of the last few positions that it attends to; all
earlier positions are read from their home slots.

KV cache block 0 and recurrent state 0 belong to no request, so padding rows can write there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]

# The header is five int32 words: the numbers of rows, segments and moves, then the offsets of the block tables and of
# the tails.
HEADER = 5
# The columns of Packet.rows. `Row` in stages/backends/native/interface.h must list them in the same order.
COLUMNS = 7
TOKEN, POSITION, SLOT, TABLE_START, TAIL_START, TAIL_LENGTH, HORIZON = range(COLUMNS)


@dataclass(frozen=True)
class CacheSize:
    """The sizes of the caches and packets. They are equal on every rank, so a slot number is valid on all stages."""

    blocks: int
    states: int  # the number of recurrent states: one for each running request, plus state 0
    lookahead: int  # the most positions that a request can have sent beyond its last committed one
    context: int
    graph_rows: int  # the rows of a full decode batch, which sets the size of the largest decode graph
    spare_blocks: int  # the number of blocks, right after block 0, that provide the spare slots
    max_rows: int = 1  # the most rows that the scheduler puts in a packet

    def tokens(self, block_size: int) -> int:
        """Returns how many tokens all requests together can cache, which leaves out block 0 and the spare blocks."""
        return (self.blocks - 1 - self.spare_blocks) * block_size

    def spare_slots(self, block_size: int) -> range:
        return range(block_size, (1 + self.spare_blocks) * block_size)


class Packet:
    """A packet's fields, as views into one int32 array. That array is also what is sent between ranks."""

    def __init__(self, data: Ints) -> None:
        self.data = data
        rows, segments, moves, tables, tails = data[:HEADER].tolist()
        self.size: int = rows
        # the offsets of `rows`, `tables` and `tails` in `data`
        self.starts: tuple[int, int, int] = HEADER, tables, tails
        self.rows = data[HEADER : HEADER + COLUMNS * rows].reshape(rows, COLUMNS)
        moves_start = HEADER + COLUMNS * rows + 4 * segments
        # Each segment is (first row, number of rows, recurrent state, committed). The request's first `committed`
        # positions will never be rolled back.
        self.segments = data[HEADER + COLUMNS * rows : moves_start].reshape(segments, 4)
        # Each move is (source slot, target slot). It copies a KV cache entry to its home slot before the rows run.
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
        """Adds rows at consecutive positions from `position`, stored in spare `slots`, that all see each other."""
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
    """Returns the packets that need the most memory: a long prefill chunk, and a full batch of up to `most_rows` rows.

    They address only block 0 and state 0. Their positions start at 0, so that a recurrent layer has nothing to replay,
    but their horizons lie as far out as the context and the cache allow.
    """

    def packet(lengths: list[int], tail: list[int]) -> Packet:
        builder = PacketBuilder()
        context = min(size.context, size.blocks * block_size // len(lengths))
        for length in lengths:
            ahead = max(0, context - length)
            builder.begin_segment([0] * ceil((ahead + length) / block_size), 0, length)
            for position in range(length):
                builder.add_row(0, position, 0, tail if position else (), ahead)
        return builder.build()

    # If a drafter runs more rows than the scheduler's `max_rows`, its rows per request grow by the same factor.
    longest = min(size.lookahead * ceil(most_rows / size.max_rows), most_rows)
    others = min(size.states - 2, most_rows - longest)
    batch = [longest] + [min(longest, (most_rows - longest) // max(1, others))] * others
    batch_tail = [0] if size.spare_blocks else []
    return [packet([size.max_rows], []), packet(batch, batch_tail)]
