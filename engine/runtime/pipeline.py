"""A pipeline, as one of its processes sees it: start-up, failure and shut-down."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from spd.comm.store import torchrun_place
from spd.configs.schema import Config
from spd.engine.core.driver import Driver
from spd.engine.core.engine import Engine
from spd.engine.core.worker import Worker
from spd.engine.planning.memory import FreeMemory, fit_cache, size_cache, warn_of_short_context
from spd.engine.planning.plan import Plan, make_plan
from spd.engine.planning.topology import STOP, read_message, value_message
from spd.engine.requests.prompts import RequestMaker, request_maker
from spd.engine.runtime.launcher import Launcher
from spd.engine.runtime.processes import SpawnLauncher, TorchrunLauncher
from spd.engine.runtime.rank import Rank
from spd.engine.runtime.threads import ThreadLauncher
from spd.engine.runtime.trace import Trace, write_trace
from spd.speculation.method import Method, MethodMaker
from spd.stages.packet import CacheSize

log = logging.getLogger(__name__)


class Pipeline:
    """Starting takes two steps, `Pipeline(...)` and `load()`, so that a job can be checked before any weight is read.

    `disposable` says that the process exists only for this pipeline, and may be ended if a rank hangs.
    """

    plan: Plan
    size: CacheSize
    rank: Rank  # the calling thread's
    method: Method  # on the driver only, like `driver`
    driver: Driver

    def __init__(
        self,
        config: Config,
        method: MethodMaker | None = None,
        disposable: bool = False,
        launcher: Launcher | None = None,
    ) -> None:
        """`method` stands in for the `speculation` settings."""
        self.config, self.closed, self.load_seconds = config, False, 0.0
        self.breakdown: list[dict[str, float]] = []  # from `trace=`, once unloaded
        self._started, self._disposable = time.perf_counter(), disposable
        self._loaded, self._callers_threads = False, torch.get_num_threads()
        self._traces: list[Trace] = []  # of this process's ranks
        self._engine: Engine | None = None
        if launcher is None and (place := torchrun_place()) and place.size > 1:
            launcher = TorchrunLauncher(place, config.pipeline.timeout)
        self.launcher = launcher or ThreadLauncher()  # `load` may yet spawn processes, once it has the plan
        with self.guard():
            if isinstance(launcher, TorchrunLauncher):
                launcher.elect_driver(config)
            self.is_driver = self.launcher.is_driver
            if self.is_driver:
                self.plan, self.method = make_plan(config, self.launcher.started_ranks, method)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is not None and not self.closed and (self._disposable or self.launcher.runs_script_everywhere):
            raise self._fail(error)
        self.close()

    @cached_property
    def maker(self) -> RequestMaker:
        """On the driver. It can check requests before loading; loading may then shorten its context."""
        return request_maker(self.plan.source, self.plan.spec)

    @property
    def engine(self) -> Engine:
        """On the driver, while the pipeline is loaded."""
        if self._engine is None:
            raise RuntimeError("This pipeline is closed. Start a new one.")
        return self._engine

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
            maker = self.maker if self.is_driver else None  # a bad tokenizer is refused before the weights load
            layout = self.config.pipeline
            if isinstance(self.launcher, ThreadLauncher) and self.plan.ranks > 1 and layout.transport != "local":
                self.launcher = SpawnLauncher(self.plan, layout.timeout, self._disposable)
            loops = self._load_ranks(self.launcher.connect(self.plan if self.is_driver else None))
            self._traces = [Trace(loop) for loop in loops if self.plan.trace]
            self.launcher.start([loop for loop in loops if isinstance(loop, Worker)])
        self._loaded, self.load_seconds = True, time.perf_counter() - self._started
        if isinstance(loops[-1], Worker):
            self._worker = loops[-1]
        elif maker:
            self._take_charge(loops[-1], maker)
        return self

    def _load_ranks(self, ranks: list[Rank]) -> list[Worker | Driver]:
        """One rank at a time, since a graph is recorded while the device is otherwise idle."""
        self.rank, self.plan = ranks[-1], ranks[-1].plan
        launcher, measures, method = self.launcher, self.rank.measures, self.method if self.is_driver else None

        def estimate(free: list[FreeMemory]) -> CacheSize:
            return size_cache(self.config, self.plan, self.method, free, ceiling=measures)

        def fit(free: list[FreeMemory]) -> CacheSize:
            return fit_cache(self.config, self.plan, self.method, self.size, free)

        self.size = launcher.agree([rank.memory_before_loading() for rank in ranks], estimate)
        loops = [rank.load(self.size, method) for rank in ranks]
        launcher.loaded()  # before measuring, since NCCL takes memory for each connection
        if measures:
            peaks = [rank.peak(loop, self.size, method) for rank, loop in zip(ranks, loops, strict=True)]
            launcher.barrier()  # ranks in other processes may share the device
            left = [rank.memory_left(peak) for rank, peak in zip(ranks, peaks, strict=True)]
            self.size = launcher.agree(left, fit)
            for rank, loop in zip(ranks, loops, strict=True):
                rank.resize(loop, self.size)
            launcher.barrier()
        return loops

    def _take_charge(self, driver: Driver, maker: RequestMaker) -> None:
        plan, method = self.plan, self.method
        self.driver, self._engine = driver, Engine(driver, method.lossless, self.rank.enter, self.guard)
        self.maker = replace(maker, context=self.size.context)
        # These outlive the driver, so that a run that has failed can still report.
        self.totals, self.kernels, self.transport = driver.totals, driver.target.backend.name, driver.transport.name

        warn_of_short_context(plan, self.size)
        layout = f"layers {plan.split}{' and a dedicated head' * plan.dedicated_head}"
        layout += f" over {self.transport}" if plan.ranks > 1 else ""
        width = "" if method.name == "none" else f" at width {'up to ' * method.tuned}{method.width}"
        log.info(
            "%s: %s, %s, %s, speculation=%s%s", self.config.model, layout, plan.dtype, self.kernels, method.name, width
        )

    def serve(self) -> Iterator[Any]:
        """On a worker: runs its stage until the driver closes, and yields what the driver shares."""
        with self.guard():
            self.rank.enter()
            yield from self._worker.serve()
            self._loaded = False  # nothing more will come
            if self._traces:
                self._worker.transport.post(self.rank.topology.driver, value_message(self._traces[0].spans))

    def share(self, value: Any) -> None:
        """On the driver: hands a JSON value to the script on every other rank of torchrun's."""
        if self.launcher.runs_script_everywhere:
            with self.guard():
                self.driver.transport.post(0, value_message(value))

    def unload(self) -> None:
        """Ends the ranks' loops, and frees the weights."""
        with self.guard():
            if self._loaded and not self.is_driver:
                for _ in self.serve():
                    pass
            elif self._loaded and self.plan.ranks > 1:
                self.driver.transport.post(0, STOP)
            self.launcher.stopped()
            if self._loaded and self._traces:
                self._write_trace()
            self.launcher.unloaded()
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
                self.launcher.close()
            self.closed = True

    def _fail(self, error: BaseException) -> BaseException:
        failure = self.launcher.fail(error)
        self._release()
        self.closed = True
        return failure

    def _release(self) -> None:
        self._loaded, self._traces, self._engine = False, [], None
        torch.set_num_threads(self._callers_threads)
        vars(self).pop("driver", None)
        vars(self).pop("_worker", None)
