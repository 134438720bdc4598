"""Sizes the KV caches and the recurrent states to fit beside the weights."""

import gc
import logging
import os
import resource
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from spd.configs.schema import Config
from spd.engine.planning.needs import MemoryNeeds, lookahead, rank_needs, spare_slots
from spd.engine.planning.plan import Plan
from spd.speculation.method import Method
from spd.stages.errors import InputError
from spd.stages.execution.choice import block_size
from spd.stages.packet import CacheSize
from spd.stages.spec import ModelSpec

log = logging.getLogger(__name__)

# The cache's default share of the memory left after the weights. It applies when the peak is not measured, and in
# training.
MEMORY_FRACTION = {"cpu": 0.5, "cuda": 0.85}
MARGIN = 512 << 20  # bytes kept free beyond the measured peak, for packets in transit and for fragmentation
MAX_BATCH = {"cpu": 64, "cuda": 256}
# Without `cache.tokens`, the prefix cache grows to this many idle tokens, so that host memory stays flat in a long job.
KEPT_TOKENS = {"cpu": 1 << 15, "cuda": 1 << 22}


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
    used = psutil.Process().memory_info()  # `ulimit -v` and `-d` count pages that are reserved, as a cache's are.
    for kind, size in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, limit - size)
    return free


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


class CacheBudget(NamedTuple):
    """The bytes that one device has for the caches, and what its ranks' caches cost together."""

    free: int
    per_block: int
    per_window_block: int  # the part of `per_block` that belongs to sliding-window layers
    per_request: int

    @classmethod
    def of(cls, free: int, needs: list[MemoryNeeds], block_size: int) -> "CacheBudget":
        per_token, per_window_token = sum(x.per_token for x in needs), sum(x.per_window_token for x in needs)
        return cls(free, per_token * block_size, per_window_token * block_size, sum(x.per_request for x in needs))

    def left(self, size: CacheSize) -> int:
        """Returns the bytes that caches of this size would leave, which are negative if they do not fit."""
        windowed = (size.window_blocks or size.blocks) * self.per_window_block
        states = (size.states + size.saved_states) * self.per_request
        return self.free - size.blocks * (self.per_block - self.per_window_block) - windowed - states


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
    budgets = []
    for name, ranks in _by_device(memories).items():
        free = min(memories[rank].free for rank in ranks)
        weights = sum(needs[rank].weights for rank in ranks)
        if weights >= free:
            raise InputError(
                f"The model does not fit: the weights of rank {', '.join(map(str, ranks))} need "
                f"{weights / 1e9:.1f} GB, and {name} has {free / 1e9:.1f} GB free. {_ways_to_fit(plan)}"
            )
        budgets.append(CacheBudget.of(int(fraction * (free - weights)), [needs[rank] for rank in ranks], block))

    # The default batch size is capped so that recurrent states take at most half of the cache's memory.
    fitting = [budget.free // 2 // budget.per_request for budget in budgets if budget.per_request]
    max_batch = config.max_batch or max(1, min([MAX_BATCH[plan.device], *fitting]))
    spare_blocks = ceil(spare_slots(plan, method) / block)
    wanted = ceil(config.cache.tokens / block) if config.cache.tokens else max_batch * ceil(plan.spec.context / block)
    graph_rows = min(plan.decode_rows, max_batch * (lookahead(plan, method) + 1))
    size = CacheSize(
        blocks=1 + spare_blocks + wanted,
        states=max_batch + 1,
        lookahead=lookahead(plan, method),
        context=plan.spec.context,
        graph_rows=graph_rows,
        spare_blocks=spare_blocks,
        max_rows=plan.max_rows,
        branch_slots=(1 + spare_blocks) * block * method.siblings,
    )
    size = _with_windows(size, plan.spec, budgets, block)
    if config.cache.prefix:
        size = _with_prefixes(config, plan, method, size, budgets)
    return _limited(config, size, budgets, block, "Lower max_batch or cache.tokens, raise cache.memory_fraction")


def _ways_to_fit(plan: Plan) -> str:
    bits = max((bits for layer in plan.spec.layer_bits for bits in layer), default=0)
    ways = ["more stages, with a GPU each" if plan.device == "cuda" else "more machines"]
    if getattr(torch, plan.dtype).itemsize > 2 and not bits:
        ways.append("dtype=bfloat16")
    if not bits:
        ways.append("quantization=int8 or int4, which changes the text a little")
    elif bits >= 8:
        ways.append("a 4-bit checkpoint" if plan.spec.quantised else "quantization=int4")
    return f"Use {', or '.join(ways)}."


def _with_windows(size: CacheSize, spec: ModelSpec, budgets: list[CacheBudget], block_size: int) -> CacheSize:
    """Gives sliding-window layers their own cache: a window for each sequence, and as much again for prefixes."""
    windowed, first = replace(size, window=spec.widest_window), 1 + size.spare_blocks
    span, context = windowed.window_span(block_size), ceil(spec.context / block_size)
    if not any(budget.per_window_block for budget in budgets) or span >= context:
        return size
    windowed = replace(windowed, window_blocks=min(size.blocks, first + 2 * (size.states - 1) * span))
    return replace(windowed, blocks=first + (size.states - 1) * context) if _only_windows(budgets) else windowed


def _only_windows(budgets: list[CacheBudget]) -> bool:
    """Whether the main cache has no layers, so that its blocks take no memory."""
    return all(budget.per_block == budget.per_window_block for budget in budgets)


def _with_prefixes(
    config: Config, plan: Plan, method: Method, size: CacheSize, budgets: list[CacheBudget]
) -> CacheSize:
    if method.needs.taps and not method.needs.skips_prefixes:
        if config.task != "train":
            log.warning("The drafter of %s reads every row of a prompt, so the prefix cache is off.", method.name)
        return size
    block = block_size(plan.kernels)
    if plan.spec.is_recurrent:
        # Each sequence holds up to two saved states. They get at most a quarter of what the least KV cache leaves.
        least = (
            size if config.cache.tokens else _shrunk(size, 1 + size.spare_blocks + ceil(size.context / block), block)
        )
        fitting = min(budget.left(least) // 4 // budget.per_request for budget in budgets if budget.per_request)
        if fitting < 1:
            log.warning("No memory is left to save recurrent states, so the prefix cache is off. Lower max_batch.")
            return size
        size = replace(size, saved_states=min(fitting, 2 * size.states + 8))
    kept = ceil((config.cache.tokens or KEPT_TOKENS[plan.device]) / block)
    return replace(size, shares_prefixes=True, kept_blocks=kept)


def fit_cache(config: Config, plan: Plan, method: Method, ceiling: CacheSize, memories: list[FreeMemory]) -> CacheSize:
    """Lowers `ceiling` to fit the memory that is free after loading, less the measured peaks and a margin."""
    needs = rank_needs(plan, method)
    block = block_size(plan.kernels)
    budgets = []
    for ranks in _by_device(memories).values():
        free = min(memories[rank].free for rank in ranks) - sum(memories[rank].peak for rank in ranks) - MARGIN
        # The recurrent states were allocated when the ranks loaded.
        budgets.append(CacheBudget.of(free, [needs[rank] for rank in ranks], block)._replace(per_request=0))
    peak = f"The largest packet needs {max(memory.peak for memory in memories) / 1e9:.1f} GB"
    remedy = f"{peak}. Lower max_rows, max_batch, max_context or cache.tokens"
    size = _limited(config, ceiling, budgets, block, remedy)
    if config.cache.memory_fraction and size.blocks < ceiling.blocks:
        log.warning("%s, so the cache is smaller than cache.memory_fraction asks: %d tokens.", peak, size.tokens(block))
    return size


def _shrunk(size: CacheSize, blocks: int, block_size: int) -> CacheSize:
    """Caps the main cache at `blocks`. Windowed layers get one span, and half as many as it has beyond one context."""
    beyond = max(0, blocks - 1 - size.spare_blocks - ceil(size.context / block_size))
    windowed = 1 + size.spare_blocks + size.window_span(block_size) + beyond // 2
    return replace(size, blocks=min(size.blocks, blocks), window_blocks=min(size.window_blocks, blocks, windowed))


def _limited(config: Config, size: CacheSize, budgets: list[CacheBudget], block_size: int, remedy: str) -> CacheSize:
    """Shrinks `size` until it fits. If the cache then cannot hold one whole context, the context is shortened."""

    def exceeds(candidate: CacheSize) -> bool:
        return any(budget.left(candidate) < 0 for budget in budgets)

    smaller = size
    if exceeds(size):
        too_many = bisect_left(range(size.blocks + 1), True, key=lambda n: exceeds(_shrunk(size, n, block_size)))
        smaller = _shrunk(size, too_many - 1, block_size)
    tokens = smaller.tokens(block_size)
    windowed = smaller.window_blocks - 1 - size.spare_blocks
    if size.window_blocks and windowed < size.window_span(block_size, rows=1):  # The window cannot slide.
        tokens = windowed * block_size
    elif size.window_blocks and _only_windows(budgets) and not config.cache.tokens:
        smaller, tokens = replace(smaller, blocks=size.blocks), size.context
    if tokens < 1 or (config.cache.tokens and smaller != size):
        raise InputError(
            f"The cache does not fit beside the weights: there is room for {max(0, tokens)} tokens. "
            f"{remedy}, or use more devices."
        )
    return replace(smaller, context=min(size.context, tokens))


def warn_of_short_context(plan: Plan, size: CacheSize) -> None:
    if size.context < plan.spec.context:
        log.warning("The cache holds %d tokens, so that is the longest that a request can be.", size.context)
