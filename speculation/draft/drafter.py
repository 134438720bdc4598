"""Drafts a block one token at a time. Each token takes one pass of the draft model, batched over the sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from spd.speculation.acceptance import Proposal
from spd.speculation.draft.model import DraftModel
from spd.speculation.drafter import Block, BlockDrafter, Draft
from spd.speculation.sampling import PROPOSAL, Draw, choose, filtered, penalise, perturbed
from spd.speculation.tree import Tree
from spd.stages.loading.loader import Target
from spd.stages.packet import CacheSize


class ModelDrafter(BlockDrafter):
    def __init__(self, model: Target, vocab_size: int, size: CacheSize, max_rows: int, ratio_rule: bool) -> None:
        """`model` is the draft model, and `vocab_size` is the size of the target's vocabulary."""
        self._lm_head = model.lm_head  # The LM head is loaded first, so that a tied embedding shares its weights.
        self._model = DraftModel(model, size, max_rows)
        self._padding = vocab_size - model.spec.vocab_size
        self._context = model.spec.context
        self._ratio_rule = ratio_rule
        self._kernels = model.backend.sampler

    def blocks(self, trees: Sequence[Tree], length: int) -> list[Block]:
        blocks: dict[Tree, Block] = {tree: [] for tree in trees}
        lengths = {tree: min(length, tree.room, self._context - tree.root.position) for tree in trees}
        active = [tree for tree in trees if lengths[tree] > 0]
        hidden = self._model.catch_up(active) if active else None
        while hidden is not None:
            paths = [[draft.token for draft in blocks[tree]] for tree in active]
            draws = [Draw(t.sampler, len(t.tokens) + len(path), path) for t, path in zip(active, paths, strict=True)]
            for tree, draft in zip(active, self._choose(self._lm_head(hidden), draws), strict=True):
                blocks[tree].append(draft)
            active = [
                tree
                for tree in active
                if len(blocks[tree]) < lengths[tree] and blocks[tree][-1].token not in tree.sampler.stop_tokens
            ]
            hidden = self._model.step(active, [blocks[tree][-1].token for tree in active]) if active else None
        return list(blocks.values())

    def release(self, tree: Tree) -> None:
        self._model.release(tree)

    def _choose(self, logits: Tensor, draws: Sequence[Draw]) -> list[Draft]:
        if self._padding:  # Negative padding truncates the logits to the target's vocabulary.
            logits = F.pad(logits, (0, self._padding), value=-torch.inf)
        kernels = self._kernels
        logits = penalise(logits, draws, kernels)
        proposals: list[Tensor | None] = [None] * len(draws)
        if self._ratio_rule:
            scores = filtered(logits, draws, kernels)
            vocabulary = torch.arange(scores.shape[1], device=scores.device)
            tokens = perturbed(scores, draws, vocabulary, PROPOSAL, kernels).argmax(1)
            proposals = [q if d.sampler.temperature else None for q, d in zip(scores.softmax(1), draws, strict=True)]
        else:
            tokens = choose(logits, draws, kernels)
        chances = (logits.gather(1, tokens[:, None]) - kernels.likeliest(logits, 0)[1]).exp()
        rows = torch.cat([tokens[:, None].double(), chances.double()], 1).tolist()
        return [
            Draft(int(token), chance, None if q is None else Proposal(int(token), q))
            for (token, chance), q in zip(rows, proposals, strict=True)
        ]
