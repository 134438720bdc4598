"""The start-up check of the gated delta net."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.interface import DeltaLayer, Norm, RecurrentCache
from spd.stages.backends.torch.delta import TorchRecurrentCache
from spd.stages.backends.triton.checks.base import Checks, require_close, require_same
from spd.stages.backends.triton.kernels.delta import TritonRecurrentCache
from spd.stages.mixers import CHUNK, DeltaSpec
from spd.stages.packet import CacheSize, PacketBuilder

Segment = tuple[int, int, int, Tensor]  # (state, first position, committed positions, projected rows)
Branch = tuple[int, list[int], Tensor]  # (position, tail, projected row)


def random_layer(checks: Checks, spec: DeltaSpec, rows: int) -> tuple[DeltaLayer, Tensor]:
    """Returns a layer, and projected rows for it."""
    heads = spec.value_heads
    filters = checks.random(spec.channels, spec.kernel, seed=1, scale=0.5).float()
    rate = -checks.random(heads, seed=2).float().sub(2).exp()
    bias = checks.random(heads * spec.decays, seed=3).float()
    layer = DeltaLayer(0, filters, rate, bias, Norm(checks.random(spec.value_dim, seed=4).float(), 1e-6))
    return layer, checks.random(rows, spec.raw_width + heads * spec.value_dim, seed=0)


def run_packet(cache: RecurrentCache, layer: DeltaLayer, *segments: Segment) -> Tensor:
    builder, projected = PacketBuilder(), torch.cat([rows for *_, rows in segments])
    for state, start, committed, rows in segments:
        builder.begin_segment([0], state, committed)
        for position in range(start, start + len(rows)):
            builder.add_row(0, position, 0)
    return _run(cache, layer, builder, projected)


def run_branches(cache: RecurrentCache, layer: DeltaLayer, state: int, committed: int, *rows: Branch) -> Tensor:
    builder, projected = PacketBuilder(), torch.stack([row for *_, row in rows])
    builder.begin_segment([0], state, committed)
    for position, tail, _ in rows:
        builder.add_row(0, position, tail[-1] if tail else 0, tail)
    return _run(cache, layer, builder, projected)


def _run(cache: RecurrentCache, layer: DeltaLayer, builder: PacketBuilder, projected: Tensor) -> Tensor:
    arrays = cache.advance(builder.build())
    return cache.mix(layer, projected, {name: torch.tensor(x, device=projected.device) for name, x in arrays.items()})


def check_delta_net(checks: Checks, spec: DeltaSpec) -> None:
    length, cut = 4 * CHUNK + 6, 3 * CHUNK - 3
    size = CacheSize(blocks=1, states=3, lookahead=9, context=length, graph_rows=1, spare_blocks=1, branch_slots=32)
    layer, rows = random_layer(checks, spec, length)
    ours = TritonRecurrentCache(checks.reference, checks.card, spec, 1, size)
    theirs = TorchRecurrentCache(checks.reference, spec, 1, size)
    theirs.fused = None  # The fused kernel from `fla` would take a long time to compile.
    run = partial(run_packet, ours, layer)
    whole = run((1, 0, length, rows))
    require_close(whole, run_packet(theirs, layer, (1, 0, length, rows)), checks.dtype)
    require_same(torch.cat([run((2, 0, cut, rows[:5])), run((2, 5, cut, rows[5:cut]))]), whole[:cut], "in other chunks")

    # State 2 gets four right drafts, which cross into the next chunk, and three wrong ones. Tensor cores must let
    # neither a huge one nor a NaN change the rows before it. The correction that follows replays the right ones.
    drafts = torch.cat([rows[cut : cut + 4], 1000 * rows[:1], rows[1:2], rows[:1] * torch.nan])
    drafted = run((1, 0, 3, rows[:3]), (2, cut, cut, drafts))[3:7]
    corrected = run((2, cut + 4, cut + 1, rows[cut + 4 : cut + 6]))
    alone = run((2, cut + 6, cut + 7, rows[cut + 6 : cut + 7]))
    rest = run((2, cut + 7, length, rows[cut + 7 :]))
    require_same(torch.cat([drafted, corrected, alone, rest]), whole[cut:], "after a replay than in a chunk")

    # The right drafts now lie in spare slots, beside a wrong chain. Two of them are moved into the ring.
    run((2, 0, cut, rows[:cut]))
    right = [(cut + i, list(range(16, 16 + i)), rows[cut + i]) for i in range(6)]
    wrong = [(cut + i, list[int](), rows[i]) for i in (1, 2)]
    first = run_branches(ours, layer, 2, cut + 1, right[0], *wrong, *right[1:4])
    ours.move(np.array([[16, 17], [2, 2], [cut + 1, cut + 2]]))
    second = run_branches(ours, layer, 2, cut + 3, *((at, tail[2:], row) for at, tail, row in right[4:]))
    require_same(torch.cat([first[:1], first[3:], second]), whole[cut : cut + 6], "in a branch than in a chain")
