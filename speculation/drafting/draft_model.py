"""A complete small model on the driver's device, which runs over the same sequences as the target."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spd.speculation.tree import Tree
from spd.stages.execution.stage import Stage
from spd.stages.loading.loader import LoadedModel
from spd.stages.packet import CacheSize, PacketBuilder


class DraftModel:
    """The draft model's KV cache has the same slots as the target's, so one block table serves both models."""

    def __init__(self, model: LoadedModel, size: CacheSize, max_rows: int, feed: Tensor | None = None) -> None:
        """`feed` holds the tokens that were chosen after the last pass, on the device. Only `step` needs it."""
        self.model, self._max_rows, self._feed = model, max_rows, feed
        size = replace(size, saved_states=0, window_blocks=0)  # Only the target's packets carry their upkeep.
        embedding = model.embedding  # This loads it, which must not happen while a graph is recorded.
        self.stage = Stage(
            model, range(model.spec.num_layers), (), size, lambda ids: embedding.rows(self._resolve(ids))
        )
        # For each tree, what the KV cache holds: the number of committed tokens, and the drafts that follow them.
        self._held: dict[Tree, tuple[int, list[int]]] = {}

    def known(self, token: int) -> int:
        """Replaces a token that is outside the draft model's vocabulary with token 0.

        The target's vocabulary may be padded to a larger size. A wrong input token only makes the guesses worse.
        """
        return token if token < self.model.spec.vocab_size else 0

    def catch_up(self, trees: Sequence[Tree]) -> tuple[Tensor, list[int]]:
        """Runs each tree's newly committed tokens. Returns the stage's output, and the roots' rows in it."""
        builder, roots = PacketBuilder(), []
        for tree, positions in zip(trees, self.unread(trees), strict=True):
            self.add_committed(builder, tree, positions)
            roots.append(builder.size - 1)
        return self.stage(builder.build(), None), roots

    def unread(self, trees: Sequence[Tree]) -> list[range]:
        """Returns the positions that each tree has yet to run. The caller must run them next, as one packet.

        They include each root, and are at most `max_rows` in all, because any more are run here first.
        """
        unread = []
        for tree in trees:
            held, drafts = self._held.get(tree) or (self.shared(tree), [])
            unread.append(range(_first_unread(tree, held, drafts), len(tree.tokens)))
            tree.table.mark(self, range(held, len(tree.tokens)))
            self._held[tree] = len(tree.tokens), []
        while (excess := sum(map(len, unread)) - self._max_rows) > 0:
            builder, room = PacketBuilder(), min(excess, self._max_rows)
            for index, tree in enumerate(trees):
                if chunk := unread[index][:-1][: room - builder.size]:
                    self.add_committed(builder, tree, chunk)
                    unread[index] = unread[index][len(chunk) :]
            self.stage(builder.build(), None)
        return unread

    def add_committed(self, builder: PacketBuilder, tree: Tree, positions: range) -> None:
        builder.begin_segment(tree.table.blocks, tree.table.state, len(tree.tokens))
        for position in positions:
            builder.add_row(self.known(tree.tokens[position]), position, tree.table.home(position))

    def step(self, trees: Sequence[Tree], tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Runs the draft that follows each tree's held ones. Returns the stage's output.

        A negative token, -1 - i, stands for entry i of `feed`. Call `has_read` with each draft once the host has it.
        """
        builder = PacketBuilder()
        for tree, token, position in zip(trees, tokens, positions, strict=True):
            builder.begin_segment(tree.table.blocks, tree.table.state, len(tree.tokens))
            builder.add_row(self.known(token), position, tree.table.home(position))
        return self.stage(builder.build(), None)

    def has_read(self, tree: Tree, draft: int) -> None:
        self._held[tree][1].append(draft)

    def release(self, tree: Tree) -> None:
        if tree in self._held:
            held, drafts = self._held.pop(tree)
            tree.table.mark(self, range(held, _first_unread(tree, held, drafts)))

    def shared(self, tree: Tree) -> int:
        """Returns how many leading positions another sequence has left in this model's KV cache.

        The others are run, even in a shared block, where they write what any other sequence would. A recurrent model
        has no saved states, and so runs them all.
        """
        marks = [] if self.model.spec.is_recurrent else tree.table.cached_marks(self)
        return [*marks, None].index(None) * tree.table.block_size

    def _resolve(self, tokens: Tensor) -> Tensor:
        """Replaces each negative token, -1 - i, with entry i of `feed`."""
        if self._feed is None:
            return tokens
        fed = self._feed[(-1 - tokens).clamp(min=0)].clamp(max=self.model.spec.vocab_size - 1)
        return torch.where(tokens < 0, fed, tokens)


def _first_unread(tree: Tree, held: int, drafts: Sequence[int]) -> int:
    """Returns the first position that must be run, if the KV cache holds `held` committed tokens and then `drafts`.

    Accepted drafts need not be run again. The root always is, because its hidden state is needed.
    """
    for draft, token in zip(drafts, tree.tokens[held:-1], strict=False):
        if draft != token:
            break
        held += 1
    return min(held, tree.root.position)
