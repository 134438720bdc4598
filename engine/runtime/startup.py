"""Loads a process's ranks, sizes their caches, and times them."""

from dataclasses import replace
from typing import NamedTuple

from spd.configs.schema import Config
from spd.engine.core.driver import Driver
from spd.engine.core.worker import Worker
from spd.engine.planning import offers
from spd.engine.planning.memory import FreeMemory, fit_cache, size_cache
from spd.engine.planning.topology import Topology
from spd.engine.runtime import tuning
from spd.engine.runtime.launcher import Launcher
from spd.engine.runtime.rank import Rank
from spd.speculation.method import Method
from spd.speculation.policy.timings import Timings
from spd.stages.errors import InputError
from spd.stages.packet import CacheSize


class Loaded(NamedTuple):
    loops: list[Worker | Driver]  # one for each rank
    size: CacheSize
    method: Method | None  # only on the driver. It is the fallback if an offered drafter was declined.
    timings: Timings | None  # only on the driver, and only if the plan is `timed`


def load_ranks(config: Config, launcher: Launcher, ranks: list[Rank], method: Method | None) -> Loaded:
    """Only the driver's process has the `method`. Ranks take turns, since a card must be idle while it records."""
    plan, substitute, measures = ranks[-1].plan, ranks[-1].substitute, ranks[-1].measures
    memories = _gather(launcher, [rank.device.memory_before_loading() for rank in ranks])
    if substitute:
        size = substitute.size
    else:
        method = method and offers.if_it_arrives(offers.if_it_fits(config, plan, method, memories))
        size = launcher.share_size(size_cache(config, plan, method, memories, ceiling=measures) if method else None)
    loops = [rank.load(size, method) for rank in ranks]
    pairs = list(zip(ranks, loops, strict=True))
    launcher.loaded()  # this must precede measuring, because NCCL allocates memory for each connection
    if measures:
        peaks = [rank.peak(loop, size, method) for rank, loop in pairs]
        launcher.barrier()  # ranks in other processes may share the device
        left = _gather(launcher, [rank.device.memory_left(peak) for rank, peak in zip(ranks, peaks, strict=True)])
        size = launcher.share_size(fit_cache(config, plan, method, size, left) if method else None)
        for rank, loop in pairs:
            rank.resize(loop, size)
        launcher.barrier()
    timings = None
    if plan.shards > 1:
        _require_same_graphs(launcher, ranks[-1].topology, loops)
        ranks[-1].shards.is_live = len(ranks) == 1  # Threads are timed in turn, and so without their collectives.
    if plan.timed:
        curves = launcher.gather([rank.time(loop) for rank, loop in pairs])
        if method and isinstance(driver := loops[-1], Driver):
            timings = tuning.assemble(ranks[-1], curves, memories)
            if (kept := offers.if_it_pays(method, timings)) is not method:
                method, timings = kept, replace(timings, draft_pass=[0.0] * len(timings.draft_pass))
                ranks[-1].change_method(driver, size, method)
            driver.policy.tune(timings)
            tuning.remember_split(config, plan, method, timings, memories)
    for rank, loop in pairs:
        rank.shards.is_live = True
        if substitute:
            substitute.attach(loop, rank.coordinate.stage)
    return Loaded(loops, size, method, timings)


def _require_same_graphs(launcher: Launcher, topology: Topology, loops: list[Worker | Driver]) -> None:
    """A graph pads its rows, so a shard without graphs would send the others fewer than they expect."""
    counts = launcher.gather([len(loop.stage.runner.graphs) if loop.stage else 0 for loop in loops])
    if any(len({counts[rank] for rank in group}) > 1 for group in topology.groups):
        raise InputError("Some ranks of a stage can use CUDA graphs and others cannot. Add graphs=false.")


def _gather(launcher: Launcher, own: list[FreeMemory]) -> list[FreeMemory]:
    return [FreeMemory(**each) for each in launcher.gather(list(map(vars, own)))]
