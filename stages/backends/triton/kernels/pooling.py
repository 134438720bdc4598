"""The kernels that write, pool and recall records. A program takes a part of one row, and padding rows give zeros."""

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.common import (
    HORIZON,
    INFINITY,
    SLOT,
    Pointer,
    Scalar,
    await_inputs,
    column,
    entry_of,
)
from spd.stages.backends.triton.kernels.fp8 import write_entries
from spd.stages.backends.triton.kernels.lookups import ENTRIES, Source, context_of, slots_at


@triton.jit(do_not_specialize=["spares"])
def rotate_vectors(
    data: Pointer,
    x: Pointer,
    gain: Pointer,
    cos_sin: Pointer,
    y: Pointer,
    spares: Scalar,
    eps: Scalar,
    sign: Scalar,
    PITCH: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    RATIO: tl.constexpr,
    STRIDE: tl.constexpr,
    VECTORS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Applies any norm and RoPE to the heads of x, whose rows lie PITCH apart. `sign` multiplies the angles.

    With a STRIDE, y is a cache's entries, and only a row that closes its group is written.
    """
    await_inputs(EARLY)
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    heads, valid = tl.program_id(1) * VECTORS + tl.arange(0, VECTORS)[:, None], row < tl.load(data)
    if STRIDE:
        valid &= (column(data, row, valid, HORIZON) + 1) % RATIO == 0
    inside, source = (heads < HEADS) & (d < WIDTH), x + row * PITCH + heads * WIDTH
    result, factor = tl.load(source + d, inside & valid, 0.0).to(tl.float32), 1.0
    if gain is not None:
        factor = tl.rsqrt(tl.sum(result * result, 1) / WIDTH + eps)[:, None]
        result *= factor * tl.load(gain + d, d < WIDTH, 0.0).to(tl.float32)
    if PAIRS:
        j = d - FIRST
        rotates, leads = valid & (j >= 0) & (j < 2 * PAIRS), j % 2 == 0 if INTERLEAVED else j < PAIRS
        partners = d + tl.where(leads, 1, -1) * (1 if INTERLEAVED else PAIRS)
        other = tl.load(source + partners, inside & rotates, 0.0).to(tl.float32)
        if gain is not None:
            other *= factor * tl.load(gain + partners, rotates, 0.0).to(tl.float32)
        angles = cos_sin + row * 2 * PAIRS + (j // 2 if INTERLEAVED else j % PAIRS)
        cos, sin = tl.load(angles, rotates, 1.0), tl.load(angles + PAIRS, rotates, 0.0) * sign
        result = result * cos + tl.where(leads, -other, other) * sin
    if STRIDE:
        entry = entry_of(column(data, row, valid, SLOT), spares, STRIDE).to(tl.int64)
        finite = tl.where(tl.abs(result) < INFINITY, result, float("nan"))  # FP8 would clip an infinity.
        write_entries(y + entry * WIDTH + d, finite, inside & valid, None, 0)
    else:
        tl.store(y + (row * HEADS + heads) * WIDTH + d, result, inside)


@triton.jit
def pool_groups(
    raw: Source,
    bias: Pointer,
    y: Pointer,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    POSITIONS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Pools the last GROUPS groups for a row that closes one. POSITIONS is their number of positions, padded."""
    await_inputs(EARLY)
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    context, result = context_of(raw, row), tl.zeros((COLUMNS,), tl.float32)
    if (context[0] > 0) & (context[0] % RATIO == 0):
        steps = tl.arange(0, POSITIONS)[:, None]
        positions, own = context[0] - GROUPS * RATIO + steps, steps // RATIO * WIDTH + columns[None, :]
        exists = (steps < GROUPS * RATIO) & (positions >= 0)
        inside = exists & (columns < WIDTH)[None, :]
        slots = slots_at(context, positions, exists).to(tl.int64)
        places = raw[ENTRIES] + slots * (GROUPS * WIDTH * (1 if bias is None else 2)) + own
        values = tl.load(places, inside, 0.0).to(tl.float32)
        if bias is None:
            result = tl.sum(values, 0) / RATIO
        else:
            logits = tl.load(places + GROUPS * WIDTH, inside, 0.0).to(tl.float32)
            logits = tl.where(
                exists, logits + tl.load(bias + steps % RATIO * GROUPS * WIDTH + own, inside, 0.0), -INFINITY
            )
            weights = tl.exp(logits - tl.max(logits, 0)[None, :])
            result = tl.sum(values * weights, 0) / tl.sum(weights, 0)
    tl.store(y + row.to(tl.int64) * WIDTH + columns, result, columns < WIDTH)


@triton.jit(do_not_specialize=["back"])
def recall_records(
    source: Source, y: Pointer, back: Scalar, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    context = context_of(source, row)
    position = context[0] - 1 - back
    record = source[ENTRIES] + slots_at(context, position, position >= 0).to(tl.int64) * WIDTH
    values = tl.load(record + columns, (position >= 0) & (columns < WIDTH), 0.0)
    tl.store(y + row.to(tl.int64) * WIDTH + columns, values, columns < WIDTH)
