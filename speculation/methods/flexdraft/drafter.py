"""Flex Decoding: runs the mask rows, and turns their outputs into drafts.

In parallel mode the mask rows run inside the verifying pass, and in sequential mode they run after it. A *group* is the
mask rows that follow one real row, its *anchor*. They attend to the text up to the anchor and to each other, and keep
their keys and values in spare slots that nothing else reads. The *bonus token* is the token that the target chose after
the anchor.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from spd.speculation.drafter import MOST_GUESSES, Drafter, Wanted
from spd.speculation.drafting.blocks import Blocks
from spd.speculation.drafting.ranking import GuessRanker
from spd.speculation.method import DriverContext
from spd.speculation.methods.flexdraft.checkpoint import FlexConfig, tuned_attention
from spd.speculation.sampling.choosing import Pick
from spd.speculation.sampling.readback import Readback
from spd.speculation.training.corpus import FEATURE_EPS
from spd.speculation.tree import Guess, Node, Tree
from spd.stages.backends.interface import Shapes, View
from spd.stages.backends.runner import Runner
from spd.stages.execution.extra_rows import ExtraRows, PairedView
from spd.stages.loading.loader import Loader
from spd.stages.loading.weights import MemoryWeights
from spd.stages.packet import Ints, Packet, PacketBuilder, as_array


class Rounds(NamedTuple):
    """The settings of the paper's decoding. Without them, the drafts grow a tree in flight, in sequential mode."""

    parallel_batch: int
    confidence: float


class FlexDrafter(Drafter):
    def __init__(
        self,
        config: FlexConfig,
        tensors: dict[str, Tensor],
        context: DriverContext,
        length: int,  # the most drafts in a chain
        calibrate: bool,
        rounds: Rounds | None,
    ) -> None:
        target, stage, size = context.target, context.stage, context.size
        assert stage
        backend, hidden = target.backend, target.spec.hidden_size
        self._block, self._length, self._rounds = config.block, length, rounds
        self._stage = stage
        self._embedding = target.embedding
        self._norm = target.final_norm
        self._mixers = tuned_attention(target, tensors, config.layers)
        self._mlps = stage.mlps[-config.layers :]
        self._mask = tensors["mask"].to(backend.device, backend.activation_dtype)
        self._token_ids = tensors["token_ids"].to(backend.device, torch.int64)
        rows = map(target.lm_head.rows, self._token_ids.split(256))
        self._lm_head = backend.linear(rows, len(self._token_ids), hidden)
        load = Loader(backend, target.spec, MemoryWeights("the FlexDraft weights", tensors), "calibrator.")
        self._inner = load.linear({"inner": config.rank}, 2 * hidden, bias=True) if calibrate else None
        self._outer = load.linear({"outer": hidden}, config.rank, bias=True)

        self._slots = size.spare_slots(backend.block_size)[-size.max_rows * config.block :]
        # `_outputs` keeps the mask rows' final hidden states until they are ranked. Row 0 takes a graph's padding. Then
        # comes a group for each tree of a call in sequential mode, and last an area for each tree in parallel mode.
        trees, area = min(size.states - 1, size.max_rows), config.block**2
        parallel = min(rounds.parallel_batch if rounds else 0, size.states - 1)
        start = 1 + trees * config.block
        self._outputs = backend.zeros(1, start + parallel * area, hidden, dtype=backend.activation_dtype)
        self._free_areas = list(range(start, start + parallel * area, area))
        # For each tree that was verified in parallel mode: where its area starts, and its anchors' positions.
        self._areas: dict[Tree, tuple[int, range]] = {}

        self._runner = Runner(backend, stage.cache, size, self._alone, _shapes, hidden, most_rows=len(self._slots))
        if parallel:
            block = config.block
            self._paired = stage.paired_runner(self._with_stage, lambda n: _shapes(n * block), parallel * block, block)
            self.extra_rows = self._mask_rows
        count = 1 if rounds else MOST_GUESSES
        self.ranker = GuessRanker(backend, self._outputs, self.logits, self._token_ids, count, size.max_rows)
        self._parallel_batch, self._most_groups = parallel, trees
        self._blocks = Blocks()
        self.recall = None if rounds else self._blocks.recall
        self._spare_roots: dict[Tree, tuple[Node, int]] = {}  # Each root that was sent in a spare slot, with it.

    def _mask_rows(self, verified: Wanted, running: int) -> ExtraRows | None:
        """In parallel mode, returns a group for each verified node, since any of them may be the last one accepted."""
        if running > self._parallel_batch or not verified:
            return None
        groups = []
        for tree, node in verified:
            if node is tree.root:
                self._free_area(tree)
                self._areas[tree] = self._free_areas.pop(), range(0)
            self._areas[tree] = self._areas[tree][0], range(tree.root.position, node.position + 1)
            groups.append((tree, node.position, self._place(tree, node.position)))
        return ExtraRows(self._paired, *self._groups(groups))

    def evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        """Drafts a block after each wanted root. A group's first row stands for the bonus token."""
        roots = [tree for tree, node in wanted if node is tree.root][: self._most_groups]
        picks, sequential = list[Pick](), list[tuple[Tree, int, int]]()
        for tree in roots:
            anchor = tree.root.position - 1
            if tree in self._areas and anchor in self._areas[tree][1]:
                place = self._place(tree, anchor)
            else:  # Sequential mode: the group runs in a pass of its own.
                place = 1 + len(sequential) * self._block
                sequential.append((tree, anchor, place))
            picks += [(tree.sampler, anchor + 2 + i, place + 1 + i, tree.root.token) for i in range(self._length)]
            self._free_area(tree)
        if picks and sequential:
            self._runner.run(*self._groups(sequential))
        if picks:
            self.ranker.queue(self._outputs, picks, readback, partial(self._receive, roots))

    def logits(self, hidden: Tensor, bonus_tokens: Tensor) -> Tensor:
        """Returns [rows, draft vocabulary] logits from the mask rows' hidden states and each row's bonus token."""
        x = self._norm(hidden)
        if self._inner:
            x = self._outer(F.silu(self._inner(calibrator_input(self._embedding.rows(bonus_tokens), hidden))), x)
        return self._lm_head(x)

    def learn(self, tree: Tree, token: int, best: list[Guess]) -> None:
        """The move that takes a committed sibling home reaches this stage only ticks later. Mask rows need it now."""
        if self._rounds:
            return
        root, slot = self._spare_roots.pop(tree, (None, 0))
        if root is tree.root:  # Its row has just run here, and no later packet has.
            self._stage.cache.move(np.array([[slot, tree.table.home(root.position)]], np.int32))
        if (child := tree.root.children.get(token)) and child.spare:
            self._spare_roots[tree] = child, child.spare
        self._blocks.commit(tree, token)

    def idle_pass(self, rows: int) -> None:
        """A group takes the same time whatever the tree's width."""
        self._runner.idle(self._block)
        self.ranker.idle(self._outputs, self._length)

    def release(self, tree: Tree) -> None:
        self._free_area(tree)
        self._blocks.release(tree)
        self._spare_roots.pop(tree, None)

    def _free_area(self, tree: Tree) -> None:
        if tree in self._areas:
            self._free_areas.append(self._areas.pop(tree)[0])

    def _place(self, tree: Tree, anchor: int) -> int:
        start, anchors = self._areas[tree]
        return start + (anchor - anchors.start) * self._block

    def _groups(self, groups: Sequence[tuple[Tree, int, int]]) -> tuple[Packet, dict[str, Ints]]:
        """Builds the packet and the arrays for groups, each given as (tree, anchor position, place in `_outputs`)."""
        builder, places = PacketBuilder(), list[int]()
        for tree, anchor, place in groups:
            builder.begin_segment(tree.table.blocks, tree.table.state, 0)
            builder.add_block([0] * self._block, anchor + 1, self._slots[builder.size : builder.size + self._block])
            places += range(place, place + self._block)
        return builder.build(), {"places": as_array(places)}

    def _alone(self, view: View, inputs: dict[str, Tensor]) -> Tensor:
        x = self._mask.repeat(len(inputs["places"]), 1)
        for mixer, mlp in zip(self._mixers, self._mlps, strict=True):
            x = mlp(mixer(x, view))
        self._outputs[0, inputs["places"]] = x
        return x[None]

    def _with_stage(self, view: View, inputs: dict[str, Tensor]) -> Tensor:
        """Runs the stage. In its last layers the mask rows join in, with their own attention over its KV cache."""
        assert isinstance(view, PairedView)
        masks = self._mask.repeat(len(inputs["places"]), 1)

        def through_mlp(layers_left: int, mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            nonlocal masks
            if layers_left > len(self._mixers):
                return mlp(x)
            both = mlp(torch.cat([x, self._mixers[-layers_left](masks, view.extra)]))
            masks = both[len(x) :]
            return both[: len(x)]

        levels = self._stage.compute(view.own, inputs, through_mlp)
        self._outputs[0, inputs["places"]] = masks
        return levels

    def _receive(self, trees: Sequence[Tree], results: NDArray[Any]) -> None:
        guesses = self.ranker.guesses(results, len(trees) * self._length)
        for index, tree in enumerate(trees):
            block = guesses[index * self._length : (index + 1) * self._length]
            if self._rounds:
                _extend(tree.root, [draft for each in block for draft in each], self._rounds.confidence)
            else:
                self._blocks.receive(tree, block)


def _extend(root: Node, drafts: list[Guess], confidence: float) -> None:
    """Cuts the chain where its cumulative probability falls below `confidence`, but keeps at least one draft."""
    end, reach = root, 1.0
    for draft in drafts:
        reach *= draft.probability
        if end is root or reach >= confidence:
            end = end.extend(draft)


def _shapes(rows: int) -> Shapes:
    return {"places": (rows,)}  # each mask row's place in `_outputs`


def calibrator_input(bonus_embedding: Tensor, hidden: Tensor) -> Tensor:
    """Concatenates two [rows, hidden] inputs, each RMS-normalised so that neither dominates: [rows, 2 * hidden]."""
    both = torch.stack([bonus_embedding, hidden], 1)
    return torch.rms_norm(both, both.shape[-1:], eps=FEATURE_EPS).flatten(1)
