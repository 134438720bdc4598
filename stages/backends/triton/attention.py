"""Paged attention that reads the KV cache in place. Three kernels serve prefill, decode, trees and two-way blocks.

A row's context is cut into *spans* of SPAN positions, and the spans are assigned to PARTS *parts*. The span that holds
the row's horizon is the last part, and an earlier span s goes to part s mod (PARTS - 1). Each part is a partial
softmax, accumulated over its tiles in order, and `fold_parts` merges them. The split depends only on positions: a key
in a spare slot takes the same place in its tile as it would in its home slot. So a row's sums do not depend on the rest
of its packet, and yet a long context keeps many programs busy.

Neighbouring rows of one request read a part together, unless a tail reaches into that part, in which case each row
reads it alone. So a tree costs one pass over a long context, plus one short span for each row.
"""

from math import e, log2

import triton
import triton.language as tl

from spd.stages.backends.interface import BLOCK_SIZE
from spd.stages.backends.triton.common import (
    HORIZON,
    TABLE_START,
    TABLES_AT,
    TAIL_LENGTH,
    TAIL_START,
    TAILS_AT,
    Block,
    Pointer,
    Scalar,
    await_inputs,
    column,
)

PAGE = tl.constexpr(BLOCK_SIZE)
LOG2_E = tl.constexpr(log2(e))
NOWHERE = tl.constexpr(1 << 30)  # a position larger than any real one
LOW = tl.constexpr(-1e30)  # This stands in for -inf, because -inf minus -inf is NaN.


@triton.jit
def plan_jobs(
    data: Pointer,
    jobs: Pointer,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Lists the jobs that `attend` runs for a packet. It runs once, and all layers share the list.

    `jobs` holds a count, which must start at 0, followed by (first row, number of rows, part) for each job. Each
    program plans ROWS rows, which is as many as `attend` can serve at once. Among them, the rows of one request form a
    group.
    """
    await_inputs(EARLY)
    lanes, parts = tl.arange(0, PADDED), tl.arange(0, PARTS)[None, :]
    rows = tl.program_id(0) * ROWS + lanes
    valid = (lanes < ROWS) & (rows < tl.load(data))
    tables, horizons = column(data, rows, valid, TABLE_START), column(data, rows, valid, HORIZON)
    tail_lengths = column(data, rows, valid, TAIL_LENGTH)
    tail_positions = tl.where(tail_lengths > 0, horizons + 1 - tail_lengths, NOWHERE)

    # For each row, as [PADDED, 1]: whether it is first in its group, the group's size, the group's last span, and the
    # first span that a tail of the group reaches.
    in_group = valid[None, :] & (tables[:, None] == tables[None, :])
    leads = (tl.min(tl.where(in_group, rows[None, :], NOWHERE), 1) == rows)[:, None]
    size = tl.sum(in_group.to(tl.int32), 1)[:, None]
    last_span = tl.max(tl.where(in_group, horizons[None, :], 0), 1)[:, None] // SPAN
    tail_span = tl.min(tl.where(in_group, tail_positions[None, :], NOWHERE), 1)[:, None] // SPAN

    is_last = parts == PARTS - 1
    first_with_tail = tail_span + (parts + (PARTS - 1) - tail_span % (PARTS - 1)) % (PARTS - 1)
    alone = tl.where(is_last, tail_span <= last_span, first_with_tail < last_span)
    needed = valid[:, None] & (is_last | (parts < last_span)) & (alone | leads)

    counts = tl.sum(needed.to(tl.int32), 1)
    before = tl.atomic_add(jobs, tl.sum(counts, 0)) + tl.cumsum(counts, 0) - counts
    places = jobs + 1 + 3 * (before[:, None] + tl.cumsum(needed.to(tl.int32), 1) - 1)
    tl.store(places, rows[:, None], needed)
    tl.store(places + 1, tl.where(alone, 1, size), needed)
    tl.store(places + 2, parts, needed)


@triton.jit
def _tiles_before(position: Scalar, first: Scalar, stride: Scalar, TILE: tl.constexpr, SPAN: tl.constexpr) -> Scalar:
    """Counts a part's tiles that begin before `position`. The part's spans begin at first, first + stride, ..."""
    distance = tl.maximum(position - first, 0)
    return distance // stride * (SPAN // TILE) + tl.minimum(tl.cdiv(distance % stride, TILE), SPAN // TILE)


@triton.jit
def _slots(table: Pointer, tail: Pointer, tail_position: Scalar, positions: Block, exists: Block) -> Block:
    at_home = positions < tail_position
    entries = tl.load(tl.where(at_home, table + positions // PAGE, tail + (positions - tail_position)), exists, 0)
    return tl.where(at_home, entries * PAGE + positions % PAGE, entries).to(tl.int64)


@triton.jit(do_not_specialize=["window"])
def attend(
    data: Pointer,
    jobs: Pointer,
    q: Pointer,
    keys: Pointer,
    values: Pointer,
    totals: Pointer,
    tops: Pointer,
    masses: Pointer,
    window: Scalar,
    scale: Scalar,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Computes the partial softmax of every job and KV head.

    The programs loop over the jobs, so the grid does not depend on their number and a CUDA graph can hold the launch.
    For each query and part, the kernel writes the largest score (`tops`, in base 2), the sum of the weights relative to
    that score (`masses`), and the weighted sum of the values (`totals`).
    """
    await_inputs(EARLY)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    lanes, d = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    for index in range(tl.program_id(0), tl.load(jobs) * KV_HEADS, tl.num_programs(0)):
        job, kv_head = jobs + 1 + 3 * (index // KV_HEADS), index % KV_HEADS
        leader, part = tl.load(job), tl.load(job + 2)
        served = lanes // GROUP < tl.load(job + 1)
        rows = leader + lanes // GROUP
        queries = rows * HEADS + kv_head * GROUP + lanes % GROUP
        query = tl.load(q + queries[:, None] * DIM + d, served[:, None] & (d < DIM), 0.0)

        # Query i sees the positions in [lows[i], highs[i]). The job reads [low, high), which covers all of them.
        is_last, horizons = part == PARTS - 1, column(data, rows, served, HORIZON)
        lows = tl.maximum(horizons + 1 - window, tl.where(is_last, horizons // SPAN * SPAN, 0))
        highs = tl.where(is_last, horizons + 1, horizons // SPAN * SPAN)
        low, high = tl.min(tl.where(served, lows, NOWHERE), 0), tl.max(highs, 0)
        first, stride = tl.where(is_last, 0, part * SPAN), tl.where(is_last, SPAN, (PARTS - 1) * SPAN)

        # A job has several rows only if no tail reaches this part, so the first row's table and tail serve them all.
        table = data + tl.load(data + TABLES_AT) + column(data, leader, True, TABLE_START)
        tail = data + tl.load(data + TAILS_AT) + column(data, leader, True, TAIL_START)
        tail_length = column(data, leader, True, TAIL_LENGTH)
        tail_position = tl.where(tail_length > 0, column(data, leader, True, HORIZON) + 1 - tail_length, NOWHERE)

        top, mass = tl.full((QUERIES,), LOW, tl.float32), tl.zeros((QUERIES,), tl.float32)
        total = tl.zeros((QUERIES, PADDED), tl.float32)
        skipped = _tiles_before(low + 1 - TILE, first, stride, TILE, SPAN)
        for tile in range(skipped, _tiles_before(high, first, stride, TILE, SPAN)):
            positions = first + tile // (SPAN // TILE) * stride + tile % (SPAN // TILE) * TILE + tl.arange(0, TILE)
            exists = (positions >= low) & (positions < high)  # A block before the window may be another request's.
            slots = _slots(table, tail, tail_position, positions, exists)
            places, stored = (slots * KV_HEADS + kv_head)[:, None] * DIM + d, exists[:, None] & (d < DIM)
            scores = tl.dot(query, tl.trans(tl.load(keys + places, stored, 0.0)), input_precision="ieee") * scale
            # A tile that a query does not see at all leaves its three sums exactly as they were.
            visible = (positions[None, :] >= lows[:, None]) & (positions[None, :] < highs[:, None])
            scores = tl.where(visible, scores, 2 * LOW)
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            top, mass = new_top, mass * kept + tl.sum(weights, 1)
            tile_values = tl.load(values + places, stored, 0.0)
            total = tl.dot(weights.to(query.dtype), tile_values, total * kept[:, None], input_precision="ieee")

        results = queries.to(tl.int64) * PARTS + part
        tl.store(totals + results[:, None] * DIM + d, total, served[:, None] & (d < DIM))
        tl.store(tops + results, top, served)
        tl.store(masses + results, mass, served)


@triton.jit(do_not_specialize=["count"])
def fold_parts(
    data: Pointer,
    totals: Pointer,
    tops: Pointer,
    masses: Pointer,
    sinks: Pointer,
    y: Pointer,
    count: Scalar,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Merges each query's partial softmaxes, in tiles of [queries, parts, dim]. A graph's padding rows give zeros."""
    await_inputs(EARLY)
    queries = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[:, None, None]
    parts, d = tl.arange(0, PARTS)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    valid = queries // HEADS < tl.load(data)
    used = valid & ((parts == PARTS - 1) | (parts < column(data, queries // HEADS, valid, HORIZON) // SPAN))
    places = queries * PARTS + parts
    top = tl.load(tops + places, used, LOW)
    highest = tl.max(top, 1, keep_dims=True)
    shares = tl.exp2(top - highest)
    mass = tl.sum(shares * tl.load(masses + places, used, 0.0), 1, keep_dims=True)
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + queries % HEADS) * LOG2_E - highest)
    total = tl.sum(shares * tl.load(totals + places * DIM + d, used & (d < DIM), 0.0), 1, keep_dims=True)
    tl.store(y + queries * DIM + d, total / tl.where(valid, mass, 1.0), (queries < count) & (d < DIM))
