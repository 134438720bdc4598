"""A recipe is how one method's weights are trained. The engine runs it, and the recipe never sees the engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from spd.configs.schema import Config
from spd.speculation.method import Method, MethodSetup
from spd.speculation.training.fitting import Fitting


class Recipe(ABC):
    settings: Any  # A dataclass of the `train` keys that the recipe reads, including `answer_tokens` and `seed`.

    @abstractmethod
    def __init__(self, config: Config, setup: MethodSetup) -> None:
        """Raises InputError for settings that cannot work."""


class CorpusRecipe(Recipe):
    """The target generates a corpus, its hidden states are recorded, and the drafter is then trained on them."""

    levels: list[int]  # The depths at which to record hidden states, from the embedding to the last layer.

    @abstractmethod
    def trainer(self, record: dict[str, Any], *lesson: Any) -> Fitting:
        """Builds the trainer.

        `record` has the fields that all stored configs share. `lesson` is the arguments of `Fitting`: the teacher, the
        corpus and the schedule.
        """


@dataclass
class Problem:
    prompt: list[int]
    settings: dict[str, Any]  # The sampling settings.
    answer: Any


class Solver(Protocol):
    """The part of the engine's interface that a training on problems needs."""

    problems: list[Problem]
    eos_tokens: frozenset[int]
    device: torch.device

    def begin(self, problem: Problem, seed: int | None = None) -> list[int]:
        """Queues the problem. Returns its prompt tokens, in the same list that the answer will be appended to."""

    def resume(self, problem: Problem, tokens: list[int]) -> list[int]:
        """Like `begin`, but continues from a prompt and the start of an answer. A finished answer is left as it is."""

    def run(self) -> None:
        """Runs the engine until all queued problems are finished."""

    def is_right(self, problem: Problem, tokens: list[int]) -> bool: ...


class ProblemRecipe(Recipe):
    """The engine stays loaded, and solves problems with known answers under the method that is being trained."""

    method: Method

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Returns the recipe's own settings that must not change if a training is to resume."""

    @abstractmethod
    def train(self, solver: Solver, work: Path) -> None:
        """Runs the training. It keeps its state in `work`, and writes the weights to that folder's parent."""
