"""The four roles that a method's objects can play. Policies call them.

- A `Drafter` guesses what follows any node of a tree.
- A `BlockDrafter` writes a whole chain of drafts behind a root.
- An `ExtraRowSource` runs rows of its own through the driver's stage, beside a packet's.
- An `Arbiter` decides whether a draft stands although the target chose another token.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from spd.speculation.acceptance import Proposal
from spd.speculation.readback import Readback
from spd.speculation.tree import Guess, Node, Tree
from spd.stages.stage import ExtraRows

MOST_GUESSES = 8  # that the built-in drafters make after one node

Wanted = Sequence[tuple[Tree, Node]]


class Drafter:
    """The base class never guesses. A subclass needs only `guesses`; the other methods tell it what happens.

    Each row in flight has a number, from 1. A number is used again two ticks after its packet was verified.
    """

    taps: Sequence[int] = ()  # the depths to deliver to `observe`, ascending. Depth j is after j layers.
    ranked = 0  # how many of the target's best tokens to deliver to `learn`

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        """What may follow `node`, best first. It must not use the device: `evaluate` is for that."""
        return []

    def sent(self, rows: slice) -> None:
        """A packet has entered the pipeline with these row numbers."""

    def observe(self, rows: slice, first_tap: int, features: Tensor) -> None:
        """One stage's taps for one packet have arrived: [taps, rows, hidden]."""

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        """Takes each tree's `finished` rows, and queues the device work that guessing after `wanted` needs."""
        self.rest(trees)

    def rest(self, trees: Sequence[Tree]) -> None:
        """Called in place of `evaluate` when drafts would not pay. Drops the `finished` rows."""
        for tree in trees:
            tree.finished.clear()

    def learn(self, tree: Tree, token: int, best: list[Guess]) -> None:
        """The target has chosen `token` after the tree's root, and the root is about to move on."""

    def release(self, tree: Tree) -> None:
        """The sequence has finished, or is pre-empted."""


class Draft(NamedTuple):
    token: int
    probability: float  # the drafter's own
    proposal: Proposal | None = None


Block = list[Draft]


class BlockDrafter(Drafter, ABC):
    @abstractmethod
    def blocks(self, trees: Sequence[Tree], length: int) -> list[Block]:
        """For each tree, a chain of at most `length` drafts to follow its root."""


class ExtraRowSource(ABC):
    @abstractmethod
    def extra_rows(self, verified: Wanted, running: int) -> ExtraRows | None:
        """The rows to run with the packet that carries these nodes, while so many sequences are running."""


class Round(NamedTuple):
    """A block of drafts, with the token that the target would have put in each one's place."""

    tree: Tree
    drafts: list[int]
    choices: list[int]
    logprobs: list[float]  # the target's, of the drafts


class Arbiter(ABC):
    @abstractmethod
    def arbitrate(self, rounds: Sequence[Round]) -> list[list[bool]]:
        """For each draft of each round, whether it stands. Only rounds with a mismatch are shown."""

    def release(self, tree: Tree) -> None:  # noqa: B027 - most have nothing to drop
        """The sequence has finished, or is pre-empted."""
