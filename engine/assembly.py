"""Builds one rank from the plan: its device, its weights and its loop."""

import socket

import torch

from spd.comm.board import Place
from spd.comm.transport import Transport
from spd.comm.watch import Step
from spd.engine import rehearsal
from spd.engine.driver import Driver
from spd.engine.memory import Room, free_memory, usable_cores
from spd.engine.method import Method, Seat
from spd.engine.plan import Plan
from spd.engine.scheduler import Scheduler, row_numbers
from spd.engine.wiring import Wiring
from spd.engine.worker import Worker
from spd.stages.backends.choice import make_backend
from spd.stages.errors import InputError
from spd.stages.loader import Target
from spd.stages.packet import CacheSize
from spd.stages.random_weights import RandomWeights
from spd.stages.stage import Stage
from spd.stages.weights import Checkpoint


class Rank:
    def __init__(self, plan: Plan, place: Place, as_thread: bool = False) -> None:
        self.plan, self.place = plan, place
        self.wiring = Wiring(plan.split, plan.dedicated_head, plan.taps)
        self.threads = plan.threads or max(1, usable_cores() // (1 if as_thread else place.local_size))
        self.measures = plan.device in rehearsal.MEASURED_DEVICES  # its memory, before its caches get their size
        self.device = torch.device("cpu")
        if plan.device == "cuda":
            gpus = torch.cuda.device_count()
            if place.local_size > gpus and not as_thread:
                raise InputError(
                    f"{place.local_size} ranks on this node need a GPU each, and it has {gpus}. "
                    "Use fewer stages, or pipeline.transport=local to let stages share a GPU."
                )
            self.device = torch.device("cuda", place.local_rank % gpus)

    def enter(self) -> None:
        """Makes the calling thread this rank's."""
        torch.set_num_threads(self.threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def room(self) -> Room:
        """Before loading."""
        return Room(self._device_name, free_memory(self.device))

    def room_left(self, peak: int) -> Room:
        """Once every rank on the device has loaded, and measured its peak."""
        return Room(self._device_name, rehearsal.unreserved_memory(self.device), peak)

    @property
    def _device_name(self) -> str:
        return f"{self.device} on {socket.gethostname()}"

    def peak(self, loop: Worker | Driver, size: CacheSize, method: Method | None) -> int:
        self.enter()
        return rehearsal.peak_memory(self.device, lambda: rehearsal.rehearse(loop, size, method))

    @torch.inference_mode()
    def resize(self, loop: Worker | Driver, size: CacheSize) -> None:
        self.enter()
        backend = loop.target.backend
        backend.resize(size.blocks)
        if isinstance(loop, Driver):
            loop.scheduler = Scheduler(size, backend.block_size, loop.policy)

    def _target(self) -> Target:
        plan = self.plan
        backend = make_backend(plan.kernels, self.device, getattr(torch, plan.dtype), plan.graphs)
        if self.measures:
            backend.block_limit = 1  # until `resize`
        weights = RandomWeights(self.device) if plan.random_weights else Checkpoint(plan.source)
        return Target(backend, plan.spec, weights)

    @torch.inference_mode()
    def worker(self, size: CacheSize, transport: Transport, step: Step) -> Worker:
        rank, target = self.place.rank, self._target()
        stage = Stage(target, self.wiring.layers[rank], self.plan.taps, size)
        return Worker(rank, self.wiring, stage, target, transport, step)

    @torch.inference_mode()
    def driver(self, size: CacheSize, method: Method, transport: Transport, step: Step) -> Driver:
        plan, wiring, target = self.plan, self.wiring, self._target()
        target.lm_head  # noqa: B018 - read first, so that a tied embedding shares it
        stage = None if plan.dedicated_head else Stage(target, wiring.layers[-1], plan.taps, size)
        seat = Seat(target, stage, size, wiring.stages, plan.max_rows, row_numbers(wiring.stages, plan.max_rows))
        policy = method.policy(method.drafter(seat), seat)
        return Driver(
            wiring, stage, target, policy, Scheduler(size, target.backend.block_size, policy), transport, step
        )
