"""The start-up checks of the kernels that only latent and sparse attention have."""

from math import ceil

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.interface import BLOCK_SIZE, AttentionLayer, Cache
from spd.stages.backends.triton.checks.base import Checks, KernelFault, require_close, require_same
from spd.stages.backends.triton.kernels.cache import INDEX_STEP, TritonCache
from spd.stages.backends.triton.kernels.head_linear import TritonHeadLinear
from spd.stages.packet import PacketBuilder

TOP, LAST = 300, 5  # the positions that are chosen, and the rows that are compared
LEAST_SHARED = 0.9  # Rounding moves some scores across the threshold.


def check_head_linear(checks: Checks, heads: int, outputs: int, inputs: int) -> None:
    weight = checks.random(heads, outputs, inputs, seed=0, scale=inputs**-0.5)
    x, ours = checks.random(37, heads, inputs, seed=1), TritonHeadLinear(weight, checks.card)
    batch = ours(x)
    require_close(batch, torch.einsum("rhi,hoi->rho", x, weight), checks.dtype)
    require_same(ours(x[-1:]), batch[-1:], "alone than in a batch")


def check_indexer(checks: Checks, layer: AttentionLayer) -> None:
    length = INDEX_STEP + 3
    table = (2 + np.random.default_rng(0).permutation(ceil(length / BLOCK_SIZE))).tolist()
    qk = checks.random(length, layer.spec.qkv_width, seed=0)
    weights = checks.random(length, layer.spec.heads, seed=1)

    def run(cache: Cache, positions: range, top: int = TOP, in_tail: bool = False) -> Tensor:
        """Returns the chosen slots. With `in_tail`, a row reaches these rows' slots through its tail."""
        builder, own = PacketBuilder(), slice(positions.start, positions.stop)
        builder.begin_segment(table, 0, 0)
        slots = [table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in positions]
        for index, position in enumerate(positions):
            builder.add_row(0, position, slots[index], slots[: index + 1] if in_tail else ())
        return cache.view(builder.build()).choose(layer, qk[own], weights[own], top, length)

    ours = TritonCache(checks.reference, checks.card, [layer], 2 + len(table))
    theirs, rows = checks.reference.cache([layer], 2 + len(table)), range(length - LAST, length)
    all_seen = [run(cache, range(rows.start), length)[-1, : rows.start] for cache in (ours, theirs)]
    if not torch.equal(*all_seen):
        raise KernelFault("it lists other slots than PyTorch")
    chosen = run(ours, rows)
    if min(map(float, (chosen[:, :, None] == run(theirs, rows)[:, None]).any(2).float().mean(1))) < LEAST_SHARED:
        raise KernelFault("it chooses other positions than PyTorch")
    require_same(run(ours, rows[-1:]), chosen[-1:], "alone than in a chunk")
    require_same(run(ours, rows, in_tail=True), chosen, "in a tree than in a chunk")
