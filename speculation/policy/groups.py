"""Deals the sequences into groups that take turns to send a round."""

from spd.speculation.tree import Tree


class Groups:
    """Each group is made of the sequences that have waited longest, so groups stay even as sequences come and go."""

    def __init__(self, count: int, width: int, stages: int, max_rows: int) -> None:
        self.count, self.width = count, width  # Both may change between ticks.
        self._stages, self._max_rows = stages, max_rows
        self._queue: dict[Tree, None] = {}  # An ordered set of the trees that wait for a round.
        self._ahead: dict[Tree, None] = {}  # The next group, once the drafter has worked for it.
        self._turn = self._running = 0

    def pick(self, ready: list[Tree], running: int) -> list[Tree]:
        """Returns the group that sends now. If none was taken ahead, one is drafted and sent in the same tick."""
        self._running = running
        self._queue |= dict.fromkeys(tree for tree in ready if tree not in self._ahead)
        if self.count <= self._stages and not self._ahead:
            return self._take()
        group, self._ahead = list(self._ahead or self.take_ahead()), {}
        return group

    def take_ahead(self) -> list[Tree]:
        """Returns the group that will send next, if there are enough groups for one to wait."""
        group = self._take() if self.count > self._stages and self._queue else []
        self._ahead = dict.fromkeys(group)
        return group

    def release(self, tree: Tree) -> None:
        self._queue.pop(tree, None)
        self._ahead.pop(tree, None)

    def _take(self) -> list[Tree]:
        """Any `count` consecutive groups differ in size by at most one, and hold all running sequences."""
        self._turn = (self._turn + 1) % self.count
        size = max(1, (self._running + self._turn) // self.count)
        if self.count < self._stages and len(self._queue) < size:  # A part of a group would become one more.
            return []
        group = list(self._queue)[: min(size, self._max_rows // self.width)]
        for tree in group:
            del self._queue[tree]
        return group
