"""The start-up check of records: writing, pooling and moving them, and whatever reads them."""

from dataclasses import replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.interface import BLOCK_SIZE, Cache, Norm
from spd.stages.backends.records import Records
from spd.stages.backends.triton.checks.base import Checks, KernelFault, require_close, require_same
from spd.stages.backends.triton.kernels import records as kernels
from spd.stages.packet import PacketBuilder

LAST = 5  # the rows that are compared. The one in their middle closes a group.
LEAST_SHARED = 0.85  # Rounding moves some scores across the threshold.
MOST_POSITIONS = 4200


def check_records(checks: Checks, like: Records) -> None:
    """There are enough groups for a second step of each loop, unless they are large."""
    most = kernels.INDEX_STEP if like.spec.top else kernels.PARTS * kernels.TILE
    groups = max(2, min(most + 3, MOST_POSITIONS // like.spec.ratio))
    spec = replace(like.spec, top=min(like.spec.top, ceil(groups / 3)))
    length, width = groups * spec.ratio + LAST // 2, spec.width
    table = (2 + np.random.default_rng(0).permutation(ceil(length / BLOCK_SIZE))).tolist()
    homes = [table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in range(length)]
    spares, last = list(range(BLOCK_SIZE, BLOCK_SIZE + LAST)), range(length - LAST, length)

    norm = like.norm and Norm((1 + checks.random(width, seed=0, scale=0.2)).to(like.norm.weight.dtype), like.norm.eps)
    records, raw = Records(spec, norm), spec.raw and Records(spec.raw)
    window = Records(replace(spec, ratio=1, weighted=False, overlaps=False, window=20, top=0))
    x, q = checks.random(length, (spec.raw or spec).width, seed=1), checks.random(LAST, spec.heads * width, seed=2)
    bias = checks.random(spec.ratio, (1 + spec.overlaps) * width, seed=3).float() if spec.weighted else None
    weights, sinks = checks.random(LAST, spec.heads, seed=4), checks.random(spec.heads, seed=5).float()

    def run(cache: Cache, positions: range, in_tail: bool = False) -> list[Tensor]:
        """Writes these rows. If they are among the last, it returns what they read."""
        builder, own = PacketBuilder(), slice(positions.start, positions.stop)
        builder.begin_segment(table, 0, 0)
        for depth, position in enumerate(positions):
            builder.add_row(0, position, spares[depth] if in_tail else homes[position], spares[: in_tail * (depth + 1)])
        view, rows = cache.view(builder.build()), slice(-len(positions), None)
        mine, latest = view.of(records), view.of(window)
        latest.write(x[own, :width])
        if raw:
            view.of(raw).write(x[own])
        mine.write(view.of(raw).pool(spec, bias) if raw else x[own])
        if positions.start < last.start:
            return []
        if not spec.heads:
            return [mine.recall(3)]
        query = mine.rotate(q[rows], norm)
        if not spec.top:
            some = torch.arange(0, groups - 1, 2, dtype=torch.int32, device=q.device).repeat(len(query), 1)
            y = (latest if raw else mine).attend(query, sinks, mine if raw else None, some if spec.overlaps else None)
            return [mine.rotate(y, undo=True)]
        chosen = mine.choose(query, weights[rows], length)
        slots, counts = mine.slots_of(chosen)
        return [chosen, counts, slots.gather(1, counts[:, None].long() - 1)]

    layers = [each for each in (records, raw, window) if each]
    ours = kernels.TritonRecordCache(checks.reference, checks.card, layers, 2 + len(table), 1)
    theirs = checks.reference.records(layers, 2 + len(table), 1)
    for cache in (ours, theirs):
        run(cache, range(last.start))
    in_tree = run(ours, last, in_tail=True)
    ours.move(np.array([*zip(spares, homes[last.start : -1], strict=False)]))
    moved, chunk, expected = run(ours, last[-1:]), run(ours, last), run(theirs, last)
    if not spec.top:
        require_close(chunk[0], expected[0], checks.dtype)
    elif float((chunk[0][:, :, None] == expected[0][:, None]).any(2).float().mean()) < LEAST_SHARED:
        raise KernelFault("it chooses other groups than PyTorch")
    elif not torch.equal(chunk[1], expected[1]) or (raw and not torch.equal(chunk[2][-1], expected[2][-1])):
        raise KernelFault("it lists other slots than PyTorch")
    require_same(in_tree[0], chunk[0], "in a tree than in a chunk")
    require_same(moved[0], chunk[0][-1:], "after its tail has moved home")
    for ours.most_split_programs in (0, LAST * spec.heads):
        require_same(run(ours, last)[0], chunk[0], "in whole programs than in split ones")
