"""Estimates each rank's memory for weights, and sizes the KV cache to fit beside them."""

import gc
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

import psutil
import torch

from spd.configs.schema import Config
from spd.engine.planning.plan import Plan
from spd.speculation.method import Method
from spd.stages.backends.choice import block_size
from spd.stages.backends.replay import ring_size
from spd.stages.errors import InputError
from spd.stages.packet import CacheSize
from spd.stages.partition import layer_ranges
from spd.stages.spec import ModelSpec

log = logging.getLogger(__name__)

# The cache's default share of the memory left after the weights. It applies when the peak is not measured, and in
# training.
MEMORY_FRACTION = {"cpu": 0.5, "cuda": 0.85}
MARGIN = 512 << 20  # bytes kept free beyond the measured peak, for packets in transit and for fragmentation
MAX_BATCH = {"cpu": 64, "cuda": 256}


@dataclass
class FreeMemory:
    """The memory of the device that a rank runs on."""

    device: str  # ranks that share a device have the same name here
    free: int
    peak: int = 0  # the bytes of `free` that the rank's largest packet needs, or 0 if not measured


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()  # a closed engine's stages and graphs form reference cycles that still hold GPU memory
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


@dataclass
class MemoryNeeds:
    """The bytes that one rank needs for its weights, per token of KV cache, and per request of recurrent state."""

    weights: int
    per_token: int
    per_request: int


def rank_needs(plan: Plan, method: Method) -> list[MemoryNeeds]:
    item = getattr(torch, plan.dtype).itemsize

    def of_layers(spec: ModelSpec, layers: range, other_parameters: int, other_caches: int = 0) -> MemoryNeeds:
        recurrent = sum(layer in spec.delta_layers for layer in layers)
        state = spec.delta_value_heads * spec.delta_key_dim * spec.delta_value_dim
        state += ring_size(spec, lookahead(plan, method)) * spec.delta_channels
        return MemoryNeeds(
            weights=(sum(map(spec.layer_parameters, layers)) + other_parameters) * item,
            per_token=(len(layers) - recurrent + other_caches) * 2 * spec.kv_heads * spec.head_dim * item,
            per_request=recurrent * state * max(item, 4),
        )

    spec, needs = plan.spec, []
    for rank, layers in enumerate(layer_ranges(plan.split) + [range(0)] * plan.dedicated_head):
        is_driver = rank == plan.ranks - 1
        drafter_parameters = method.stored_parameters if is_driver else 0
        drafter_caches = method.cached_layers if is_driver else 0
        # Stage 0 and a drafter with weights need the embedding, and the driver needs the LM head.
        embeds = rank == 0 or drafter_parameters > 0
        tables = max(is_driver, embeds) if spec.tied else is_driver + embeds
        needs.append(of_layers(spec, layers, tables * spec.embedding_parameters + drafter_parameters, drafter_caches))
    for model in method.models:
        tables = (2 - model.tied) * model.embedding_parameters
        whole = of_layers(model, range(model.num_layers), tables)
        needs[-1].weights += whole.weights
        needs[-1].per_token += whole.per_token
        needs[-1].per_request += whole.per_request
    return needs


def lookahead(plan: Plan, method: Method) -> int:
    """The most positions that a sequence can have sent beyond the last ones that it committed."""
    return 1 if method.name == "none" else (len(plan.split) + 1) * method.widest


def _by_device(memories: list[FreeMemory]) -> dict[str, list[int]]:
    """Maps each device's name to the ranks that run on it."""
    return {
        memory.device: [rank for rank, other in enumerate(memories) if other.device == memory.device]
        for memory in memories
    }


def size_cache(
    config: Config, plan: Plan, method: Method, memories: list[FreeMemory], ceiling: bool = False
) -> CacheSize:
    """Estimates the KV cache's size from the memory that is free before loading.

    All ranks use the same size, so the device that fits the fewest blocks sets it. With `ceiling`, the result is an
    upper bound that reserves nothing for activations, because `fit_cache` will lower it after measuring them.
    """
    needs = rank_needs(plan, method)
    block = block_size(plan.kernels)
    keeps_share = not ceiling or config.task == "train"  # training needs memory that the rehearsal does not measure
    fraction = config.cache.memory_fraction or (MEMORY_FRACTION[plan.device] if keeps_share else 1.0)
    devices = []  # for each device, in bytes: (room for the cache, cost per token, cost per request)
    for name, ranks in _by_device(memories).items():
        free = min(memories[rank].free for rank in ranks)
        weights = sum(needs[rank].weights for rank in ranks)
        if weights >= free:
            raise InputError(
                f"The model does not fit: the weights of rank {', '.join(map(str, ranks))} need "
                f"{weights / 1e9:.1f} GB, and {name} has {free / 1e9:.1f} GB free. Use more devices, or a 16-bit dtype."
            )
        per_token = sum(needs[rank].per_token for rank in ranks)
        per_request = sum(needs[rank].per_request for rank in ranks)
        devices.append((int(fraction * (free - weights)), per_token, per_request))

    # The default batch size is capped so that recurrent states take at most half of the cache's memory.
    fitting = [room // 2 // per_request for room, _, per_request in devices if per_request]
    max_batch = config.max_batch or max(1, min([MAX_BATCH[plan.device], *fitting]))
    spare_blocks = ceil(method.spare_slots(len(plan.split), plan.max_rows) / block)
    wanted = ceil(config.cache.tokens / block) if config.cache.tokens else max_batch * ceil(plan.spec.context / block)
    graph_rows = min(plan.max_rows, max_batch * (lookahead(plan, method) + 1))
    size = CacheSize(
        blocks=1 + spare_blocks + wanted,
        states=max_batch + 1,
        lookahead=lookahead(plan, method),
        context=plan.spec.context,
        graph_rows=graph_rows,
        spare_blocks=spare_blocks,
        max_rows=plan.max_rows,
    )
    blocks = min(
        (room - size.states * per_request) // max(1, per_token * block) for room, per_token, per_request in devices
    )
    return _limited(config, size, blocks, block, "Lower max_batch or cache.tokens, raise cache.memory_fraction")


def fit_cache(config: Config, plan: Plan, method: Method, ceiling: CacheSize, memories: list[FreeMemory]) -> CacheSize:
    """Lowers `ceiling` to fit the memory that is free after loading, less the measured peaks and a margin."""
    needs = rank_needs(plan, method)
    block = block_size(plan.kernels)
    fitting = []  # how many blocks fit on each device
    for ranks in _by_device(memories).values():
        room = min(memories[rank].free for rank in ranks) - sum(memories[rank].peak for rank in ranks) - MARGIN
        fitting.append(room // max(1, block * sum(needs[rank].per_token for rank in ranks)))
    peak = f"The largest packet needs {max(memory.peak for memory in memories) / 1e9:.1f} GB"
    remedy = f"{peak}. Lower max_rows, max_batch, max_context or cache.tokens"
    size = _limited(config, ceiling, min(fitting), block, remedy)
    if config.cache.memory_fraction and size.blocks < ceiling.blocks:
        log.warning("%s, so the cache is smaller than cache.memory_fraction asks: %d tokens.", peak, size.tokens(block))
    return size


def _limited(config: Config, size: CacheSize, blocks: int, block_size: int, remedy: str) -> CacheSize:
    """Caps `size` at `blocks` blocks. If the cache then cannot hold one whole context, the context is shortened."""
    smaller = replace(size, blocks=min(size.blocks, blocks))
    tokens = smaller.tokens(block_size)
    if tokens < 1 or (config.cache.tokens and blocks < size.blocks):
        raise InputError(
            f"The cache does not fit beside the weights: there is room for {max(0, tokens)} tokens. "
            f"{remedy}, or use more devices."
        )
    return replace(smaller, context=min(size.context, tokens))


def warn_of_short_context(plan: Plan, size: CacheSize) -> None:
    if size.context < plan.spec.context:
        log.warning("The cache holds %d tokens, so that is the longest that a request can be.", size.context)
