"""Measures the memory that a GPU rank needs besides its weights, so that the KV cache can have the rest.

A rank is first built with a KV cache of one block, which compiles its kernels and records its CUDA graphs. It then
rehearses: it runs its largest packets on dummy data to find its peak memory. Finally, the ranks agree on a number
of blocks, and each resizes its caches to that number.
"""

from collections.abc import Callable

import torch

from spd.engine.core.driver import Driver
from spd.engine.core.scoring import GREEDY, SCORED_ROWS
from spd.engine.core.worker import Worker
from spd.engine.requests.params import MOST_LOGPROBS
from spd.speculation.method import Method
from spd.speculation.sampling.readback import Readback
from spd.speculation.sampling.sampler import Draw, Sampler, settings_of
from spd.stages.packet import CacheSize


def peak_memory(device: torch.device, work: Callable[[], None]) -> int:
    """Returns the peak bytes that PyTorch reserves on the device for `work`, including allocator overhead."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    work()
    torch.cuda.synchronize(device)
    peak = torch.cuda.max_memory_reserved(device) - before
    torch.cuda.empty_cache()
    return peak


def unreserved_memory(device: torch.device) -> int:
    """Returns the free bytes as CUDA reports them, so graphs, compiled kernels and NCCL's buffers count as used."""
    return torch.cuda.mem_get_info(device)[0]


@torch.inference_mode()
def rehearse(loop: Worker | Driver, size: CacheSize, method: Method | None) -> None:
    """Runs the rank's largest computations once, and on the driver the sampling too. `method` is None on a worker."""
    for computation in list(loop.target.backend.computations):
        computation.rehearse()
    if isinstance(loop, Worker) and loop.is_follower:
        rows = min(size.max_rows, max(SCORED_ROWS, size.graph_rows))
        loop.target.lm_head(loop.target.activations(rows).zero_())
    if isinstance(loop, Driver) and method:
        _rehearse_sampling(loop, size, method)
        _rehearse_scoring(loop, size)


def _rehearse_sampling(driver: Driver, size: CacheSize, method: Method) -> None:
    """Samples for the most rows that one packet can need verified, with the settings that take the most memory."""
    target, kernels = driver.target, driver.target.backend.sampler
    in_flight = (size.states - 1) * size.lookahead
    rows = driver.scheduler.most_verified_rows
    vocabulary = target.spec.vocab_size
    sampler = Sampler(temperature=1.0, top_p=0.9, repetition_penalty=1.1, prompt_tokens=frozenset([0]))
    levels = target.activations(1, rows).zero_()
    held = []  # stands in for the drafter's tensors that stay allocated while the target samples
    if method.name != "none":  # a drafter ranks its guesses under the same filters and noise
        settings = settings_of([Draw(sampler, 0)] * rows, levels.device)
        scores = kernels.filtered(target.lm_head(levels[0]), settings)
        kernels.perturbed(scores, settings, torch.arange(vocabulary, device=levels.device))
        if method.rule == "ratio":  # each draft in flight keeps the distribution that it came from
            held.append(scores.new_empty(min(in_flight, (driver.topology.stages + 1) * size.max_rows), vocabulary))
        del scores
    picks = [(sampler, 0, row, 0) for row in range(rows)]
    driver.chooser.queue(levels, picks, lambda _: (), Readback(), lambda _: None, MOST_LOGPROBS)


def _rehearse_scoring(driver: Driver, size: CacheSize) -> None:
    levels = driver.target.activations(1, size.max_rows).zero_()
    picks = [(GREEDY, 0, row, 0) for row in range(min(size.max_rows, SCORED_ROWS))]
    driver.chooser.queue(levels, picks, lambda _: (), Readback(), lambda _: None, MOST_LOGPROBS)
