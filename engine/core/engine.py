"""The engine's request interface. `LLM`, jobs, the server, benchmarks and training all generate through it."""

from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, closing

from spd.engine.core.driver import Driver
from spd.engine.core.masks import MaskThreads
from spd.engine.core.prefixes import grouped
from spd.engine.core.shares import Shares
from spd.engine.requests.request import Request
from spd.stages.errors import GenerationError, InputError


class Engine:
    """Continuous batching on the driver's rank: a request may be added or aborted between any two steps."""

    def __init__(
        self,
        driver: Driver,
        lossless: bool,
        enter: Callable[[], None],
        guard: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Wraps a loaded driver.

        `enter` applies the rank's device and thread count to the calling thread. `guard` returns a context manager that
        shuts down the whole pipeline if an exception leaves it.
        """
        self._driver, self._scheduler, self._lossless = driver, driver.scheduler, lossless
        self.enter, self._guard = enter, guard
        self._is_running = self._has_failed = self.is_asleep = False
        device = driver.target.backend.device.type
        self._shares, self._masks = Shares(driver.scheduler, device), MaskThreads(driver.scheduler, device)

    @property
    def has_unfinished(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running or self._shares.calls)

    @property
    def has_room(self) -> bool:
        """Whether a request that is added now could join the batch without waiting for another to finish."""
        return len(self._scheduler.waiting) + len(self._scheduler.running) < self._scheduler.max_batch

    @property
    def prompt_tokens_left(self) -> int:
        """How many tokens the running sequences have yet to prefill."""
        return self._scheduler.unsent_tokens

    @property
    def load(self) -> dict[str, float]:
        """How many sequences run and wait, and the share of the KV cache's blocks that they hold."""
        scheduler, pool = self._scheduler, self._scheduler.blocks.pool
        share = len(pool.users) / (len(pool.users) + pool.available)
        waiting = len(scheduler.waiting) + self._shares.held
        return {"running": len(scheduler.running), "waiting": waiting, "cache_share": share}

    def in_order(self, requests: Iterable[Request]) -> Iterable[Request]:
        """Returns the requests in the order in which they are best added. It reads a bounded way ahead."""
        return grouped(requests) if self._scheduler.blocks.shares else requests

    def add(self, request: Request) -> None:
        if self.is_asleep:
            raise InputError("This LLM is asleep. Call wake_up() first.")
        request.lossless = self._lossless
        self._scheduler.waiting += (sequence for sequence in request.sequences if not sequence.finish_reason)

    def add_call(self, requests: list[Request]) -> None:
        """Adds one caller's requests in such a way that they do not hold up those of other callers."""
        for request in requests:
            request.lossless = self._lossless
            if not self._driver.policy.rule.shapes_text:  # A late mask costs its drafts.
                self._masks.add(request)
        self._shares.add([sample for request in requests for sample in request.sequences if not sample.finish_reason])

    def step(self) -> list[Request]:
        """Runs one tick, and returns the requests that it finished."""
        scheduler, shares, masks = self._scheduler, self._shares, self._masks
        try:
            if not (shares.calls or masks.requests or scheduler.paused or scheduler.rationed):
                return self._driver.tick()
            scheduler.paused = shares.balance() | masks.compute_roots()
            finished = self._driver.tick()
            masks.requests.difference_update(finished)
            return finished
        except BaseException:
            self._has_failed = True  # a partial tick leaves the ranks permanently out of step
            with self._guard():
                raise

    def confirm(self) -> None:
        """Brings each running sequence's `confirmed` up to date. It takes a round trip to the other ranks' store."""
        with self._guard():
            self._driver.confirm()

    def abort(self, request: Request) -> None:
        """Frees the request's KV cache at once. The request keeps its tokens, and `step` never returns it."""
        for sequence in request.sequences:
            self._scheduler.abort(sequence)
        self._shares.abort(request)
        self._masks.requests.discard(request)

    def drain(self) -> None:
        """Aborts every request, and steps until the pipeline is empty, so that no rank is left blocked on a send."""
        self._scheduler.abort_all()
        self._shares.calls.clear()
        self._masks.requests.clear()
        while self._driver.has_packets_in_flight and not self._has_failed:
            self.step()

    def run(self, requests: Iterable[Request], yields_failed: bool = False) -> Generator[list[Request], None, None]:
        """Takes requests from the iterable as the batch has room, and yields the requests that each step finishes.

        A request that fails raises GenerationError, unless `yields_failed` is set. Closing the generator early aborts
        the unfinished requests.
        """
        if self._is_running:
            raise RuntimeError("A stream is still open on this pipeline. Finish or close it first.")
        self._is_running, pending = True, iter(requests)
        try:
            self.enter()
            while True:
                while self.has_room and (request := next(pending, None)) is not None:
                    self.add(request)
                if not self.has_unfinished:
                    return
                finished = self.step()
                for request in finished:
                    if request.error and not yields_failed:
                        raise GenerationError(request.error)
                yield finished
        finally:
            self._is_running = False
            self.drain()

    def stream(self, request: Request) -> Generator[str, None, None]:
        """Yields the first sequence's text in whole characters. It yields nothing if the model has no tokenizer."""
        text = request.sequences[0].stream
        with closing(self.run([request])) as steps:
            for _ in steps:
                if text and (piece := text.take()):
                    yield piece
