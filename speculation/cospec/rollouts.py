"""Has the engine solve problems for the arbitrator's training, and turns its answers into episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from spd.speculation.cospec.checkpoint import StoredArbitrator
from spd.speculation.cospec.episodes import LABELS, Episode, Explorer
from spd.speculation.cospec.method import ArbitratedMethod
from spd.speculation.drafter import BlockDrafter, Drafter
from spd.speculation.method import DriverContext
from spd.speculation.policies.base import Policy
from spd.speculation.policies.rounds import Rounds
from spd.speculation.sampling import digest
from spd.speculation.training.recipe import Problem, Solver
from spd.stages.spec import ModelSpec


class Exploring(ArbitratedMethod):
    """`speculation=cospec`, with an arbitrator that training replaces as it goes."""

    def drafter(self, context: DriverContext) -> BlockDrafter:
        self._context, self.explorer = context, Explorer(super().drafter(context))
        return self.explorer

    def policy(self, drafter: Drafter, context: DriverContext) -> Policy:
        return Rounds(drafter, context.stages, context.max_rows, self.width, arbiter=self.explorer)

    @torch.inference_mode()
    def use(self, stored: StoredArbitrator) -> None:
        self.explorer.arbitrator = None  # frees the old one first
        self.explorer.arbitrator = self.load(stored, self._context)

    @property
    def models(self) -> list[ModelSpec]:
        """The drafter, the arbitrator, and the float32 copy that is trained, which counts twice."""
        return [self.spec] * 4


@dataclass
class Rollouts:
    solver: Solver
    explorer: Explorer

    def play(self, problems: Sequence[Problem], salt: object = None) -> list[Episode]:
        """One rollout of each. With a `salt`, each is seeded anew, so that repeats of a problem differ."""
        episodes = []
        for index, problem in enumerate(problems):
            seed = None if salt is None else digest(salt, index)
            episodes.append(self.explorer.follow(self.solver.begin(problem, seed)))
        self.solver.run()
        self.explorer.episodes.clear()
        for problem, episode in zip(problems, episodes, strict=True):
            episode.correct = self.solver.is_right(problem, episode.tokens)
        return episodes

    def label(self, problems: Sequence[Problem]) -> list[Episode]:
        """Labels each mismatch of a lossless rollout by how its two branches end.

        The rollout itself is the target's branch, so only the branch that keeps the draft is left to run.
        """
        episodes, branches = self.play(problems), []
        for problem, episode in zip(problems, episodes, strict=True):
            for step in episode.steps:
                (decision,) = step.decisions
                start = episode.tokens[: step.context] + step.drafts[: decision.place + 1]
                branches.append((problem, episode, decision, self.solver.resume(problem, start)))
        self.solver.run()
        for problem, episode, decision, tokens in branches:
            decision.label = LABELS[self.solver.is_right(problem, tokens), episode.correct]
        return episodes
