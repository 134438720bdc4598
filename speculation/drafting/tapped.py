"""What the drafters that read the target's hidden states share: a KV cache in the target's slots, and ranking."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor

from spd.speculation.drafter import Drafter, Wanted
from spd.speculation.drafting.ranking import Correction, GuessRanker
from spd.speculation.method import DriverContext
from spd.speculation.sampling.ratio import Proposal
from spd.speculation.sampling.readback import Readback
from spd.speculation.taps import Taps
from spd.speculation.tree import Node, Tree
from spd.stages.backends.runner import Runner
from spd.stages.block_table import BlockTable
from spd.stages.packet import PacketBuilder


class TappedHead(Protocol):
    features: Tensor  # [taps, at least as many rows as there are row numbers, hidden]
    runner: Runner  # It returns what `logits` takes for the wanted nodes.
    token_ids: Tensor  # The token that each logit stands for.

    def logits(self, outputs: Tensor, probes: Tensor) -> Tensor:
        """`probes` has the drafter's `_probe` for each node."""


def by_tree(trees: Sequence[Tree], wanted: Wanted) -> dict[Tree, list[Node]]:
    """Returns the wanted nodes of each tree that has any, or that has finished rows."""
    nodes: dict[Tree, list[Node]] = {tree: [] for tree in trees if tree.finished}
    for tree, node in wanted:
        nodes.setdefault(tree, []).append(node)
    return nodes


class TappedDrafter(Drafter):
    taps: Taps

    def __init__(
        self,
        head: TappedHead,
        context: DriverContext,
        candidates: int,
        ratio_rule: bool = False,
        correction: Correction | None = None,
    ) -> None:
        target, size = context.target, context.size
        self.taps = Taps(head.features)
        self._runner, self._token_ids, self._vocab_size = head.runner, head.token_ids, target.spec.vocab_size
        # For each tree: its *origin*, and the position of the next finished row. The head has no KV entries for rows
        # that it was never offered. So it treats the sequence as if it began after the last of them, at the origin, and
        # at the start of that position's block. The mark on a block is the origin under which its entries were written.
        self._read: dict[Tree, tuple[int, int]] = {}
        self._signature = object()  # The key of those marks.
        source, in_flight = head.runner.buffers.output, (size.states - 1) * size.lookahead
        self.ranker = GuessRanker(
            target.backend, source, head.logits, head.token_ids, candidates, in_flight, ratio_rule, correction
        )

    def idle_pass(self, rows: int) -> None:
        self.ranker.idle(self._runner.idle(rows), rows)

    def release(self, tree: Tree) -> None:
        self._read.pop(tree, None)

    def _begin_segment(self, tree: Tree, builder: PacketBuilder) -> int:
        """Returns the tree's origin. The caller must add its finished rows."""
        table, first = tree.table, tree.finished[0][0] if tree.finished else tree.root.position
        origin, expected = self._read.get(tree) or (_inherited_origin(table, self._signature), table.cached)
        if first != expected:
            origin = first
        self._read[tree] = origin, first + len(tree.finished)
        builder.begin_segment(table.blocks[origin // table.block_size :], table.state, 0)
        return origin

    def _probe(self, tree: Tree, node: Node) -> int:
        return 0

    def _rank(self, levels: Tensor, wanted: Wanted, readback: Readback) -> None:
        """Queues the guesses after the `wanted` nodes, from the runner's output for them."""
        if wanted:
            picks = [(t.sampler, node.position + 1, row, self._probe(t, node)) for row, (t, node) in enumerate(wanted)]
            self.ranker.queue(levels, picks, readback, partial(self._receive, wanted))

    def _receive(self, wanted: Wanted, results: NDArray[Any]) -> None:
        distributions, guesses = self.ranker.distributions, self.ranker.guesses(results, len(wanted))
        for (_, node), own in zip(wanted, guesses, strict=True):
            node.receive(own)
        if distributions is None:
            return
        for row, ((tree, node), own) in enumerate(zip(wanted, guesses, strict=True)):
            if tree.sampler.temperature and own:
                whole = distributions.new_zeros(self._vocab_size).index_copy_(0, self._token_ids, distributions[row])
                node.proposal = Proposal(own[0].token, whole)


def _inherited_origin(table: BlockTable, signature: object) -> int:
    """Returns the origin of the head's entries in the table's cached prefix, or the prefix's end if it has none."""
    marks = table.cached_marks(signature)
    origin = marks[-1] if marks else None
    return origin if origin is not None and set(marks[origin // table.block_size :]) == {origin} else table.cached
