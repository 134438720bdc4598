"""Decides which sequences and drafts go into each packet, and when the drafter runs."""

from collections.abc import Sequence
from math import ceil

from spd.speculation.drafter import Drafter, Wanted
from spd.speculation.method import DriverContext, Method
from spd.speculation.policy.budget import UNTIMED, Acceptance, BackOff, Effort, RowCosts
from spd.speculation.policy.following import Following
from spd.speculation.policy.groups import Groups
from spd.speculation.policy.growth import Growth
from spd.speculation.policy.resting import Resting
from spd.speculation.policy.rounds import RoundPlanner
from spd.speculation.policy.timings import Timings, slope
from spd.speculation.rules import Rule
from spd.speculation.sampling.readback import Readback
from spd.speculation.tree import Node, Tree
from spd.stages.spec import ModelSpec


class Policy:
    """A method's settings choose among these. In each tick, `pick` to `record` are called in their order here.

    - *In flight*: a sequence sends up to `width` rows in every tick, behind those that are not verified yet. The
      drafter runs `passes` times between two packets, or with 0 passes once beside the stages.
    - *In rounds*: a sequence sends its root with its drafts, and waits for the result. Its `groups` take turns. With
      more groups than stages, the drafter works for the waiting one while the stages verify the others. If the
      method `follows`, a tick in which no group sends goes to a sequence's next round.
    """

    def __init__(
        self, method: Method, drafter: Drafter, rule: Rule, spec: ModelSpec, stages: int, max_rows: int
    ) -> None:
        """Drafts fill a packet only up to `max_rows`. Prefill chunks may make it larger."""
        self.rule, self.stages, self.max_rows = rule, stages, max_rows
        self.drafter = Resting(drafter, method.least_hit_rate) if method.least_hit_rate else drafter
        self.listener = self.drafter  # It gets the taps and the verified tokens. While drafting is paused, nobody does.
        self.drafts = method.name != "none"  # Whether sequences need KV cache blocks beyond their committed tokens.
        self._method, self.spec = method, spec
        self._groups = Groups(method.groups, method.width, stages, max_rows) if method.groups else None
        self._acceptance = Acceptance()
        self._planner: RoundPlanner | None = None
        self._following: Following | None = None
        siblings = method.siblings and not rule.judges_rounds
        self._growth = Growth(self.drafter, method.width + method.extra, siblings)
        self._effort, self._passes = Effort.HEAD, 0
        self._price(RowCosts(UNTIMED, spec, max_rows) if method.tuned and self.drafts and not self._groups else None)

    @classmethod
    def of(cls, method: Method, context: DriverContext, max_rows: int) -> "Policy":
        drafter, rule = method.drafter(context), method.acceptance_rule(context)
        return cls(method, drafter, rule, context.target.spec, context.stages, max_rows)

    def tune(self, timings: Timings) -> None:
        """Makes the choices that a tuned width leaves to the times measured after loading."""
        method, rows = self._method, self._method.typical_rows
        if self._groups and (method.tuned or method.tunes_groups):
            widths = range(1 if method.tuned else method.width, min(method.width, self.max_rows) + 1)
            groups = range(1 if method.tunes_groups else method.groups, method.groups + 1)
            self._planner = RoundPlanner(timings, widths, groups, self.max_rows, self._acceptance)
        if method.follows:
            self._following = Following(timings, method.width, self._acceptance)
        if not self._costs:
            return
        if ticks := method.ticks_by_passes:
            method.passes = min(ticks, key=lambda n: ticks[n] * timings.tick_with_head(max(rows, n + 1), n))
        passes = method.passes
        if passes and method.deepens:
            passes, method.passes = 1, max(ticks)
        self._price(RowCosts.of(timings, method, self.spec, self.max_rows))
        if isinstance(self.drafter, Resting):
            # At best, each right guess adds a token to a tick that would have had one.
            self.drafter.require(timings.tick_with_head(rows, passes) / timings.tick(rows) - 1)
            if method.needs.models:  # Its drafts are taken to save half of each token's time.
                self.drafter.prompt_cost = slope(timings.draft_pass) / (timings.plain_token(1) / 2)

    def pick(self, ready: list[Tree], running: int) -> list[Tree]:
        """Chooses the trees that send their root in this packet. `ready` has those with an unsent one, oldest first."""
        if self._groups:
            if self._planner:
                self._groups.width, self._groups.count = self._planner.plan(running)
            return self._groups.pick(ready, running)
        if self._back_off:
            self._effort = self._back_off.effort(running)
            self.drafts = self._effort is not Effort.NONE
            self.listener = self.drafter if self.drafts or self.drafter.learner else Drafter()
        elif self.drafts:
            return ready[: self.max_rows]
        return ready[: min(self.max_rows, ceil(running / self.stages))]  # This spreads the batch over all stages.

    def rows_for(self, roots: int) -> int:
        """Returns how many rows to reserve for `roots` picked trees. Prefill chunks get the rest of the packet."""
        return roots * self._groups.width if self._groups else roots

    def grow(self, running: Sequence[Tree], picked: Sequence[Tree], rows: int) -> list[tuple[Tree, Node]]:
        """Adds drafts to the trees, for a packet that already has `rows` rows. Returns them, parents first.

        It chooses again after each pass of the drafter, which adds guesses after the drafts chosen so far.
        """
        self._passes = 0
        if self._following and not rows and (chosen := self._following.choose(running)):
            return self._follow(*chosen)
        if not (picked if self._groups else rows < self.max_rows):
            return []
        choose, passes = self._growth.choose, self._method.passes if self._effort is Effort.HEAD else 0
        if self._groups:
            trees, free = self._shortened(picked), range(rows, rows + (self._groups.width - 1) * len(picked))
            if not trees:
                return []
        else:
            sent, free = set(picked), range(rows, self.max_rows)
            trees = [tree for tree in running if tree.decoding and (tree.root.row or tree in sent)]
            if not passes:
                return choose(trees, free, self._costs)
        # The drafter has no guesses yet for a root that replaced a rejected draft, so it runs before the first choice.
        blind, readback = None in [tree.root.head_guesses for tree in trees], Readback()
        drafts = [] if blind else choose(trees, free, self._costs)
        for _ in range(passes or blind):
            if not (wanted := self._unevaluated(trees)) or not (blind or self._repays(wanted, rows + len(drafts))):
                return drafts or choose(trees, free, self._costs)
            self._evaluate(running, wanted, readback)
            readback.fetch()
            if all(node.head_guesses is None for _, node in wanted):  # The drafter rests, or can go no deeper.
                return drafts or choose(trees, free, self._costs)
            blind, self._passes = False, self._passes + 1
            for tree, node in reversed(drafts):
                tree.retract(node)
            drafts = choose(trees, free, self._costs)
        return drafts

    def beside(self, running: Sequence[Tree], readback: Readback) -> None:
        """Does the drafter's work that overlaps with the stages. Its results reach the host with the verdicts."""
        if self._effort is not Effort.HEAD:
            for tree in running:
                tree.finished.clear()
        elif self.drafts_beside:
            self._evaluate(running, self._unevaluated([tree for tree in running if tree.root.row]), readback)
        elif self._groups and (waiting := self._shortened(self._groups.take_ahead())):
            self._evaluate(running, [(tree, tree.root) for tree in waiting], readback)
        elif self.drafter.taps:
            self._evaluate(running, [], readback)

    def record(self, rows: int, tokens: int, drafted: int, accepted: int) -> None:
        """Records one decoding tick: the rows sent, the tokens committed, and how many had drafts, and right ones."""
        if self._groups and tokens:
            self._acceptance.record(drafted, accepted)
        if self._costs and self._back_off:
            self._costs.record(min(rows, self.max_rows), self._passes, tokens)
            self._back_off.record(tokens, accepted)

    def flush(self, tree: Tree) -> None:
        """Called before `release` if some of the tree's `finished` rows lie in blocks that stay in the prefix cache."""
        if self._effort is Effort.HEAD:
            self._evaluate([tree], [], Readback())

    def release(self, tree: Tree) -> None:
        """Called when the sequence has finished or is pre-empted."""
        self.drafter.release(tree)
        self.rule.release(tree)
        if self._groups:
            self._groups.release(tree)

    def _price(self, costs: RowCosts | None) -> None:
        """Without `costs`, drafts are free, and may fill the whole width."""
        self._costs, self._back_off = costs, BackOff(costs.free_rows, self.stages) if costs else None
        # Whether `beside` guesses after the nodes in flight, and so can skip work if it knows which were rejected.
        self.drafts_beside = self._method.name != "none" and not self._groups and not self._method.passes

    def _follow(self, tree: Tree, end: Node) -> list[tuple[Tree, Node]]:
        """Drafts the round after the one that ends at `end`."""
        self._evaluate([tree], [(tree, end)], readback := Readback())
        readback.fetch()
        return self._growth.choose([tree], range(self._method.width), None)

    def _shortened(self, group: Sequence[Tree]) -> Sequence[Tree]:
        """Holds a group's drafts to the width that was chosen. Returns the trees that get any."""
        if not (self._groups and self._method.tuned):
            return group
        for tree in group:
            deepest = tree.root.position + self._groups.width - 1 + self._method.extra
            tree.last_position = min(tree.last_position, deepest)
        return group if self._groups.width > 1 else []

    def _repays(self, wanted: Wanted, rows: int) -> bool:
        if not (self._costs and self._costs.pass_time):
            return True
        reaches = (node.reach for tree, node in wanted if tree.root.head_guesses is not None)  # The other trees rest.
        return self._costs.repays_pass(reaches, min(rows, self.max_rows))

    def _evaluate(self, trees: Sequence[Tree], wanted: Wanted, readback: Readback) -> None:
        self.drafter.evaluate(trees, wanted, readback)
        if self.drafter.taps:
            for tree in trees:
                tree.finished.clear()

    def _unevaluated(self, trees: Sequence[Tree]) -> list[tuple[Tree, Node]]:
        """Returns the nodes that the drafter has not yet guessed after. With a tuned width, it skips unlikely nodes."""
        least = self._costs.least_price if self._costs else 0.0
        wanted, by_block = [], self.drafter.recall is not None  # A block after the root answers for the drafts too.
        for tree in trees:
            nodes = [tree.root]
            for node in nodes:  # The list grows by each node's children.
                if node.children and not by_block:
                    nodes += node.children.values()
                if node.head_guesses is not None or node.position >= tree.last_position:
                    continue
                if node.reach >= least or node is tree.root:
                    wanted.append((tree, node))
        return wanted
