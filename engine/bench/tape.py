"""Records all that a real run's driver reads from its device, so that a simulated device can give the same answers.

The driver's decisions follow from those reads alone. A replay therefore sends the same packets in the same ticks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from spd.configs.schema import Config
from spd.engine.bench.simulation import Simulation
from spd.engine.bench.trial import Trial
from spd.engine.core.driver import Driver
from spd.engine.planning.memory import usable_cores
from spd.engine.planning.plan import choose_device, default_max_rows, find_model
from spd.engine.requests.request import Request
from spd.engine.runtime.launcher import Launcher
from spd.engine.runtime.pipeline import Pipeline
from spd.speculation.method import Method, MethodSetup
from spd.speculation.policy.timings import Timings
from spd.speculation.registry import choose_method
from spd.stages.backends.transfers import Downloads


class Recording(Downloads):
    def __init__(self, reads: list[NDArray[Any]]) -> None:
        self._reads = reads

    def start(self, tensor: Tensor) -> NDArray[Any]:
        values = super().start(tensor)
        self._reads.append(values)
        return values

    def wait(self, device: torch.device) -> None:
        super().wait(device)
        # A GPU's results arrive in pinned memory, which is too scarce to keep them in.
        for index in range(len(self._reads) - 1, -1, -1):
            if self._reads[index].base is None:
                break
            self._reads[index] = self._reads[index].copy()


class Replaying(Downloads):
    def __init__(self, reads: list[NDArray[Any]], wait: Callable[[torch.device], None]) -> None:
        self._reads, self._wait = iter(reads), wait

    def start(self, tensor: Tensor) -> NDArray[Any]:
        super().start(tensor)  # This costs the host what a real copy does.
        return next(self._reads)

    def wait(self, device: torch.device) -> None:
        self._wait(device)


@dataclass
class Tape:
    """One contender's real run. With `given` timings, it makes the choices that it would on GPUs with those times."""

    trial: Trial
    given: Timings | None
    reads: list[NDArray[Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        config = self.trial.contender.config(self.trial.config)
        self._blocking = self.given is None and choose_device(config) == "cpu"
        if not (self._blocking or config.max_rows):
            config = replace(config, max_rows=default_max_rows("cuda", find_model(config)[1]))
        self.config, self._declines = config, False
        with self._pipeline(self._where_it_fits()) as pipeline:
            pipeline.plan = replace(pipeline.plan, timed=self.given is None, tunes_split=False)
            pipeline.load()
            self._plan, self._size = pipeline.plan, pipeline.size
            self._declines = pipeline.method.offer is None
            self._block_size = pipeline.driver.target.backend.block_size
            timings = self.given or pipeline.timings
            assert timings
            self.timings = replace(timings, in_turn=False)
            self._tune(pipeline).target.backend.downloads = Recording(self.reads)
            requests = self._requests(pipeline)
            for _ in pipeline.engine.run(requests):
                pass
        self._outputs = [request.result() for request in requests]

    @contextmanager
    def replay(
        self, timings: Timings | None, launcher: Launcher | None = None
    ) -> Iterator[tuple[Pipeline, list[Request]]]:
        """Yields a pipeline on simulated devices that take `timings`, or no time, and the requests to run on it."""
        with self._pipeline(self.config, launcher) as pipeline:
            simulation = Simulation(timings, self._blocking, self._size, self._block_size).for_plan()
            plan = replace(self._plan, device="cpu", threads=1, timed=False, substitute=simulation)
            pipeline.plan = replace(plan, transport=self.config.pipeline.transport)
            backend = self._tune(pipeline.load()).target.backend
            backend.downloads = Replaying(self.reads, backend.downloads.wait)
            requests = self._requests(pipeline)
            yield pipeline, requests
        if [request.result() for request in requests] != self._outputs:
            raise RuntimeError(f"The replay of {self.trial.contender.label} departed from its real run.")

    def _pipeline(self, config: Config, launcher: Launcher | None = None) -> Pipeline:
        make = self.trial.contender.baseline or choose_method

        def method(setup: MethodSetup) -> Method:
            made = make(setup if self._blocking else setup._replace(device="cuda"))
            return made.offer.fallback if made.offer and self._declines else made

        return Pipeline(config, method, launcher=launcher)

    def _where_it_fits(self) -> Config:
        """Returns the config of the real run. Its ranks take turns in one process, unless their times are wanted."""
        layout = self.config.pipeline
        devices = usable_cores() if choose_device(self.config) == "cpu" else torch.cuda.device_count()
        ranks = (layout.stages or len(layout.layers or [0])) + layout.dedicated_head
        if self.given is None and ranks <= devices:
            return self.config
        threads = self.config.threads if self.given else self.config.threads or 1
        return replace(self.config, threads=threads, pipeline=replace(layout, transport="local"))

    def _tune(self, pipeline: Pipeline) -> Driver:
        driver = pipeline.driver
        driver.policy.tune(self.timings)
        driver.syncs_cost_nothing = self._blocking
        return driver

    def _requests(self, pipeline: Pipeline) -> list[Request]:
        """Returns the trial's requests, repeated if they are too few to fill a batch."""
        lines = [line for each in self.trial.sets.values() for line in each]
        count = max(len(lines), self.config.max_batch or 1)
        return [self.trial.request(pipeline.maker, lines[index % len(lines)]) for index in range(count)]
