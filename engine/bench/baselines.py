"""Methods that exist only to be compared with."""

import random
from collections.abc import Sequence
from dataclasses import replace

from spd.speculation.drafter import Drafter
from spd.speculation.method import Method, MethodSetup
from spd.speculation.methods.draft import method as draft
from spd.speculation.methods.lookup.matches import TextIndex, ending_of, longest
from spd.speculation.rules import Arbiter, Round
from spd.speculation.sampling.sampler import digest
from spd.speculation.tree import Guess, Node, Tree


class BareLookup(Drafter):
    """Guesses only the token that followed the most recent of the longest matches."""

    def __init__(self) -> None:
        self._indices: dict[Tree, TextIndex] = {}

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        matches = self._indices.setdefault(tree, TextIndex(tree.tokens)).matches(ending_of(tree, node))
        return [Guess(tree.tokens[longest(matches)], 1.0)] if matches else []

    def release(self, tree: Tree) -> None:
        self._indices.pop(tree, None)


class Coin(Arbiter):
    def __init__(self, keep: float) -> None:
        self._keep = keep

    def arbitrate(self, rounds: Sequence[Round]) -> list[list[bool]]:
        choosers = [random.Random(digest(each.tree.sampler.key, len(each.tree.tokens))) for each in rounds]
        return [[coin.random() < self._keep for _ in each.drafts] for coin, each in zip(choosers, rounds, strict=True)]


def chain(setup: MethodSetup) -> Method:
    """A baseline for wide ticks, which sends the continuation of the longest lookup match as one chain."""
    return Method("chain", setup.settings.width or draft.WIDTH, make_drafter=lambda _: BareLookup())


def lock_step(setup: MethodSetup) -> Method:
    """MineDraft's baseline: one batch that drafts, and then verifies."""
    return replace(draft.from_settings(setup), groups=1)


def random_arbitration(keep: float, setup: MethodSetup) -> Method:
    """CoSpec's baseline: it keeps each mismatch with the same probability."""
    return replace(draft.from_settings(setup), make_arbiter=lambda _: Coin(keep), lossy={"keep": keep})
