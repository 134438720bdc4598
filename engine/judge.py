"""Samples from the packet that has left the last stage, and commits what its drafts got right."""

from dataclasses import dataclass, field
from itertools import groupby
from math import exp
from operator import itemgetter

import torch
from torch import Tensor

from spd.engine.request import Sample
from spd.engine.scheduler import Flight, Part
from spd.speculation.acceptance import next_tokens
from spd.speculation.drafter import Drafter, Round
from spd.speculation.readback import Readback
from spd.speculation.sampling import to_device
from spd.speculation.tree import Guess, Node, Tree
from spd.stages.backends.sampler import SamplerKernels


@dataclass
class Verdict:
    """What the target says follows one row."""

    token: int = 0
    logprob: float = 0.0
    draft_logprob: float = 0.0  # of the draft that follows the row; only for a drafter that arbitrates
    overruled: bool = False
    best: list[tuple[int, float]] = field(default_factory=list)  # tokens and their logprobs


class Judgement:
    """Made in two steps, `queue` and `commit`, with a host sync between them."""

    def __init__(self, flight: Flight | None, drafter: Drafter) -> None:
        self._drafter = drafter
        self.accepted = 0
        self._parts: list[Part] = []
        self._rows: list[tuple[Sample, Tree, Node]] = []
        self.indices: list[int] = []  # the packet's rows that need logits
        for part in flight.parts if flight else ():
            # Every live node descends from its root, so only a packet that carries the root has any.
            if flight and part.live and (part.prefill or flight.carries(part.tree.root)):
                nodes = list(filter(flight.carries, part.tree.nodes()))
                self._parts.append(part)
                self._rows += [(part.sample, part.tree, node) for node in nodes]
                self.indices += [node.row - flight.rows.start for node in nodes]
        self._verdicts = {node: Verdict() for _, _, node in self._rows}

    @property
    def stale(self) -> bool:
        return not self._parts

    @property
    def nodes(self) -> list[tuple[Tree, Node]]:
        return [(tree, node) for _, tree, node in self._rows]

    def queue(self, logits: Tensor, kernels: SamplerKernels, readback: Readback) -> None:
        nodes = [node for _, _, node in self._rows]
        proposals = {row: node.proposal for row, node in enumerate(nodes) if node.proposal and node.children}
        tokens = next_tokens(logits, [tree.draw_after(node) for _, tree, node in self._rows], proposals, kernels)
        readback.later(tokens, self._receive_tokens)
        asked = [sample.request.settings["logprobs"] for sample, _, _ in self._rows if sample.logprobs is not None]
        if asked or self._drafter.ranked or self._drafter.arbitrates:
            best, total = kernels.likeliest(logits, min(max([self._drafter.ranked, *asked]), logits.shape[1]))
            logprobs = logits.gather(1, torch.cat([tokens[:, None], best], 1)).double() - total
            readback.later(torch.cat([logprobs, best.double()], 1), self._receive_logprobs)
        if self._drafter.arbitrates:
            drafts = to_device([[next(iter(node.children), 0)] for node in nodes], torch.int64, logits)
            readback.later((logits.gather(1, drafts).double() - total)[:, 0], self._receive_draft_logprobs)

    def _receive_tokens(self, tokens: list[float]) -> None:
        for verdict, token in zip(self._verdicts.values(), tokens, strict=True):
            verdict.token = int(token)

    def _receive_logprobs(self, rows: list[list[float]]) -> None:
        for verdict, (chosen, *rest) in zip(self._verdicts.values(), rows, strict=True):
            count = len(rest) // 2
            verdict.logprob, verdict.best = chosen, list(zip(map(int, rest[count:]), rest[:count], strict=True))

    def _receive_draft_logprobs(self, logprobs: list[float]) -> None:
        for verdict, logprob in zip(self._verdicts.values(), logprobs, strict=True):
            verdict.draft_logprob = logprob

    def _arbitrate(self) -> None:
        """Each tree is one chain here. Later verdicts stay valid after a kept draft: they were made behind it."""
        rounds, chains = [], []
        for tree, pairs in groupby(self.nodes, itemgetter(0)):
            nodes = [node for _, node in pairs]
            drafts, verdicts = [node.token for node in nodes[1:]], [self._verdicts[node] for node in nodes[:-1]]
            if drafts != (choices := [verdict.token for verdict in verdicts]):
                rounds.append(Round(tree, drafts, choices, [verdict.draft_logprob for verdict in verdicts]))
                chains.append(verdicts)
        for each, verdicts, kept in zip(rounds, chains, self._drafter.arbitrate(rounds), strict=True):
            for draft, verdict, keep in zip(each.drafts, verdicts, kept, strict=True):
                if keep and draft != verdict.token:
                    verdict.token, verdict.logprob, verdict.overruled = draft, verdict.draft_logprob, True

    def missed(self) -> set[Tree]:
        """Once the verdicts are here: the trees whose drafts will all be dropped."""
        roots = ((tree, node) for _, tree, node in self._rows if node is tree.root)
        return {tree for tree, root in roots if self._verdicts[root].token not in root.children}

    def commit(self, tick: int) -> list[Sample]:
        """Returns a sample once for each token that it gained."""
        gained = []
        if self._drafter.arbitrates:
            self._arbitrate()
        for sample, tree, prefill, first_row in self._parts:
            tree.finished += zip(prefill, range(first_row, first_row + len(prefill)), strict=True)
            sample.passes += sample.generated > 0 and tree.root in self._verdicts
            while not sample.finish_reason and (verdict := self._verdicts.get(tree.root)):
                tree.finished.append((tree.root.position, tree.root.row))
                self._drafter.learn(tree, verdict.token, [Guess(t, exp(value)) for t, value in verdict.best])
                sample.drafted += bool(tree.root.children)
                if tree.commit(verdict.token):
                    sample.accepted += 1
                    self.accepted += 1
                    sample.kept_mismatches += verdict.overruled
                if sample.logprobs is not None:
                    best = verdict.best[: sample.request.settings["logprobs"]]
                    top = [{"token_id": token, "logprob": value} for token, value in best]
                    sample.logprobs.append({"token_id": verdict.token, "logprob": verdict.logprob, "top": top})
                sample.committed(tick)
                gained.append(sample)
        return gained
