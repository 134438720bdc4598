"""Builds one rank from the plan: its weights and its loop."""

from pkgutil import resolve_name
from typing import Protocol, cast

import torch

from spd.comm.store import Placement
from spd.comm.transport import Transport
from spd.comm.watchdog import Step
from spd.engine.core.driver import Driver
from spd.engine.core.scheduler import Scheduler, row_numbers
from spd.engine.core.worker import Worker
from spd.engine.planning.plan import Plan
from spd.engine.planning.topology import Topology
from spd.engine.runtime import rehearsal
from spd.engine.runtime.device import Device
from spd.engine.runtime.timing import time_rank
from spd.speculation.method import DriverContext, Method
from spd.speculation.policy.policy import Policy
from spd.speculation.policy.timings import Curve
from spd.stages.backends.interface import Backend
from spd.stages.execution.choice import make_backend
from spd.stages.execution.stage import Stage
from spd.stages.loading.loader import LoadedModel
from spd.stages.loading.model import open_weights
from spd.stages.loading.random_weights import RandomWeights
from spd.stages.packet import CacheSize
from spd.stages.shards import Shards


class Substitute(Protocol):
    """Takes the place of every rank's device, for a benchmark."""

    size: CacheSize

    def backend(self) -> Backend: ...

    def attach(self, loop: Worker | Driver, stage: int) -> None:
        """Called once the rank has loaded."""


class Rank:
    def __init__(self, plan: Plan, place: Placement, device: Device, transport: Transport, step: Step) -> None:
        self.plan, self.place, self.device, self.transport, self.step = plan, place, device, transport, step
        self.topology = Topology(plan.split, plan.dedicated_head, plan.taps, plan.shards)
        self.coordinate = self.topology.coordinates[place.rank]
        self.shards, self.backend = Shards(), cast(Backend | None, None)
        if plan.shards > 1:
            collectives = transport.among(self.topology.groups, place.rank)
            if self.coordinate.stage < self.topology.stages:
                self.shards = Shards(self.coordinate.shard, plan.shards, collectives)
        self.substitute: Substitute | None = plan.substitute and resolve_name(plan.substitute[0])(plan.substitute[1])
        # Whether the rank measures its peak memory before the KV cache is given its final size. On a CPU, pages
        # are allocated only when written, so an estimate is enough.
        self.measures = plan.device == "cuda"

    def peak(self, loop: Worker | Driver, size: CacheSize, method: Method | None) -> int:
        self.device.enter()
        return rehearsal.peak_memory(self.device.torch, lambda: rehearsal.rehearse(loop, size, method))

    @torch.inference_mode()
    def resize(self, loop: Worker | Driver, size: CacheSize) -> None:
        self.device.enter()
        backend = loop.target.backend
        backend.resize(size.blocks, size.window_blocks)
        if isinstance(loop, Driver):
            loop.scheduler = Scheduler(size, backend.block_size, loop.policy)

    def change_method(self, driver: Driver, size: CacheSize, method: Method) -> None:
        driver.policy = self._policy(method, driver.target, driver.stage, size)
        driver.scheduler = Scheduler(size, driver.target.backend.block_size, driver.policy)

    def time(self, loop: Worker | Driver) -> dict[str, Curve]:
        self.device.enter()
        return time_rank(loop, self.plan.max_rows)

    def forget_graphs(self) -> None:
        """NCCL cannot end a communicator while a graph has its collectives."""
        for computation in list(self.backend.computations) if self.backend and self.shards.count > 1 else ():
            computation.forget()

    def _target(self) -> LoadedModel:
        plan = self.plan
        if self.substitute:
            backend = self.substitute.backend()
        else:
            backend = make_backend(plan.kernels, self.device.torch, getattr(torch, plan.dtype), plan.graphs)
        if self.measures:
            backend.block_limit = 1  # the caches have one block until `resize` is called
        weights = RandomWeights(self.device.torch) if plan.random_weights else open_weights(plan.source)
        self.backend = backend
        return LoadedModel(backend, plan.spec, weights, plan.quantization, shards=self.shards)

    @torch.inference_mode()
    def load(self, size: CacheSize, method: Method | None) -> Worker | Driver:
        """Loads the rank's weights, and returns its loop. Only the driver needs `method`."""
        self.device.enter()
        plan, topology = self.plan, self.topology
        target = self._target()
        if self.place.rank in (*topology.followers, topology.driver):
            target.lm_head  # noqa: B018 - loaded first, so that a tied embedding shares its weights
        if self.place.rank != topology.driver:
            own = Stage(target, topology.layers[self.coordinate.stage], plan.taps, size)
            return Worker(self.coordinate, topology, own, target, self.transport, self.step)
        assert method
        target.report_unused()
        stage = None if plan.dedicated_head else Stage(target, topology.layers[-1], plan.taps, size)
        policy = self._policy(method, target, stage, size)
        scheduler = Scheduler(size, target.backend.block_size, policy)
        return Driver(topology, stage, target, policy, scheduler, self.transport, self.step)

    def _policy(self, method: Method, target: LoadedModel, stage: Stage | None, size: CacheSize) -> Policy:
        stages, max_rows = self.topology.stages, self.plan.max_rows
        if target.shards.count > 1:  # A drafter runs on the driver alone, so any tables that it needs are whole.
            target = LoadedModel(target.backend, target.spec, target.weights, target.quantization)
            if method.needs.taps:
                target.lm_head  # noqa: B018
        context = DriverContext(target, stage, size, stages, max_rows, row_numbers(stages, max_rows))
        return Policy.of(method, context, self.plan.decode_rows)
