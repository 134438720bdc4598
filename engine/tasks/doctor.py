"""`task=doctor`: shows what a run would do and whether it fits in memory, from the model's config alone."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch

from spd.comm.store import Placement, torchrun_place
from spd.configs.schema import Config, SpeculationConfig
from spd.engine.planning.estimates import Cards
from spd.engine.planning.links import Wiring
from spd.engine.planning.memory import FreeMemory, size_cache, warn_of_short_context
from spd.engine.planning.needs import rank_needs
from spd.engine.planning.offers import if_it_fits
from spd.engine.planning.plan import Plan, make_plan
from spd.engine.runtime import tuning
from spd.engine.runtime.device import Device
from spd.engine.runtime.group import transport_kind
from spd.engine.tasks.layouts import compare_layouts
from spd.speculation.drafting.stored import needs_download
from spd.speculation.method import Method
from spd.speculation.registry import unread_settings
from spd.stages.errors import InputError
from spd.stages.execution.choice import block_size, make_backend
from spd.stages.partition import layer_ranges

DOES_NOT_FIT = 1


def doctor(config: Config) -> int:
    """Prints the plan and returns the exit code. It assumes that the other nodes have the same hardware as this one."""
    started = torchrun_place()
    if started and started.rank != started.size - 1:
        return 0
    launched = started if started and started.size > 1 else None
    given, head = config, config.speculation.head
    unfetched = head if head is not None and needs_download(head) else None
    if unfetched:
        config = replace(config, speculation=SpeculationConfig("none"))
    plan, method = make_plan(config, launched.size if launched else None)
    count, cards = _cards(config, plan, launched)
    if config.doctor.memory_gb is None:
        code = _for_this_machine(config, plan, method, launched, unfetched)
    else:
        code = _for_devices_of(int(config.doctor.memory_gb * 1e9), config, plan, method, launched, unfetched)
    if cards:
        with _without_warnings():
            compare_layouts(given, count, cards, partial(_fit, config.speculation, int(cards.memory)))
    return code


def _cards(config: Config, plan: Plan, launched: Placement | None) -> tuple[int, Cards | None]:
    """Returns the cards on which to compare layouts: those of the settings, or else this machine's."""
    told = config.doctor
    here = torch.cuda.device_count() if plan.device == "cuda" and told.memory_gb is None else 0
    count = told.cards if told.cards is not None else launched.size if launched else here
    per_node = min(count, launched.local_size if launched else count)
    if told.cards is None and told.links is None and not (count > 1 and per_node <= here):
        return count, None
    if count < 2 or not (here or told.memory_gb) or not (told.links or per_node <= here):
        raise InputError(
            "To compare layouts on cards that are not here, name two or more, their memory and their links: "
            "doctor.cards=8 doctor.memory_gb=80 doctor.links=nvlink."
        )
    wiring = Wiring.parse("doctor.links", told.links, count) if told.links else Wiring.measure(per_node)
    if launched and ":" not in (told.links or ""):
        wiring = wiring._replace(per_node=per_node)
    return count, Cards((told.memory_gb or 0) * 1e9 or torch.cuda.mem_get_info()[0], wiring)


def _fit(speculation: SpeculationConfig, free: int, config: Config) -> tuple[Plan, Method]:
    config = replace(config, speculation=speculation)
    plan, method = make_plan(config, None)
    method = if_it_fits(config, plan, method, _devices(plan, free))
    size_cache(config, plan, method, _devices(plan, free))
    return plan, method


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The warnings of plans that are only tried would mislead."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _for_devices_of(
    free: int, config: Config, plan: Plan, method: Method, launched: Placement | None, unfetched: str | None
) -> int:
    fitting = _fitting_stages(config, plan, free)
    if fitting and not (launched or config.pipeline.stages or config.pipeline.layers):
        plan, method = make_plan(_with_stages(config, min(fitting)), None)
    memories = _devices(plan, free)
    method = if_it_fits(config, plan, method, memories)
    _print_plan(config, plan, method, plan.kernels, memories, unfetched)
    code = _print_verdict(config, plan, method, memories)
    print(_stage_advice(plan, fitting, free))
    return code


def _for_this_machine(
    config: Config, plan: Plan, method: Method, launched: Placement | None, unfetched: str | None
) -> int:
    plan = tuning.prepare(config, plan, method)
    local, per_node = config.pipeline.transport == "local", launched.local_size if launched else plan.ranks
    places = [Placement(rank, plan.ranks, rank % per_node, per_node) for rank in range(plan.ranks)]
    devices = [Device(plan, place, as_thread=True) for place in places]
    memories = [device.memory_before_loading() for device in devices]
    for place, memory in zip(places, memories, strict=True):
        if per_node < plan.ranks:
            memory.device = f"{devices[place.rank].torch} on node {place.rank // per_node}"

    method = if_it_fits(config, plan, method, memories)
    backend = make_backend(plan.kernels, devices[-1].torch, getattr(torch, plan.dtype), plan.graphs)
    between = "in-process" if local else transport_kind(plan.device, plan.transport, places[0]).name
    transport = "none" if plan.ranks == 1 else between
    _print_plan(config, plan, method, f"{backend.name}\ntransport    {transport}", memories, unfetched)
    try:
        Device(plan, places[0], as_thread=local)
    except InputError as error:
        print(f"\n{error}")
        return DOES_NOT_FIT
    code = _print_verdict(config, plan, method, memories)
    if code and plan.device == "cuda":
        free = min(memory.free for memory in memories)
        print(_stage_advice(plan, _fitting_stages(config, plan, free), free))
    elif plan.device == "cuda":
        print("That size is an estimate. A run measures its largest packet, and gives the cache all that is left.")
    return code


def _print_plan(
    config: Config, plan: Plan, method: Method, kernels: str, memories: list[FreeMemory], unfetched: str | None
) -> None:
    spec, packed = plan.spec, plan.quantization or plan.spec.quantised
    precision = f"{plan.dtype}, quantised ({packed})" if packed else plan.dtype
    precision += ", with an FP8 cache" * spec.fp8_cache
    print(f"model        {config.model}: {spec.family}, {spec.num_layers} layers, context {spec.context}, {precision}")
    if plan.source.adapter:
        print(f"adapter      {plan.source.adapter}, merged into {plan.source.name}")
    if tables := spec.host_bytes(range(spec.num_layers), getattr(torch, plan.dtype).itemsize):
        print(f"n-grams      up to {tables / 1e9:.1f} GB of tables, in host memory")
    print(f"kernels      {kernels}")
    if unfetched:
        print(f"speculation  with {unfetched}, which is not fetched yet: its size and its own split are not counted")
    else:
        used = [name for key in ("model", "head") if (name := method.settings().get(key))]
        print(f"speculation  {', with '.join([method.name, *used])}")
    if method.offer:
        print("             That is the model's small sibling. speculation.model=none declines it.")
    elif method.advice:
        print(f"             {method.advice}")
    print(f"\n{'rank':<6}{'layers':<10}{'weights':>10}{'cache per 1k tokens':>22}{'free':>11}  device")
    stages = layer_ranges(plan.split)
    all_needs = rank_needs(plan, method)
    for index, (needs, memory) in enumerate(zip(all_needs, memories, strict=True)):
        own = stages[index // plan.shards] if index < len(stages) * plan.shards else None
        layers = f"{own.start}-{own.stop - 1}" if own else "head"
        sizes = f"{needs.weights / 1e9:>7.2f} GB{needs.per_token / 1e3:>19.1f} MB{memory.free / 1e9:>8.1f} GB"
        print(f"{index:<6}{layers:<10}{sizes}  {memory.device}")
    if spec.widest_window:
        lasting = sum(needs.per_token - needs.per_window_token for needs in all_needs)
        print(
            f"Beyond a window of {spec.widest_window:,}, 1k tokens take {lasting / 1e3:.1f} MB on all ranks together."
        )


def _print_verdict(config: Config, plan: Plan, method: Method, memories: list[FreeMemory]) -> int:
    try:
        size = size_cache(config, plan, method, memories)
    except InputError as error:
        print(f"\n{error}")
        return DOES_NOT_FIT
    warn_of_short_context(plan, size)
    tokens = size.tokens(block_size(plan.kernels))
    print(f"\nIt fits, with a cache of {tokens:,} tokens for up to {size.states - 1} requests at once.")
    return 0


def _devices(plan: Plan, free: int) -> list[FreeMemory]:
    return [FreeMemory(f"{'GPU' if plan.device == 'cuda' else 'machine'} {rank}", free) for rank in range(plan.ranks)]


def _with_stages(config: Config, stages: int) -> Config:
    return replace(config, pipeline=replace(config.pipeline, stages=stages, layers=None))


def _fitting_stages(config: Config, plan: Plan, free: int) -> dict[int, int]:
    """Maps the stage counts that fit to their longest context, up to the first that holds the model's whole one."""
    fitting: dict[int, int] = {}
    if config.speculation.method == "auto" and not unread_settings(config.speculation, ("width",)):
        config = replace(config, speculation=replace(config.speculation, model="none"))  # A sibling need not fit.
    least = sum(plan.spec.layer_bytes(layer, 2) for layer in range(plan.spec.num_layers)) // max(1, free * plan.shards)
    with _without_warnings():
        for stages in range(max(1, least), plan.spec.num_layers + 1):
            with suppress(InputError):
                tried, method = make_plan(_with_stages(config, stages), None)
                fitting[stages] = size_cache(config, tried, method, _devices(tried, free)).context
            if fitting.get(stages) == plan.spec.context:
                break
    return fitting


def _stage_advice(plan: Plan, fitting: dict[int, int], free: int) -> str:
    devices = f"devices of {free / 1e9:.4g} GB"
    if not fitting:
        return f"No number of stages fits {devices}."
    fewest, most = min(fitting), max(fitting)
    advice = f"The fewest stages that fit {devices}: pipeline.stages={fewest}"
    advice += f" of {plan.shards} ranks each" * (plan.shards > 1)
    if fitting[fewest] == plan.spec.context:
        return f"{advice}."
    whole = f" The whole context takes {most}." if fitting[most] == plan.spec.context else ""
    return f"{advice}, for requests of up to {fitting[fewest]:,} tokens.{whole}"
