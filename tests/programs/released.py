"""A user's program against the first release. It must keep printing samples/released-v1.txt, so never edit it."""

import sys
from dataclasses import dataclass

from spd import LLM, SamplingParams
from spd.engine.method import Method, Seat
from spd.speculation.drafter import Draft, Drafter
from spd.speculation.policy import Policy
from spd.speculation.rounds import Rounds
from spd.speculation.tree import Guess


class Knowing(Drafter):
    """Knows the text, but is wrong at every fourth position."""

    def __init__(self, text):
        self.text = text

    def token(self, position):
        return (self.text + [0] * 9)[position] if position % 4 else 1

    def guesses(self, tree, node):
        return [Guess(self.token(node.position + 1), 0.9)]

    def blocks(self, trees, length):
        return [[Draft(self.token(len(tree.tokens) + index), 0.9) for index in range(length)] for tree in trees]


class Stubborn(Knowing):
    arbitrates = True

    def arbitrate(self, rounds):
        return [[True] * len(each.drafts) for each in rounds]


@dataclass
class Own(Method):
    source: Drafter | None = None

    def drafter(self, seat: Seat):
        return self.source


class InRounds(Own):
    def policy(self, drafter, seat) -> Policy:
        return Rounds(drafter, seat.stages, seat.max_rows, self.width)


def main(model):
    def show(method):
        with LLM(model, 2, speculation=method, transport="local", device="cpu", dtype="float64") as llm:
            (result,) = llm.generate([[5, 6]], SamplingParams(max_tokens=24, temperature=0, ignore_eos=True))
            print(llm.report()["settings"]["speculation"], result.token_ids, result.stats)
        return [5, 6, *result.token_ids]

    text = show(Method())
    show(Method("lookup", 3, False, True))
    show(Own("own", width=2, source=Knowing(text)))
    show(InRounds("rounds", width=3, source=Knowing(text)))
    show(InRounds("stubborn", width=3, source=Stubborn(text)))
    show(Own("stubborn in flight", width=3, source=Stubborn(text)))


if __name__ == "__main__":
    main(sys.argv[1])
