"""Rollouts as training sees them: the decisions made in each, and what they earn."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any

from spd.speculation.cospec.arbitrator import Arbitrator
from spd.speculation.drafter import Arbiter, Block, BlockDrafter, Round
from spd.speculation.sampling import digest
from spd.speculation.tree import Tree

# A mismatch's label, by whether the draft's branch and the target's end in the right answer. Where both
# do, keeping the draft is free speed. Where neither does, the label stays below the default threshold.
LABELS = {(True, False): 1.0, (True, True): 0.9, (False, False): 0.5, (False, True): 0.0}
KEPT_WEIGHT = 0.5  # of tokens kept, beside 1 for a right answer
SURPRISE, FALLBACK_PENALTY = 5.0, 0.1  # in nats; and for a wrong rollout that never kept anything
LEAST_SPREAD = 0.1  # rewards that hardly differ are not blown up to unit advantages


@dataclass
class Decision:
    """At one mismatch."""

    place: int  # in its block
    kept: bool
    chance: float  # of keeping it, under the policy that decided
    surprise: float  # the target's negative log-probability of the draft
    label: float = 0.0


@dataclass
class Step:
    """A round that had a mismatch."""

    context: int  # committed tokens before it
    drafts: list[int]
    choices: list[int]
    decisions: list[Decision]

    @property
    def gain(self) -> float:
        """The share of the drafts from the first mismatch on that were committed."""
        first, last = self.decisions[0], self.decisions[-1]
        return ((len(self.drafts) if last.kept else last.place) - first.place) / (len(self.drafts) - first.place)


@dataclass
class Episode:
    tokens: list[int]
    steps: list[Step] = field(default_factory=list)
    correct: bool = False

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "Episode":
        steps = [Step(**step | {"decisions": [Decision(**x) for x in step["decisions"]]}) for step in raw["steps"]]
        return cls(raw["tokens"], steps, raw["correct"])

    @property
    def decisions(self) -> list[Decision]:
        return [decision for step in self.steps for decision in step.decisions]

    @property
    def reward(self) -> float:
        if not self.steps:
            return float(self.correct)
        if self.correct:
            return 1 + KEPT_WEIGHT * fmean(step.gain for step in self.steps)
        return -fmean(
            min(1, max(0, each.surprise / SURPRISE - 1)) if each.kept else FALLBACK_PENALTY for each in self.decisions
        )


def advantages(group: Sequence[Episode]) -> list[float]:
    """For rollouts of one problem."""
    rewards = [episode.reward for episode in group]
    return [(reward - fmean(rewards)) / max(LEAST_SPREAD, pstdev(rewards)) for reward in rewards]


class Explorer(BlockDrafter, Arbiter):
    """Records the rollouts that it is told to follow, and leaves other requests to the target alone.

    It keeps a mismatch with the arbitrator's probability, or never while it has no arbitrator.
    """

    def __init__(self, drafter: BlockDrafter) -> None:
        self._drafter = drafter
        self.arbitrator: Arbitrator | None = None
        self.episodes: dict[int, Episode] = {}  # by the identity of the token list

    def follow(self, tokens: list[int]) -> Episode:
        return self.episodes.setdefault(id(tokens), Episode(tokens))

    def blocks(self, trees: Sequence[Tree], length: int) -> list[Block]:
        followed = [tree for tree in trees if id(tree.tokens) in self.episodes]
        blocks = dict(zip(followed, self._drafter.blocks(followed, length), strict=True))
        return [blocks.get(tree, []) for tree in trees]

    def arbitrate(self, rounds: Sequence[Round]) -> list[list[bool]]:
        chances = self.arbitrator.chances(rounds) if self.arbitrator else [[0.0] * len(x.drafts) for x in rounds]
        return [self._decide(*pair) for pair in zip(rounds, chances, strict=True)]

    def release(self, tree: Tree) -> None:
        self._drafter.release(tree)
        if self.arbitrator:
            self.arbitrator.release(tree)

    def _decide(self, judged: Round, chances: list[float]) -> list[bool]:
        tree, kept = judged.tree, [False] * len(chances)
        step = Step(len(tree.tokens), judged.drafts, judged.choices, [])
        choose = random.Random(digest(tree.sampler.key, step.context))
        for place, chance in enumerate(chances):
            if step.drafts[place] != step.choices[place]:
                kept[place] = choose.random() < chance
                step.decisions.append(Decision(place, kept[place], chance, -judged.logprobs[place]))
                if not kept[place]:
                    break
        self.episodes[id(tree.tokens)].steps.append(step)
        return kept
