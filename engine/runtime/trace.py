"""Records a Perfetto timeline of every rank, for `trace=`.

The driver and worker loops contain no tracing code. When tracing is on, `Trace` wraps their methods in timers.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from spd.engine.core.driver import Driver
from spd.engine.core.verification import Verification
from spd.engine.core.worker import Worker
from spd.engine.planning.topology import Topology

MOST_SPANS = 500_000  # per rank; later spans are not recorded

# A span is (name, start, duration, duration excluding nested spans), with times in nanoseconds.
Span = tuple[str, int, int, int]


class Trace:
    """Records one rank's spans. On a GPU, each span ends with a device sync, which slows the run a little."""

    def __init__(self, rank: Driver | Worker) -> None:
        self.spans: list[Span] = []
        self.stale: list[bool] = []  # on the driver: for each packet, whether all its rows were dropped
        self._inner = [0]
        self._device = rank.target.backend.device
        self._time(rank.transport, "take", "wait")
        self._time(rank.transport, "exchange", "wait")
        if rank.stage:
            self._time(rank.stage, "forward", "stage")
        if isinstance(rank, Driver):
            self._time(rank.scheduler, "next_packet", "schedule")
            self._time(rank.policy.drafter, "evaluate", "draft")
            if rank.policy.rule.judges_rounds:
                self._time(rank.policy.rule, "revise", "arbitrate")
            self._time(rank, "_verify", "verify", lambda _, verification, *__: self._note(verification))
            self._time(rank, "tick", "tick")

    def _note(self, verification: Verification) -> None:
        if len(self.spans) < MOST_SPANS:
            self.stale.append(verification.stale)

    def _time(self, owner: object, method: str, name: str, before: Callable[..., None] = lambda *_: None) -> None:
        function = getattr(owner, method)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            before(*arguments)
            self._inner.append(0)
            start = time.time_ns()  # the wall clock is the only one that different nodes roughly agree on
            result = function(*arguments, **keywords)
            if self._device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            length = time.time_ns() - start
            inner = self._inner.pop()
            self._inner[-1] += length
            if len(self.spans) < MOST_SPANS:
                self.spans.append((name, start, length, length - inner))
            return result

        setattr(owner, method, timed)


def write_trace(path: Path, ranks: list[list[Span]], stale: list[bool], topology: Topology) -> list[dict[str, float]]:
    """Writes the timeline, and returns each rank's microseconds per tick by span name.

    `ranks` holds each rank's spans, with the driver's last.
    """
    ticks = [(start, start + length) for name, start, length, _ in ranks[-1] if name == "tick"]
    first, last = (ticks[0][0], ticks[-1][1]) if ticks else (0, 0)
    events: list[dict[str, Any]] = []
    breakdown = []
    for rank, spans in enumerate(ranks):
        is_driver = rank == len(ranks) - 1
        packets = iter(stale)
        own = Counter[str]()
        label = "driver" if is_driver else f"stage {topology.coordinates[rank].stage}"
        events.append({"ph": "M", "name": "thread_name", "pid": 0, "tid": rank, "args": {"name": label}})
        for name, start, length, exclusive in spans:
            # A worker runs every packet, so its stage spans line up with the entries of `stale`.
            if name == "stage" and not is_driver and rank not in topology.followers and next(packets, False):
                name = "discarded"
            if name == "wait":  # clip the waits that a worker has before the first tick and after the last
                start, length = max(start, first), min(start + length, last) - max(start, first)
                exclusive = length
            if length > 0:
                events.append(
                    {"ph": "X", "name": name, "pid": 0, "tid": rank, "ts": (start - first) / 1e3, "dur": length / 1e3}
                )
                own["other" if name == "tick" else name] += exclusive
        breakdown.append({name: total / 1e3 / max(1, len(ticks)) for name, total in own.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"traceEvents": events}))
    return breakdown
