"""Rests a drafter's passes for each sequence in which they do not pay."""

from collections.abc import Sequence

from spd.speculation.drafter import Drafter, Wanted
from spd.speculation.drafting.merging import Merged
from spd.speculation.sampling.readback import Readback
from spd.speculation.tree import Guess, Tree

# When the running hit rate of a pass's first guess falls below the limit, the passes skip that sequence for
# REST_TOKENS tokens. The rate then restarts RETRY_MARGIN above the limit.
REST_TOKENS = 128
RETRY_MARGIN = 0.05
SMOOTHING = 1 / 32
SHORT_ANSWER = 32  # in tokens


class Resting(Merged):
    def __init__(self, drafter: Drafter, least_hit_rate: float) -> None:
        super().__init__(drafter)
        self._drafter = drafter
        self._floor = self.least_hit_rate = least_hit_rate
        self._hit_rates: dict[Tree, float] = {}
        self._rests_until: dict[Tree, int] = {}  # The position that each resting tree's root has to reach.
        # What a draft model spends on a token of the prompt, as a share of what it saves on one of the answer. If a
        # short answer would not repay a prompt, the model first rests until the answer has proved to be long.
        self.prompt_cost = 0.0

    def require(self, hit_rate: float) -> None:
        """Raises the limit to what the measured time of a pass calls for."""
        self.least_hit_rate = max(self._floor, hit_rate)
        if self.learner:
            self.learner.least_hit_rate = self.least_hit_rate

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        for tree, _ in wanted if self.prompt_cost else ():
            if tree not in self._rests_until:
                repaid_after = int(self.prompt_cost * (len(tree.tokens) - tree.table.cached))
                self._rests_until[tree] = tree.root.position + repaid_after - SHORT_ANSWER
        if resting := {tree for tree, end in self._rests_until.items() if tree.root.position < end}:
            trees = [tree for tree in trees if tree not in resting]
            wanted = [each for each in wanted if each[0] not in resting]
        self._drafter.evaluate(trees, wanted, readback)

    def learn(self, tree: Tree, token: int, best: list[Guess]) -> None:
        self._drafter.learn(tree, token, best)
        if guesses := tree.root.head_guesses:
            rate = self._hit_rates.get(tree, self.least_hit_rate + 3 * RETRY_MARGIN)
            rate += SMOOTHING * ((guesses[0].token == token) - rate)
            if rate < self.least_hit_rate:
                rate, self._rests_until[tree] = self.least_hit_rate + RETRY_MARGIN, tree.root.position + REST_TOKENS
            self._hit_rates[tree] = rate

    def release(self, tree: Tree) -> None:
        self._drafter.release(tree)
        self._hit_rates.pop(tree, None)
        self._rests_until.pop(tree, None)
