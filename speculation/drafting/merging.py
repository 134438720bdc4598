"""Makes one drafter of any others."""

from collections.abc import Sequence
from typing import Any

from spd.speculation.drafter import Drafter, Wanted
from spd.speculation.sampling.readback import Readback
from spd.speculation.tree import Guess, Node, Tree, pooled


class Merged(Drafter):
    """Passes each call on to all of its parts, and pools their guesses. With one part, it is a base for a wrapper."""

    def __init__(self, *parts: Drafter, judge: Drafter | None = None) -> None:
        """`judge` is a part that weighs the others' `head_guesses` itself. Its guesses are then the only ones."""
        self.parts, self.ranked = parts, max(part.ranked for part in parts)
        shared = "taps", "learner", "extra_rows", "recall"
        self.taps, self.learner, self.extra_rows, self.recall = (_only(parts, name) for name in shared)
        if judge or len(parts) == 1:  # A wide tick asks for guesses dozens of times, so it does not come through here.
            self.guesses = (judge or parts[0]).guesses  # type: ignore[method-assign]

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        return pooled(*(part.guesses(tree, node) for part in self.parts))

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        for part in self.parts:
            part.evaluate(trees, wanted, readback)

    def learn(self, tree: Tree, token: int, best: list[Guess]) -> None:
        for part in self.parts:
            part.learn(tree, token, best)

    def release(self, tree: Tree) -> None:
        for part in self.parts:
            part.release(tree)

    def idle_pass(self, rows: int) -> None:
        for part in self.parts:
            part.idle_pass(rows)


def _only(parts: Sequence[Drafter], name: str) -> Any:
    first, *others = [value for part in parts if (value := getattr(part, name))] or [None]
    if any(other is not first for other in others):
        raise ValueError(f"Merged drafters cannot each have their own `{name}`. Give them one to share.")
    return first
