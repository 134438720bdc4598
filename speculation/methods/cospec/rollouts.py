"""Has the engine solve problems for the arbitrator's training, and turns its answers into episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from spd.speculation.drafter import Drafter, Wanted
from spd.speculation.drafting.merging import Merged
from spd.speculation.method import DriverContext, MethodSetup
from spd.speculation.methods.cospec.arbitrator import SCRATCH_SLOTS, Arbitrator
from spd.speculation.methods.cospec.checkpoint import StoredArbitrator
from spd.speculation.methods.cospec.episodes import LABELS, Episode, Explorer
from spd.speculation.methods.draft.method import find_draft, with_draft
from spd.speculation.policy.schedules import in_rounds
from spd.speculation.sampling.readback import Readback
from spd.speculation.sampling.sampler import digest
from spd.speculation.training.recipe import Problem, Solver
from spd.speculation.tree import Tree


class Following(Merged):
    """Drafts only for the sequences that the explorer follows."""

    def __init__(self, drafter: Drafter, explorer: Explorer) -> None:
        super().__init__(drafter)
        self._episodes = explorer.episodes

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        super().evaluate(trees, [each for each in wanted if id(each[0].tokens) in self._episodes], readback)


class Exploring:
    """Makes `speculation=cospec`, with an arbitrator that training replaces as it goes."""

    def __init__(self, setup: MethodSetup, default_width: int) -> None:
        self.draft, self.explorer = find_draft(setup), Explorer()
        self._drafting = plain = with_draft(in_rounds(setup, default_width), self.draft, setup.device)
        # The draft model counts four times: as drafter, as arbitrator, and twice for the float32 copy in training.
        needs = replace(plain.needs, models=[self.draft.spec] * 4, scratch_slots=SCRATCH_SLOTS)
        self.method = replace(plain, needs=needs, make_drafter=self._drafter, make_arbiter=lambda _: self.explorer)

    @torch.inference_mode()
    def use(self, stored: StoredArbitrator) -> None:
        self.explorer.arbitrator = None  # This frees the old arbitrator's memory before the new one loads.
        self.explorer.arbitrator = Arbitrator(stored, self.draft.load(self._context), self._context.size)

    def _drafter(self, context: DriverContext) -> Drafter:
        self._context = context
        return Following(self._drafting.drafter(context), self.explorer)


@dataclass
class Rollouts:
    solver: Solver
    explorer: Explorer

    def play(self, problems: Sequence[Problem], salt: object = None) -> list[Episode]:
        """Runs one rollout of each problem. With a `salt`, each gets its own seed, so repeats of a problem differ."""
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
        """Labels each mismatch of a lossless rollout by whether each of its two branches ends in the right answer.

        The rollout itself is the target's branch, so only the branch that keeps the draft still has to be run.
        """
        episodes = self.play(problems)
        branches = []
        for problem, episode in zip(problems, episodes, strict=True):
            for step in episode.steps:
                (decision,) = step.decisions
                start = episode.tokens[: step.context] + step.drafts[: decision.place + 1]
                branches.append((problem, episode, decision, self.solver.resume(problem, start)))
        self.solver.run()
        for problem, episode, decision, tokens in branches:
            decision.label = LABELS[self.solver.is_right(problem, tokens), episode.correct]
        return episodes
