"""Runs one block after each new root, and keeps the committed tokens' keys and values in the target's slots."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from spd.speculation.drafter import MOST_GUESSES, Wanted
from spd.speculation.drafting.blocks import Blocks
from spd.speculation.drafting.tapped import TappedDrafter, by_tree
from spd.speculation.method import DriverContext
from spd.speculation.methods.dflash.checkpoint import BlockCheckpoint
from spd.speculation.methods.dflash.network import BlockNetwork
from spd.speculation.sampling.readback import Readback
from spd.speculation.tree import Guess, Tree
from spd.stages.packet import Packet, PacketBuilder, as_array


class BlockDrafter(TappedDrafter):
    def __init__(self, stored: BlockCheckpoint, context: DriverContext) -> None:
        self.network, self._stored = BlockNetwork(stored, context), stored
        super().__init__(self.network, context, MOST_GUESSES, correction=self.network.markov)
        self._slots = context.size.spare_slots(context.target.backend.block_size)[: context.max_rows]
        self._blocks = Blocks(in_turn=self.network.markov is not None)
        self.recall = self._blocks.recall

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        builder, rows, roots = PacketBuilder(), list[int](), list[tuple[Tree, int]]()
        for tree, nodes in by_tree(trees, wanted).items():
            origin = self._begin_segment(tree, builder)
            self._add_finished(tree, origin, builder)
            rows += (row for _, row in tree.finished)
            if tree.root in nodes and (len(roots) + 1) * self._stored.block <= len(self._slots):
                roots.append((tree, origin))
        if rows:
            self.network.writer.run(builder.build(), {"rows": as_array(rows)})
        if roots:
            self._draft(roots, readback)

    def learn(self, tree: Tree, token: int, best: list[Guess]) -> None:
        self._blocks.commit(tree, token)

    def release(self, tree: Tree) -> None:
        super().release(tree)
        self._blocks.release(tree)

    def idle_pass(self, rows: int) -> None:
        """A block takes the same time whatever the tree's width."""
        self.network.writer.idle(1)
        for _, runner in self.network.runners:
            levels = runner.idle(self._stored.block)
        self.ranker.idle(levels, self._stored.drafts)

    def _add_finished(self, tree: Tree, origin: int, builder: PacketBuilder) -> None:
        table, shift = tree.table, origin % tree.table.block_size
        for position, _ in tree.finished:
            builder.add_row(0, position - origin, table.home(position - shift), ahead=origin - position)
        if tree.finished and not shift:
            table.mark(self._signature, range(tree.finished[0][0], tree.finished[-1][0] + 1), origin)

    def _draft(self, roots: list[tuple[Tree, int]], readback: Readback) -> None:
        stored, levels = self._stored, None
        for causal, runner in self.network.runners:
            packet = self._packet(roots, causal)
            levels = runner.run(packet, {"tokens": packet.tokens}, None if levels is None else levels[0])
        assert levels is not None
        picks = [
            (tree.sampler, tree.root.position + 1 + depth, end - stored.drafts + depth, tree.root.token)
            for end, (tree, _) in zip(range(stored.block, packet.size + 1, stored.block), roots, strict=True)
            for depth in range(stored.drafts)
        ]
        self.ranker.queue(levels, picks, readback, partial(self._receive_blocks, [tree for tree, _ in roots]))

    def _packet(self, roots: list[tuple[Tree, int]], causal: bool) -> Packet:
        builder, block = PacketBuilder(), self._stored.block
        for tree, origin in roots:
            table, start = tree.table, tree.root.position - origin
            tokens, slots = [tree.root.token] + [self._stored.mask_token] * (block - 1), self._slots[builder.size :]
            builder.begin_segment(table.blocks[origin // table.block_size :], table.state, 0)
            if causal:
                for index, token in enumerate(tokens):
                    builder.add_row(token, start + index, slots[index], slots[: index + 1])
            else:
                builder.add_block(tokens, start, slots[:block])
        return builder.build()

    def _receive_blocks(self, trees: list[Tree], results: NDArray[Any]) -> None:
        length = self._stored.drafts
        guesses = self.ranker.guesses(results, len(trees) * length)
        for index, tree in enumerate(trees):
            self._blocks.receive(tree, guesses[index * length : (index + 1) * length])
