"""Decides whether a draft is worth a row in the packet, and whether drafting is worth its time at all."""

import time
from enum import IntEnum
from math import ceil

import numpy as np

from spd.stages.backends.interface import Backend, Linear
from spd.stages.spec import ModelSpec

MEASURED_ROWS = (1, 2, 4, 8, 32)
# The lowest price of a row, in tokens. It covers costs that timing the LM head does not show: on a CPU, a row also
# takes memory bandwidth from the other ranks. Prices from 0.15 to 0.45 did equally well on a CPU. The GPU's price is a
# guess.
LEAST_PRICE = {"cpu": 0.25, "cuda": 0.04}
NEARLY_FREE = 1.25  # Rows count as free while the packet takes at most this many times as long as one row.
# Under load, drafting pauses for PAUSE_TICKS when the share of tokens that come from drafts falls below LEAST_YIELD.
# The running estimate of that share then restarts from RETRY_YIELD.
LEAST_YIELD = 0.15
RETRY_YIELD = 0.25
PAUSE_TICKS = 256
SMOOTHING = 0.05


class Effort(IntEnum):
    NONE = 0
    LOOKUP = 1  # Only guesses that need no device work are made.
    HEAD = 2


class RowCosts:
    """Estimates a packet's time from its number of rows, and tracks how many tokens a unit of time has been yielding.

    The unit of time is a tick whose packet has one row.
    """

    def __init__(self, relative_times: list[float], spec: ModelSpec, most_rows: int, least_price: float) -> None:
        self.least_price = least_price
        times = np.maximum.accumulate(relative_times)
        slope = (times[-1] - times[-2]) / (MEASURED_ROWS[-1] - MEASURED_ROWS[-2])
        rows = np.arange(most_rows + 2)
        costs = np.interp(rows, MEASURED_ROWS, times) + slope * (rows - MEASURED_ROWS[-1]).clip(min=0)
        self._costs: list[float] = costs.tolist()
        # Attention is not shared between rows. Each row does two multiply-adds per query dimension and context
        # position, at about half the speed of a matrix product.
        weights = sum(spec.layer_costs)
        attending = spec.num_layers - len(spec.delta_layers)
        self._per_position = slope * 4 * attending * spec.heads * spec.head_dim / weights
        self.free_rows = int((costs[1:] <= NEARLY_FREE).sum())
        self._tokens, self._time = 0.5, 1.0

    @classmethod
    def measure(cls, lm_head: Linear, backend: Backend, spec: ModelSpec, most_rows: int) -> "RowCosts":
        """Times the LM head as a proxy for the stages, because it is a large matrix that the driver always has."""
        best = dict.fromkeys(MEASURED_ROWS, float("inf"))
        for _ in range(4):
            for rows in MEASURED_ROWS:
                x = backend.zeros(rows, spec.hidden_size, dtype=backend.activation_dtype)
                start = time.perf_counter()
                lm_head(x)[0, 0].item()
                best[rows] = min(best[rows], time.perf_counter() - start)
        return cls([best[rows] / best[1] for rows in MEASURED_ROWS], spec, most_rows, LEAST_PRICE[backend.device.type])

    def record(self, rows: int, tokens: int) -> None:
        """Updates the running averages with one decoding tick that sent `rows` rows and committed `tokens` tokens."""
        self._tokens += SMOOTHING * (tokens - self._tokens)
        self._time += SMOOTHING * (self._costs[rows] - self._time)

    def price(self, rows: int, position: int) -> float:
        """Returns the cost, in tokens, of adding one row at `position` to a packet that already has `rows` rows."""
        cost = self._costs[rows + 1] - self._costs[rows] + self._per_position * position
        return max(self.least_price, cost * self._tokens / self._time)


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
