"""The arbitrator as it runs during decoding, and the acceptance rule that uses it.

It reads the committed text, which stays in its KV cache between rounds, and then one block with bidirectional
attention: a separator, the drafts, a separator, and the target's choices.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch

from spd.speculation.cospec.checkpoint import StoredArbitrator
from spd.speculation.draft.model import DraftModel
from spd.speculation.drafter import Arbiter, Round
from spd.speculation.tree import Tree
from spd.stages.loading.loader import Target
from spd.stages.packet import CacheSize, PacketBuilder


def appended(separator: int, drafts: Sequence[int], choices: Sequence[int]) -> list[int]:
    return [separator, *drafts, separator, *choices]


class Arbitrator:
    def __init__(self, stored: StoredArbitrator, draft: Target, size: CacheSize, max_rows: int) -> None:
        self._backend, self._context = draft.backend, draft.spec.context
        model = Target(draft.backend, draft.spec, stored.merged_into(draft.weights))
        size = replace(size, max_rows=2 * max_rows)  # The arbitrator's block has two rows for each row of a round.
        self._model = DraftModel(model, size, max_rows)
        self._separator = stored.config.separator
        weight, bias = stored.tensors["head.weight"], stored.tensors["head.bias"]
        self._head = draft.backend.linear([weight], 1, draft.spec.hidden_size, norm=model.final_norm, bias=bias)
        self._slots = size.spare_slots(draft.backend.block_size)

    def chances(self, rounds: Sequence[Round]) -> list[list[float]]:
        """Returns the probability of keeping each draft, or 0 if the round exceeds the arbitrator's context."""
        readable = [each for each in rounds if len(each.tree.tokens) + 2 * len(each.drafts) + 2 <= self._context]
        chances = self._read(readable) if readable else []
        found = dict(zip((each.tree for each in readable), chances, strict=True))
        return [found.get(each.tree, [0.0] * len(each.drafts)) for each in rounds]

    def release(self, tree: Tree) -> None:
        self._model.release(tree)

    def _read(self, rounds: Sequence[Round]) -> list[list[float]]:
        self._model.catch_up([each.tree for each in rounds])
        builder, wanted = PacketBuilder(), list[int]()
        for tree, drafts, choices, _ in rounds:
            tokens = list(map(self._model.known, appended(self._separator, drafts, choices)))
            wanted += range(builder.size + 1, builder.size + 1 + len(drafts))
            builder.begin_segment(tree.blocks, tree.state, 0)
            builder.add_block(tokens, len(tree.tokens), self._slots[builder.size : builder.size + len(tokens)])
        hidden = self._model.stage(builder.build(), None)[-1][self._backend.upload(wanted)]
        chances = iter(torch.sigmoid(self._head(hidden)[:, 0].double()).tolist())
        return [list(islice(chances, len(each.drafts))) for each in rounds]


@dataclass
class Threshold(Arbiter):
    """Keeps a draft if the arbitrator's probability is above the threshold."""

    arbitrator: Arbitrator
    threshold: float

    def arbitrate(self, rounds: Sequence[Round]) -> list[list[bool]]:
        return [[chance > self.threshold for chance in each] for each in self.arbitrator.chances(rounds)]

    def release(self, tree: Tree) -> None:
        self.arbitrator.release(tree)
