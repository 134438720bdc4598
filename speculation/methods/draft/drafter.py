"""Drafts a chain below each node, one token at a time. A token takes one pass of the draft model over all sequences.

Each pass reads the tokens of the one before from the device, so the host queues whole chains without a sync.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from spd.speculation.drafter import Drafter, Wanted
from spd.speculation.drafting.draft_model import DraftModel
from spd.speculation.method import DriverContext
from spd.speculation.methods.draft.penalties import BlockPenalties
from spd.speculation.sampling.choosing import LOGPROB, TOKEN, TokenChooser
from spd.speculation.sampling.ratio import Proposal
from spd.speculation.sampling.readback import Readback
from spd.speculation.sampling.sampler import PROPOSAL, Draw, settings_of
from spd.speculation.tree import Guess, Node, Tree, path_tokens
from spd.stages.backends.sampler import SamplerKernels
from spd.stages.loading.loader import LoadedModel


@dataclass
class Step:
    """One pass of the draft model, which adds a draft to each tree's chain."""

    model: DraftModel
    kernels: SamplerKernels
    trees: list[Tree]
    ends: dict[Tree, Node]  # the last node of each chain that the host has read
    positions: list[int]  # those of the new drafts
    continued: list[int]  # the indices of the trees whose draft the next pass reads
    distributions: Sequence[Tensor] = field(default_factory=list)  # under the ratio rule, one for each tree

    def drafts_before(self, index: int) -> list[int]:
        return path_tokens(self.ends[self.trees[index]])

    def propose(self, logits: Tensor, _: Tensor) -> Tensor:
        """Samples with noise of its own, as the ratio rule needs, and keeps the distributions."""
        draws = [Draw(tree.sampler, position) for tree, position in zip(self.trees, self.positions, strict=True)]
        settings = settings_of(draws, logits.device, PROPOSAL)
        scores = self.kernels.filtered(logits, settings)
        self.distributions = scores.softmax(1).unbind()
        vocabulary = torch.arange(scores.shape[1], device=scores.device)
        return self.kernels.perturbed(scores, settings, vocabulary).argmax(1)

    def receive(self, results: NDArray[Any]) -> None:
        rows = results[: len(self.trees)].tolist()
        for index in self.continued:
            self.model.has_read(self.trees[index], int(rows[index][TOKEN]))
        for index, (tree, row) in enumerate(zip(self.trees, rows, strict=True)):
            end, token = self.ends[tree], int(row[TOKEN])
            if end is tree.root or end.token not in tree.sampler.stop_tokens:
                if self.distributions and tree.sampler.temperature:
                    end.proposal = Proposal(token, self.distributions[index])
                self.ends[tree] = end.extend(Guess(token, exp(row[LOGPROB])))


class ModelDrafter(Drafter):
    def __init__(self, model: LoadedModel, context: DriverContext, length: int, ratio_rule: bool = False) -> None:
        """`model` is the draft model, and `length` is the most drafts in a chain."""
        backend, vocab_size = model.backend, context.target.spec.vocab_size
        size, max_rows = context.size, context.max_rows
        lm_head = model.lm_head  # The LM head is loaded first, so that a tied embedding shares its weights.
        feed = backend.zeros(max_rows, dtype=torch.int64)
        self._model = DraftModel(model, size, max_rows, feed)
        self._context, self._length, self._ratio_rule = model.spec.context, length, ratio_rule
        padding = vocab_size - model.spec.vocab_size  # Negative padding truncates the logits.

        def logits(hidden: Tensor) -> Tensor:
            return F.pad(lm_head(hidden), (0, padding), value=-torch.inf) if padding else lm_head(hidden)

        source, self._most_rows = self._model.stage.runner.buffers.output, min(max_rows, size.states - 1)
        self._penalties = None
        if backend.device.type != "cpu":  # On a CPU, reading a draft costs nothing.
            self._penalties = BlockPenalties(backend, vocab_size, size.states, self._most_rows)
        self._chooser = TokenChooser(
            backend, source, logits, vocab_size, self._most_rows, best=0, feed=feed, unread=self._penalties
        )

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        """`wanted` has either roots, or the last drafts of rounds, which get the next round with its root."""
        ends, follows = dict(wanted), any(node is not tree.root for tree, node in wanted)
        length, lengths = self._length + follows, {}
        for tree, end in wanted:
            if (own := min(length, min(tree.last_position, self._context) - end.position)) > 0:
                lengths[tree] = own
            else:
                end.receive([])
        if not (active := [*lengths][: self._most_rows]):
            return
        positions = [ends[tree].position for tree in active]
        if follows:
            levels = self._model.step(active, [ends[tree].token for tree in active], positions)
            rows = list(range(len(active)))
            for tree in active:
                self._model.has_read(tree, ends[tree].token)
        else:
            levels, rows = self._model.catch_up(active)
        # The host must read each draft to advance a constraint, or to list penalties that the device does not count.
        penalised = any(tree.sampler.penalties for tree in active)
        constrained = any(tree.sampler.constraint for tree in active)
        on_device = penalised and not constrained and self._penalties and self._penalties.begin(active, length)
        for depth in range(length):
            continued = [index for index, tree in enumerate(active) if depth + 1 < lengths[tree]]
            positions = [position + 1 for position in positions]
            step = Step(self._model, self._chooser.kernels, active, ends, positions, continued)
            picks = [(tree.sampler, at, row, 0) for tree, at, row in zip(active, positions, rows, strict=True)]
            rule = step.propose if self._ratio_rule else None
            if self._penalties:
                self._penalties.step(active if on_device else (), depth)
            self._chooser.queue(levels, picks, step.drafts_before, readback, step.receive, rule=rule)
            if not (active := [active[index] for index in continued]):
                break
            if constrained or (penalised and not on_device):
                readback.fetch()
            positions = [positions[index] for index in continued]
            levels = self._model.step(active, [-1 - index for index in continued], positions)
            rows = list(range(len(active)))

    def idle_pass(self, rows: int) -> None:
        rows = min(rows, self._most_rows)
        self._chooser.idle(self._model.stage.runner.idle(rows), rows)

    def release(self, tree: Tree) -> None:
        self._model.release(tree)
