"""Trees that grow in flight: each tick's spare rows go to the paths that are most likely to be accepted."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import count

from spd.speculation.drafter import Drafter
from spd.speculation.policies.base import Policy
from spd.speculation.policies.budget import BackOff, Effort, RowCosts
from spd.speculation.readback import Readback
from spd.speculation.tree import Node, Tree

UNLISTED_CHANCE = 0.02  # The probability given to a draft in flight that is missing from its parent's latest guesses.


class Growth(Policy):
    drafts = True

    def __init__(
        self,
        drafter: Drafter,
        stages: int,
        max_rows: int,
        *,
        width: int,  # The most rows that one sequence sends in a tick.
        siblings: bool,  # If False, drafts form only chains.
        # How many times the drafter runs between verifying one packet and sending the next. With 0, it overlaps with
        # the stages instead.
        passes: int,
        costs: RowCosts | None,  # If None, drafts are not priced, and may fill the whole width.
    ) -> None:
        super().__init__(drafter, stages, max_rows)
        self._own = drafter
        self._width = width
        self._siblings = siblings
        self._effort = Effort.HEAD
        self.tune(passes, costs)

    def tune(self, passes: int, costs: RowCosts | None) -> None:
        self._passes, self._costs = passes, costs
        self._back_off = BackOff(costs.free_rows, self.stages) if costs else None
        self.wants_verdicts = passes == 0

    def pick(self, ready: list[Tree], running: int) -> list[Tree]:
        if self._back_off is None:
            return ready[: self.max_rows]
        self._effort = self._back_off.effort(running)
        self.drafts = self._effort is not Effort.NONE
        # While drafting is paused, a no-op drafter receives the hidden states, so they cost nothing to store.
        self.drafter = self._own if self.drafts else Drafter()
        return super().pick(ready, running)

    def grow(self, running: Sequence[Tree], picked: Sequence[Tree], rows: int) -> list[tuple[Tree, Node]]:
        """Chooses the drafts, and chooses again after each drafter pass, which adds guesses after the chosen drafts."""
        if rows >= self.max_rows or not self.drafts:
            return []
        sent = set(picked)
        trees = [tree for tree in running if tree.decoding and (tree.root.row or tree in sent)]
        readback = Readback()
        passes = self._passes if self._effort is Effort.HEAD else 0
        # The drafter has no guesses yet for a root that replaced a rejected draft, so it runs before the first choice.
        blind = any(tree.root.head_guesses is None for tree in trees)
        drafts = [] if passes and blind else self._choose(trees, rows)
        for _ in range(passes):
            wanted = self._unevaluated(trees)
            if not wanted:
                return drafts or self._choose(trees, rows)
            self._own.evaluate(running, wanted, readback)
            readback.fetch()
            for tree, node in reversed(drafts):
                tree.retract(node)
            drafts = self._choose(trees, rows)
        return drafts

    def beside(self, running: Sequence[Tree], readback: Readback) -> None:
        if self._effort < Effort.HEAD:
            self._own.rest(running)
        else:
            wanted = [] if self._passes else self._unevaluated([tree for tree in running if tree.root.row])
            self._own.evaluate(running, wanted, readback)

    def record(self, rows: int, tokens: int, accepted: int) -> None:
        if self._costs and self._back_off:
            self._costs.record(rows, tokens)
            self._back_off.record(tokens, accepted)

    def release(self, tree: Tree) -> None:
        self._own.release(tree)

    def _unevaluated(self, trees: Sequence[Tree]) -> list[tuple[Tree, Node]]:
        """Returns the nodes that the drafter has not yet guessed after. With a tuned width, it skips unlikely nodes."""
        least = self._costs.least_price if self._costs else 0.0
        wanted = []
        for tree in trees:
            nodes = [tree.root]
            for node in nodes:  # The list grows by each node's children.
                if node.children:
                    nodes += node.children.values()
                likely = node.reach >= least or node is tree.root
                if node.head_guesses is None and node.position < tree.last_position and likely:
                    wanted.append((tree, node))
        return wanted

    def _choose(self, trees: Sequence[Tree], rows: int) -> list[tuple[Tree, Node]]:
        # A heap of candidate drafts, most likely path first: (-path probability, the parent's number, which breaks
        # ties, the index among the parent's guesses, tree, parent). It holds only each parent's best unused guess.
        offers: list[tuple[float, int, int, Tree, Node]] = []
        numbers = count()
        guesses_after, siblings = self._own.guesses, self._siblings
        # A root that has not been sent yet takes one of its sequence's rows in this packet.
        room = {tree: self._width - (not tree.root.row) for tree in trees}

        def offer(tree: Tree, node: Node, number: int, index: int) -> None:
            """Offers the node's best unused guess from `index` on."""
            guesses, children = node.guesses or (), node.children
            for token, probability in guesses[index:] if index else guesses:
                if token not in children:
                    return heappush(offers, (-node.reach * probability, number, index, tree, node))
                index += 1
            return None

        def visit(tree: Tree, node: Node, reach: float) -> None:
            node.reach = reach
            if node.position >= tree.last_position:
                return
            if (guesses := node.guesses) is None:
                guesses = node.guesses = guesses_after(tree, node)
            if node.children:
                chances = dict(guesses)
                for token, child in node.children.items():
                    visit(tree, child, reach * chances.get(token, UNLISTED_CHANCE))
                if siblings:
                    offer(tree, node, next(numbers), 0)
            elif guesses:
                heappush(offers, (-reach * guesses[0][1], next(numbers), 0, tree, node))

        for tree in trees:
            if room[tree]:
                visit(tree, tree.root, 1.0)
        drafts: list[tuple[Tree, Node]] = []
        while offers and rows < self.max_rows:
            negated, number, index, tree, parent = heappop(offers)
            if self._costs and -negated < self._costs.price(rows, parent.position):
                break
            if room[tree]:
                room[tree] -= 1
                rows += 1
                assert parent.guesses
                draft = tree.add(parent, parent.guesses[index][0])
                draft.reach = -negated
                drafts.append((tree, draft))
                if room[tree]:
                    if siblings:
                        offer(tree, parent, number, index + 1)
                    visit(tree, draft, -negated)
        return drafts
