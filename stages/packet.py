"""A packet is a stage's unit of work: a batch of rows, and the KV cache slots that they write and read.

A *row* is one token of one request, and a *segment* is all of one request's rows in the packet. A row attends to every
position up to its *horizon*. That is its own position, unless the row belongs to a block of tokens with bidirectional
attention.

A position's *home* slot is the one that the request's block table gives. Drafts that cannot use it, such as siblings in
a tree, are stored in *spare* slots. A row's *tail* lists the slots of the last few positions that it attends to; all
earlier positions are read from their home slots.

A packet either holds its segments' whole block tables, or uses those that the stage *keeps*. It then holds only
*edits*: the entries that the stage does not have yet. So the scheduler's packets do not grow with their contexts.

KV cache block 0 and recurrent state 0 belong to no request, so padding rows can write there.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import ceil
from struct import Struct, pack

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]

# The header is seven int32 words: the numbers of rows, segments and moves, the offsets of the block tables and of the
# tails, the number of edits, and whether the packet uses kept tables.
HEADER = 7
_HEADER = Struct(f"{HEADER}i")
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
    shares_prefixes: bool = False
    kept_blocks: int = 0  # Once this many blocks wait to be shared, they are evicted before new memory is touched.
    saved_states: int = 0  # the copies of recurrent states at the ends of prefixes; their numbers follow the states'
    window: int = 0
    # The blocks of the sliding-window layers' own cache, which begins like the main one. With 0, they use the main one.
    window_blocks: int = 0
    # The slots below this one, from the first spare one on, may hold a tree's rows. Only recurrent layers need to know.
    branch_slots: int = 0

    def tokens(self, block_size: int) -> int:
        """Returns how many tokens all requests together can cache, which leaves out block 0 and the spare blocks."""
        return (self.blocks - 1 - self.spare_blocks) * block_size

    def table_length(self, block_size: int) -> int:
        """Returns the most entries that a block table has."""
        return ceil(self.context / block_size)

    def window_span(self, block_size: int, rows: int = 0) -> int:
        """Returns the most blocks that a sequence's window reaches while it sends up to `rows` rows, or `max_rows`."""
        return ceil(self.window / block_size) + ceil(max(rows or self.max_rows, self.lookahead) / block_size) + 1

    def spare_slots(self, block_size: int) -> range:
        return range(block_size, (1 + self.spare_blocks) * block_size)


def as_array(values: Sequence[int]) -> Ints:
    """Returns a read-only int64 array. For a list, this is faster than `np.array`."""
    return np.frombuffer(pack(f"{len(values)}q", *values), np.int64)


class Packet:
    """A packet's fields, as views into one int32 array. Its bytes are what is sent between ranks.

    The views are made on first use, since a graph on the Triton kernels needs none of them.
    """

    def __init__(self, raw: bytes | bytearray) -> None:
        self.raw = raw
        self.data: Ints = np.frombuffer(raw, np.int32)
        (
            self.size, segments, self.move_count, self._tables_start, self._tails_start, self.edit_count,
            self.uses_kept_tables,
        ) = _HEADER.unpack_from(raw)  # fmt: skip
        self._segments_end = HEADER + COLUMNS * self.size + 4 * segments
        self.has_upkeep = self._segments_end + 2 * self.move_count < self._tables_start

    @property
    def starts(self) -> tuple[int, int, int]:
        """The offsets of `rows`, `tables` and `tails` in `data`."""
        return HEADER, self._tables_start, self._tails_start

    @property
    def tokens(self) -> Ints:
        return self.data[HEADER + TOKEN : HEADER + COLUMNS * self.size : COLUMNS]

    @cached_property
    def rows(self) -> Ints:
        return self.data[HEADER : HEADER + COLUMNS * self.size].reshape(self.size, COLUMNS)

    @property
    def segments(self) -> Ints:
        """Each segment is (first row, number of rows, recurrent state, committed).

        The request's first `committed` positions will never be rolled back.
        """
        return self.data[HEADER + COLUMNS * self.size : self._segments_end].reshape(-1, 4)

    @property
    def upkeep(self) -> tuple[Ints, Ints]:
        """If it `has_upkeep`: (source, target) of recurrent states to copy in order, and new (block, window block)."""
        copies = self.data[self._segments_end]
        pairs = self.data[self._segments_end + 1 : self._tables_start - 2 * self.move_count].reshape(-1, 2)
        return pairs[:copies], pairs[copies:]

    @property
    def moves(self) -> Ints:
        """Each move is (source slot, target slot). It copies a KV cache entry to its home slot before the rows run."""
        return self.data[self._tables_start - 2 * self.move_count : self._tables_start].reshape(-1, 2)

    @property
    def tables(self) -> Ints:
        """The segments' block tables, one after another. With kept tables, it is each edit's block instead."""
        return self.data[self._tables_start : self._tails_start - self.edit_count]

    @property
    def edited(self) -> Ints:
        """Each edit's index in the kept tables."""
        return self.data[self._tails_start - self.edit_count : self._tails_start]

    @property
    def tails(self) -> Ints:
        return self.data[self._tails_start :]

    def slots_at(self, rows: Ints, positions: Ints, kept: Ints, block_size: int) -> Ints:
        """Returns the slots in which some of its `rows` see `positions`, [rows, count]. Past a horizon, any slot.

        `kept` is the stage's kept tables.
        """
        tables, (blocks, offsets) = kept if self.uses_kept_tables else self.tables, np.divmod(positions, block_size)
        slots = tables.take(rows[:, TABLE_START, None] + blocks, mode="clip") * block_size + offsets
        if not len(self.tails):
            return slots
        steps = positions - (rows[:, HORIZON] + 1 - rows[:, TAIL_LENGTH])[:, None]
        return np.where(steps < 0, slots, self.tails.take(rows[:, TAIL_START, None] + steps, mode="clip"))


class SentTables:
    """The sender's record of the tables that a stage keeps, which lie in the order of their sequences' states.

    A table may only grow, and a new sequence must bring a new one. Every packet that is built with this record must
    reach the stage, in order, if only to be skipped.
    """

    def __init__(self, size: CacheSize, block_size: int) -> None:
        length = size.table_length(block_size)
        # For each state: the table, how many of its entries were sent, and where the stage keeps it.
        self.of: list[tuple[Sequence[int], int, int]] = [((), 0, state * length) for state in range(size.states)]


class PacketBuilder:
    state_copies: Sequence[tuple[int, int]] = ()
    window_blocks: Sequence[tuple[int, int]] = ()

    def __init__(self, sent: SentTables | None = None) -> None:
        """With `sent`, the packet uses kept tables."""
        self.size, self._sent = 0, sent
        self._edited: list[int] = []
        self._rows: list[int] = []
        self._segments: list[int] = []
        self._moves: list[int] = []
        self._tables = array("i")  # A table that is such an array too is copied without a loop.
        self._tails: list[int] = []
        self._table_start = 0

    def begin_segment(self, table: Sequence[int], state: int, committed: int, needed: int = 0) -> None:
        """If only the first `needed` entries of a kept table are read, the others are left for a later packet."""
        if self._sent:
            last_table, known, self._table_start = self._sent.of[state]
            if last_table is not table or known < len(table):
                start, known, needed = self._table_start, known if last_table is table else 0, needed or len(table)
                self._tables.extend(table[known:needed])
                self._edited += range(start + known, start + needed)
                self._sent.of[state] = table, needed, start
        else:
            self._table_start = len(self._tables)
            self._tables.extend(table)
        self._segments += (self.size, 0, state, committed)

    def add_row(self, token: int, position: int, slot: int, tail: Sequence[int] = (), ahead: int = 0) -> None:
        self._rows += (token, position, slot, self._table_start, len(self._tails), len(tail), position + ahead)
        if tail:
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
        words = self._rows + self._segments
        if self.state_copies or self.window_blocks:
            words += len(self.state_copies), *chain(*self.state_copies, *self.window_blocks)
        words += self._moves
        edits, tables = len(self._edited), HEADER + len(words)
        segments, moves, tails = len(self._segments) // 4, len(self._moves) // 2, tables + len(self._tables) + edits
        raw = pack(f"{tables}i", self.size, segments, moves, tables, tails, edits, self._sent is not None, *words)
        if last := self._edited + self._tails:
            return Packet(b"".join((raw, self._tables, pack(f"{len(last)}i", *last))))
        return Packet(raw + self._tables.tobytes() if self._tables else raw)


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
