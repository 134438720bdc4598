"""Allocates the paged KV cache's blocks and the recurrent states. It tracks their indices, and holds no tensors.

It is also the prefix cache. A whole block is *published* under its key once its rows have been verified. They have then
passed every stage, and no row that is still in flight, stale or not, writes to it.
"""

from itertools import takewhile
from math import ceil

from spd.engine.core.pool import Pool
from spd.engine.core.prefixes import extend_keys
from spd.engine.core.saved_states import SavedStates
from spd.engine.core.window_blocks import WindowBlocks
from spd.engine.requests.request import Sequence
from spd.speculation.tree import SpareSlots
from spd.stages.block_table import BlockMarks, BlockTable
from spd.stages.packet import CacheSize, PacketBuilder


class BlockManager:
    def __init__(self, size: CacheSize, block_size: int) -> None:
        self.block_size, self.shares = block_size, size.shares_prefixes
        self.spares = SpareSlots(size.spare_slots(block_size))
        # Block 0 and state 0 are reserved for padding, and the spare blocks follow block 0.
        self.pool = Pool(range(1 + size.spare_blocks, size.blocks), size.kept_blocks, self._emptied)
        self.free_states = list(reversed(range(1, size.states)))
        self.saved = SavedStates(size, block_size) if size.saved_states else None
        self.windows = WindowBlocks(size, block_size) if size.window_blocks else None
        self._marks: BlockMarks = {}
        self._computing: dict[bytes, BlockTable] = {}  # the keys that a prefill is about to publish
        self._awaited: dict[Sequence, bytes] = {}

    def should_wait(self, sequence: Sequence) -> bool:
        """Whether a running sequence is prefilling blocks that this one could share."""
        if not self._computing:
            return False
        if self._awaited.get(sequence) in self._computing:
            return True
        keys = self._reusable_keys(sequence)
        count = next((count for count in range(len(keys), 0, -1) if keys[count - 1] in self._computing), 0)
        if not count or count <= self._usable(keys, self._found(keys)):
            return False
        self._awaited[sequence] = key = keys[count - 1]
        if self.saved:
            self.saved.plan(self._computing[key], count)
        return True

    def allocate(self, sequence: Sequence, reserve: int) -> BlockTable | None:
        """Returns a table that owns a recurrent state and has blocks for all of the sequence's tokens.

        Returns None if that would leave fewer than `reserve` blocks available. A state must be free.
        """
        pool, windows, keys = self.pool, self.windows, self._reusable_keys(sequence)
        found = self._found(keys)
        shared, needed = found[: self._usable(keys, found)], ceil(len(sequence.tokens) / self.block_size)
        if needed - sum(block in pool.users for block in shared) + reserve > pool.available:
            return None
        if windows and min(needed, windows.span) + reserve > windows.unreserved:
            return None
        table = BlockTable(self.block_size, self.free_states.pop(), marks=self._marks)
        table.blocks.extend(shared)
        table.cached = table.published = table.positions
        for block in shared:
            pool.hold(block)
        for key in sequence.keys[len(shared) :]:
            self._computing.setdefault(key, table)
        if self.saved:
            self.saved.begin(table, len(sequence.tokens), keys, len(found))
        if windows:
            windows.begin(table, len(sequence.tokens))
        self.extend(table, len(sequence.tokens) - 1)
        return table

    def extend(self, table: BlockTable, position: int) -> bool:
        """Grows the table to cover `position`. Returns False if the blocks run out first."""
        while table.positions <= position:
            if not self.pool.available or (self.windows and not self.windows.reserve(table, len(table.blocks) + 1)):
                return False
            table.blocks.append(self.pool.take())
        return True

    def publish(self, sequence: Sequence, table: BlockTable, verified: int) -> None:
        """Publishes the whole blocks among the table's first `verified` positions."""
        keys, count = self._keys(sequence), verified // self.block_size
        for index in range(table.published // self.block_size, count):
            self.pool.publish(table.blocks[index], keys[index])
            self._computing.pop(keys[index], None)
        table.published = count * self.block_size
        if self.saved:
            self.saved.verified(table, keys, count)
        if not self._computing:
            self._awaited.clear()

    def free(self, sequence: Sequence, table: BlockTable) -> None:
        """Gives back the table's blocks and state. Published blocks stay findable until they are evicted.

        All can be reused at once, even if the sequence still has rows in flight. Every stage runs packets in order, so
        the next owner's packets overwrite whatever those rows write.
        """
        for key in sequence.keys[table.published // self.block_size :]:
            if self._computing.get(key) is table:
                del self._computing[key]
        self._awaited.pop(sequence, None)
        if sequence.finish_reason == "error":  # A row that overflows may spoil the earlier rows of its chunk.
            for block in table.blocks[table.cached // self.block_size :]:
                self.pool.forget(block)
        if self.saved:
            self.saved.end(table)
        if self.windows:
            self.windows.end(table)
        for block in reversed(table.blocks):  # A prefix's last blocks are evicted first.
            self.pool.release(block)
        self.free_states.append(table.state)

    def forget_prefixes(self) -> None:
        """Empties the prefix cache. No sequence may be running."""
        self.pool.forget_all()
        if self.saved:
            self.saved.pool.forget_all()

    def add_upkeep(self, builder: PacketBuilder) -> None:
        """Hands the next packet the copies and new window blocks that each stage must apply before it runs the rows."""
        if self.spares.moves:
            for move in self.spares.moves:
                builder.add_move(*move)
            self.spares.moves.clear()
        if self.saved:
            builder.state_copies, self.saved.copies = self.saved.copies, []
        if self.windows:
            builder.window_blocks, self.windows.pairs = self.windows.pairs, []

    def _keys(self, sequence: Sequence) -> list[bytes]:
        return extend_keys(sequence.keys, sequence.tokens, self.block_size, sequence.request.cache_salt)

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        if not self.shares:
            return []
        return self._keys(sequence)[: sequence.first_needed // self.block_size]

    def _found(self, keys: list[bytes]) -> list[int]:
        return list(filter(None, takewhile(bool, map(self.pool.find, keys))))

    def _usable(self, keys: list[bytes], found: list[int]) -> int:
        """Returns after how many of the `found` blocks a sequence can start, given saved states and window blocks."""
        for count in range(len(found), 0, -1):
            has_state = not self.saved or self.saved.pool.find(keys[count - 1])
            if has_state and (not self.windows or self.windows.can_continue(found, count)):
                return count
        return 0

    def _emptied(self, block: int) -> None:
        self._marks.pop(block, None)
        if self.windows:
            self.windows.forget(block)
