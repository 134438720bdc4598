"""Paged attention that reads the KV cache in place. It serves prefill, decode, trees and two-way blocks.

attention_jobs.py cuts a row's context into parts. Each part is a partial softmax, accumulated over its tiles in order,
and the parts are then folded into one, in order too. A whole job folds them in its registers, and a split one leaves
that to `fold_parts`. The order depends only on positions: a key in a spare slot takes the same place in its tile as it
would in its home slot. So a row's sums do not depend on the rest of its packet.

A *partial softmax* is three sums for each query: the largest score (`top`, in base 2), the sum of the weights relative
to that score (`mass`), and the weighted sum of the values (`total`).
"""

from math import e, log2
from typing import TypeAlias

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.attention_jobs import (
    FIRST_ROW,
    LEAST,
    MOST,
    PART,
    PLACE,
    ROW_COUNT,
    TABLE,
    TAIL,
    TAIL_POSITION,
    WHOLE,
    Job,
    count_parts,
    load_job,
    reach,
    tables_and_tails,
    tile_slots,
    tile_start,
    tiles_before,
)
from spd.stages.backends.triton.kernels.common import HORIZON, INFINITY, Block, Pointer, Scalar, await_inputs, column
from spd.stages.backends.triton.kernels.fp8 import read_entries, read_scale

Softmax: TypeAlias = tl.tuple  # top and mass are [queries], and total is [queries, dim]
LOG2_E = tl.constexpr(log2(e))
LOW = tl.constexpr(-1e30)  # the top of an empty softmax, because -inf minus -inf is NaN
FOLDED = tl.constexpr(8)  # the parts that `fold_parts` loads at once


@triton.jit
def empty_softmax(QUERIES: tl.constexpr, PADDED: tl.constexpr) -> Softmax:
    mass = tl.zeros((QUERIES,), tl.float32)
    return tl.full((QUERIES,), LOW, tl.float32), mass, tl.zeros((QUERIES, PADDED), tl.float32)


@triton.jit
def fold(top: Block, mass: Block, total: Block, other_top: Block, other_mass: Block, other_total: Block) -> Softmax:
    """Joins two partial softmaxes. If one is empty, the result is exactly the other."""
    new_top = tl.maximum(top, other_top)
    kept, share = tl.exp2(top - new_top), tl.exp2(other_top - new_top)
    return new_top, mass * kept + other_mass * share, total * kept[:, None] + other_total * share[:, None]


@triton.jit
def finish(top: Block, mass: Block, total: Block, sinks: Pointer, heads: Block, value_scale: Scalar) -> Block:
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads) * LOG2_E - top)
    return total * (value_scale / mass)[:, None]


@triton.jit
def _partial_softmax(
    job: Job,
    table: Pointer,
    tail: Pointer,
    part: Scalar,
    query: Block,
    horizons: Block,
    keys: Pointer,
    values: Pointer,
    in_head: Block,
    rotary: tl.tuple,
    window: Scalar,
    scale: Scalar,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
) -> Softmax:
    """Runs one part. `keys` and `values` point to the job's head in slot 0, and slots lie WIDTH elements apart.

    A tile that a query does not see at all leaves its sums exactly as they were. The loads need no mask, because the
    cache's values are all finite (see stages/backends/paged.py).

    In latent attention `values` is None, and the keys serve as both. `rotary` then has the query, the keys and the
    mask of any dimensions that are no part of the value.
    """
    # Query i sees [lows[i], highs[i]). Some query sees each of [low, high), and all see [shared_low, shared_high).
    lows, highs = reach(horizons[:, None], part, window, SPAN)
    low, shared_high = reach(job[LEAST], part, window, SPAN)
    shared_low, high = reach(job[MOST], part, window, SPAN)

    # The tensor cores add up the mass too, because the order of `tl.sum` depends on how the warps share a tile. The
    # compiler shares out all three products like this last one: by queries if it is tall, and otherwise by columns.
    QUERIES: tl.constexpr = query.shape[0]
    ones = tl.full((TILE, 8 if QUERIES >= 64 else 2 * QUERIES), 1, query.dtype)
    top, _, total = empty_softmax(QUERIES, query.shape[1])
    mass = tl.zeros((QUERIES, ones.shape[1]), tl.float32)

    # Each step looks up the next tile's slots. Otherwise the lookup would take half of the pipeline's stages.
    skipped = tiles_before(low + 1 - TILE, part, TILE, SPAN, PARTS)
    slots = tile_slots(table, tail, job[TAIL_POSITION], tile_start(skipped, part, TILE, SPAN, PARTS), high, TILE)
    for tile in range(skipped, tiles_before(high, part, TILE, SPAN, PARTS)):
        start, entries = tile_start(tile, part, TILE, SPAN, PARTS), slots.to(tl.int64)[:, None] * WIDTH
        slots = tile_slots(table, tail, job[TAIL_POSITION], tile_start(tile + 1, part, TILE, SPAN, PARTS), high, TILE)
        key = read_entries(keys + entries, in_head, query.dtype, rotary is None)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if rotary is not None:
            rotated = read_entries(rotary[1] + entries, rotary[2], query.dtype, True)
            scores = tl.dot(rotary[0], tl.trans(rotated), scores, input_precision="ieee")
        masked, is_edge = scores, (start < shared_low) | (start + TILE > shared_high)
        if is_edge:
            past_low = (start - lows + tl.arange(0, TILE)[None, :]).to(tl.uint32)
            masked = tl.where(past_low < tl.maximum(highs - lows, 0).to(tl.uint32), scores, -INFINITY)
        # This costs nothing. It shows the compiler that the next products follow from the first, which `if` hides.
        scores = tl.where(is_edge, masked, scores)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        kept = tl.exp2(top - new_top)[:, None]
        weights = tl.exp2(tl.fma(scores, scale, -new_top[:, None])).to(query.dtype)
        value = key if values is None else read_entries(values + entries, in_head, query.dtype, False)
        total = tl.dot(weights, value, total * kept, input_precision="ieee")
        top, mass = new_top, tl.dot(weights, ones, mass * kept, input_precision="ieee")
    return top, tl.max(mass, 1), total  # The columns of `mass` are equal.


@triton.jit(do_not_specialize=["window"])
def attend(
    data: Pointer,
    kept_tables: Pointer,
    counters: Pointer,
    jobs: Pointer,
    q: Pointer,
    keys: Pointer,
    values: Pointer,
    cache_scales: Pointer,
    sinks: Pointer,
    y: Pointer,
    totals: Pointer,
    tops: Pointer,
    masses: Pointer,
    window: Scalar,
    scale: Scalar,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Runs every job for every GROUP heads, which share a KV head. A value has DIM dimensions.

    A whole job writes to `y`, and a split one to `totals`, `tops` and `masses`.

    The programs loop over the jobs, so the grid does not depend on their number and a CUDA graph can hold the launch.
    The body is compiled twice, for NARROW queries and for WIDE ones, and a job takes the first that holds its rows.
    """
    await_inputs(EARLY)
    GROUPS: tl.constexpr = HEADS // GROUP
    ROTARY: tl.constexpr = KEY_DIM - DIM
    d, r = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_ROTARY)[None, :]
    scale *= read_scale(keys, cache_scales, 0)
    tables, tails = tables_and_tails(data, kept_tables)
    for index in range(tl.program_id(0), tl.load(counters) * GROUPS, tl.num_programs(0)):
        job, group = load_job(jobs, index // GROUPS), index % GROUPS
        head, is_whole = group // (GROUPS // KV_HEADS) * KEY_DIM + ROTARY + d, job[PLACE] == WHOLE
        for QUERIES in tl.static_range(NARROW, WIDE + 1, WIDE - NARROW + (WIDE == NARROW)):
            if (job[ROW_COUNT] * GROUP <= NARROW) == (QUERIES == NARROW):
                members, heads = tl.arange(0, QUERIES) // GROUP, group * GROUP + tl.arange(0, QUERIES) % GROUP
                rows, served = job[FIRST_ROW] + members, members < job[ROW_COUNT]
                own, inside = (rows * HEADS + heads)[:, None], served[:, None] & (d < DIM)
                query = tl.load(q + own * KEY_DIM + ROTARY + d, inside, 0.0)
                horizons, rotary = column(data, rows, served, HORIZON), None
                if ROTARY:
                    rotary = tl.load(q + own * KEY_DIM + r, served[:, None] & (r < ROTARY), 0.0), keys + r, r < ROTARY

                tail = tails + job[TAIL] if QUERIES == NARROW else None  # Only a job of one row reads a tail.
                top, mass, total = empty_softmax(QUERIES, PADDED)
                for part in range(job[PART], tl.where(is_whole, count_parts(job[MOST], SPAN, PARTS), job[PART] + 1)):
                    other = _partial_softmax(
                        job, tables + job[TABLE], tail, part, query, horizons, keys + head,
                        None if values is None else values + head, d < DIM, rotary,
                        window, scale, KV_HEADS * KEY_DIM, TILE, SPAN, PARTS,
                    )  # fmt: skip
                    top, mass, total = fold(top, mass, total, *other)

                if is_whole:
                    result = finish(top, mass, total, sinks, heads, read_scale(keys, cache_scales, 1))
                    tl.store(y + own * DIM + d, result, inside)
                else:
                    results = ((job[PLACE] + members) * HEADS + heads) * PARTS + job[PART]
                    tl.store(totals + results[:, None] * DIM + d, total, inside)
                    tl.store(tops + results, top, served)
                    tl.store(masses + results, mass, served)


@triton.jit(do_not_specialize=["count"])
def fold_parts(
    data: Pointer,
    places: Pointer,
    keys: Pointer,
    cache_scales: Pointer,
    sinks: Pointer,
    y: Pointer,
    totals: Pointer,
    tops: Pointer,
    masses: Pointer,
    count: Scalar,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Folds the parts of the split rows among `count` queries, as a whole job would. A graph's padding gives zeros."""
    await_inputs(EARLY)
    queries, d = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    rows, heads = queries // HEADS, queries % HEADS
    valid = rows < tl.load(data)
    place = tl.load(places + rows, valid, 0)
    parts = tl.where(valid & (place != WHOLE), count_parts(column(data, rows, valid, HORIZON), SPAN, PARTS), 0)
    top, mass, total = empty_softmax(QUERIES, PADDED)
    for first in range(0, tl.max(parts, 0), FOLDED):
        others = ()  # type: tuple[tuple[Block, Block, Block], ...]
        for step in tl.static_range(FOLDED):
            results, used = (place * HEADS + heads) * PARTS + first + step, first + step < parts
            other_total = tl.load(totals + results[:, None] * DIM + d, used[:, None] & (d < DIM), 0.0)
            others += ((tl.load(tops + results, used, LOW), tl.load(masses + results, used, 0.0), other_total),)
        for step in tl.static_range(FOLDED):
            top, mass, total = fold(top, mass, total, *others[step])
    result = finish(top, tl.where(valid, mass, 1.0), total, sinks, heads, read_scale(keys, cache_scales, 1))
    tl.store(y + queries[:, None] * DIM + d, result, ((queries < count) & (place != WHOLE))[:, None] & (d < DIM))
