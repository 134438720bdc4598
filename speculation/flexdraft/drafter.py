"""Flex Decoding: runs the mask rows, and turns their outputs into drafts.

In parallel mode the mask rows run inside the verifying pass, and in sequential mode they run after it. A *group* is the
mask rows that follow one real row, its *anchor*. They attend to the text up to the anchor and to each other, and keep
their keys and values in spare slots that nothing else reads. The *bonus token* is the token that the target chose after
the anchor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor
from torch.nn import functional as F

from spd.speculation.drafter import Block, BlockDrafter, Draft, ExtraRowSource, Wanted
from spd.speculation.flexdraft.checkpoint import FlexConfig, tuned_attention
from spd.speculation.sampling import Draw, filtered, perturbed
from spd.speculation.training.corpus import FEATURE_EPS
from spd.speculation.tree import Tree
from spd.stages.backends.graphs import Runner
from spd.stages.backends.interface import View
from spd.stages.layers.dense import Attention
from spd.stages.loading.loader import Loader, Target
from spd.stages.loading.weights import MemoryWeights
from spd.stages.packet import CacheSize, Packet, PacketBuilder
from spd.stages.stage import ExtraRows, Stage


@dataclass
class MaskRows(ExtraRows):
    """Extra rows that join the stage's last layers. They use their own attention weights over the stage's KV cache."""

    view: View
    mixers: Sequence[Attention]  # The mask rows' attention for each of those layers.
    hidden: Tensor  # [rows, hidden]. Each layer replaces it with its output.

    def through_mlp(self, layers_left: int, mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if layers_left > len(self.mixers):
            return mlp(x)
        both = mlp(torch.cat([x, self.mixers[-layers_left](self.hidden, self.view)]))
        self.hidden = both[len(x) :]
        return both[: len(x)]


class FlexDrafter(BlockDrafter, ExtraRowSource):
    def __init__(
        self,
        config: FlexConfig,
        tensors: dict[str, Tensor],
        target: Target,
        stage: Stage,
        size: CacheSize,
        *,
        parallel_batch: int,
        confidence: float,
        calibrate: bool,
    ) -> None:
        backend, hidden = target.backend, target.spec.hidden_size
        self._block, self._parallel_batch, self._confidence = config.block, parallel_batch, confidence
        self._backend = backend
        self._embedding = target.embedding
        self._norm = target.final_norm
        self._mixers = tuned_attention(target, tensors, config.layers, target.spec.num_layers - len(stage.mlps))
        self._mlps = stage.mlps[-config.layers :]
        self._mask = tensors["mask"].to(backend.device, backend.activation_dtype)
        self._token_ids = tensors["token_ids"].to(backend.device, torch.int64)
        rows = map(target.lm_head.rows, self._token_ids.split(256))
        self._lm_head = backend.linear(rows, len(self._token_ids), hidden)
        load = Loader(backend, target.spec, MemoryWeights("the FlexDraft weights", tensors), "calibrator.")
        self._inner = load.linear({"inner": config.rank}, 2 * hidden, bias=True) if calibrate else None
        self._outer = load.linear({"outer": hidden}, config.rank, bias=True)

        self._slots = size.spare_slots(backend.block_size)
        self._run = Runner(
            backend,
            stage.cache,
            size,
            self._compute,
            lambda rows: {"rows": (rows,)},
            tails_only=True,
            most_rows=len(self._slots),
        )
        # For each tree, the mask rows of its last verifying pass, and a map from each anchor position to the first row
        # of its group.
        self._verified_with: dict[Tree, tuple[MaskRows, dict[int, int]]] = {}

    def extra_rows(self, verified: Wanted, running: int) -> MaskRows | None:
        """In parallel mode, returns a group for each verified node, since any of them may be the last one accepted."""
        if running > self._parallel_batch or not verified:
            return None
        packet = self._groups([(tree, node.position) for tree, node in verified])
        masks = MaskRows(self._run.cache.view(packet), self._mixers, self._mask.repeat(packet.size, 1))
        for index, (tree, node) in enumerate(verified):
            _, starts = self._verified_with.setdefault(tree, (masks, {}))
            starts[node.position] = index * self._block
        return masks

    def blocks(self, trees: Sequence[Tree], length: int) -> list[Block]:
        groups = {}
        for tree in trees:
            if tree in self._verified_with:
                masks, starts = self._verified_with.pop(tree)
                groups[tree] = masks.hidden.narrow(0, starts[tree.root.position - 1], self._block)
        # The remaining trees use sequential mode: their groups run in a pass of their own.
        if others := [tree for tree in trees if tree not in groups]:
            packet = self._groups([(tree, tree.root.position - 1) for tree in others])
            hidden = self._run(packet, {"rows": packet.rows[:, 0]})
            groups |= zip(others, hidden.split(self._block), strict=True)
        if not length:
            return [[] for _ in trees]
        hidden = torch.cat([groups[tree][1 : 1 + length] for tree in trees])
        bonus_tokens = [tree.root.token for tree in trees for _ in range(length)]
        drafts = self._choose(self.logits(hidden, bonus_tokens), trees)
        return [self._cut(drafts[start : start + length]) for start in range(0, len(drafts), length)]

    def logits(self, hidden: Tensor, bonus_tokens: list[int]) -> Tensor:
        """Returns [rows, draft vocabulary] logits from the mask rows' hidden states and each row's bonus token."""
        x = self._norm(hidden)
        if self._inner:
            bonus = self._embedding.rows(self._backend.upload(bonus_tokens))
            x = self._outer(F.silu(self._inner(calibrator_input(bonus, hidden))), x)
        return self._lm_head(x)

    def release(self, tree: Tree) -> None:
        self._verified_with.pop(tree, None)

    def _groups(self, anchors: Sequence[tuple[Tree, int]]) -> Packet:
        builder = PacketBuilder()
        for tree, position in anchors:
            builder.begin_segment(tree.blocks, tree.state, 0)
            builder.add_block([0] * self._block, position + 1, self._slots[builder.size : builder.size + self._block])
        return builder.build()

    def _compute(self, view: View, inputs: dict[str, Tensor]) -> Tensor:
        x = self._mask.repeat(len(inputs["rows"]), 1)
        for mixer, mlp in zip(self._mixers, self._mlps, strict=True):
            x = mlp(mixer(x, view))
        return x

    def _choose(self, logits: Tensor, trees: Sequence[Tree]) -> list[Draft]:
        length = len(logits) // len(trees)
        scores = logits.to(self._backend.precise_dtype)
        kernels = self._backend.sampler
        if any(tree.sampler.temperature for tree in trees):
            draws = [Draw(tree.sampler, len(tree.tokens) + index) for tree in trees for index in range(length)]
            noisy = perturbed(filtered(scores, draws, kernels), draws, self._token_ids, kernels=kernels)
            scores = noisy.to(scores.dtype)
        columns, total = kernels.likeliest(scores, 1)
        chances = (scores.gather(1, columns) - total).exp()
        rows = torch.cat([self._token_ids[columns].double(), chances.double()], 1).tolist()
        return [Draft(int(token), chance) for token, chance in rows]

    def _cut(self, block: Block) -> Block:
        """Cuts the block where its cumulative probability falls below `confidence`, but keeps at least one draft."""
        chances = accumulate((draft.probability for draft in block), mul)
        return block[: max(1, sum(chance >= self._confidence for chance in chances))]


def calibrator_input(bonus_embedding: Tensor, hidden: Tensor) -> Tensor:
    """Concatenates two [rows, hidden] inputs, each RMS-normalised so that neither dominates: [rows, 2 * hidden]."""
    both = torch.stack([bonus_embedding, hidden], 1)
    return torch.rms_norm(both, both.shape[-1:], eps=FEATURE_EPS).flatten(1)
