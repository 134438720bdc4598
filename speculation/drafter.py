"""What the engine asks of a source of guesses. `drafting/` has the parts that drafters share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

from spd.speculation.sampling.readback import Readback
from spd.speculation.taps import Taps
from spd.speculation.tree import Guess, Node, Tree
from spd.stages.execution.extra_rows import ExtraRows

MOST_GUESSES = 8  # The built-in drafters make at most this many guesses after one node.

Wanted = Sequence[tuple[Tree, Node]]


class Learner(ABC):
    """Improves a drafter between ticks."""

    least_hit_rate: float  # How often a first guess must be right to be worth a pass. Measured times may raise it.

    @abstractmethod
    def step(self, running: Collection[Tree], job_seconds: float) -> None:
        """Called before each tick, with the time of all ticks so far, its own included. It works for its share."""


class Drafter:
    """A drafter that works on the host overrides `guesses`, and one that uses the device overrides `evaluate`."""

    taps: Taps | None = None  # Where it wants the hidden states that its method's `Needs` name.
    ranked = 0  # `learn` receives this many of the target's likeliest tokens.
    learner: Learner | None = None
    # Takes the nodes that a packet is about to verify and the number of running sequences. Returns rows of the
    # drafter's own that are to run through the last stage with that packet.
    extra_rows: Callable[[Wanted, int], ExtraRows | None] | None = None
    # Gives a new draft its `head_guesses` from what an earlier pass has left on the host.
    recall: Callable[[Tree, Node], None] | None = None

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        """Returns the tokens that may follow `node`, best first. It must not use the device."""
        return node.head_guesses or []

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        """Queues the device work that gives the `wanted` nodes their guesses at the readback's next `fetch`.

        It may answer for a whole chain below a node, or leave a node for later. A drafter with taps is offered the
        trees' `finished` rows only once, and not at all while drafting rests.
        """

    def learn(self, tree: Tree, token: int, best: list[Guess]) -> None:
        """Called when the target has chosen `token` after the tree's root, just before that token is committed."""

    def release(self, tree: Tree) -> None:
        """Called when the sequence has finished or is pre-empted."""

    def idle_pass(self, rows: int) -> None:
        """Queues the device work of one forward pass over `rows` rows of no sequence. It is timed at start-up."""
