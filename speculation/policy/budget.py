"""Decides whether a draft is worth a row in the packet, and whether drafting is worth its time at all."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from math import ceil

from spd.speculation.method import Method
from spd.speculation.policy.timings import MEASURED_ROWS, Timings, at, slope
from spd.stages.spec import ModelSpec

UNTIMED = [1.0, 1.1, 1.3, 2.0, 8.0]  # The relative times at MEASURED_ROWS until they are measured. They are a CPU's.
NEARLY_FREE = 1.25  # Rows count as free while the packet takes at most this many times as long as one row.
# Under load, drafting pauses for PAUSE_TICKS when the share of tokens that come from drafts falls below LEAST_YIELD.
# The running estimate of that share then restarts from RETRY_YIELD.
LEAST_YIELD = 0.15
RETRY_YIELD = 0.25
PAUSE_TICKS = 256
SMOOTHING = 0.05
HIGHEST_FLOOR = 0.15  # of a row's price. Where every row costs time, the times themselves price it.
# In a pipeline, the rows beside a corrected token delay it on every stage. This factor on their time was fitted.
PIPELINE_MARKUP = 1.4
# With several passes, the host evaluates each draft and chooses it again and again. These are its time for a row, and
# for a pass besides its rows, as multiples of `Timings.host_per_row`.
HOST_PER_ROW, HOST_PER_PASS = 5, 32
ASSUMED_ACCEPTANCE = 0.75  # It only weighs a drafter's pass against its measured time.
MEMORY = 256  # The acceptance of rounds is estimated from about this many drafts.


@dataclass
class Acceptance:
    rate: float = ASSUMED_ACCEPTANCE
    drafted: int = 0

    def record(self, drafted: int, accepted: int) -> None:
        """Without drafts, the estimate drifts back to the assumed one, so that drafting is tried again."""
        if drafted:
            self.drafted += drafted
            self.rate += min(1, drafted / MEMORY) * (accepted / drafted - self.rate)
        else:
            self.rate += (ASSUMED_ACCEPTANCE - self.rate) / (4 * MEMORY)


class Effort(IntEnum):
    NONE = 0
    LOOKUP = 1  # Only guesses that need no device work are made.
    HEAD = 2


class RowCosts:
    """Estimates a packet's time from its number of rows, and tracks how many tokens a unit of time has been yielding.

    The unit of time is a tick whose packet has one row.
    """

    def __init__(
        self, relative_times: list[float], spec: ModelSpec, most_rows: int, least_price: float | None = None
    ) -> None:
        """No row is priced below `least_price` tokens. Its default is the mean time of the first few rows.

        Without it, a row in a flat stretch of the times would look free, although it brings the next step nearer.
        """
        self._costs = [at(relative_times, rows) for rows in range(most_rows + 2)]
        self.least_price = least_price or min(HIGHEST_FLOOR, (at(relative_times, 8) - 1) / 7)
        # Attention is not shared between rows. Its multiply-adds run at about half the speed of a matrix product's.
        weights = sum(spec.layer_parameters(layer, active=True) for layer in range(spec.num_layers))
        products = sum(mixer.products_per_position for mixer in spec.mixers)
        self._per_position = slope(relative_times) * 2 * products / weights
        self.free_rows = sum(cost <= NEARLY_FREE for cost in self._costs[1:])
        self._tokens, self._time = 0.5, 1.0
        self._markup = 1.0
        self.pass_time = 0.0  # If the policy decides on each pass by itself: a pass's time besides that of its rows.

    @classmethod
    def of(cls, timings: Timings, method: Method, spec: ModelSpec, most_rows: int) -> "RowCosts":
        by_pass = method.deepens and method.passes  # Each row then goes through only one of the passes.
        if by_pass:
            passing = [seconds + HOST_PER_PASS * timings.host_per_row for seconds in timings.draft_pass]
            timings = replace(timings, draft_pass=passing, host_per_row=HOST_PER_ROW * timings.host_per_row)
        times = [timings.tick_with_head(rows, 1 if by_pass else method.passes) for rows in MEASURED_ROWS]
        costs = cls([seconds / times[0] for seconds in times], spec, most_rows)
        costs.pass_time = timings.draft_pass[0] / times[0] if by_pass else 0.0
        costs._markup = PIPELINE_MARKUP if len(timings.stages) > 1 and not timings.in_turn else 1.0
        return costs

    def record(self, rows: int, passes: int, tokens: int) -> None:
        """Updates the running averages with one decoding tick: the rows sent, the passes, and the tokens committed."""
        self._tokens += SMOOTHING * (tokens - self._tokens)
        self._time += SMOOTHING * (self._costs[rows] + (passes - 1) * self.pass_time - self._time)

    def repays_pass(self, reaches: Iterable[float], rows: int) -> bool:
        """Whether the drafts after nodes with these probabilities are worth a pass, in a packet that has `rows`."""
        price = self.price(rows, 0)
        gain = sum(max(0.0, ASSUMED_ACCEPTANCE * reach - price) for reach in reaches)
        return gain >= self.pass_time * self._tokens / self._time

    def price(self, rows: int, position: int) -> float:
        """Returns the cost, in tokens, of adding one row at `position` to a packet that already has `rows` rows."""
        cost = self._costs[rows + 1] - self._costs[rows] + self._per_position * position
        return max(self.least_price, self._markup * cost * self._tokens / self._time)


class BackOff:
    """Reduces drafting under load. Drafts are sure to pay off only while the pipeline has bubbles or free rows."""

    def __init__(self, free_rows: int, stages: int) -> None:
        self._free_rows, self._stages = free_rows, stages
        self._yield, self._pause = RETRY_YIELD, 0

    def record(self, tokens: int, accepted: int) -> None:
        if tokens and not self._pause:
            self._yield += SMOOTHING * (accepted / tokens - self._yield)

    def effort(self, requests: int) -> Effort:
        """Returns how much drafting to do in this tick. Call it once per tick, because it counts down the pause."""
        load = ceil(requests / self._stages)
        if requests < max(2, self._stages) or 4 * load <= self._free_rows:
            self._pause = 0
            return Effort.HEAD
        if self._yield < LEAST_YIELD:
            self._yield, self._pause = RETRY_YIELD, PAUSE_TICKS
        self._pause = max(0, self._pause - 1)
        return Effort.LOOKUP if load <= self._free_rows and not self._pause else Effort.NONE
