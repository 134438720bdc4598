"""The token in each slot of the cache, on the host. A stage with n-gram embeddings needs each row's earlier tokens."""

import numpy as np

from spd.stages.packet import HORIZON, SLOT, CacheSize, Ints, Packet


class TokenHistory:
    def __init__(self, size: CacheSize, block_size: int, length: int) -> None:
        self._tokens, self._block_size = np.zeros(size.blocks * block_size, np.int32), block_size
        self._kept, self._back = np.zeros(size.states * size.table_length(block_size), np.int32), np.arange(length)

    def prepare(self, packet: Packet) -> None:
        """Applies a packet's edits and moves. Call it for every packet, also one that is skipped."""
        if packet.edit_count:
            self._kept[packet.edited] = packet.tables
        for source, target in packet.moves.tolist():
            self._tokens[target] = self._tokens[source]

    def advance(self, packet: Packet) -> Ints:
        """Returns [rows, length]: each row's token, and the earlier ones from the latest on, or -1 before a text."""
        rows = packet.rows
        self._tokens[rows[:, SLOT]] = packet.tokens
        positions = rows[:, HORIZON, None] - self._back
        return np.where(positions < 0, -1, self._tokens[packet.slots_at(rows, positions, self._kept, self._block_size)])
