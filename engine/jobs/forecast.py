"""Estimates a job's remaining time from tokens, since a few long answers may run for hours before one line is done."""

from bisect import bisect_right
from collections import deque
from collections.abc import Collection
from statistics import fmean

from spd.engine.requests.request import Request, Sequence

REMEMBERED = 1024  # finished samples


class Forecast:
    def __init__(self) -> None:
        self._lengths: deque[int] = deque(maxlen=REMEMBERED)
        self._samples = self._lines = 0  # that this run has begun

    @property
    def is_upper_bound(self) -> bool:
        """Until an answer has ended, all are taken to run to their limits."""
        return not self._lengths

    def begun(self, requests: list[Request], is_new_line: bool) -> None:
        self._lines += is_new_line
        self._samples += sum(len(request.sequences) for request in requests)

    def finished(self, request: Request) -> None:
        if not request.error:
            self._lengths += (sequence.generated for sequence in request.sequences)

    def seconds(self, requests: Collection[Request], lines_left: int, tokens_per_second: float) -> float | None:
        """`requests` have begun, and `lines_left` have not. Returns None if there are no tokens to go by."""
        samples = [each for request in requests for each in request.sequences if not each.finish_reason]
        if not (samples and tokens_per_second):
            return None
        lengths = sorted(self._lengths)
        rests = [_rest(sample, lengths) for sample in samples]
        # Short answers finish first, so the running ones count towards the usual length too.
        running = fmean(sample.generated + rest for sample, rest in zip(samples, rests, strict=True))
        share = len(samples) / max(self._samples, len(samples))
        usual = share * running + (1 - share) * fmean(lengths or [running])
        waiting = lines_left * usual * self._samples / max(1, self._lines)
        return (sum(rests) + waiting) / tokens_per_second


def _rest(sample: Sequence, lengths: list[int]) -> float:
    """It ends as the longer ones among the finished did. If none was longer, it is taken to be half done."""
    room = sample.request.max_length - len(sample.tokens)
    if not lengths or sample.request.settings["ignore_eos"]:
        return room
    longer = lengths[bisect_right(lengths, sample.generated) :]
    return min(room, fmean(longer) - sample.generated if longer else sample.generated)
