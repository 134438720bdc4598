"""Notices a rank that has raised, died or hung, and tells every other rank."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

from spd.comm.store import Placement, Store
from spd.comm.transport import RankFailure

POLL_SECONDS = 0.25
Step = AbstractContextManager[Any]  # entered for each step of work, and never while waiting for a peer


@dataclass(frozen=True)
class Failure:
    message: str
    rank: int  # the one at fault
    witness: int  # the one that reported it
    kind: str = "error"  # or "input" (the user can put it right), "silent" or "signal"


class StepCounter:
    """The Step that lets a Watchdog see a rank hang. Loading is not a step, so it may take any time."""

    def __init__(self) -> None:
        self.count = 0  # odd inside a step

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count += 1


class Watchdog:
    """One thread trades heartbeats over the store. Another keeps time, since a store call can block.

    Time is counted in polls, so a pipeline that is suspended and resumed as a whole carries on.
    """

    def __init__(
        self,
        store: Store,
        place: Placement,
        timeout: float,
        on_failure: Callable[[Failure], None],
        exits: Callable[[], dict[int, int]] = dict,
    ) -> None:
        """`exits` gives the exit codes of ranks that are our children and have ended."""
        self.steps = StepCounter()
        self.failure: Failure | None = None
        self.peers = set(range(place.size)) - {place.rank}  # whose silence counts
        self._board, self._place, self._timeout = store, place, timeout
        self._on_failure, self._exits = on_failure, exits
        self._beats: dict[int, int] = {}  # a rank appears with its first heartbeat
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._trade, self._keep_time)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def report(self, message: str, rank: int, kind: str = "error") -> Failure:
        """Returns the pipeline's first failure: later ones are only its echoes."""
        failure = Failure(message, rank, self._place.rank, kind)
        agreed = [failure]

        def publish() -> None:
            try:
                agreed.append(Failure(**self._board.put_first("failure", asdict(failure))))
            except RuntimeError:
                return  # the store went with its host

        if self.failure is None:
            thread = threading.Thread(target=publish, daemon=True)
            thread.start()
            thread.join(timeout=2)
            self.failure = self.failure or agreed[-1]
        return self.failure

    def wait_for(self, key: str) -> Any:
        while (value := self._board.get(key)) is None:
            if self.failure:
                raise RankFailure(self.failure.message)
            time.sleep(0.01)
        return value

    def _trade(self) -> None:
        beat = 0
        try:
            while not self._stopped.is_set():
                beat += 1
                self._board.put(f"beat/{self._place.rank}", beat)
                if found := self._board.get("failure"):
                    self.failure = self.failure or Failure(**found)
                for peer in list(self.peers):
                    if heard := self._board.get(f"beat/{peer}"):
                        self._beats[peer] = heard
                self._stopped.wait(POLL_SECONDS)
        except RuntimeError:
            if not self._stopped.wait(1):  # a peer's own report, or the end of the run, comes first
                # The driver hosts the store of ranks that it started; torchrun's is on the first node.
                rank = 0 if self._board.port is None else self._place.size - 1
                self.report(f"rank {rank} or its node is gone: it crashed or was killed", rank)

    def _keep_time(self) -> None:
        me = self._place.rank
        unchanged: dict[int, tuple[int, int]] = {}  # rank -> its last count, and the polls since
        while self.failure is None and not self._stopped.wait(POLL_SECONDS):
            counts = {rank: count for rank, count in dict(self._beats).items() if rank in self.peers}
            if (steps := self.steps.count) % 2:
                counts[me] = steps
            for rank, count in counts.items():
                last, polls = unchanged.get(rank, (0, 0))
                unchanged[rank] = (count, polls + 1 if count == last else 0)
                if unchanged[rank][1] * POLL_SECONDS > self._timeout:
                    state = "stuck in one step" if rank == me else "silent"
                    self.report(
                        f"rank {rank} hangs: it has been {state} for {self._timeout:g} s. "
                        "If it is only slow, raise pipeline.timeout",
                        rank,
                        "silent",
                    )
            for rank, code in self._exits().items():
                if code:
                    self.report(describe_exit(rank, code), rank)
        if self.failure and not self._stopped.is_set():
            self._on_failure(self.failure)


def describe_exit(rank: int, code: int) -> str:
    if code > 0:
        return f"rank {rank} exited with code {code}"
    return f"rank {rank} was killed by signal {-code}" + (", perhaps for lack of memory" if code == -9 else "")
