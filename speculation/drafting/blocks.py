"""Lets a drafter that answers for a block of positions at once grow a tree in flight."""

from dataclasses import dataclass, field

from spd.speculation.tree import Guess, Node, Tree


@dataclass
class Blocks:
    """Keeps each tree's latest block, whose guesses serve any node at their depth. Each new root gets a new block."""

    in_turn: bool = False  # If True, a depth's guesses hold only after the best guess of the depth before.
    _blocks: dict[Tree, tuple[int, list[list[Guess]]]] = field(default_factory=dict)  # with their roots' positions

    def receive(self, tree: Tree, guesses: list[list[Guess]]) -> None:
        """Takes the guesses for each position after the root. Those of the drafts in flight are replaced too."""
        self._blocks[tree] = tree.root.position, guesses
        for node in tree.nodes():
            node.head_guesses = node.guesses = None
            node.unsent.clear()
            self.recall(tree, node)
        tree.root.head_guesses = guesses[0]

    def recall(self, tree: Tree, node: Node) -> None:
        """Gives a draft its `head_guesses`, if it has none yet."""
        if node.head_guesses is None and node.parent and (block := self._blocks.get(tree)):
            depth, guesses = node.position - block[0], block[1]
            holds = depth < len(guesses) and (not self.in_turn or node.token in dict(guesses[depth - 1][:1]))
            node.head_guesses = guesses[depth] if holds else []

    def commit(self, tree: Tree, token: int) -> None:
        """Has the policy ask for a block after the token that is about to become the root."""
        if child := tree.root.children.get(token):
            child.head_guesses = None

    def release(self, tree: Tree) -> None:
        self._blocks.pop(tree, None)
