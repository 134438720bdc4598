"""Decides which rows go into each packet: continuous batching, with chunked prefill. It holds no tensors."""

from collections import deque
from dataclasses import dataclass
from math import ceil

from spd.engine.core.block_manager import BlockManager
from spd.engine.requests.request import Sequence
from spd.speculation.policy.policy import Policy
from spd.speculation.tree import Node, Tree
from spd.stages.packet import CacheSize, Packet, PacketBuilder, SentTables

DEEPEST = 256  # the most positions that a draft tree may span, its root included
LEAST_CHUNK = 32  # in tokens; a smaller prefill chunk is not worth the cost of reading the weights


# One sequence's rows in a packet: (sequence, its tree, the prompt positions in the packet, the first row number). The
# prompt's rows come first, and then those of the tree's nodes.
SequenceRows = tuple[Sequence, Tree, range, int]
NO_POSITIONS = range(0)


@dataclass(slots=True)
class InFlightPacket:
    """The driver's record of a packet that has been sent and not yet verified."""

    packet: Packet
    rows: slice  # the numbers that identify its rows among all rows in flight
    parts: list[SequenceRows]
    prefill_rows: int = 0


def row_numbers(stages: int, max_rows: int) -> int:
    """How many row numbers the scheduler uses, including 0, which marks a node that has not been sent.

    Packets take turns with `stages + 2` ranges of `max_rows` numbers. A range is therefore not reused until its packet
    has left the pipeline and the drafter has consumed its finished rows.
    """
    return 1 + (stages + 2) * max_rows


def _is_spare(node: Node) -> bool:
    return node.spare > 0


class Scheduler:
    """Serves the oldest sequences first.

    When the KV cache runs out, the youngest sequence is pre-empted: it frees its blocks, returns to the front of the
    waiting queue, and later recomputes what the prefix cache has lost by then.
    """

    def __init__(self, size: CacheSize, block_size: int, policy: Policy) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Tree] = {}
        self.unstarted: set[Sequence] = set()  # the running sequences that await their first token
        self.paused: set[Sequence] = set()  # These keep their places, and are neither admitted nor given a new token.
        self.rationed: set[Sequence] = set()  # These prefill last, in `ration` rows, and get no drafts.
        self.ration = 0
        self._prefilling: dict[Sequence, range] = {}  # the positions that running sequences have yet to send
        self.max_batch = size.states - 1
        self.blocks = BlockManager(size, block_size)
        self._tables = SentTables(size, block_size)
        self._policy = policy
        self._stages = policy.stages
        self.max_rows = size.max_rows
        self.lookahead = size.lookahead
        self._packets = 0
        self._chain_first = policy.spec.is_recurrent  # Such layers take the rows in home slots as one chain.
        # Where the text depends on where rounds begin and end, a round is never shortened for want of blocks, and a
        # sequence that is resumed sends its root in a round, not in its prefill.
        self._whole_rounds = policy.rule.judges_rounds

    @property
    def most_verified_rows(self) -> int:
        """The most rows of one packet that need logits: those of decoding, and each prompt's last."""
        return min(self.max_rows, self._policy.max_rows + self.max_batch, self.max_batch * self.lookahead)

    @property
    def unsent_tokens(self) -> int:
        return sum(map(len, self._prefilling.values()))

    def release(self, sequence: Sequence, in_tick: bool = True) -> None:
        tree = self.running.pop(sequence)
        if in_tick and tree.finished and tree.finished[0][0] < tree.table.published:
            self._policy.flush(tree)
        self.unstarted.discard(sequence)
        self._prefilling.pop(sequence, None)
        self._policy.release(tree)
        tree.drop_drafts()
        self.blocks.free(sequence, tree.table)
        sequence.tree = None

    def abort(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.release(sequence, in_tick=False)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def abort_all(self) -> None:
        self.waiting.clear()
        for sequence in list(self.running):
            self.abort(sequence)

    def next_packet(self) -> InFlightPacket | None:
        """Builds the next packet, or returns None if there is nothing to send.

        Rows go first to the last committed tokens of decoding sequences, then to prefill chunks, and then to drafts.
        """
        policy = self._policy
        picked = self._pick_roots()
        if self.waiting:
            self._admit()
        prefills = self._prefill_chunks(self.max_rows - policy.rows_for(len(picked))) if self._prefilling else {}
        nodes = {tree: [tree.root] for tree in picked}
        if policy.drafts:
            self._make_room_for_drafts()
            rows = len(picked) + sum(map(len, prefills.values())) if prefills else len(picked)
            for tree, node in policy.grow([*self.running.values()], picked, rows):
                nodes.setdefault(tree, []).append(node)
        if not nodes and not prefills:
            return None
        sent = self._build(nodes, prefills)
        if saved := self.blocks.saved:
            for tree, chunk in prefills.items():
                saved.sent(tree.table, chunk)
        return sent

    def verified(self, sent: InFlightPacket) -> None:
        """Publishes the blocks that a packet has completed. Call it once the packet's tokens are committed."""
        blocks = self.blocks
        for sequence, tree, prefill, _ in sent.parts:
            if sequence.tree is tree:
                length = tree.root.position if tree.decoding else prefill.stop
                if length >= tree.table.published + blocks.block_size and blocks.shares:
                    blocks.publish(sequence, tree.table, length)
                if self._whole_rounds and sequence.generated and length == tree.root.position:
                    tree.decoding = True

    def _pick_roots(self) -> list[Tree]:
        """Picks the trees that send their root, the last committed token. Pre-empts if a root finds no free block."""
        running, paused = self.running, self.paused
        trees = [tree for sequence, tree in running.items() if sequence not in paused] if paused else running.values()
        ready = [tree for tree in trees if tree.decoding and not tree.root.row]
        picked = self._policy.pick(ready, len(trees))
        ends = {tree: self._deepest(each, tree) for each, tree in running.items()} if self._whole_rounds else None
        preempted = set()
        for tree in picked:
            position = ends[tree] if ends else tree.root.position
            while len(tree.table.blocks) * self.blocks.block_size <= position and tree not in preempted:
                if not self.blocks.extend(tree.table, position):
                    youngest = next(reversed(running))
                    preempted.add(running[youngest])
                    self.release(youngest)
                    self.waiting.appendleft(youngest)
                    youngest.preemptions += 1
        return [tree for tree in picked if tree not in preempted] if preempted else picked

    def _prefill_chunks(self, room: int) -> dict[Tree, range]:
        if len(self.running) == 1:
            # A lone prompt is split into a chunk per stage, so that all stages can work on it at once.
            (alone,) = self.running
            per_stage = ceil(len(alone.tokens) / self._stages)
            room = min(room, max(LEAST_CHUNK, per_stage))
        chunks, saved, windows = {}, self.blocks.saved, self.blocks.windows
        ration, rationed = self.ration, self.rationed
        for sequence, unsent in sorted(self._prefilling.items(), key=lambda each: each[0] in rationed):
            if most := min(room, ration) if sequence in rationed else room:
                tree, chunk = self.running[sequence], unsent[: min(most, windows.most_rows) if windows else most]
                chunks[tree] = chunk = saved.cut(tree.table, chunk) if saved else chunk
                self._prefilling[sequence] = unsent[len(chunk) :]
                room -= len(chunk)
                ration -= len(chunk) * (sequence in rationed)
                if chunk == unsent:
                    del self._prefilling[sequence]
        return chunks

    def _admit(self) -> None:
        """Admits sequences in order. One that waits for another's prefill keeps a place, and lets the next ones by."""
        waiting, blocks, index = self.waiting, self.blocks, 0
        while index < min(len(waiting), len(blocks.free_states)):
            sequence = waiting[index]
            if sequence in self.paused or blocks.should_wait(sequence):
                index += 1
                continue
            # One free block is reserved per running sequence. Otherwise an admission would soon force a pre-emption.
            if (table := blocks.allocate(sequence, reserve=len(self.running))) is None:
                return
            del waiting[index]
            tree = Tree(sequence.tokens, sequence.sampler, table, blocks.spares, sequence.request.cache_salt)
            sequence.admitted(tree)
            self.running[sequence] = tree
            root_waits = self._whole_rounds and sequence.generated > 0
            if unsent := range(table.cached, len(sequence.tokens) - root_waits):
                self._prefilling[sequence] = unsent
            tree.decoding = not unsent
            if not sequence.has_started:
                self.unstarted.add(sequence)

    def _deepest(self, sequence: Sequence, tree: Tree) -> int:
        """Returns the last position that the tree's drafts could need."""
        return min(sequence.request.max_length, tree.root.position + min(self.lookahead, DEEPEST)) - 1

    def _make_room_for_drafts(self) -> None:
        for sequence, tree in self.running.items():
            table, deepest = tree.table, self._deepest(sequence, tree)
            if table.positions <= deepest and self.blocks.pool.available > len(self.running):
                self.blocks.extend(table, deepest)
            tree.last_position = min(deepest, table.positions - 1) if tree.decoding else 0
        if (self.paused or self.rationed) and not self._policy.rule.shapes_text:
            for sequence in self.paused | self.rationed:
                if sequence.tree:
                    sequence.tree.last_position = 0

    def _build(self, nodes: dict[Tree, list[Node]], prefills: dict[Tree, range]) -> InFlightPacket:
        builder, parts = PacketBuilder(self._tables), []
        first_row = 1 + self._packets % (self._stages + 2) * self.max_rows
        self._packets += 1
        if windows := self.blocks.windows:
            for tree, chunk in prefills.items():
                windows.slide(tree.table, chunk)
            for tree in nodes:
                windows.slide(tree.table, range(tree.root.position, tree.table.positions))
        self.blocks.add_upkeep(builder)
        add_row = builder.add_row
        for sequence, tree in self.running.items():
            own, prefill, needed = nodes.get(tree), NO_POSITIONS, 0
            if tree in prefills:
                prefill = prefills[tree]
                needed = ceil(prefill.stop / tree.table.block_size)  # Later blocks have no window blocks yet.
                if tree.root.position in prefill:  # the last prefill token is sent as the root, since it needs logits
                    prefill, own = prefill[:-1], [tree.root]
            elif own is None:
                continue
            parts.append((sequence, tree, prefill, first_row + builder.size))
            table = tree.table
            builder.begin_segment(table.blocks, table.state, len(tree.tokens), needed)
            for position in prefill:
                add_row(tree.tokens[position], position, table.home(position))
            if own and self._chain_first:
                own.sort(key=_is_spare)
            for node in own or ():
                node.row = first_row + builder.size
                if node.spare:
                    add_row(node.token, node.position, node.spare, tree.tail(node))
                else:
                    add_row(node.token, node.position, table.home(node.position))
        rows = slice(first_row, first_row + builder.size)
        return InFlightPacket(builder.build(), rows, parts, sum(map(len, prefills.values())) if prefills else 0)
