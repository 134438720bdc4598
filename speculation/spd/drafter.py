"""Feeds the head the hidden states that each token in flight has so far, and turns its logits into guesses."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spd.speculation.acceptance import Proposal
from spd.speculation.drafter import Drafter, Wanted
from spd.speculation.readback import Readback
from spd.speculation.sampling import PROPOSAL, TARGET, filtered, perturbed
from spd.speculation.spd.checkpoint import StoredHead
from spd.speculation.spd.head import Head
from spd.speculation.tree import Guess, Node, Tree
from spd.stages.loading.loader import Target
from spd.stages.packet import CacheSize, PacketBuilder


class SpdDrafter(Drafter):
    def __init__(
        self, stored: StoredHead, target: Target, size: CacheSize, row_numbers: int, candidates: int, ratio_rule: bool
    ) -> None:
        self.taps = stored.config.anchors[1:]
        # The feature buffer has a row for each row number, and then one row per sequence. The latter keeps the
        # sequence's newest finished token, which the next token needs as its parent.
        self.head = Head(stored, target, size, row_numbers + size.states)
        self._kept_rows = row_numbers
        # The type of each row, indexed by row number. Row 0 stands for any row that has not been sent.
        self._types = np.zeros(row_numbers, np.int64)
        self._backend, self._vocab_size = target.backend, target.spec.vocab_size
        # For each tree, the position after the last row that `rest` discarded. The head has no KV entries for such
        # rows, so it treats the sequence as if it began at this position.
        self._origins: dict[Tree, int] = {}
        self._candidates = min(candidates, len(stored.token_ids))
        self._ratio_rule = ratio_rule

    def sent(self, rows: slice) -> None:
        self._types[rows] = 0

    def observe(self, rows: slice, first_tap: int, features: Tensor) -> None:
        self.head.features[rows, first_tap : first_tap + len(features)] = features.transpose(0, 1)
        self._types[rows] = first_tap + len(features)

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        return node.head_guesses or []

    def rest(self, trees: Sequence[Tree]) -> None:
        for tree in trees:
            if tree.finished:
                self._origins[tree] = tree.finished[-1][0] + 1
                tree.finished.clear()

    def release(self, tree: Tree) -> None:
        self._origins.pop(tree, None)

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        logits = self.logits(trees, wanted)
        if logits is not None:
            self._rank(logits, wanted, readback)

    def logits(self, trees: Sequence[Tree], wanted: Wanted) -> Tensor | None:
        """Runs the head once over the newly finished rows and the paths to the `wanted` nodes.

        Returns [wanted, draft vocabulary], or None if no node is wanted.
        """
        paths: dict[Tree, dict[Node, None]] = {tree: {} for tree in trees if tree.finished}
        for tree, node in wanted:
            paths.setdefault(tree, {}).update(dict.fromkeys([tree.root, *tree.path(node)]))
        if not paths:
            return None

        builder = PacketBuilder()
        sources = []
        kept = []
        deepest = len(self.taps)
        index: dict[Node, int] = {}
        for tree, nodes in paths.items():
            builder.begin_segment(tree.blocks, tree.state, 0)
            origin = self._origins.get(tree, 0)
            first = tree.finished[0][0] if tree.finished else tree.root.position
            parent_type = deepest if first > origin else -1
            parent = (tree.tokens[first - 1], self._kept_rows + tree.state, parent_type)
            for position, row in tree.finished:
                builder.add_row(0, position - origin, tree.home(position - origin))
                sources.append(((tree.tokens[position], row, deepest), parent))
                parent = sources[-1][0]
            if tree.finished:
                kept.append((parent[1], self._kept_rows + tree.state))
                tree.finished.clear()
            for node in nodes:
                index[node] = builder.size
                position = node.position - origin
                builder.add_row(0, position, node.spare or tree.home(position), tree.tail(node))
                own = (node.token, node.row, int(self._types[node.row]))
                sources.append((own, sources[index[node.parent]][0] if node.parent else parent))

        arrays = {"sources": np.array(sources), "wanted": np.array([index[node] for _, node in wanted], np.int64)}
        logits = self.head.run(builder.build(), arrays)
        if kept:
            source, target = self._backend.upload(np.array(kept).T)
            self.head.features[target] = self.head.features[source]
        return logits[: len(wanted)] if wanted else None

    def _rank(self, logits: Tensor, wanted: Wanted, readback: Readback) -> None:
        token_ids = self.head.token_ids
        draws = [tree.draw_after(node) for tree, node in wanted]
        kernels = self._backend.sampler
        scores = logits.to(self._backend.precise_dtype)
        distributions = None
        if any(draw.sampler.temperature for draw in draws):
            scores = filtered(scores, draws, kernels)
            if self._ratio_rule:
                distributions = scores.new_zeros(len(scores), self._vocab_size)
                distributions.index_copy_(1, token_ids, scores.softmax(1))
            scores = perturbed(scores, draws, token_ids, PROPOSAL if self._ratio_rule else TARGET, kernels)
        columns, total = kernels.likeliest(scores.to(self._backend.precise_dtype), self._candidates)
        chances = (scores.gather(1, columns) - total).exp()

        def receive(rows: list[list[list[float]]]) -> None:
            for row, ((tree, node), (tokens, probabilities)) in enumerate(zip(wanted, rows, strict=True)):
                node.head_guesses = [Guess(int(t), p) for t, p in zip(tokens, probabilities, strict=True) if p]
                node.guesses = None
                if distributions is not None and tree.sampler.temperature and node.head_guesses:
                    node.proposal = Proposal(node.head_guesses[0].token, distributions[row])

        readback.later(torch.stack([token_ids[columns].double(), chances.double()], 1), receive)
