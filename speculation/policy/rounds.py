"""Chooses, from measured times, how many groups the sequences form and how wide their rounds are."""

from dataclasses import dataclass, field
from functools import cache
from math import ceil

from spd.speculation.policy.budget import MEMORY, Acceptance
from spd.speculation.policy.timings import Timings, at

LEAST_GAIN = 1.03  # A change of plan leaves stages idle for a round, and the times are noisy.


@dataclass(eq=False)
class RoundPlanner:
    """More groups keep more stages busy, but each group costs a pass over the weights. So they pay where rows do."""

    timings: Timings
    widths: range
    groups: range
    max_rows: int
    acceptance: Acceptance = field(default_factory=Acceptance)

    def __post_init__(self) -> None:
        self._plan = self.widths[0], self.groups[0]
        self._cycles = cache(self._shortest_cycles)

    def plan(self, running: int) -> tuple[int, int]:
        """Returns the width and the groups that give so many sequences the most tokens per second."""
        best, most, tokens, reach = self._plan, 0.0, 0.0, 1.0
        # The first drafts are always made, since they may be better than assumed.
        least = max(self.widths[0], min(self.widths[-1], 1 + (self.acceptance.drafted < MEMORY)))
        for width, (seconds, groups) in enumerate(self._cycles(max(1, running)), 1):
            tokens, reach = tokens + reach, reach * self.acceptance.rate
            speed = tokens / seconds * (LEAST_GAIN if width == self._plan[0] else 1)
            if width >= least and speed > most:
                best, most = (width, groups), speed
        self._plan = best
        return best

    def _shortest_cycles(self, running: int) -> list[tuple[float, int]]:
        """For each width from 1 up: the least time in which all sequences get a round, and the groups that take it."""
        widths = range(1, self.widths.stop)
        return [min((self._cycle(running, width, groups), groups) for groups in self.groups) for width in widths]

    def _cycle(self, running: int, width: int, groups: int) -> float:
        timings, size = self.timings, min(ceil(running / groups), max(1, self.max_rows // width))
        drafting, rows = (width - 1) * at(timings.draft_pass, size), size * width
        busiest = max(groups, ceil(running / size)) * timings.tick(rows, beside=drafting)
        return max(busiest, drafting + timings.crossing(rows) + timings.host_per_row * rows)
