"""The start-up check of attention."""

import logging
from dataclasses import replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.interface import BLOCK_SIZE, AttentionLayer, Cache, Norm
from spd.stages.backends.triton.checks.base import Checks, KernelFault, require_close, require_same
from spd.stages.backends.triton.kernels.cache import WIDE_ONLY, Geometry, TritonCache
from spd.stages.packet import PacketBuilder

log = logging.getLogger(__name__)

CHUNK = 256  # the rows per prefill chunk in the attention check


def check_attention(checks: Checks, layer: AttentionLayer) -> None:
    """From Hopper on, narrow and wide jobs use different instructions. If they disagree, all jobs become wide."""
    geometry = Geometry.of(layer.spec, checks.dtype, checks.card)
    try:
        _check(checks, layer, geometry)
    except KernelFault as fault:
        if geometry.narrow == geometry.wide:
            raise
        log.warning("Triton's attention failed with narrow tiles (%s). It tries wide ones, which are slower.", fault)
        WIDE_ONLY.add(checks.card)
        check_attention(checks, layer)


def _check(checks: Checks, like: AttentionLayer, geometry: Geometry) -> None:
    """Checks a layer with the sizes of `like`, and random weights.

    The context is long enough to give a part a second span. Its last rows straddle the end of a span.
    """
    length = geometry.parts * geometry.span + 4
    last = 9  # the number of final rows, which are run as a tree, as a chunk and one at a time
    first = length - last
    blocks = ceil(length / BLOCK_SIZE)
    table = (2 + np.random.default_rng(0).permutation(blocks)).tolist()
    homes = [table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in range(length)]
    spares = list(range(BLOCK_SIZE, BLOCK_SIZE + last))
    spec, sinks = like.spec, None if like.sinks is None else checks.random(len(like.sinks), seed=2, scale=4).float()
    qkv = checks.random(length, spec.qkv_width, seed=0, scale=min(1, spec.score_scale**-0.5))
    scales = None if like.cache_scales is None else torch.full_like(like.cache_scales, 0.03)
    gains = zip(1 + checks.random(2, spec.head_dim, seed=1, scale=0.2), (like.q_norm, like.k_norm), strict=True)
    q_norm, k_norm = (Norm(gain.to(norm.weight.dtype, copy=True), norm.eps) if norm else None for gain, norm in gains)

    def run(cache: Cache, positions: range, window: int = 0, tails: int = 0, two_way: bool = False) -> Tensor:
        """Attends for the rows at `positions`. The last `tails` of them are stored in spare slots."""
        builder = PacketBuilder()
        builder.begin_segment(table, 0, 0)
        for position in positions[: len(positions) - tails]:
            builder.add_row(0, position, homes[position])
        if two_way:
            builder.add_block([0] * tails, positions[-tails], spares[:tails])
        for depth in range(0 if two_way else tails):
            builder.add_row(0, positions[depth - tails], spares[depth], spares[: depth + 1])
        layer = AttentionLayer(like.index, replace(spec, window=window), q_norm, k_norm, sinks, scales)
        return cache.view(builder.build()).attend(layer, qkv[positions.start : positions.stop])

    ours = TritonCache(checks.reference, checks.card, [like], 2 + blocks)
    theirs = checks.reference.cache([like], 2 + blocks)
    for start in range(0, first, CHUNK):
        chunk = range(start, min(first, start + CHUNK))
        require_close(run(ours, chunk), run(theirs, chunk), checks.dtype)
    rows = range(first, length)
    for two_way in (True, False):
        in_tree = run(ours, rows, 0, last - 1, two_way)
        require_close(in_tree, run(theirs, rows, 0, last - 1, two_way), checks.dtype)
    # The first move is wrong on purpose, to check that a later move to the same slot overwrites it.
    ours.move(np.array([(spares[0], homes[-2]), *zip(spares, homes[first + 1 : -1], strict=False)]))
    require_same(run(ours, rows[-1:]), in_tree[-1:], "after its tail has moved home")

    # A row alone has narrow jobs, and this chunk has wide ones. First every row is split, and then none is.
    chunk, ours.busy_rows = range(first - 16, length), CHUNK
    for window in (0, geometry.span + 3):
        in_chunk = run(ours, chunk, window)
        require_close(in_chunk, run(theirs, chunk, window), checks.dtype)
        for jobs, ours.most_split_rows in (("split", CHUNK), ("whole", 0)):
            alone = torch.cat([run(ours, range(row, row + 1), window) for row in rows])
            require_same(run(ours, chunk, window), in_chunk, "in whole jobs than in split ones")
            require_same(alone, in_chunk[-last:], f"alone than in a chunk, in {jobs} jobs")
            require_same(run(ours, rows, window, last - 1), alone, f"in a tree than alone, in {jobs} jobs")
