"""Samples the target's tokens for the packet that has left the last stage, and accepts the drafts that match."""

from math import exp

import torch
from torch import Tensor

from spd.engine.core.scheduler import InFlightPacket, SequenceRows
from spd.engine.requests.request import Sequence
from spd.speculation.acceptance import next_tokens
from spd.speculation.policies.base import Policy, Verdict
from spd.speculation.readback import Readback
from spd.speculation.tree import Guess, Node, Tree
from spd.stages.backends.sampler import SamplerKernels


class Verification:
    """Verifies one packet in two steps, with a host sync between them.

    `queue` launches the sampling on the device, and `commit` applies the sampled tokens to the sequences.
    """

    def __init__(self, sent: InFlightPacket | None, policy: Policy) -> None:
        self._drafter, self._review = policy.drafter, policy.review
        self.accepted = 0
        self._parts: list[SequenceRows] = []
        self._rows: list[tuple[Sequence, Tree, Node]] = []
        self.indices: list[int] = []  # the packet's rows that need logits
        for part in sent.parts if sent else ():
            # A node is verified only after its ancestors, so a packet has nodes to verify only if it carries the tree's
            # root. Prefill chunks are kept too, because the drafter needs their rows.
            if sent and part.live and (part.prefill or sent.carries(part.tree.root)):
                nodes = list(filter(sent.carries, part.tree.nodes()))
                self._parts.append(part)
                self._rows += [(part.sequence, part.tree, node) for node in nodes]
                self.indices += [node.row - sent.rows.start for node in nodes]
        self._verdicts = {node: Verdict() for _, _, node in self._rows}

    @property
    def stale(self) -> bool:
        """Whether none of the packet's rows is needed any longer, so that the last stage can skip them."""
        return not self._parts

    @property
    def nodes(self) -> list[tuple[Tree, Node]]:
        return [(tree, node) for _, tree, node in self._rows]

    def queue(self, logits: Tensor, kernels: SamplerKernels, readback: Readback) -> None:
        nodes = [node for _, _, node in self._rows]
        proposals = {row: node.proposal for row, node in enumerate(nodes) if node.proposal and node.children}
        tokens = next_tokens(logits, [tree.draw_after(node) for _, tree, node in self._rows], proposals, kernels)
        readback.later(tokens, self._receive_tokens)
        asked = [
            sequence.request.settings["logprobs"] for sequence, _, _ in self._rows if sequence.logprobs is not None
        ]
        if asked or self._drafter.ranked or self._review:
            best, total = kernels.likeliest(logits, min(max([self._drafter.ranked, *asked]), logits.shape[1]))
            logprobs = logits.gather(1, torch.cat([tokens[:, None], best], 1)).double() - total
            readback.later(torch.cat([logprobs, best.double()], 1), self._receive_logprobs)
            if self._review:
                self._review.queue(self.nodes, logits, total, readback)

    def _receive_tokens(self, tokens: list[float]) -> None:
        for verdict, token in zip(self._verdicts.values(), tokens, strict=True):
            verdict.token = int(token)

    def _receive_logprobs(self, rows: list[list[float]]) -> None:
        for verdict, (chosen, *rest) in zip(self._verdicts.values(), rows, strict=True):
            count = len(rest) // 2
            verdict.logprob, verdict.best = chosen, list(zip(map(int, rest[count:]), rest[:count], strict=True))

    def missed(self) -> set[Tree]:
        """Returns the trees in which no draft matches the target's next token. Call it after the host sync."""
        roots = ((tree, node) for _, tree, node in self._rows if node is tree.root)
        return {tree for tree, root in roots if self._verdicts[root].token not in root.children}

    def commit(self, tick: int) -> list[Sequence]:
        """Appends the verified tokens to their sequences. Returns each sequence once per token that it gained."""
        gained = []
        if self._review:
            self._review.revise(self.nodes, self._verdicts)
        for sequence, tree, prefill, first_row in self._parts:
            tree.finished += zip(prefill, range(first_row, first_row + len(prefill)), strict=True)
            sequence.passes += sequence.generated > 0 and tree.root in self._verdicts
            while not sequence.finish_reason and (verdict := self._verdicts.get(tree.root)):
                tree.finished.append((tree.root.position, tree.root.row))
                self._drafter.learn(tree, verdict.token, [Guess(t, exp(value)) for t, value in verdict.best])
                sequence.drafted += bool(tree.root.children)
                if tree.commit(verdict.token):
                    sequence.accepted += 1
                    self.accepted += 1
                    sequence.kept_mismatches += verdict.overruled
                if sequence.logprobs is not None:
                    best = verdict.best[: sequence.request.settings["logprobs"]]
                    top = [{"token_id": token, "logprob": value} for token, value in best]
                    sequence.logprobs.append({"token_id": verdict.token, "logprob": verdict.logprob, "top": top})
                sequence.committed(tick)
                gained.append(sequence)
        return gained
