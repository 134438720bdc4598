"""A draft model that fills the pipeline: one pass scores all of the trees' new nodes.

The drafter gives each draft a spare slot in its own KV cache, since the tree's slot for it may change until it is sent.
Once the draft is committed, a move takes its entry home. So a token is not run again when it is committed.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, takewhile
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from spd.speculation.drafter import MOST_GUESSES, Drafter, Wanted
from spd.speculation.drafting.draft_model import DraftModel
from spd.speculation.drafting.ranking import GuessRanker
from spd.speculation.drafting.tapped import by_tree
from spd.speculation.method import DriverContext
from spd.speculation.sampling.choosing import Pick
from spd.speculation.sampling.readback import Readback
from spd.speculation.tree import Guess, Node, Tree
from spd.stages.loading.loader import LoadedModel
from spd.stages.packet import PacketBuilder

MOST_CATCH_UP = 4  # More unread tokens than this, such as a prompt, are run ahead of the pass.


class GrowingDrafter(Drafter):
    def __init__(self, model: LoadedModel, context: DriverContext, tokens: Tensor) -> None:
        """`tokens` has the ids that it may guess, ascending."""
        backend, lm_head = model.backend, model.lm_head  # It is loaded first, so that a tied embedding shares it.
        spares = context.size.spare_slots(backend.block_size)
        size = replace(context.size, branch_slots=spares.stop)
        self._model, self._max_rows = DraftModel(model, size, context.max_rows), context.max_rows
        is_cut, tokens = tokens[-1] >= len(tokens), tokens.to(backend.device)
        if is_cut:
            lm_head = model.cut_lm_head(tokens)
        source = self._model.stage.runner.buffers.output
        self._ranker = GuessRanker(
            backend, source, lambda hidden, _: lm_head(hidden)[:, : len(tokens)], tokens, MOST_GUESSES, context.max_rows
        )
        # Drafts take turns with the spare slots. One whose slot has gone to another is run again if it is needed.
        self._ring = cycle(spares)
        self._slots: dict[Node, int] = {}
        self._owners: dict[int, Node] = {}
        self._at_home: dict[Tree, int] = {}  # How many leading positions have their entries in home slots.
        self._committed: dict[Tree, list[Node]] = {}  # The drafts that have been committed right after those.

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        builder, picks, answered = PacketBuilder(), list[Pick](), list[Node]()
        wanted = [each for each in wanted if each[1].position < self._model.model.spec.context]
        for tree, nodes in by_tree((), wanted).items():
            if builder.size == self._max_rows:
                break
            rows = self._add_committed(builder, tree, tree.root in nodes)
            for node in nodes:
                self._add_path(builder, tree.path(node), rows)
                if node in rows:
                    picks.append((tree.sampler, node.position + 1, rows[node], 0))
                    answered.append(node)
        if builder.size:
            levels = self._model.stage(builder.build(), None)
            if picks:
                self._ranker.queue(levels, picks, readback, partial(self._receive, answered))

    def learn(self, tree: Tree, token: int, best: list[Guess]) -> None:
        node, committed = tree.root.children.get(token), self._committed.setdefault(tree, [])
        if node and node.position == self._at_home.get(tree, 0) + len(committed):
            committed.append(node)

    def release(self, tree: Tree) -> None:
        self._at_home.pop(tree, None)
        self._committed.pop(tree, None)

    def idle_pass(self, rows: int) -> None:
        self._ranker.idle(self._model.stage.runner.idle(rows), rows)

    def _add_committed(self, builder: PacketBuilder, tree: Tree, needs_root: bool) -> dict[Node, int]:
        """Begins the tree's segment, and brings its committed tokens home. Returns the root's row, if it has one."""
        model, table, length = self._model, tree.table, len(tree.tokens)
        start = self._at_home[tree] if tree in self._at_home else model.shared(tree)
        needs_root &= start < length or not model.model.spec.is_recurrent  # A settled position cannot be run again.
        slots = [self._slots[node] for node in takewhile(self._slots.__contains__, self._committed.pop(tree, []))]
        unread = range(min(start + len(slots), length - needs_root), length)
        if len(unread) > min(MOST_CATCH_UP, self._max_rows - builder.size):
            ahead, unread = range(start, length - 1), unread[-1:]
            for first in ahead[:: self._max_rows]:
                own = PacketBuilder()
                model.add_committed(own, tree, range(first, min(first + self._max_rows, ahead.stop)))
                model.stage(own.build(), None)
        else:
            for position, slot in enumerate(slots, start):
                builder.add_move(slot, table.home(position))
        model.add_committed(builder, tree, unread)
        table.mark(model, range(start, length))
        self._at_home[tree] = length
        return {tree.root: builder.size - 1} if unread else {}

    def _add_path(self, builder: PacketBuilder, path: list[Node], rows: dict[Node, int]) -> None:
        """Adds a row for the path's last draft, and for each one before it that has no entry, while there is room."""
        tail = []
        for draft in path:
            needs_row = draft not in self._slots or (draft is path[-1] and draft not in rows)
            if needs_row and builder.size == self._max_rows:
                return
            tail.append(self._slots.get(draft) or self._take_slot(draft))
            if needs_row:
                rows[draft] = builder.size
                builder.add_row(self._model.known(draft.token), draft.position, tail[-1], tail)

    def _take_slot(self, draft: Node) -> int:
        slot = next(self._ring)
        if owner := self._owners.get(slot):
            del self._slots[owner]
        self._owners[slot], self._slots[draft] = draft, slot
        return slot

    def _receive(self, nodes: list[Node], results: NDArray[Any]) -> None:
        for node, guesses in zip(nodes, self._ranker.guesses(results, len(nodes)), strict=True):
            node.receive(guesses)
