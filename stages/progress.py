"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

import logging
import sys
import time
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)

LINE_SECONDS = 10.0


class Progress:
    def __init__(self, label: str, total: int, unit: str, done: int = 0, shown: bool = True) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = self._done_before = done
        self._started = self._shown = time.monotonic()
        self._bar = None
        if shown and sys.stderr.isatty():
            layout = "{desc} {bar} {n_fmt}/{total_fmt} {unit}{postfix}"
            self._bar = tqdm(desc=label, total=total, initial=done, unit=unit, bar_format=layout, smoothing=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    @property
    def left(self) -> int:
        return self._total - self._done

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_due(self) -> bool:
        """Whether `advance` would show something new even with a count of 0."""
        return time.monotonic() - self._shown > (LINE_SECONDS if self._bar is None else 1)

    def advance(self, count: int, detail: str = "", left: float | None = None, at_most: bool = False) -> None:
        """`left` is the remaining seconds, if the caller knows them better than the counts tell."""
        count = min(count, self._total - self._done)
        self._done += count
        now, gained = time.monotonic(), self._done - self._done_before
        if left is None and gained:
            left, at_most = self.seconds * (self._total - self._done) / gained, False
        remaining = "?" if left is None else "at most " * at_most + tqdm.format_interval(left)
        detail = ", ".join(filter(None, [detail, f"{remaining} left"]))
        if self._bar is not None:
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(count)
            if now - self._shown > 1:  # Redraw every second, since the rates change even when no request finishes.
                self._shown = now
                self._bar.refresh()
        elif now - self._shown >= LINE_SECONDS:
            self._shown = now
            log.info("%s %d/%d %s, %s", self._label, self._done, self._total, self._unit, detail)
