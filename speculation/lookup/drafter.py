"""The drafter for `speculation=lookup`. Combined with an SPD head, it is also the drafter for `speculation=auto`."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from torch import Tensor

from spd.speculation.drafter import MOST_GUESSES, Drafter, Wanted
from spd.speculation.lookup import features
from spd.speculation.lookup.confidence import Evidence, load_prior, situation
from spd.speculation.lookup.matches import LONGEST, TextIndex
from spd.speculation.lookup.ngrams import RANKED, NgramCache
from spd.speculation.readback import Readback
from spd.speculation.tree import Guess, Node, Tree

# When the running hit rate of the head's first guess falls below LEAST_HIT_RATE for a sequence, the head skips that
# sequence for REST_TOKENS tokens. The rate then restarts from RETRY_HIT_RATE.
LEAST_HIT_RATE = 0.25
RETRY_HIT_RATE = 0.3
SMOOTHING = 1 / 32
REST_TOKENS = 128


@dataclass
class Notes:
    """The lookup's state for one sequence."""

    index: TextIndex
    prompt_length: int
    hit_rate: float = 0.4
    rests_until: int = 0  # The head is not run for this sequence until its root reaches this position.


class LookupDrafter(Drafter):
    ranked = RANKED

    def __init__(self, head: Drafter | None = None, may_rest: bool = False) -> None:
        self.head = head or Drafter()
        self.taps = self.head.taps
        self.confidence = load_prior()
        self._may_rest = may_rest
        self._ngrams = NgramCache()
        self._notes: dict[Tree, Notes] = {}

    def sent(self, rows: slice) -> None:
        self.head.sent(rows)

    def observe(self, rows: slice, first_tap: int, features: Tensor) -> None:
        self.head.observe(rows, first_tap, features)

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        resting = {tree for tree, notes in self._notes.items() if tree.root.position < notes.rests_until}
        self.head.rest(list(resting))
        self.head.evaluate(trees, [each for each in wanted if each[0] not in resting], readback)

    def rest(self, trees: Sequence[Tree]) -> None:
        self.head.rest(trees)

    def release(self, tree: Tree) -> None:
        self.head.release(tree)
        self._notes.pop(tree, None)

    def evidence(self, tree: Tree, node: Node, head_guesses: list[Guess] | None) -> tuple[str, Evidence]:
        if tree not in self._notes:
            self._notes[tree] = Notes(TextIndex(tree.tokens), len(tree.tokens) - tree.sampler.generated.total())
        notes = self._notes[tree]
        draw = tree.draw_after(node)
        ending = [*tree.tokens[-LONGEST:], *draw.path][-LONGEST:]
        evidence: Evidence = {}
        features.from_matches(evidence, notes.index.matches(ending), tree.tokens, notes.prompt_length)
        features.from_ngrams(evidence, self._ngrams.recall(ending))
        if head_guesses:
            evidence = features.with_head(evidence, head_guesses)
        if tree.sampler.temperature:
            features.from_noise(evidence, draw)
        return situation(tree.sampler.temperature > 0, bool(head_guesses)), evidence

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        name, evidence = node.evidence = self.evidence(tree, node, node.head_guesses)
        ranked = sorted(self.confidence[name].probabilities(evidence).items(), key=itemgetter(1), reverse=True)
        return list(map(Guess._make, ranked[:MOST_GUESSES]))

    def learn(self, tree: Tree, token: int, best: list[Guess]) -> None:
        root = tree.root
        self._ngrams.note(tree.tokens, best)
        if root.evidence:
            name, evidence = root.evidence
            self.confidence[name].update(evidence, token)
        if self._may_rest and root.head_guesses and (notes := self._notes.get(tree)):
            notes.hit_rate += SMOOTHING * ((root.head_guesses[0].token == token) - notes.hit_rate)
            if notes.hit_rate < LEAST_HIT_RATE:
                notes.hit_rate = RETRY_HIT_RATE
                notes.rests_until = root.position + REST_TOKENS


class BareLookup(Drafter):
    """The baseline for benchmarks. It guesses only the token that followed the most recent of the longest matches."""

    def __init__(self) -> None:
        self._indices: dict[Tree, TextIndex] = {}

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        ending = [*tree.tokens[-LONGEST:], *tree.draw_after(node).path][-LONGEST:]
        matches = self._indices.setdefault(tree, TextIndex(tree.tokens)).matches(ending)
        if not matches:
            return []
        best = max(matches, key=lambda place: (matches[place], place))
        return [Guess(tree.tokens[best], 1.0)]

    def release(self, tree: Tree) -> None:
        self._indices.pop(tree, None)
