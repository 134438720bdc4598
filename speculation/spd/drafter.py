"""Feeds the head the hidden states that each token in flight has so far, and turns its logits into guesses."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from spd.speculation.acceptance import Proposal
from spd.speculation.drafter import Drafter, Wanted
from spd.speculation.ranking import GuessRanker
from spd.speculation.readback import Readback
from spd.speculation.spd.checkpoint import StoredHead
from spd.speculation.spd.head import Head
from spd.speculation.tree import Guess, Node, Tree, as_guesses
from spd.stages.loading.loader import Target
from spd.stages.packet import CacheSize, PacketBuilder, as_array

Source = tuple[int, int, int]  # What the head reads for one token: (token, row number, type).
MOST_BLOCK_ENDS = 2048


class SpdDrafter(Drafter):
    keeps_features = False

    def __init__(
        self, stored: StoredHead, target: Target, size: CacheSize, row_numbers: int, candidates: int, ratio_rule: bool
    ) -> None:
        self.taps = stored.config.anchors[1:]
        # The feature buffer has a row for each row number, and then one row per sequence. The latter keeps the
        # sequence's newest finished token, which the next token needs as its parent.
        # Last come rows for the tokens that end a block, since a sequence may start after it. Blocks share these rows
        # by their number, and `_block_ends` says whose token each one has.
        self._block_ends = [0] * min(size.blocks, MOST_BLOCK_ENDS) if size.shares_prefixes else []
        self._kept_rows, self._end_rows = row_numbers, row_numbers + size.states
        self.head = Head(stored, target, size, self._end_rows + len(self._block_ends))
        # The type of each row, indexed by row number. Row 0 stands for any row that has not been sent.
        self._types = [0] * row_numbers
        self._vocab_size = target.spec.vocab_size
        # For each tree, the position after the last row that `rest` discarded. The head has no KV entries for such
        # rows, so it treats the sequence as if it began at this position, and at the start of this position's block.
        # The mark on a block is the origin under which its entries were written.
        self._origins: dict[Tree, int] = {}
        head, in_flight = self.head, (size.states - 1) * size.lookahead
        source = head.runner.buffers.output
        self.ranker = GuessRanker(
            target.backend, source, lambda x, _: head.lm_head(x), head.token_ids, candidates, in_flight, ratio_rule
        )
        # Slicing a tensor is slow, and packets take turns with a few ranges of row numbers.
        self._features = lru_cache(4096)(lambda taps, start, stop: head.features[slice(*taps), start:stop])
        self._landings = lru_cache(4096)(lambda taps, start, stop: head.features[slice(*taps), start:stop].unbind())

    def sent(self, rows: slice) -> None:
        self._set_type(rows, 0)

    def landing(self, rows: slice, first_tap: int, count: int) -> Sequence[Tensor]:
        self._set_type(rows, first_tap + count)
        return self._landings((first_tap, first_tap + count), rows.start, rows.stop)

    def observe(self, rows: slice, first_tap: int, features: Tensor) -> None:
        deepest = first_tap + features.shape[0]
        self._set_type(rows, deepest)
        self._features((first_tap, deepest), rows.start, rows.stop).copy_(features)

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        return node.head_guesses or []

    def rest(self, trees: Sequence[Tree]) -> None:
        for tree in trees:
            if tree.finished:
                self._origins[tree] = tree.finished[-1][0] + 1
                tree.finished.clear()

    def idle_pass(self, rows: int) -> None:
        self.ranker.idle(self.head.runner.idle(rows), rows)

    def release(self, tree: Tree) -> None:
        self._origins.pop(tree, None)

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        """Runs the head once over the newly finished rows and the paths to the `wanted` nodes."""
        targets: dict[Tree, list[Node]] = {tree: [] for tree in trees if tree.finished}
        for tree, node in wanted:
            targets.setdefault(tree, []).append(node)
        if not targets:
            return
        builder = PacketBuilder()
        sources: list[int] = []
        kept: list[int] = []
        indices: dict[Node, int] = {}
        for tree, nodes in targets.items():
            if (origin := self._origins.get(tree)) is None:
                origin = self._origins[tree] = self._inherited_origin(tree)
            builder.begin_segment(tree.blocks[origin // tree.block_size :], tree.state, 0)
            parent = self._add_finished(tree, builder, sources, kept)
            self._add_paths(tree, nodes, parent, builder, sources, indices)
        rows = [indices[node] for _, node in wanted]
        arrays = {"sources": as_array(sources), "wanted": as_array(rows), "kept": as_array(kept)}
        levels = self.head.runner.run(builder.build(), arrays)
        if wanted:
            picks = [(tree.sampler, node.position + 1, row, 0) for row, (tree, node) in enumerate(wanted)]
            self.ranker.queue(levels, picks, readback, partial(self._receive, wanted))

    def _set_type(self, rows: slice, value: int) -> None:
        self._types[rows] = [value] * (rows.stop - rows.start)

    def _inherited_origin(self, tree: Tree) -> int:
        """Returns the origin of the head's entries in the tree's cached prefix, or the prefix's end if it has none."""
        marks = tree.cached_marks(self)
        origin = marks[-1] if marks else None
        return origin if origin is not None and set(marks[origin // tree.block_size :]) == {origin} else tree.cached

    def _parent(self, tree: Tree, position: int, origin: int) -> Source:
        """Returns the source of the finished token before `position`."""
        row, is_known = self._kept_rows + tree.state, position > origin
        if is_known and position == tree.cached:
            block = tree.blocks[position // tree.block_size - 1]
            place = block % len(self._block_ends)
            row, is_known = self._end_rows + place, self._block_ends[place] == block
        return tree.tokens[position - 1], row, len(self.taps) if is_known else -1

    def _add_finished(self, tree: Tree, builder: PacketBuilder, sources: list[int], kept: list[int]) -> Source:
        """Adds the tree's finished rows, and consumes them. Returns the source of the root's parent."""
        origin, deepest, size = self._origins[tree], len(self.taps), tree.block_size
        first = tree.finished[0][0] if tree.finished else tree.root.position
        parent, shift = self._parent(tree, first, origin), origin % size
        if tree.finished:
            for position, row in tree.finished:
                builder.add_row(0, position - origin, tree.home(position - shift))
                own = tree.tokens[position], row, deepest
                sources += own + parent
                parent = own
                if position % size == size - 1 and self._block_ends and not shift:
                    tree.mark(self, range(position, position + 1), origin)
                    block = tree.blocks[position // size]
                    self._block_ends[place := block % len(self._block_ends)] = block
                    kept += row, self._end_rows + place
            kept += parent[1], self._kept_rows + tree.state
            tree.finished.clear()
        return parent

    def _add_paths(
        self,
        tree: Tree,
        nodes: list[Node],
        before_root: Source,
        builder: PacketBuilder,
        sources: list[int],
        indices: dict[Node, int],
    ) -> None:
        """Adds a row for each of the nodes and their ancestors, parents first, and notes its index in `indices`."""
        origin, types = self._origins[tree], self._types
        shift = origin % tree.block_size
        added: dict[Node | None, tuple[Source, tuple[int, ...]]] = {None: (before_root, ())}  # (source, tail)
        pending = nodes[::-1]
        while pending:
            node = pending.pop()
            if node.parent not in added:
                pending += node, cast(Node, node.parent)
            elif node not in added:
                parent, tail = added[node.parent]
                own = node.token, node.row, types[node.row]
                if node.spare:
                    tail += (node.spare,)
                added[node], indices[node] = (own, tail), builder.size
                builder.add_row(0, node.position - origin, node.spare or tree.home(node.position - shift), tail)
                sources += own + parent

    def _receive(self, wanted: Wanted, results: NDArray[Any]) -> None:
        count, distributions = self.ranker.count, self.ranker.distributions
        tokens, chances = results[:, : len(wanted)].reshape(2, -1)
        guesses = as_guesses(tokens.astype(np.int64).tolist(), chances.tolist())
        for row, (tree, node) in enumerate(wanted):
            own = guesses[row * count : (row + 1) * count]
            while own and not own[-1][1]:  # The filters may leave fewer tokens than were asked for.
                own.pop()
            node.head_guesses, node.guesses = own, None
            if distributions is not None and tree.sampler.temperature and own:
                whole = distributions.new_zeros(self._vocab_size).index_copy_(
                    0, self.head.token_ids, distributions[row]
                )
                node.proposal = Proposal(own[0].token, whole)
