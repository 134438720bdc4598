"""Compares the time of the decoding ticks with what plain decoding would have taken, by the times of start-up."""

from functools import cache

from spd.speculation.policy.timings import Timings


class Gain:
    """Ticks with a prefill are left out. The plain times are for a short context, and so understate the gain."""

    def __init__(self, timings: Timings) -> None:
        self._plain_token = cache(timings.plain_token)
        self._seconds = self._plain_seconds = self._sequence_seconds = 0.0

    def add_tick(self, seconds: float, running: int, tokens: int) -> None:
        self._seconds += seconds
        self._sequence_seconds += running * seconds
        self._plain_seconds += tokens * self._plain_token(running) / running

    @property
    def speedup(self) -> float | None:
        return self._plain_seconds / self._seconds if self._plain_seconds else None

    @property
    def running(self) -> float:
        """The mean number of sequences at once."""
        return self._sequence_seconds / self._seconds if self._seconds else 0.0
