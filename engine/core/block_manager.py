"""Hands out the paged KV cache's blocks, and the recurrent states. It holds only their numbers, and no tensors."""

from math import ceil

from spd.speculation.sampling import Sampler
from spd.speculation.tree import SpareSlots, Tree
from spd.stages.packet import CacheSize


class BlockManager:
    def __init__(self, size: CacheSize, block_size: int) -> None:
        self.block_size = block_size
        self.spares = SpareSlots(size.spare_slots(block_size))
        # These are stacks. What was freed last is used first, so pages that were never needed are never touched.
        self.free_blocks = list(reversed(range(1 + size.spare_blocks, size.blocks)))
        self.free_states = list(reversed(range(1, size.states)))

    def can_allocate(self, length: int, reserve: int) -> bool:
        """Whether a sequence of so many tokens fits, with `reserve` blocks to spare."""
        return bool(self.free_states) and ceil(length / self.block_size) + reserve <= len(self.free_blocks)

    def allocate(self, tokens: list[int], sampler: Sampler) -> Tree:
        """A tree with a state, and with blocks for all of these tokens."""
        tree = Tree(tokens, sampler, self.spares, self.block_size, self.free_states.pop())
        self.extend(tree, tree.root.position)
        return tree

    def extend(self, tree: Tree, position: int) -> bool:
        """Adds blocks until the tree has a slot for this position, or none is left. Returns whether it has one."""
        while len(tree.blocks) * self.block_size <= position:
            if not self.free_blocks:
                return False
            tree.blocks.append(self.free_blocks.pop())
        return True

    def free(self, tree: Tree) -> None:
        """The blocks can be used again at once: later packets overwrite what the tree's rows in flight still write."""
        tree.drop_drafts()
        self.free_blocks += reversed(tree.blocks)
        self.free_states.append(tree.state)

    def take_moves(self) -> list[tuple[int, int]]:
        """The copies from spare slots to home slots that the next packet must carry."""
        moves, self.spares.moves = self.spares.moves, []
        return moves
