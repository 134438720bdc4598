"""The indexer of sparse attention: it scores every group that a row sees, and lists the best.

A score comes from its own row and key alone, by one sequence of operations, so it is the same in any packet.
"""

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.common import Block, Pointer, Scalar, await_inputs
from spd.stages.backends.triton.kernels.fp8 import read_entries
from spd.stages.backends.triton.kernels.lookups import ENTRIES, Source, context_of, entries_at, slots_at


@triton.jit
def _in_order(scores: Block) -> Block:
    """Returns unsigned integers that have the order of the scores. NaN counts as 0."""
    bits = tl.where((scores == scores) & (scores != 0), scores, 0.0).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -(1 << 31))).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["first_row", "most"])
def score_groups(
    keys: Source,
    q: Pointer,
    weights: Pointer,
    ranks: Pointer,
    first_row: Scalar,
    most: Scalar,
    TOP: tl.constexpr,
    RATIO: tl.constexpr,
    STRIDE: tl.constexpr,
    PITCH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes the scores, `_in_order`, to `ranks`: [rows from `first_row` on, most]. Programs share a row."""
    await_inputs(EARLY)
    row = first_row + tl.program_id(0)
    context = context_of(keys, row)
    length = tl.minimum(context[0] // RATIO, most)
    if length > TOP:
        heads, d = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED)[None, :]
        query = tl.load(q + (row * HEADS + heads[:, None]) * DIM + d, (heads[:, None] < HEADS) & (d < DIM), 0.0)
        weight = 1.0
        if weights is not None:
            weight = tl.load(weights + row * PITCH + heads, heads < HEADS, 0.0).to(tl.float32)[None, :]
        own = ranks.to(tl.pointer_type(tl.uint32)) + tl.program_id(0).to(tl.int64) * most
        # Each step looks up the next tile's records, as in attention.py.
        step, ahead = tl.num_programs(1) * TILE, tl.program_id(1) * TILE + tl.arange(0, TILE)
        entries = entries_at(keys, context, ahead, ahead < length, RATIO, STRIDE)
        for start in range(tl.program_id(1) * TILE, length, step):
            groups, places = start + tl.arange(0, TILE), keys[ENTRIES] + entries.to(tl.int64)[:, None] * DIM + d
            entries = entries_at(keys, context, groups + step, groups + step < length, RATIO, STRIDE)
            products = tl.dot(read_entries(places, d < DIM, query.dtype, True), tl.trans(query), input_precision="ieee")
            scores = tl.sum(tl.where(products < 0, 0.0, products) * weight, 1)
            tl.store(own + groups, _in_order(scores), groups < length)


@triton.jit(do_not_specialize=["first_row", "most"])
def list_best(
    keys: Source,
    chosen: Pointer,
    ranks: Pointer,
    first_row: Scalar,
    most: Scalar,
    TOP: tl.constexpr,
    RATIO: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Finds a row's TOP-th best score a byte at a time, and lists the groups above it and the first of those at it."""
    await_inputs(EARLY)
    row, lanes, digits = first_row + tl.program_id(0), tl.arange(0, STEP), tl.arange(0, 256)
    length = tl.minimum(context_of(keys, row)[0] // RATIO, most)
    own = ranks.to(tl.pointer_type(tl.uint32)) + tl.program_id(0).to(tl.int64) * most
    scored = tl.where(length > TOP, length, 0)  # Where all are chosen, all count as tied.
    least, ties = tl.full((), 0, tl.uint32), TOP
    for byte in range(4):
        shift, counts = tl.cast(24 - 8 * byte, tl.uint32), tl.zeros((256,), tl.int32)
        for start in range(0, scored, STEP):
            leading = (tl.load(own + start + lanes, start + lanes < scored, 0) ^ least) >> shift
            counts += tl.histogram((leading & 255).to(tl.int32), 256, (start + lanes < scored) & (leading < 256))
        digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= ties, digits, 0), 0)
        ties -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        least |= digit.to(tl.uint32) << shift

    listed = 0
    for start in range(0, length, STEP):
        rank = tl.load(own + start + lanes, start + lanes < scored, 0)
        is_tied = (rank == least) & (start + lanes < length)
        is_taken = (rank > least) | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= ties))
        tl.store(chosen + row * TOP + listed + tl.cumsum(is_taken.to(tl.int32), 0) - 1, start + lanes, is_taken)
        listed += tl.sum(is_taken.to(tl.int32), 0)
        ties -= tl.sum(is_tied.to(tl.int32), 0)


@triton.jit
def list_slots(
    keys: Source,
    chosen: Pointer,
    slots: Pointer,
    counts: Pointer,
    TOP: tl.constexpr,
    RATIO: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """See `RecordView.slots_of`."""
    await_inputs(EARLY)
    MOST: tl.constexpr = (TOP + 1) * RATIO - 1
    row, places = tl.program_id(0), tl.program_id(1) * STEP + tl.arange(0, STEP)
    context = context_of(keys, row)
    closed = context[0] // RATIO
    taken = tl.minimum(closed, TOP)
    count, groups = (
        taken * RATIO + context[0] % RATIO,
        tl.load(chosen + row * TOP + places // RATIO, places < taken * RATIO, closed),
    )
    tl.store(
        slots + row * MOST + places, slots_at(context, groups * RATIO + places % RATIO, places < count), places < MOST
    )
    tl.store(counts + row, count)
