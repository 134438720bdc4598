"""Grows trees of drafts: a packet's free rows go to the paths that are most likely to be accepted."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

from spd.speculation.drafter import Drafter
from spd.speculation.policy.budget import RowCosts
from spd.speculation.policy.constrained import legal_guesses
from spd.speculation.tree import Guess, Node, Tree

UNLISTED_CHANCE = 0.02  # The probability given to a draft in flight that is missing from its parent's latest guesses.
# A candidate draft, in a heap with the likeliest first: (-its path's probability, a number for its parent, its index
# among the parent's guesses, tree, parent). The number breaks ties: older trees first, and children before parents.
Offer = tuple[float, int, int, Tree, Node]


@dataclass
class Growth:
    drafter: Drafter
    width: int  # The most rows that one sequence has in a packet.
    siblings: bool  # If False, drafts form only chains.

    def choose(self, trees: Sequence[Tree], free: range, costs: RowCosts | None) -> list[tuple[Tree, Node]]:
        """Adds a draft for each of the packet's `free` rows that is worth its cost. Returns them, parents first."""
        rows, most_rows = free.start, free.stop
        # A root that has not been sent yet takes one of its sequence's rows in this packet.
        room = {tree: self.width - (not tree.root.row) for tree in trees}
        offers = self._offers([tree for tree in trees if room[tree]])
        drafts: list[tuple[Tree, Node]] = []
        while offers and rows < most_rows:
            negated, number, index, tree, parent = heappop(offers)
            if costs and -negated < costs.price(rows, parent.position):
                break
            if not room[tree]:
                continue
            assert parent.guesses
            draft = tree.add(parent, parent.guesses[index][0])
            draft.reach = -negated
            drafts.append((tree, draft))
            rows += 1
            room[tree] -= 1
            if not room[tree]:
                if not any(room.values()):
                    break
                continue
            if self.siblings:
                _offer(offers, number, tree, parent, index + 1)
            if draft.position < tree.last_position:
                if draft.guesses is None:
                    draft.guesses = self._guesses(tree, draft)
                if draft.guesses:
                    heappush(offers, (negated * draft.guesses[0][1], rows, 0, tree, draft))
        return drafts

    def _guesses(self, tree: Tree, node: Node) -> list[Guess]:
        if recall := self.drafter.recall:
            recall(tree, node)
        if constraint := tree.sampler.constraint:
            return legal_guesses(self.drafter, tree, node, constraint)
        return self.drafter.guesses(tree, node)

    def _offers(self, trees: Sequence[Tree]) -> list[Offer]:
        """Updates every node's `reach` from the latest guesses, and returns a heap of each node's best unused guess."""
        offers: list[Offer] = []
        number = 0
        for tree in reversed(trees):
            tree.root.reach = 1.0
            pending = [tree.root]
            while pending:
                node = pending.pop()
                if node.position >= tree.last_position:
                    continue
                number -= 1
                if (guesses := node.guesses) is None:
                    guesses = node.guesses = self._guesses(tree, node)
                if node.children:
                    chances = dict(guesses)
                    for token, child in node.children.items():
                        child.reach = node.reach * chances.get(token, UNLISTED_CHANCE)
                        pending.append(child)
                    if self.siblings:
                        _offer(offers, number, tree, node, 0)
                elif guesses:
                    heappush(offers, (-node.reach * guesses[0][1], number, 0, tree, node))
        return offers


def _offer(offers: list[Offer], number: int, tree: Tree, node: Node, index: int) -> None:
    """Offers the node's best guess, from `index` on, that is not a child yet."""
    guesses = node.guesses or ()
    while index < len(guesses):
        guess = guesses[index]
        if guess[0] not in node.children:
            heappush(offers, (-node.reach * guess[1], number, index, tree, node))
            return
        index += 1
