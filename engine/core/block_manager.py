"""Allocates the paged KV cache's blocks and the recurrent states. It tracks their indices, and holds no tensors."""

from math import ceil

from spd.speculation.sampling import Sampler
from spd.speculation.tree import SpareSlots, Tree
from spd.stages.packet import CacheSize


class BlockManager:
    def __init__(self, size: CacheSize, block_size: int) -> None:
        self.block_size = block_size
        self.spares = SpareSlots(size.spare_slots(block_size))
        # Both free lists are stacks. The entry freed last is reused first, so memory pages that were never needed are
        # never touched. Block 0 and state 0 are reserved for padding, and the spare blocks follow block 0.
        self.free_blocks = list(reversed(range(1 + size.spare_blocks, size.blocks)))
        self.free_states = list(reversed(range(1, size.states)))

    def can_allocate(self, length: int, reserve: int) -> bool:
        """Whether a state is free, and a sequence of `length` tokens would leave at least `reserve` blocks free."""
        return bool(self.free_states) and ceil(length / self.block_size) + reserve <= len(self.free_blocks)

    def allocate(self, tokens: list[int], sampler: Sampler) -> Tree:
        """Returns a new tree that owns a recurrent state and enough blocks for all of `tokens`."""
        tree = Tree(tokens, sampler, self.spares, self.block_size, self.free_states.pop())
        self.extend(tree, tree.root.position)
        return tree

    def extend(self, tree: Tree, position: int) -> bool:
        """Grows the tree's block table to cover `position`. Returns False if the free blocks run out first."""
        while len(tree.blocks) * self.block_size <= position:
            if not self.free_blocks:
                return False
            tree.blocks.append(self.free_blocks.pop())
        return True

    def free(self, tree: Tree) -> None:
        """Returns the tree's blocks, spare slots and state to the free lists.

        They can be reused at once, even if the tree still has rows in flight. Every stage runs packets in order, so the
        next owner's packets overwrite whatever those rows write.
        """
        tree.drop_drafts()
        self.free_blocks += reversed(tree.blocks)
        self.free_states.append(tree.state)

    def take_moves(self) -> list[tuple[int, int]]:
        """Returns and clears the pending KV cache copies, as (spare slot, home slot). The next packet carries them."""
        moves, self.spares.moves = self.spares.moves, []
        return moves
