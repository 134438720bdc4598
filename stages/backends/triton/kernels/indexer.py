"""The indexer of sparse attention: it scores every position that a row sees, and lists the slots of the best.

A score comes from its own row and key alone, by one sequence of operations, so it is the same in any packet.
"""

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.attention_jobs import NOWHERE, tables_and_tails, tile_slots
from spd.stages.backends.triton.kernels.common import (
    HORIZON,
    TABLE_START,
    TAIL_LENGTH,
    TAIL_START,
    Block,
    Pointer,
    Scalar,
    await_inputs,
    column,
)
from spd.stages.backends.triton.kernels.fp8 import read_entries


@triton.jit
def _context(
    data: Pointer, kept_tables: Pointer, row: Scalar, context: Scalar
) -> tuple[Pointer, Pointer, Scalar, Scalar]:
    """Returns a row's table, its tail, where that begins, and how many positions it sees. A padding row sees none."""
    valid = row < tl.load(data)
    tables, tails = tables_and_tails(data, kept_tables)
    length, tail_length = column(data, row, valid, HORIZON) + 1, column(data, row, valid, TAIL_LENGTH)
    table, tail = tables + column(data, row, valid, TABLE_START), tails + column(data, row, valid, TAIL_START)
    tail_position = tl.where(tail_length > 0, length - tail_length, NOWHERE)
    return table, tail, tail_position, tl.where(valid, tl.minimum(length, context), 0)


@triton.jit
def _in_order(scores: Block) -> Block:
    """Returns unsigned integers that have the order of the scores. NaN counts as 0."""
    bits = tl.where((scores == scores) & (scores != 0), scores, 0.0).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -(1 << 31))).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["first_row", "context"])
def score_positions(
    data: Pointer,
    kept_tables: Pointer,
    q: Pointer,
    weights: Pointer,
    keys: Pointer,
    ranks: Pointer,
    first_row: Scalar,
    context: Scalar,
    TOP: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes the scores, `_in_order`, to `ranks`: [rows from `first_row` on, context]. Programs share a row."""
    await_inputs(EARLY)
    row = first_row + tl.program_id(0)
    table, tail, tail_position, length = _context(data, kept_tables, row, context)
    if length > TOP:
        heads, d = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED)[None, :]
        query = tl.load(q + (row * HEADS + heads[:, None]) * DIM + d, (heads[:, None] < HEADS) & (d < DIM), 0.0)
        weight = tl.load(weights + row * HEADS + heads, heads < HEADS, 0.0).to(tl.float32)
        own = ranks.to(tl.pointer_type(tl.uint32)) + tl.program_id(0).to(tl.int64) * context
        for start in range(tl.program_id(1) * TILE, length, tl.num_programs(1) * TILE):
            slots = tile_slots(table, tail, tail_position, start, length, TILE)
            key = read_entries(keys + slots.to(tl.int64)[:, None] * DIM + d, d < DIM, query.dtype, True)
            products = tl.dot(key, tl.trans(query), input_precision="ieee")
            positions = start + tl.arange(0, TILE)
            scores = tl.sum(tl.where(products < 0, 0.0, products) * weight[None, :], 1)
            tl.store(own + positions, _in_order(scores), positions < length)


@triton.jit(do_not_specialize=["first_row", "context"])
def list_best(
    data: Pointer,
    kept_tables: Pointer,
    ranks: Pointer,
    chosen: Pointer,
    first_row: Scalar,
    context: Scalar,
    TOP: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Finds a row's TOP-th best score a byte at a time, and lists the slots above it and the first of those at it."""
    await_inputs(EARLY)
    row, lanes, digits = first_row + tl.program_id(0), tl.arange(0, STEP), tl.arange(0, 256)
    table, tail, tail_position, length = _context(data, kept_tables, row, context)
    own = ranks.to(tl.pointer_type(tl.uint32)) + tl.program_id(0).to(tl.int64) * context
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
        slots = tile_slots(table, tail, tail_position, start, length, STEP)
        tl.store(chosen + row * TOP + listed + tl.cumsum(is_taken.to(tl.int32), 0) - 1, slots, is_taken)
        listed += tl.sum(is_taken.to(tl.int32), 0)
        ties -= tl.sum(is_tied.to(tl.int32), 0)
