"""How long the parts of a tick took on this machine, and what follows for a whole tick."""

from dataclasses import dataclass
from math import ceil

import numpy as np

MEASURED_ROWS = (1, 2, 4, 8, 32)
Curve = list[float]  # Seconds at each of MEASURED_ROWS.


def at(curve: Curve, rows: int) -> float:
    """Interpolates the curve, and continues its last slope. A row is taken never to save time."""
    beyond = max(0, rows - MEASURED_ROWS[-1])
    return float(np.interp(rows, MEASURED_ROWS, np.maximum.accumulate(curve))) + slope(curve) * beyond


def slope(curve: Curve) -> float:
    """Returns the time that each row adds to a large packet."""
    return (max(curve) - max(curve[:-1])) / (MEASURED_ROWS[-1] - MEASURED_ROWS[-2])


@dataclass
class Timings:
    stages: list[Curve]
    lm_head: Curve  # This includes sampling.
    draft_pass: Curve  # One forward pass of the drafter, or zeros if it has none.
    host_per_row: float = 0.0  # The host's time to choose a draft and to add it to a packet.
    dedicated_head: bool = False
    in_turn: bool = False  # True if the ranks share a device, so that their work adds up.

    def tick(self, rows: int, beside: float = 0.0, between: float = 0.0) -> float:
        """Returns the seconds of a tick in which every stage has a packet of `rows` rows.

        The drafter takes `beside` seconds while the stages run, and `between` seconds while they wait for a packet.
        """
        stages, lm_head = [at(curve, rows) for curve in self.stages], at(self.lm_head, rows)
        if self.in_turn:
            device = sum(stages) + lm_head + beside
        elif self.dedicated_head:
            device = max(*stages, beside) + lm_head
        else:
            device = max([*stages[:-1], stages[-1] + lm_head + beside])
        return device + between + self.host_per_row * rows

    def plain_token(self, requests: int) -> float:
        """Returns the seconds from token to token of each of so many requests, under plain decoding."""
        packets = min(requests, len(self.stages))
        rows = ceil(requests / packets)
        return max(self.crossing(rows), packets * self.tick(rows))

    def crossing(self, rows: int) -> float:
        """Returns the seconds that a packet takes through an idle pipeline."""
        return sum(at(curve, rows) for curve in [*self.stages, self.lm_head])

    def tick_with_head(self, rows: int, passes: int) -> float:
        """Returns the seconds of a tick of a growing tree. With 0 passes, the head runs once beside the stages."""
        head = at(self.draft_pass, rows)
        return self.tick(rows, between=passes * head) if passes else self.tick(rows, beside=head)
