"""What a method sends, and when it drafts. The scheduler and the driver know methods only through this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil

from torch import Tensor

from spd.speculation.drafter import Drafter, ExtraRowSource, Wanted
from spd.speculation.readback import Readback
from spd.speculation.tree import Node, Tree


@dataclass
class Verdict:
    """What the target says follows one row."""

    token: int = 0
    logprob: float = 0.0
    overruled: bool = False  # whether a `Review` has put a draft in the place of the target's token
    best: list[tuple[int, float]] = field(default_factory=list)  # tokens and their logprobs


class Review(ABC):
    """A second look at a packet's verdicts before they are committed. It makes a method lossy."""

    @abstractmethod
    def queue(self, verified: Wanted, logits: Tensor, logsumexp: Tensor, readback: Readback) -> None:
        """Asks the device for what it needs of these nodes' logits: [nodes, vocabulary] and [nodes, 1]."""

    @abstractmethod
    def revise(self, verified: Wanted, verdicts: dict[Node, Verdict]) -> None:
        """May change the verdicts, once they have reached the host."""


class Policy:
    """The base class is plain decoding. On each tick the calls come in the order in which they stand here."""

    drafts = False  # whether requests need cache beyond their committed tokens
    wants_verdicts = False  # whether `beside` can spare work if it knows which drafts have missed
    extra_rows: ExtraRowSource | None = None
    review: Review | None = None

    def __init__(self, drafter: Drafter, stages: int, max_rows: int) -> None:
        self.drafter, self.stages, self.max_rows = drafter, stages, max_rows

    def pick(self, ready: list[Tree], running: int) -> list[Tree]:
        """Which of the trees whose root is unsent, oldest first, go into this packet.

        An even share for each packet in the ring, so that a batch does not travel as one lump.
        """
        return ready[: min(self.max_rows, ceil(running / self.stages))]

    def rows_for(self, roots: int) -> int:
        """The rows that the picked trees take before prompts get theirs."""
        return roots

    def grow(self, running: Sequence[Tree], picked: Sequence[Tree], rows: int) -> list[tuple[Tree, Node]]:
        """Adds drafts to the trees, for a packet that has `rows` already. Returns them, parents first."""
        return []

    def beside(self, running: Sequence[Tree], readback: Readback) -> None:
        """The drafter's work while the stages run."""
        self.drafter.evaluate(running, [], readback)

    def record(self, rows: int, tokens: int, accepted: int) -> None:
        """What a tick of decoding has cost and given."""

    def release(self, tree: Tree) -> None:
        """The request has finished, or is pre-empted."""
        self.drafter.release(tree)
