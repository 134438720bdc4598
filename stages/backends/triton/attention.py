"""Paged attention, read in place. The same three kernels serve prefill, decode, trees and two-way blocks.

A row's positions are cut into *spans* of SPAN, and the spans are dealt out to PARTS *parts*. The span that
holds the row's horizon is the last part, and span s before it goes to part s mod (PARTS - 1). Each part is
a softmax of its own, taken over its tiles in order, and `fold_parts` joins them. All of this follows
from positions alone: a key in a spare slot takes the place in its tile that it would have at home. So
nothing in a row's sums depends on its packet, and yet a long context keeps many programs busy.

Neighbouring rows of one request share the reading of a part, unless a tail reaches into it. Then each
reads that part alone. So a tree costs one pass over a long context, and one short span for each row.
"""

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
NOWHERE = tl.constexpr(1 << 30)  # beyond every position
LOW = tl.constexpr(-1e30)  # in place of -inf, whose differences would be NaN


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
    """Once for all layers: lists the parts to read. `jobs` is a count, at first 0, and then (first row, rows, part).

    A program looks at ROWS rows, as many as `attend` can serve at once. Those of one request are a group.
    """
    await_inputs(EARLY)
    lanes, parts = tl.arange(0, PADDED), tl.arange(0, PARTS)[None, :]
    rows = tl.program_id(0) * ROWS + lanes
    valid = (lanes < ROWS) & (rows < tl.load(data))
    tables, horizons = column(data, rows, valid, TABLE_START), column(data, rows, valid, HORIZON)
    tail_lengths = column(data, rows, valid, TAIL_LENGTH)
    tail_positions = tl.where(tail_lengths > 0, horizons + 1 - tail_lengths, NOWHERE)

    # For each row, [PADDED, 1]: what its group has.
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
    """How many of a part's tiles begin before this position. Its spans begin at first, first + stride, ..."""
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
    """The programs share out the jobs, each once for every kv head. The grid is fixed, so a graph can hold it.

    For each query and part it leaves the largest score (`tops`, in base 2), the sum of the weights relative
    to that (`masses`), and the weighted sum of the values (`totals`).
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

        # Each query sees the positions from its low to before its high. The job reads from `low` to `high`.
        is_last, horizons = part == PARTS - 1, column(data, rows, served, HORIZON)
        lows = tl.maximum(horizons + 1 - window, tl.where(is_last, horizons // SPAN * SPAN, 0))
        highs = tl.where(is_last, horizons + 1, horizons // SPAN * SPAN)
        low, high = tl.min(tl.where(served, lows, NOWHERE), 0), tl.max(highs, 0)
        first, stride = tl.where(is_last, 0, part * SPAN), tl.where(is_last, SPAN, (PARTS - 1) * SPAN)

        # In a job of several rows, no tail reaches this part, so the leader's serves as well as any.
        table = data + tl.load(data + TABLES_AT) + column(data, leader, True, TABLE_START)
        tail = data + tl.load(data + TAILS_AT) + column(data, leader, True, TAIL_START)
        tail_length = column(data, leader, True, TAIL_LENGTH)
        tail_position = tl.where(tail_length > 0, column(data, leader, True, HORIZON) + 1 - tail_length, NOWHERE)

        top, mass = tl.full((QUERIES,), LOW, tl.float32), tl.zeros((QUERIES,), tl.float32)
        total = tl.zeros((QUERIES, PADDED), tl.float32)
        skipped = _tiles_before(low + 1 - TILE, first, stride, TILE, SPAN)
        for tile in range(skipped, _tiles_before(high, first, stride, TILE, SPAN)):
            positions = first + tile // (SPAN // TILE) * stride + tile % (SPAN // TILE) * TILE + tl.arange(0, TILE)
            slots = _slots(table, tail, tail_position, positions, positions < high)
            places, stored = (slots * KV_HEADS + kv_head)[:, None] * DIM + d, (positions < high)[:, None] & (d < DIM)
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
    """Joins each query's parts: blocks are [queries, parts, dim]. Queries in a graph's padding give zeros."""
    await_inputs(EARLY)
    queries = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[:, None, None]
    parts, d = tl.arange(0, PARTS)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    valid = queries // HEADS < tl.load(data)
    used = valid & ((parts == PARTS - 1) | (parts < column(data, queries // HEADS, valid, HORIZON) // SPAN))
    places = queries * PARTS + parts
    top = tl.load(tops + places, used, LOW)
    shares = tl.exp2(top - tl.max(top, 1, keep_dims=True))
    mass = tl.sum(shares * tl.load(masses + places, used, 0.0), 1, keep_dims=True)
    total = tl.sum(shares * tl.load(totals + places * DIM + d, used & (d < DIM), 0.0), 1, keep_dims=True)
    tl.store(y + queries * DIM + d, total / tl.where(valid, mass, 1.0), (queries < count) & (d < DIM))
