"""A running pipeline, as one of its processes sees it: start-up, failure and shut-down."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch

from spd.comm.board import Board, Place, torchrun_place
from spd.comm.transport import Rotated, Transport
from spd.configs.schema import Config
from spd.engine.assembly import Rank
from spd.engine.crew import Crew
from spd.engine.driver import Driver
from spd.engine.memory import Room, fit_cache, size_cache, warn_of_short_context
from spd.engine.method import Method, MethodMaker
from spd.engine.plan import Plan, make_plan
from spd.engine.threads import Threads
from spd.engine.trace import Trace, write_trace
from spd.engine.wiring import STOP, read_message, value_message
from spd.engine.worker import Worker
from spd.stages.packet import CacheSize

log = logging.getLogger(__name__)


class Pipeline:
    """The other ranks are torchrun's, or processes that we start, or threads (`pipeline.transport=local`).

    Starting takes two steps, `Pipeline(...)` and `load()`, so that the driver can check a job against the
    plan before any weight is read.
    """

    plan: Plan
    size: CacheSize
    rank: Rank  # the calling thread's
    method: Method  # on the driver only, like `driver`
    driver: Driver

    def __init__(
        self, config: Config, method: MethodMaker | None = None, disposable: bool = False, crew: Crew | None = None
    ) -> None:
        self.config, self.closed, self.load_seconds = config, False, 0.0
        self._started, self._disposable = time.perf_counter(), disposable
        self.breakdown: list[dict[str, float]] = []  # from `trace=`, once unloaded
        self._loaded, self._callers_threads = False, torch.get_num_threads()
        self._traces: list[Trace] = []  # of this process's ranks
        self._threads: Threads | None = None
        place = torchrun_place()
        self.under_torchrun = crew is None and place is not None and place.size > 1
        if self.under_torchrun and place:
            crew = Crew(Board.of_torchrun(), place, max(1, config.pipeline.timeout), disposable=True)
        self.crew = crew
        with self.guard():
            if crew and self.under_torchrun:
                crew.elect_driver(all(Path(path).exists() for path in (config.input, config.prompt_file) if path))
            self.is_driver = crew is None or crew.is_driver
            if self.is_driver:
                self.plan, self.method = make_plan(config, crew.place.size if crew else None, method)

    @classmethod
    def of_worker(cls, crew: Crew) -> "Pipeline":
        return cls(Config(), crew=crew).load()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is not None and not self.closed and (self._disposable or self.under_torchrun):
            raise self._fail(error)
        self.close()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An exception that leaves this block ends the whole pipeline."""
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            if self.closed:
                raise
            failure = self._fail(error)
            if failure is error:
                raise
            raise failure from failure.__cause__

    def load(self) -> Self:
        with self.guard():
            if self.crew is None and self.plan.ranks > 1 and self.config.pipeline.transport != "local":
                Rank(self.plan, Place(0, self.plan.ranks, 0, self.plan.ranks))  # refuses too few GPUs
                self.crew = Crew.spawn(self.plan.ranks, self.config.pipeline.timeout, self._disposable)
            if self.crew:
                self._load_process(self.crew)
            else:
                self._load_threads()
        self._loaded, self.load_seconds = True, time.perf_counter() - self._started
        if self.is_driver:
            warn_of_short_context(self.plan, self.size)
            log.info("%s", self._describe())
        return self

    def _load_process(self, crew: Crew) -> None:
        self.plan = Plan.from_json(crew.share("plan", self.plan.to_json() if crew.is_driver else None))
        first, count = crew.first, crew.place.size
        rank = Rank(self.plan, crew.place._replace(rank=(crew.place.rank - first) % count))
        self.rank = rank
        rank.enter()
        transport = Rotated(crew.connect(rank.device, self.plan.transport), first, count)

        def agree(key: str, own: Room, decide: Callable[[list[Room]], CacheSize]) -> None:
            """The driver sets the cache's size from every rank's room, in the pipeline's order."""
            rooms = [Room(**room) for room in crew.gather(asdict(own))]
            size = asdict(decide(rooms[first:] + rooms[:first])) if crew.is_driver else None
            self.size = CacheSize(**crew.share(key, size))

        agree("size", rank.room(), self._estimate)
        loop: Worker | Driver
        if crew.is_driver:
            loop = self.driver = rank.driver(self.size, self.method, transport, crew.watch.pulse)
        else:
            loop = self._worker = rank.worker(self.size, transport, crew.watch.pulse)
        crew.gather("loaded")
        _open_edges(rank, transport)  # before measuring, since NCCL takes memory for each
        if rank.measures:
            peak = rank.peak(loop, self.size, self.method if crew.is_driver else None)
            crew.gather("rehearsed")  # ranks may share a device
            agree("measured size", rank.room_left(peak), self._fit)
            rank.resize(loop, self.size)
            crew.gather("resized")
        self._trace(loop)

    def _load_threads(self) -> None:
        self._threads = threads = Threads(self.plan)
        self.rank = threads.ranks[-1]
        self.size = self._estimate([rank.room() for rank in threads.ranks])
        workers, self.driver = threads.build(self.size, self.method)
        loops: list[tuple[Rank, Worker | Driver]] = [
            *zip(threads.ranks, workers, strict=False),
            (self.rank, self.driver),
        ]
        if self.rank.measures:
            peaks = [rank.peak(loop, self.size, self.method) for rank, loop in loops]
            self.size = self._fit([rank.room_left(peak) for rank, peak in zip(threads.ranks, peaks, strict=True)])
        for rank, loop in loops:
            if rank.measures:
                rank.resize(loop, self.size)
            self._trace(loop)
        threads.start(workers)

    def _estimate(self, rooms: list[Room]) -> CacheSize:
        return size_cache(self.config, self.plan, self.method, rooms, ceiling=self.rank.measures)

    def _fit(self, rooms: list[Room]) -> CacheSize:
        return fit_cache(self.config, self.plan, self.method, self.size, rooms)

    def _trace(self, loop: Worker | Driver) -> None:
        if self.plan.trace:
            self._traces.append(Trace(loop))

    def _describe(self) -> str:
        plan, method, driver = self.plan, self.method, self.driver
        transport = f" over {driver.transport.name}" if plan.ranks > 1 else ""
        width = "" if method.name == "none" else f" at width {'up to ' * method.tuned}{method.width}"
        return (
            f"{self.config.model}: layers {plan.split}{' and a dedicated head' * plan.dedicated_head}{transport}, "
            f"{plan.dtype}, {driver.target.backend.name}, speculation={method.name}{width}"
        )

    def serve(self) -> Iterator[Any]:
        """On a worker: runs its stage until the driver closes, and yields what the driver shares."""
        with self.guard():
            self.rank.enter()
            yield from self._worker.serve()
            self._loaded = False  # nothing more will come
            if self._traces:
                self._worker.transport.post(self.rank.wiring.driver, value_message(self._traces[0].spans))

    def share(self, value: Any) -> None:
        """On the driver: hands a JSON value to the script on every other rank of torchrun's."""
        if self.under_torchrun:
            with self.guard():
                self.driver.transport.post(0, value_message(value))

    def unload(self) -> None:
        """Ends the rank loops and frees the weights. torchrun's ranks stay in touch until `close`."""
        with self.guard():
            if self._loaded and not self.is_driver:
                for _ in self.serve():
                    pass
            elif self._loaded and self.plan.ranks > 1:
                self.driver.transport.post(0, STOP)
            if self._threads:
                self._threads.join()
            if self._loaded and self._traces:
                self._write_trace()
            if self.crew and not self.under_torchrun:
                self.crew.part()
        self._release()

    def _write_trace(self) -> None:
        assert self.config.trace
        others = range(self.plan.ranks - len(self._traces))
        spans = [read_message(self.driver.transport.take(rank)) for rank in others]
        spans += [trace.spans for trace in self._traces]
        self.breakdown = write_trace(Path(self.config.trace), spans, self._traces[-1].stale)

    def close(self) -> None:
        if not self.closed:
            self.unload()
            with self.guard():
                if self.crew and self.under_torchrun:
                    self.crew.part()
            self.closed = True

    def _fail(self, error: BaseException) -> BaseException:
        if self._threads:
            self._threads.abort()
        failure = self.crew.fail(error) if self.crew else error
        self._release()
        self.closed = True
        return failure

    def _release(self) -> None:
        self._loaded = False
        self._traces = []
        torch.set_num_threads(self._callers_threads)
        vars(self).pop("driver", None)
        vars(self).pop("_worker", None)


def _open_edges(rank: Rank, transport: Transport) -> None:
    """NCCL connects an edge on its first use, and blocks the host meanwhile. All ranks do it in one order."""
    me, driver = rank.place.rank, rank.wiring.driver
    token = torch.zeros(1, device=rank.device)
    for source, target in sorted({(s, t) for s in range(driver) for t in (s + 1, driver)}):
        if me == source:
            transport.exchange(sends=[(target, token)])
        elif me == target:
            transport.exchange(receives=[(source, token)])
    token.item()
