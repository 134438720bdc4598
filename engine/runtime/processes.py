"""The launchers that run each rank in its own process."""

import os
from dataclasses import asdict
from functools import partial
from glob import glob
from itertools import count
from pathlib import Path
from typing import Any

import torch

from spd.comm.meeting import agree_on_attempt
from spd.comm.store import CONNECT_TIMEOUT, Placement, Store
from spd.comm.transport import RankFailure, Rotated
from spd.configs.schema import Config
from spd.engine.planning.plan import Plan
from spd.engine.runtime.device import Device
from spd.engine.runtime.group import RankGroup
from spd.engine.runtime.launcher import Launcher
from spd.engine.runtime.rank import Rank
from spd.stages.packet import CacheSize

LEAST_START_SECONDS = 60  # how long a rank waits for the others to import, however short pipeline.timeout is


class ProcessLauncher(Launcher):
    """Runs one rank in a group of processes. A worker that the driver has spawned uses this base class directly."""

    def __init__(self, group: RankGroup) -> None:
        self.group, self.is_driver = group, group.is_driver
        self._sizes = count()

    def connect(self, plan: Plan | None) -> list[Rank]:
        group = self.group
        plan = Plan.from_json(group.share("plan", plan.to_json() if plan else None))
        # Ranks are numbered from stage 0, which need not be the group's first process.
        first, size = group.first, group.place.size
        place = group.place._replace(rank=(group.place.rank - first) % size)
        device = Device(plan, place)
        device.enter()
        if plan.shards > 1:  # Otherwise NCCL may wait for other ranks while a graph is recorded.
            os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        transport = Rotated(group.connect(device.torch, plan.transport), first, size)
        self._rank = group.watchdog.outwait(partial(Rank, plan, place, device, transport, group.watchdog.steps))
        group.before_closing = self._rank.forget_graphs
        return [self._rank]

    def share_size(self, size: CacheSize | None) -> CacheSize:
        return CacheSize(**self.group.share(f"size/{next(self._sizes)}", size and asdict(size)))

    def loaded(self) -> None:
        """Opens every connection by sending one dummy value over it.

        NCCL connects two ranks on their first transfer, and blocks the host while it does. All ranks therefore connect
        in the same order, so that they cannot deadlock.
        """
        self.barrier()
        rank = self._rank
        me, token = rank.place.rank, torch.zeros(1, device=rank.device.torch)
        for source, target in rank.topology.edges:
            if me == source:
                rank.transport.exchange(sends=[(target, token)])
            elif me == target:
                rank.transport.exchange(receives=[(source, token)])
        token.item()

    def barrier(self) -> None:
        self.group.gather("here")

    def gather(self, own: list[Any]) -> list[Any]:
        values, first = self.group.gather(own[0]), self.group.first
        return values[first:] + values[:first]

    def check(self) -> None:
        if failure := self.group.watchdog.failure:
            raise RankFailure(failure.message)

    def unloaded(self) -> None:
        self.group.part()

    def fail(self, error: BaseException) -> BaseException:
        return self.group.fail(error)


class SpawnLauncher(ProcessLauncher):
    def __init__(self, plan: Plan, timeout: float, disposable: bool) -> None:
        # raises if there are too few GPUs, before any process starts
        Device(plan, Placement(0, plan.ranks, 0, plan.ranks))
        super().__init__(RankGroup.spawn(plan.ranks, timeout, disposable))


class TorchrunLauncher(ProcessLauncher):
    runs_script_everywhere = True

    def __init__(self, place: Placement, timeout: float, in_script: bool) -> None:
        """`in_script` says that the ranks run a user's program, which may take long to get here on some of them."""
        store = Store.of_torchrun()
        patience = max(timeout, CONNECT_TIMEOUT.total_seconds() if in_script else LEAST_START_SECONDS)
        super().__init__(
            RankGroup(store.under(agree_on_attempt(store, place, patience)), place, max(1, timeout), disposable=True)
        )
        self.started_ranks = place.size

    def elect_driver(self, config: Config) -> None:
        """Picks a driver that can see the job's input files, since not every node may have them."""
        names = filter(None, (config.input, config.prompt_file))
        self.group.elect_driver(all(Path(name).exists() or glob(name, recursive=True) for name in names))
        self.is_driver = self.group.is_driver

    def unloaded(self) -> None:
        """Keeps the ranks connected, because training continues after the target has been unloaded."""

    def close(self) -> None:
        self.group.part()
