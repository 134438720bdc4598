"""Decides which rows go into each packet: continuous batching, with chunked prefill. It holds no tensors."""

from collections import deque
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from spd.engine.core.block_manager import BlockManager
from spd.engine.requests.request import Sequence
from spd.speculation.policies.base import Policy
from spd.speculation.tree import Node, Tree
from spd.stages.packet import CacheSize, Packet, PacketBuilder

DEEPEST = 256  # positions that a tree may span; it is walked recursively
LEAST_CHUNK = 32  # a smaller prefill chunk would not repay reading the weights


class SequenceRows(NamedTuple):
    """One sequence's rows in a packet: prompt positions, and then nodes."""

    sequence: Sequence
    tree: Tree
    prefill: range
    first_row: int

    @property
    def live(self) -> bool:
        return self.sequence.tree is self.tree


@dataclass
class InFlightPacket:
    """A packet in the pipeline."""

    packet: Packet
    rows: slice  # its row numbers
    parts: list[SequenceRows]

    def carries(self, node: Node) -> bool:
        return self.rows.start <= node.row < self.rows.stop


def row_numbers(stages: int, max_rows: int) -> int:
    """A packet's numbers stay its own until the drafter has taken its finished rows."""
    return 1 + (stages + 2) * max_rows


class Scheduler:
    """Older sequences come first. When the cache runs out, the youngest gives its blocks back and waits."""

    def __init__(self, size: CacheSize, block_size: int, policy: Policy) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Tree] = {}
        self.max_batch = size.states - 1
        self.blocks = BlockManager(size, block_size)
        self._policy, self._stages, self._max_rows = policy, policy.stages, policy.max_rows
        self._lookahead, self._packets = size.lookahead, 0

    def release(self, sequence: Sequence) -> None:
        tree = self.running.pop(sequence)
        self._policy.release(tree)
        self.blocks.free(tree)
        sequence.tree = None

    def abort(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def abort_all(self) -> None:
        self.waiting.clear()
        for sequence in list(self.running):
            self.release(sequence)

    def next_packet(self) -> InFlightPacket | None:
        """Real rows first: committed tokens, then prompts. Drafts take what is left."""
        policy, picked = self._policy, self._pick_roots()
        nodes = {tree: [tree.root] for tree in picked}
        prefills = self._prefill_chunks(self._max_rows - policy.rows_for(len(picked)))
        for sequence, tree in self.running.items() if policy.drafts else ():
            self._make_room_for_drafts(sequence, tree)
        rows = len(picked) + sum(map(len, prefills.values()))
        for tree, node in policy.grow([*self.running.values()], picked, rows):
            nodes.setdefault(tree, []).append(node)
        return self._build(nodes, prefills) if nodes or prefills else None

    def _pick_roots(self) -> list[Tree]:
        ready = {tree: sequence for sequence, tree in self.running.items() if not sequence.unsent and not tree.root.row}
        picked = self._policy.pick(list(ready), len(self.running))
        for tree in picked:
            while ready[tree].tree and not self.blocks.extend(tree, tree.root.position):
                youngest = next(reversed(self.running))
                self.release(youngest)
                self.waiting.appendleft(youngest)
                youngest.preemptions += 1
        return [tree for tree in picked if ready[tree].tree]

    def _prefill_chunks(self, room: int) -> dict[Tree, range]:
        chunks = {}
        self._admit()
        unsent = sum(len(sequence.unsent) for sequence in self.running)
        if unsent and len(self.running) == 1:  # alone, a prompt is cut up so that all stages work on it
            room = min(room, max(LEAST_CHUNK, ceil(len(next(iter(self.running)).tokens) / self._stages)))
        for sequence, tree in self.running.items():
            if sequence.unsent and room:
                chunks[tree], sequence.unsent = sequence.unsent[:room], sequence.unsent[room:]
                room -= len(chunks[tree])
        return chunks

    def _admit(self) -> None:
        # Each running sequence keeps a block to grow into, or admitting would soon mean pre-empting.
        while self.waiting and self.blocks.can_allocate(len(self.waiting[0].tokens), reserve=len(self.running)):
            sequence = self.waiting.popleft()
            sequence.tree = self.running[sequence] = self.blocks.allocate(sequence.tokens, sequence.sampler)
            sequence.unsent = range(len(sequence.tokens))

    def _make_room_for_drafts(self, sequence: Sequence, tree: Tree) -> None:
        blocks = self.blocks
        wanted = min(sequence.request.max_length, tree.root.position + min(self._lookahead, DEEPEST)) - 1
        if len(blocks.free_blocks) > len(self.running):
            blocks.extend(tree, wanted)
        tree.last_position = min(wanted, len(tree.blocks) * blocks.block_size - 1) if tree.decoding else 0

    def _build(self, nodes: dict[Tree, list[Node]], prefills: dict[Tree, range]) -> InFlightPacket:
        builder, parts = PacketBuilder(), []
        first_row = 1 + self._packets % (self._stages + 2) * self._max_rows
        self._packets += 1
        for move in self.blocks.take_moves():
            builder.add_move(*move)
        for sequence, tree in self.running.items():
            if tree not in nodes and tree not in prefills:
                continue
            prefill, own = prefills.get(tree, range(0)), nodes.get(tree, [])
            if tree.root.position in prefill:
                prefill, own = prefill[:-1], [tree.root]
            parts.append(SequenceRows(sequence, tree, prefill, first_row + builder.size))
            builder.begin_segment(tree.blocks, tree.state, len(tree.tokens))
            for position in prefill:
                builder.add_row(tree.tokens[position], position, tree.home(position))
            for node in own:
                node.row = first_row + builder.size
                builder.add_row(node.token, node.position, tree.slot(node), tree.tail(node))
        return InFlightPacket(builder.build(), slice(first_row, first_row + builder.size), parts)
