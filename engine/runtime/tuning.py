"""Chooses from the times measured after loading: the policy's settings at once, and the layer split for next time."""

from dataclasses import replace

from spd.configs.schema import Config
from spd.engine.planning.measured_split import SplitCache, better_split, is_open
from spd.engine.planning.memory import FreeMemory, size_cache, usable_cores
from spd.engine.planning.plan import Plan
from spd.engine.runtime.rank import Rank
from spd.engine.runtime.timing import time_host
from spd.speculation.method import Method
from spd.speculation.policy.timings import Curve, Timings
from spd.stages.errors import InputError

LEAST_CACHE_SHARE = 0.8  # a faster split must leave this share of the KV cache, and the whole context


def prepare(config: Config, plan: Plan, method: Method) -> Plan:
    """Returns the plan with any remembered split, and with whether a choice or a job's summary needs timings."""
    if not is_open(config, plan, method):
        is_job = config.task == "generate" and (config.input, config.prompt, config.prompt_file) != (None,) * 3
        chooses = method.tuned or method.tunes_groups or method.follows
        return replace(plan, timed=chooses or (is_job and method.name != "none"))
    return replace(plan, timed=True, tunes_split=True, split=SplitCache(config, plan, method).load() or plan.split)


def assemble(rank: Rank, curves: list[dict[str, Curve]], memories: list[FreeMemory]) -> Timings:
    """Joins every rank's curves, on the driver. Both lists are in pipeline order."""
    plan = rank.plan
    if plan.device == "cpu":
        in_turn = plan.transport == "local" or rank.place.local_size * rank.device.threads > usable_cores()
    else:
        in_turn = len({memory.device for memory in memories}) < len(memories)
    stages = [curves[ranks[-1]]["stage"] for ranks in rank.topology.groups]
    return Timings(stages, curves[-1]["lm_head"], curves[-1]["draft_pass"], time_host(), plan.dedicated_head, in_turn)


def remember_split(config: Config, plan: Plan, method: Method, timings: Timings, memories: list[FreeMemory]) -> None:
    """Keeps a faster split for the next load, if it fits the `memories` that were free before this one."""
    if not plan.tunes_split or timings.in_turn or not (split := better_split(plan, method, timings)):
        return
    try:
        now, then = (size_cache(config, each, method, memories) for each in (plan, replace(plan, split=split)))
    except InputError:
        return
    if then.context >= now.context and then.blocks >= LEAST_CACHE_SHARE * now.blocks:
        SplitCache(config, plan, method).save(split)
