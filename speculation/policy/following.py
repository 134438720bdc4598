"""Lets rounds fly: a sequence that leaves stages idle sends its next round before the last one is verified.

That round begins with a guess at the token that the target adds after the last draft. If all goes well, it is the very
round that would have been sent later, so the text does not change even under a rule that judges whole rounds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from spd.speculation.policy.budget import Acceptance
from spd.speculation.policy.timings import Timings, at
from spd.speculation.tree import Node, Tree


@dataclass
class Following:
    timings: Timings
    width: int
    acceptance: Acceptance

    def choose(self, trees: Sequence[Tree]) -> tuple[Tree, Node] | None:
        """Returns the sequence with the fewest rounds in flight among those that can follow them, and its last node."""
        ends = [(tree, end) for tree in trees if (end := self._end(tree))]
        if not ends:
            return None
        tree, end = min(ends, key=lambda each: each[1].position - each[0].root.position)
        return (tree, end) if self.repays(end.position - tree.root.position + 1) else None

    def repays(self, guesses: int) -> bool:
        """Whether a round that needs so many right guesses is expected to save more time than its drafting takes."""
        timings, width = self.timings, self.width
        drafting = width * at(timings.draft_pass, 1)
        saved = drafting + timings.crossing(width) - timings.tick(width, beside=drafting)
        hidden = 0.0 if timings.in_turn else min(at(curve, width) for curve in timings.stages)
        return self.acceptance.rate**guesses * saved > max(0.0, drafting - hidden) + timings.host_per_row * width

    def _end(self, tree: Tree) -> Node | None:
        """Constraints and penalties shape a round by the committed tokens, so their sequences wait for the verdict."""
        sampler, end = tree.sampler, tree.root
        if not (tree.decoding and end.row) or sampler.constraint or sampler.penalties:
            return None
        while end.children:
            (end,) = end.children.values()
        is_whole = (end.position - tree.root.position + 1) % self.width == 0 and end.token not in sampler.stop_tokens
        has_room = end.position + self.width <= tree.last_position
        return end if is_whole and has_room and end.head_guesses is None else None
