"""Samples the target's tokens for the packet that has left the last stage, and accepts the drafts that match."""

from math import exp
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from spd.engine.core.scheduler import InFlightPacket, SequenceRows
from spd.engine.core.scoring import Scoring
from spd.engine.requests.logprobs import packed
from spd.engine.requests.request import Sequence
from spd.speculation.policy.constrained import have_masks
from spd.speculation.policy.policy import Policy
from spd.speculation.sampling.choosing import BEST, LOGPROB, NOT_FINITE, TOKEN, Pick, TokenChooser
from spd.speculation.sampling.readback import Readback
from spd.speculation.tree import Node, Tree, as_guesses, path_tokens


class Verification:
    """Verifies one packet in two steps, with a host sync between them.

    `queue` launches the sampling on the device, and `commit` applies the sampled tokens to the sequences.
    """

    def __init__(self, sent: InFlightPacket | None, policy: Policy) -> None:
        self._drafter, self._rule = policy.listener, policy.rule
        self.drafted = self.accepted = 0
        self._parts: list[SequenceRows] = []
        self._picks: list[Pick] = []  # one for each row that needs logits
        self._places: dict[Node, int] = {}  # each such row's node, and its index in `_picks` and `_results`
        self._results: list[list[float]] = []  # the columns are those of `TokenChooser`
        self._logprobs: int | None = None  # the most alternatives that any of the sequences asks for
        self._scorings: list[Scoring] = []
        self._unanswered: list[Sequence] = []  # those whose prompt ends here, and which ask for no tokens
        if sent:
            self._list_rows(sent)

    def _list_rows(self, sent: InFlightPacket) -> None:
        first, stop = sent.rows.start, sent.rows.stop
        picks, places = self._picks, self._places
        for part in sent.parts:
            sequence, tree, prefill, first_row = part
            if sequence.tree is not tree:  # it has finished, or was aborted or pre-empted, since these rows were sent
                continue
            if prefill and sequence.is_scoring:
                self._scorings.append(Scoring(sequence, prefill, first_row - first))
            # A node is verified only after its ancestors, so a packet has nodes to verify only if it carries the tree's
            # root. Prefill chunks are kept too, because the drafter needs their rows.
            if not first <= tree.root.row < stop:
                self._parts += [part] if prefill else []
                continue
            self._parts.append(part)
            if len(tree.tokens) == sequence.request.max_length:
                self._unanswered.append(sequence)
                continue
            if sequence.logprobs is not None:
                self._logprobs = max(self._logprobs or 0, sequence.request.settings["logprobs"])
            constraint = tree.sampler.constraint
            if constraint and constraint.rules.compute_apart and not have_masks(tree.root, constraint.root):
                tree.drop_drafts()
            nodes = [tree.root]
            for node in nodes:  # The list grows by each node's children.
                draft = 0
                if node.children:
                    nodes += [child for child in node.children.values() if first <= child.row < stop]
                    draft = next(iter(node.children)) if self._rule.judges_rounds else 0
                places[node] = len(picks)
                picks.append((tree.sampler, node.position + 1, node.row - first, draft))

    @property
    def stale(self) -> bool:
        """Whether none of the packet's rows is needed any longer, so that the last stage can skip them."""
        return not self._parts

    def nodes(self) -> list[tuple[Tree, Node]]:
        trees = {id(tree.sampler): tree for _, tree, _, _ in self._parts}
        return [(trees[id(pick[0])], node) for node, pick in zip(self._places, self._picks, strict=True)]

    def queue(self, levels: Tensor, chooser: TokenChooser, readback: Readback) -> None:
        """`levels[-1]` holds the packet's hidden states after the last layer."""
        for scoring in self._scorings:
            scoring.queue(levels, chooser, readback)
        if self._picks:
            nodes = list(self._places)
            rule = self._rule.resample(self.nodes, chooser.kernels) if self._rule.shapes_text else None
            chooser.queue(
                levels, self._picks, lambda i: path_tokens(nodes[i]), readback, self._receive, self._logprobs, rule
            )

    def _receive(self, results: NDArray[Any]) -> None:
        self._results = results[: len(self._picks)].tolist()

    def missed(self) -> set[Tree]:
        """Returns the trees in which no draft matches the target's next token. Call it after the host sync."""
        places = ((tree, self._places.get(tree.root)) for _, tree, _, _ in self._parts)
        return {tree for tree, i in places if i is not None and self._results[i][TOKEN] not in tree.root.children}

    def commit(self, tick: int) -> list[Sequence]:
        """Appends the verified tokens to their sequences. Returns each sequence once per token, or if it ends."""
        gained = self._commit_scores() if self._scorings or self._unanswered else []
        places, results, drafter = self._places, self._results, self._drafter
        overruled = self._rule.revise(self.nodes, results) if self._rule.shapes_text else ()
        ranked = BEST + 2 * drafter.ranked
        for sequence, tree, prefill, first_row in self._parts:
            if prefill and drafter.taps:
                tree.finished += zip(prefill, range(first_row, first_row + len(prefill)), strict=True)
            root = tree.root
            sequence.passes += sequence.has_started and root in places
            while root in places and not sequence.finish_reason:
                result = results[places[root]]
                token = int(result[TOKEN])
                if token == NOT_FINITE:
                    sequence.fail_on_logits(len(tree.tokens))
                    gained.append(sequence)
                    break
                if drafter.taps:
                    tree.finished.append((root.position, root.row))
                best = []
                if ranked > BEST:
                    best = as_guesses(map(int, result[BEST:ranked:2]), map(exp, result[BEST + 1 : ranked : 2]))
                drafter.learn(tree, token, best)
                if root.children:
                    sequence.drafted += 1
                    self.drafted += 1
                if tree.commit(token):
                    sequence.accepted += 1
                    self.accepted += 1
                    sequence.kept_mismatches += root in overruled
                if sequence.logprobs is not None:
                    likeliest = result[BEST : BEST + 2 * sequence.request.settings["logprobs"]]
                    sequence.logprobs.append(packed(token, result[LOGPROB], likeliest))
                sequence.committed(tick)
                gained.append(sequence)
                root = tree.root
        return gained

    def _commit_scores(self) -> list[Sequence]:
        """Returns the sequences that end without a token."""
        for scoring in self._scorings:
            scoring.commit()
        for sequence in self._unanswered:
            sequence.finish_reason = sequence.finish_reason or "length"
        return [sequence for sequence, _, _, _ in self._parts if sequence.finish_reason]
