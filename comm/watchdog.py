"""Notices a rank that has raised, died or hung, and tells every other rank."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from spd.comm.store import Placement, Store
from spd.comm.transport import RankFailure

POLL_SECONDS = 0.25
# A rank enters this context for each step of work, and never while it waits for another stage.
Step = AbstractContextManager[Any]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Failure:
    message: str
    rank: int  # the rank at fault
    witness: int  # the rank that reported the failure
    kind: str = "error"  # or "input" (the user can fix it), "silent" (a hang) or "signal" (an interrupt)


class StepCounter:
    """A Step that counts entries and exits, so that the Watchdog can see when its own rank is stuck in a step.

    Loading the model is not a step, so it may take any time.
    """

    def __init__(self) -> None:
        self.count = 0  # The count is odd while a step is running.

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count += 1


class Watchdog:
    """Detects failed ranks with two background threads.

    One thread exchanges heartbeats through the store. The other checks the timeouts, since a store call can block. Time
    is counted in polls and not by the clock, so suspending and resuming the whole pipeline causes no timeout.
    """

    def __init__(
        self,
        store: Store,
        place: Placement,
        timeout: float,
        on_failure: Callable[[Failure], None],
        exits: Callable[[], dict[int, int]] = dict,
    ) -> None:
        """Starts the threads. `exits` returns the exit code, by rank, of each child process that has ended."""
        self.steps, self.waits = StepCounter(), StepCounter()
        self.failure: Failure | None = None
        self.peers = set(range(place.size)) - {place.rank}  # the ranks whose heartbeats are checked
        self._store, self._place, self._timeout = store, place, timeout
        self._on_failure, self._exits = on_failure, exits
        # Each peer's latest heartbeat. Under torchrun all have already started. A spawned one may still be importing,
        # so it cannot time out before its first.
        self._beats: dict[int, int] = dict.fromkeys(self.peers if store.port is None else (), 0)
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._trade, self._keep_time)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def report(self, message: str, rank: int, kind: str = "error") -> Failure:
        """Publishes a failure, and returns the first one that any rank reported, since later ones follow from it."""
        failure = Failure(message, rank, self._place.rank, kind)
        agreed = [failure]

        def publish() -> None:
            try:
                agreed.append(Failure(**self._store.put_first("failure", asdict(failure))))
            except RuntimeError:
                return  # The process that hosted the store has died.

        if self.failure is None:
            thread = threading.Thread(target=publish, daemon=True)
            thread.start()
            thread.join(timeout=2)
            self.failure = self.failure or agreed[-1]
        return self.failure

    def wait_for(self, key: str) -> Any:
        while (value := self._store.get(key)) is None:
            if self.failure:
                raise RankFailure(self.failure.message)
            time.sleep(0.01)
        return value

    def outwait(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which blocks for good if a peer fails meanwhile. It is then left behind on its own thread."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([future], POLL_SECONDS).done:
            if self.failure:
                raise RankFailure(self.failure.message)
        return future.result()

    def _trade(self) -> None:
        beat = 0
        try:
            while not self._stopped.is_set():
                beat += 1
                self._store.put(f"beat/{self._place.rank}", beat)
                if found := self._store.get("failure"):
                    self.failure = self.failure or Failure(**found)
                for peer in list(self.peers):
                    if heard := self._store.get(f"beat/{peer}"):
                        self._beats[peer] = heard
                self._stopped.wait(POLL_SECONDS)
        except RuntimeError:
            # The store is gone. Allow a second for a more exact report, or for the run to end.
            if not self._stopped.wait(1):
                # Blame the store's host: the driver (the last rank) if it started the ranks, or else the first node of
                # the torchrun job.
                rank = 0 if self._store.port is None else self._place.size - 1
                self.report(f"rank {rank} or its node is gone: it crashed or was killed", rank)

    def _keep_time(self) -> None:
        me = self._place.rank
        unchanged: dict[int, tuple[int, int]] = {}  # rank -> (its last count, polls since that count changed)
        while self.failure is None and not self._stopped.wait(POLL_SECONDS):
            counts = {rank: count for rank, count in dict(self._beats).items() if rank in self.peers}
            steps = self.steps.count
            if steps % 2 and not self.waits.count % 2:  # this rank is inside a step, and not waiting for a shard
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
    hint = ", perhaps for lack of memory" if code == -9 else ""
    return f"rank {rank} was killed by signal {-code}{hint}"
