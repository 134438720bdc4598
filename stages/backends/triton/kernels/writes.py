"""The kernels that write to the KV cache. They store a packet's keys and values, and apply its moves and edits."""

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.common import (
    EDITS_AT,
    INFINITY,
    MOVES_AT,
    POSITION,
    SLOT,
    TABLES_AT,
    TAILS_AT,
    Pointer,
    Scalar,
    await_inputs,
    column,
    entry_of,
)
from spd.stages.backends.triton.kernels.fp8 import write_entries

EDITS = tl.constexpr(512)  # the edits that a program applies at once


@triton.jit
def rotations(
    data: Pointer,
    frequencies: Pointer,
    cos_sin: Pointer,
    scale: Scalar,
    BACK: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes the scaled cos and sin for BACK positions before each row's, [rows, 2, PAIRS], once for all layers."""
    await_inputs(EARLY)
    rows, pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    valid = rows < tl.load(data)
    angles = (column(data, rows, valid, POSITION) - BACK).to(tl.float32) * tl.load(
        frequencies + pairs, pairs < PAIRS, 0.0
    )
    places, inside = cos_sin + rows * 2 * PAIRS + pairs, valid & (pairs < PAIRS)
    tl.store(places, tl.cos(angles) * scale, inside)
    tl.store(places + PAIRS, tl.sin(angles) * scale, inside)


@triton.jit
def rotate_and_store(
    data: Pointer,
    qkv: Pointer,
    cos_sin: Pointer,
    q_gain: Pointer,
    k_gain: Pointer,
    q: Pointer,
    keys: Pointer,
    values: Pointer,
    cache_scales: Pointer,
    eps: Scalar,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    GROWTH: tl.constexpr,
    PERIOD: tl.constexpr,
    VECTORS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Applies any q and k norms and RoPE, writes the queries to `q`, and stores keys and values in the KV cache.

    A vector is one query or key head of one row. Its dimension j < PAIRS rotates with dimension j + PAIRS.
    stages/backends/paged.py says what is stored in place of a number that is not finite. Without `values`, a key's last
    VALUE_DIM dimensions are its value.
    """
    await_inputs(EARLY)
    vectors, d = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None], tl.arange(0, PADDED)[None, :]
    rows, heads = vectors // (HEADS + KV_HEADS), vectors % (HEADS + KV_HEADS)
    valid = rows < tl.load(data)
    inside, rotates = valid & (d < DIM), d < 2 * PAIRS
    partners = tl.where(d < PAIRS, d + PAIRS, d - PAIRS)
    source = qkv + (rows.to(tl.int64) * (HEADS + (1 if values is None else 2) * KV_HEADS) + heads) * DIM
    x = tl.load(source + d, inside, 0.0).to(tl.float32)
    other = tl.load(source + partners, valid & rotates, 0.0).to(tl.float32)
    if q_gain is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        gain = tl.where(heads < HEADS, q_gain, k_gain)
        x = x * factor * tl.load(gain + d, inside, 0.0).to(tl.float32)
        other = other * factor * tl.load(gain + partners, valid & rotates, 0.0).to(tl.float32)
    if PAIRS:
        angles = cos_sin + rows * 2 * PAIRS + tl.where(d < PAIRS, d, partners)
        cos, sin = tl.load(angles, valid & rotates, 1.0), tl.load(angles + PAIRS, valid & rotates, 0.0)
        x = x * cos + tl.where(d < PAIRS, -other, other) * sin
    if GROWTH != 0:
        periods = column(data, rows, valid, POSITION) // PERIOD
        x *= tl.where(heads < HEADS, 1 + GROWTH * tl.log(1 + periods.to(tl.float32)), 1.0)

    is_key = inside & (heads >= HEADS)
    places = (column(data, rows, valid, SLOT).to(tl.int64) * KV_HEADS + heads - HEADS) * DIM + d
    finite = tl.abs(x.to(q.dtype.element_ty).to(tl.float32)) < INFINITY  # float16 may overflow only here
    if values is None:
        all_finite = tl.min(finite.to(tl.int32), 1)[:, None] > 0
        x = tl.where(all_finite, x, tl.where(d < (DIM - VALUE_DIM if DIM > VALUE_DIM else DIM), float("nan"), 0.0))
    else:
        value = tl.load(source + KV_HEADS * DIM + d, is_key, 0.0).to(tl.float32)
        finite &= tl.abs(value) < INFINITY
        x = tl.where(finite, x, float("nan"))
        write_entries(values + places, tl.where(finite, value, 0.0), is_key, cache_scales, 1)
    write_entries(keys + places, x, is_key, cache_scales, 0)
    tl.store(q + (rows.to(tl.int64) * HEADS + heads) * DIM + d, x, inside & (heads < HEADS))


@triton.jit(do_not_specialize=["length", "spares"])
def move_entries(
    entries: Pointer,
    kept_tables: Pointer,
    data: Pointer,
    length: Scalar,
    spares: Scalar,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each program moves one layer's keys, values or records, and applies a share of the edits to the kept tables.

    Moves run in order, so the later of two to one slot wins. No two edits have the same entry.
    """
    await_inputs(EARLY)
    edit_count = tl.load(data + EDITS_AT)
    blocks, edited = data + tl.load(data + TABLES_AT), data + tl.load(data + TAILS_AT) - edit_count
    for first in range(tl.program_id(0) * EDITS, edit_count, tl.num_programs(0) * EDITS):
        edits = first + tl.arange(0, EDITS)
        exists = edits < edit_count
        tl.store(kept_tables + tl.load(edited + edits, exists, 0), tl.load(blocks + edits, exists), exists)

    columns = tl.arange(0, PADDED)
    plane = entries + tl.program_id(0).to(tl.int64) * length * WIDTH + columns
    count = tl.load(data + MOVES_AT)
    moves = blocks - 2 * count  # The moves end where the block tables start.
    for move in range(count):
        source, target = tl.load(moves + 2 * move).to(tl.int64), tl.load(moves + 2 * move + 1).to(tl.int64)
        inside = (columns < WIDTH) & ((target + 1) % STRIDE == 0)
        source, target = entry_of(source, spares, STRIDE), entry_of(target, spares, STRIDE)
        tl.store(plane + target * WIDTH, tl.load(plane + source * WIDTH, inside), inside)
