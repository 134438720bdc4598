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
    settings: Any  # a dataclass of the `train` keys that it reads. It has at least `answer_tokens` and `seed`.

    @abstractmethod
    def __init__(self, config: Config, setup: MethodSetup) -> None:
        """Raises InputError for settings that cannot work."""


class CorpusRecipe(Recipe):
    """The target writes a corpus, with its hidden states, and the drafter is then fitted to that."""

    levels: list[int]  # the depths to record, from the embedding to the last layer

    @abstractmethod
    def trainer(self, record: dict[str, Any], *lesson: Any) -> Fitting:
        """`record` has the fields that all stored configs share, and `lesson` is what `Fitting` takes."""


@dataclass
class Problem:
    prompt: list[int]
    settings: dict[str, Any]  # of sampling
    answer: Any


class Solver(Protocol):
    """The engine, as far as a training on problems needs it."""

    problems: list[Problem]
    eos_tokens: frozenset[int]
    device: torch.device

    def begin(self, problem: Problem, seed: int | None = None) -> list[int]:
        """Queues the problem. Returns its prompt, in the very list that the answer will be appended to."""

    def resume(self, problem: Problem, tokens: list[int]) -> list[int]:
        """The same, from a prompt and the start of an answer. An answer that has ended is left as it is."""

    def run(self) -> None:
        """Finishes all that is queued."""

    def is_right(self, problem: Problem, tokens: list[int]) -> bool: ...


class ProblemRecipe(Recipe):
    """The engine stays loaded, and solves problems with known answers under the method that is being trained."""

    method: Method

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The recipe's own settings that must not change if a training is to resume."""

    @abstractmethod
    def train(self, solver: Solver, work: Path) -> None:
        """Keeps its state in `work`, and leaves the weights in that folder's parent."""
