"""One process's handle on a pipeline. It manages start-up, failure and shut-down."""

import gc
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from spd.comm.store import torchrun_place
from spd.configs.schema import Config
from spd.engine.core.driver import Driver
from spd.engine.core.engine import Engine
from spd.engine.core.gain import Gain
from spd.engine.core.worker import Worker
from spd.engine.planning.memory import warn_of_short_context
from spd.engine.planning.plan import Plan, make_plan
from spd.engine.planning.topology import STOP, read_message, value_message
from spd.engine.requests.prompts import RequestMaker, request_maker
from spd.engine.runtime import draft_check, tuning
from spd.engine.runtime.device import Device
from spd.engine.runtime.launcher import Launcher
from spd.engine.runtime.processes import SpawnLauncher, TorchrunLauncher
from spd.engine.runtime.startup import load_ranks
from spd.engine.runtime.threads import ThreadLauncher
from spd.engine.runtime.trace import Trace, write_trace
from spd.speculation.method import Method, MethodMaker
from spd.stages.execution.keeper import Keeper
from spd.stages.packet import CacheSize

log = logging.getLogger(__name__)

# A wide tree gains and loses thousands of objects within a few ticks. At Python's own threshold, that starts the
# garbage collector over and over, and each of its full passes stops every stage for about 0.2 s.
GC_THRESHOLD = 10_000


class Pipeline:
    """Starting takes two steps, `Pipeline(...)` and `load()`, so that a job can be checked before any weight is read.

    `disposable` says that the process exists only for this pipeline, and may be ended if a rank hangs.
    """

    plan: Plan
    size: CacheSize
    device: Device  # that of the rank that the calling thread runs
    method: Method  # `method` and `driver` are set only in the driver's process
    driver: Driver
    gain: Gain | None = None  # set on the driver, if the plan is `timed` and the method drafts
    first_draft_acceptance: float | None = None  # set on the driver, if the plan `checks_drafter`

    def __init__(
        self,
        config: Config,
        method: MethodMaker | None = None,
        disposable: bool = False,
        launcher: Launcher | None = None,
    ) -> None:
        """Makes the plan, on the driver. If `method` is given, it is used in place of the `speculation` settings."""
        self.config = config
        self.closed = False
        self.load_seconds = 0.0
        # With `trace=`, `unload` fills this with each rank's microseconds per tick by span name.
        self.breakdown: list[dict[str, float]] = []
        self._started = time.perf_counter()
        self._disposable = disposable
        self._loaded = False
        self._callers_threads = torch.get_num_threads()
        self._callers_gc_threshold = gc.get_threshold()[0]
        self._traces: list[Trace] = []  # with `trace=`, one for each rank in this process
        self._engine: Engine | None = None
        if launcher is None and (place := torchrun_place()) and place.size > 1:
            launcher = TorchrunLauncher(place, config.pipeline.timeout, in_script=not disposable)
        # `load` may replace this with a SpawnLauncher, depending on the plan.
        self.launcher = launcher or ThreadLauncher()
        with self.guard():
            if isinstance(launcher, TorchrunLauncher):
                launcher.elect_driver(config)
            self.is_driver = self.launcher.is_driver
            if self.is_driver:
                plan, self.method = make_plan(config, self.launcher.started_ranks, method)
                self.plan = tuning.prepare(config, plan, self.method)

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
        """Builds and checks requests, on the driver. It works before `load`, which may then shorten its context."""
        return request_maker(self.plan.source, self.plan.spec, self.config.tokenizer, self.config.chat_template)

    @property
    def engine(self) -> Engine:
        """The engine, which exists only on the driver and only while the pipeline is loaded."""
        if self._engine is None:
            raise RuntimeError("This pipeline is closed. Start a new one.")
        return self._engine

    @property
    def keeper(self) -> Keeper:
        """That of the rank that the calling thread runs."""
        if not self._loaded:
            raise RuntimeError("This pipeline is closed. Start a new one.")
        return (self.driver if self.is_driver else self._worker).keeper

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
            if self.launcher.may_spawn and self.plan.ranks > 1 and layout.transport != "local":
                self.launcher = SpawnLauncher(self.plan, layout.timeout, self._disposable)
            ranks = self.launcher.connect(self.plan if self.is_driver else None)
            self.plan, self.device, self._topology = ranks[-1].plan, ranks[-1].device, ranks[-1].topology
            method = self.method if self.is_driver else None
            loops, self.size, method, self.timings = load_ranks(self.config, self.launcher, ranks, method)
            if method:
                self.method = method
            self._traces = [Trace(loop) for loop in loops if self.plan.trace]
            self.launcher.start([loop for loop in loops if isinstance(loop, Worker)])
        self._loaded = True
        self.load_seconds = time.perf_counter() - self._started
        if isinstance(loops[-1], Worker):
            self._worker = loops[-1]
        elif maker:
            self._take_charge(loops[-1], maker)
        if self.plan.checks_drafter and not self.plan.substitute:
            self._check_drafter()
        if self.is_driver and self.timings and self.method.name != "none":
            self.gain = self.driver.gain = Gain(self.timings)
        return self

    def _check_drafter(self) -> None:
        if self.is_driver:
            with self.guard():
                self.first_draft_acceptance = rate = draft_check.first_draft_acceptance(
                    self.driver, self.size, self.maker, self._new_engine
                )
            draft_check.warn_if_implausible(str(self.method.needs.unproven), rate)
            self.share(None)
        elif self.launcher.runs_script_everywhere:  # This rank would otherwise not run its stage until the first call.
            next(self.serve(), None)

    def _new_engine(self) -> Engine:
        return Engine(self.driver, self.method.lossless, self.device.enter, self.guard)

    def _take_charge(self, driver: Driver, maker: RequestMaker) -> None:
        plan, method = self.plan, self.method
        self.driver = driver
        if 0 < self._callers_gc_threshold < GC_THRESHOLD:  # 0 means that the caller has turned the collector off.
            gc.set_threshold(GC_THRESHOLD)
        self._engine = self._new_engine()
        maker.context = self.size.context
        # These outlive the driver, so that a run that has failed can still report.
        self.totals = driver.totals
        self.kernels = driver.target.backend.name
        self.transport = driver.transport.name

        if plan.substitute:
            return
        warn_of_short_context(plan, self.size)
        layout = f"layers {plan.split}"
        if plan.shards > 1:
            layout += f" on {plan.shards} ranks each"
        if plan.dedicated_head:
            layout += " and a dedicated head"
        if plan.ranks > 1:
            layout += f" over {self.transport}"
        width = ""
        if method.name != "none":
            width = f" at width up to {method.width}" if method.tuned else f" at width {method.width}"
        log.info(
            "%s: %s, %s, %s, speculation=%s%s", self.config.model, layout, plan.dtype, self.kernels, method.name, width
        )

    def check(self) -> None:
        with self.guard():
            self.launcher.check()

    def serve(self) -> Iterator[Any]:
        """On a worker: runs its stage until the driver closes, and yields what the driver shares."""
        with self.guard():
            self.device.enter()
            if self.plan.drains:  # A launcher signals every rank, and the driver still needs this one.
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, signal.SIG_IGN)
            yield from self._worker.serve()
            self._loaded = False  # the driver has sent STOP, so `unload` must not serve again
            if self._traces:
                self._worker.transport.post(self._topology.driver, value_message(self._traces[0].spans))

    def share(self, value: Any) -> None:
        """On the driver: sends a JSON value to the script on every other rank. It does nothing without torchrun."""
        if self.launcher.runs_script_everywhere:
            with self.guard():
                self.driver.broadcast(value_message(value))

    def unload(self) -> None:
        """Ends the ranks' loops, and frees the weights."""
        with self.guard():
            if self._loaded and not self.is_driver:
                for _ in self.serve():
                    pass
            elif self._loaded:
                self.driver.broadcast(STOP)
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
        self.breakdown = write_trace(Path(self.config.trace), spans, self._traces[-1].stale, self._topology)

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
        self._loaded = False
        self._traces = []
        self._engine = None
        torch.set_num_threads(self._callers_threads)
        gc.set_threshold(self._callers_gc_threshold)
        if method := vars(self).get("method"):
            method.resources.close()
        vars(self).pop("driver", None)
        vars(self).pop("_worker", None)
        if device := vars(self).get("device"):
            with suppress(RuntimeError):  # After a fault on the card, CUDA refuses every call.
                device.leave()
