"""Attention over records, which are both keys and values. attention.py explains partial softmaxes.

Part 0 is a row's window, and the tiles of its pooled records are dealt out to the other parts. One program folds all of
them, unless the packet has too few rows to fill the card. The same code runs in both cases, and in the same order.
"""

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.attention import Softmax, empty_softmax, finish, fold
from spd.stages.backends.triton.kernels.common import INFINITY, Block, Pointer, Scalar, await_inputs
from spd.stages.backends.triton.kernels.fp8 import read_entries, read_scale
from spd.stages.backends.triton.kernels.lookups import ENTRIES, Context, Source, context_of, entries_at


@triton.jit
def _look_up(
    source: Source,
    context: Context,
    chosen: Pointer,
    numbers: Block,
    high: Scalar,
    RATIO: tl.constexpr,
    STRIDE: tl.constexpr,
) -> Block:
    groups = numbers if chosen is None else tl.load(chosen + numbers, numbers < high, 0)
    return entries_at(source, context, groups, numbers < high, RATIO, STRIDE)


@triton.jit
def _partial_softmax(
    source: Source,
    context: Context,
    chosen: Pointer,
    query: Block,
    scale: Scalar,
    low: Scalar,
    high: Scalar,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> Softmax:
    """Reads a tile every STEP groups, or entries of `chosen`, from `low` up to `high`."""
    top, mass, total = empty_softmax(query.shape[0], query.shape[1])
    d = tl.arange(0, query.shape[1])[None, :]
    entries = _look_up(source, context, chosen, low + tl.arange(0, TILE), high, RATIO, STRIDE)
    for start in range(low, high, STEP):  # Each step looks up the next tile's entries.
        exists, places = start + tl.arange(0, TILE) < high, source[ENTRIES] + entries.to(tl.int64)[:, None] * WIDTH + d
        entries = _look_up(source, context, chosen, start + STEP + tl.arange(0, TILE), high, RATIO, STRIDE)
        key = read_entries(places, exists[:, None] & (d < WIDTH), query.dtype, True)
        scores = tl.where(exists[None, :], tl.dot(query, tl.trans(key), input_precision="ieee") * scale, -INFINITY)
        new_top = tl.maximum(top, tl.max(scores, 1))
        kept, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None]).to(query.dtype)
        total = tl.dot(weights, key, total * kept[:, None], input_precision="ieee")
        top, mass = new_top, mass * kept + tl.sum(weights.to(tl.float32), 1)
    return top, mass, total


@triton.jit
def attend_records(
    latest: Source,
    pooled: Source,
    chosen: Pointer,
    q: Pointer,
    sinks: Pointer,
    y: Pointer,
    totals: Pointer,
    tops: Pointer,
    masses: Pointer,
    scale: Scalar,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    PARTS: tl.constexpr,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    STRIDE: tl.constexpr,
    TOP: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Serves QUERIES heads of a row. If the grid's last side is PARTS, it leaves the result to `fold_records`."""
    await_inputs(EARLY)
    row, heads = tl.program_id(0), tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    own, d, served = row.to(tl.int64) * HEADS + heads, tl.arange(0, PADDED)[None, :], heads < HEADS
    inside, part, is_split = served[:, None] & (d < WIDTH), tl.program_id(2), tl.num_programs(2) > 1
    query, factor = tl.load(q + own[:, None] * WIDTH + d, inside, 0.0), read_scale(latest[ENTRIES], None, 0)

    context = context_of(latest, row)
    low, high = tl.maximum(context[0] - WINDOW, 0), tl.where(part == 0, context[0], 0)
    top, mass, total = _partial_softmax(
        latest, context, None, query, scale * factor, low, high, TILE, WIDTH, 1, 1, TILE
    )
    if pooled is not None:
        context = context_of(pooled, row)
        high = context[0] // RATIO if chosen is None else tl.minimum(context[0] // RATIO, TOP)
        for each in range(tl.maximum(part, 1), tl.where(is_split, part + 1, PARTS)):
            other = _partial_softmax(
                pooled, context, None if chosen is None else chosen + row * TOP, query, scale * factor,
                (each - 1) * TILE, high, (PARTS - 1) * TILE, WIDTH, RATIO, STRIDE, TILE,
            )  # fmt: skip
            top, mass, total = fold(top, mass, total, *other)
    if is_split:
        tl.store(totals + (own * PARTS + part)[:, None] * WIDTH + d, total, inside)
        tl.store(tops + own * PARTS + part, top, served)
        tl.store(masses + own * PARTS + part, mass, served)
    else:
        tl.store(y + own[:, None] * WIDTH + d, finish(top, mass, total, sinks, heads % HEADS, factor), inside)


@triton.jit
def fold_records(
    entries: Pointer,
    sinks: Pointer,
    y: Pointer,
    totals: Pointer,
    tops: Pointer,
    masses: Pointer,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Folds the parts of one head of one row."""
    await_inputs(EARLY)
    own, d = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, PADDED)[None, :]
    top, mass, total = empty_softmax(1, PADDED)
    for part in tl.static_range(PARTS):
        index = own * PARTS + part
        other = tl.load(totals + index[:, None] * WIDTH + d, d < WIDTH, 0.0)
        top, mass, total = fold(top, mass, total, tl.load(tops + index), tl.load(masses + index), other)
    result = finish(top, mass, total, sinks, own % HEADS, read_scale(entries, None, 0))
    tl.store(y + own[:, None] * WIDTH + d, result, d < WIDTH)
