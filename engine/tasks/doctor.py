"""`task=doctor`: shows what a run would do and whether it fits in memory, from the model's config alone."""

from dataclasses import replace

import torch

from spd.comm.store import Placement, torchrun_place
from spd.configs.schema import Config, SpeculationConfig
from spd.engine.planning.memory import size_cache, warn_of_short_context
from spd.engine.planning.needs import rank_needs
from spd.engine.planning.plan import make_plan
from spd.engine.runtime import tuning
from spd.engine.runtime.group import transport_kind
from spd.engine.runtime.rank import Rank
from spd.speculation.stored import needs_download
from spd.stages.backends.choice import make_backend
from spd.stages.errors import InputError

DOES_NOT_FIT = 1


def doctor(config: Config) -> int:
    """Prints the plan and returns the exit code. It assumes that the other nodes have the same hardware as this one."""
    started = torchrun_place()
    if started and started.rank != started.size - 1:
        return 0
    head = config.speculation.head
    unfetched = head is not None and needs_download(head)
    if unfetched:
        config = replace(config, speculation=SpeculationConfig("none"))
    plan, method = make_plan(config, started.size if started and started.size > 1 else None)
    tuning.prepare(config, plan, method)
    spec, local = plan.spec, config.pipeline.transport == "local"
    per_node = started.local_size if started and started.size > 1 else plan.ranks
    places = [Placement(rank, plan.ranks, rank % per_node, per_node) for rank in range(plan.ranks)]
    ranks = [Rank(plan, place, as_thread=True) for place in places]
    memories = [rank.memory_before_loading() for rank in ranks]
    for place, memory in zip(places, memories, strict=True):
        if per_node < plan.ranks:
            memory.device = f"{ranks[place.rank].device} on node {place.rank // per_node}"

    backend = make_backend(plan.kernels, ranks[-1].device, getattr(torch, plan.dtype), plan.graphs)
    between = "in-process" if local else transport_kind(plan.device, plan.transport, places[0]).name
    transport = "none" if plan.ranks == 1 else between
    print(f"model        {config.model}: {spec.family}, {spec.num_layers} layers, context {spec.context}, {plan.dtype}")
    print(f"kernels      {backend.name}")
    print(f"transport    {transport}")
    if unfetched:
        print(f"speculation  with {head}, which is not fetched yet: its size and its own split are not counted")
    else:
        used = [name for key in ("model", "head") if (name := method.settings().get(key))]
        print(f"speculation  {', with '.join([method.name, *used])}")
    print(f"\n{'rank':<6}{'layers':<10}{'weights':>10}{'cache per 1k tokens':>22}{'free':>11}  device")
    for rank, needs, memory in zip(ranks, rank_needs(plan, method), memories, strict=True):
        index, stages = rank.place.rank, rank.topology.layers
        layers = f"{stages[index].start}-{stages[index].stop - 1}" if index < len(stages) else "head"
        sizes = f"{needs.weights / 1e9:>7.2f} GB{needs.per_token / 1e3:>19.1f} MB{memory.free / 1e9:>8.1f} GB"
        print(f"{index:<6}{layers:<10}{sizes}  {memory.device}")
    try:
        Rank(plan, places[0], as_thread=local)
        size = size_cache(config, plan, method, memories)
    except InputError as error:
        print(f"\n{error}")
        return DOES_NOT_FIT
    warn_of_short_context(plan, size)
    tokens = size.tokens(backend.block_size)
    print(f"\nIt fits, with a cache of {tokens:,} tokens for up to {size.states - 1} requests at once.")
    if ranks[-1].measures:
        print("That size is an estimate. A run measures its largest packet, and gives the cache all that is left.")
    return 0
