"""A complete small model on the driver's device, which runs over the same sequences as the target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spd.speculation.tree import Tree
from spd.stages.loading.loader import Target
from spd.stages.packet import CacheSize, PacketBuilder
from spd.stages.stage import Stage


class DraftModel:
    """The draft model's KV cache has the same slots as the target's, so one block table serves both models."""

    def __init__(self, model: Target, size: CacheSize, max_rows: int) -> None:
        self.model, self._max_rows = model, max_rows
        self.stage = Stage(model, range(model.spec.num_layers), (), size)
        # For each tree, what the KV cache holds: the number of committed tokens, and the drafts that follow them.
        self._held: dict[Tree, tuple[int, list[int]]] = {}

    def known(self, token: int) -> int:
        """Replaces a token that is outside the draft model's vocabulary with token 0.

        The target's vocabulary may be padded to a larger size. A wrong input token only makes the guesses worse.
        """
        return token if token < self.model.spec.vocab_size else 0

    def catch_up(self, trees: Sequence[Tree]) -> Tensor:
        """Runs each tree's newly committed tokens. Returns the hidden states of the roots: [trees, hidden]."""
        builder = PacketBuilder()
        roots = list[int]()
        outputs = []
        for tree in trees:
            unread = range(self._first_unread(tree), len(tree.tokens))
            self._held[tree] = len(tree.tokens), []
            while unread:
                room = self._max_rows - builder.size
                self._add(builder, tree, unread[0], tree.tokens[unread.start : unread.start + room])
                unread = unread[room:]
                if not unread:
                    roots.append(builder.size - 1)
                if builder.size == self._max_rows or (tree is trees[-1] and not unread):
                    outputs.append(self.stage(builder.build(), None)[-1][self.model.backend.upload(roots)])
                    builder, roots = PacketBuilder(), []
        return torch.cat(outputs)

    def step(self, trees: Sequence[Tree], tokens: Sequence[int]) -> Tensor:
        """Runs one more draft token for each tree. Returns their hidden states: [trees, hidden]."""
        builder = PacketBuilder()
        for tree, token in zip(trees, tokens, strict=True):
            committed, drafts = self._held[tree]
            self._add(builder, tree, committed + len(drafts), [token])
            drafts.append(token)
        return self.stage(builder.build(), None)[-1]

    def release(self, tree: Tree) -> None:
        self._held.pop(tree, None)

    def _first_unread(self, tree: Tree) -> int:
        """Returns the first position that must be run.

        Accepted drafts are already in the KV cache. The root is always run, because its hidden state is needed.
        """
        position, drafts = self._held.get(tree, (0, []))
        for draft, token in zip(drafts, tree.tokens[position:-1], strict=False):
            if draft != token:
                break
            position += 1
        return min(position, tree.root.position)

    def _add(self, builder: PacketBuilder, tree: Tree, first: int, tokens: Sequence[int]) -> None:
        builder.begin_segment(tree.blocks, tree.state, len(tree.tokens))
        for position, token in enumerate(tokens, first):
            builder.add_row(self.known(token), position, tree.home(position))
