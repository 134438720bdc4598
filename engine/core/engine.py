"""Requests in, results out. `LLM`, jobs, benchmarks and training all generate through this."""

from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, closing

from spd.engine.core.driver import Driver
from spd.engine.requests.request import Request


class Engine:
    """Continuous batching: a request may be added or aborted between any two steps. It lives on the driver's rank."""

    def __init__(
        self,
        driver: Driver,
        lossless: bool,
        enter: Callable[[], None],
        guard: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`enter` makes the calling thread the rank's. An exception that leaves `guard` ends the whole pipeline."""
        self._driver, self._scheduler, self._lossless = driver, driver.scheduler, lossless
        self._enter, self._guard = enter, guard
        self._is_running = self._has_failed = False

    @property
    def has_unfinished(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    @property
    def has_room(self) -> bool:
        """Whether a request that is added now could join the batch without waiting for another to finish."""
        return len(self._scheduler.waiting) + len(self._scheduler.running) < self._scheduler.max_batch

    def add(self, request: Request) -> None:
        request.lossless = self._lossless
        self._scheduler.waiting += request.sequences

    def step(self) -> list[Request]:
        """Runs one tick, and returns the requests that it finished."""
        try:
            return self._driver.tick()
        except BaseException:
            self._has_failed = True  # the ranks are now out of step for good
            with self._guard():
                raise

    def abort(self, request: Request) -> None:
        """Frees its KV cache at once. It is never returned by `step`, and keeps the tokens that it has."""
        for sequence in request.sequences:
            self._scheduler.abort(sequence)

    def drain(self) -> None:
        """Aborts every request, and steps until no rank is left waiting to send."""
        self._scheduler.abort_all()
        while self._driver.has_packets_in_flight:
            self.step()

    def run(self, requests: Iterable[Request]) -> Generator[list[Request], None, None]:
        """Draws requests as there is room, and yields the result of each step. Closing it early aborts the rest."""
        if self._is_running:
            raise RuntimeError("A stream is still open on this pipeline. Finish or close it first.")
        self._is_running, pending = True, iter(requests)
        try:
            self._enter()
            while True:
                while self.has_room and (request := next(pending, None)) is not None:
                    self.add(request)
                if not self.has_unfinished:
                    return
                yield self.step()
        finally:
            self._is_running = False
            if not self._has_failed:
                self.drain()

    def stream(self, request: Request) -> Generator[str, None, None]:
        """The first sequence's text, in whole characters. Without a tokenizer, there is none."""
        text = request.sequences[0].stream
        with closing(self.run([request])) as steps:
            for _ in steps:
                if text and (piece := text.take()):
                    yield piece
