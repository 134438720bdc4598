"""The gated delta net's kernels before and after the recurrence, which take each row by itself.

A *raw* row is the input projection's output, (q k v, b, a). After the convolution, and with q and k normalised, it is a
query and a *step*, (k v, b, a). Raw rows and steps are kept in ring buffers indexed by position: the first for later
convolutions, and the second for replay. `replays` holds the fields of `Replay` for each segment, `segments` holds each
row's segment, and `counts` is the numbers of segments and chunks. A row that its segment does not cover is left out.

With DEPTH, the kernels run a tree's branches, after its chain. Each row in a spare slot is then a segment by itself,
and has DEPTH entries in `paths`, as `Branches` has. A ring's pointer is then that of its *pool*, which has the slots
below `spares`, and then the rings.
"""

import triton
import triton.language as tl

from spd.stages import mixers
from spd.stages.backends.replay import Replay
from spd.stages.backends.triton.kernels.common import Block, Pointer, Scalar, await_inputs

CHUNK, FIELDS = tl.constexpr(mixers.CHUNK), tl.constexpr(len(Replay._fields))
FIRST_ROW, ROWS, STATE, POSITION, SETTLED, KEEP = map(tl.constexpr, range(len(Replay._fields)))


@triton.jit
def extent(replay: Pointer) -> tuple[Scalar, Scalar, Scalar]:
    """Returns the start and the exclusive end of a segment's positions, and the row that position 0 would have."""
    start = tl.load(replay + POSITION).to(tl.int32)
    return start, start + tl.load(replay + ROWS).to(tl.int32), tl.load(replay + FIRST_ROW).to(tl.int32) - start


@triton.jit
def pool_entry(path: Pointer, back: Block, in_rings: Block, spares: Scalar, DEPTH: tl.constexpr) -> Block:
    """Returns where a branch's ancestor `back` positions earlier is: in its spare slot, or else at `in_rings`."""
    slot = tl.load(path + back, (back >= 0) & (back < DEPTH), 0)
    return tl.where(slot > 0, slot, spares + in_rings)


@triton.jit
def _continues_chunk(position: Scalar, start: Scalar) -> Scalar:
    """Returns whether the position's chunk began before its segment."""
    return position // CHUNK * CHUNK < start


@triton.jit(do_not_specialize=["raw_ring_size", "step_ring_size", "spares"])
def convolve(
    replays: Pointer,
    segments: Pointer,
    paths: Pointer,
    projected: Pointer,
    filters: Pointer,
    queries: Pointer,
    steps: Pointer,
    raw_ring: Pointer,
    step_ring: Pointer,
    raw_ring_size: Scalar,
    step_ring_size: Scalar,
    spares: Scalar,
    DEPTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED: tl.constexpr,
    VECTORS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Turns raw rows into queries and steps. A program takes VECTORS of a row's q, k and v heads.

    `filters` is [taps, channels]. Steps that continue a chunk join its earlier ones in the ring, and not `steps`, so
    that each chunk lies in one piece.
    """
    await_inputs(EARLY)
    QUERIES: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * QUERIES + HEADS * VALUE_DIM
    RAW: tl.constexpr = CHANNELS + HEADS * (1 + DECAYS)
    PROJECTED: tl.constexpr = RAW + HEADS * VALUE_DIM
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * VECTORS + tl.arange(0, VECTORS)[:, None]
    replay = replays + tl.load(segments + row) * FIELDS
    start, end, row_zero = extent(replay)
    position = tl.program_id(0) - row_zero
    if (start <= position) & (position < end):
        d, value_heads = tl.arange(0, PADDED)[None, :], heads - 2 * KEY_HEADS
        is_value = value_heads >= 0
        channels = tl.where(is_value, 2 * QUERIES + value_heads * VALUE_DIM, heads * KEY_DIM) + d
        inside = (value_heads < HEADS) & (d < tl.where(is_value, VALUE_DIM, KEY_DIM))
        state, raw_row = tl.load(replay + STATE), projected + row * PROJECTED

        x, newest = tl.zeros((VECTORS, PADDED), tl.float32), position % raw_ring_size
        for back in tl.static_range(TAPS - 1, -1, -1):
            entry = state * raw_ring_size + (newest - back + tl.where(newest < back, raw_ring_size, 0))
            if DEPTH:
                entry = pool_entry(paths + row * DEPTH, tl.full((), back, tl.int32), entry, spares, DEPTH)
            earlier = tl.where(position - back >= start, raw_row - back * PROJECTED, raw_ring + entry * RAW)
            raw = tl.load(earlier + channels, inside & (position >= back), 0.0)
            x = tl.fma(raw.to(tl.float32), tl.load(filters + (TAPS - 1 - back) * CHANNELS + channels, inside, 0.0), x)
        x *= tl.sigmoid(x)
        x *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None])

        if DEPTH:
            step = step_ring + tl.load(paths + row * DEPTH) * (RAW - QUERIES) - QUERIES
        else:
            in_ring = step_ring + (state * step_ring_size + position % step_ring_size) * (RAW - QUERIES)
            step = tl.where(_continues_chunk(position, start), in_ring, steps + row * (RAW - QUERIES)) - QUERIES
        tl.store(tl.where(heads < KEY_HEADS, queries + row * QUERIES, step) + channels, x, inside)
        b, has_b = CHANNELS + value_heads, is_value & (value_heads < HEADS)  # b and a are copied unchanged
        own = 0 if DECAYS == 1 else d
        a, has_a = CHANNELS + HEADS + value_heads * DECAYS + own, has_b & (own < DECAYS)
        tl.store(step + b, tl.load(raw_row + b, has_b), has_b)
        tl.store(step + a, tl.load(raw_row + a, has_a), has_a)


@triton.jit
def _copy(source: Pointer, target: Pointer, block: Scalar, WIDTH: tl.constexpr, COPIED: tl.constexpr) -> None:
    columns = block * COPIED + tl.arange(0, COPIED)
    tl.store(target + columns, tl.load(source + columns, columns < WIDTH), columns < WIDTH)


@triton.jit(do_not_specialize=["raw_ring_size", "step_ring_size"])
def gated_norm(
    replays: Pointer,
    segments: Pointer,
    x: Pointer,
    projected: Pointer,
    steps: Pointer,
    gain: Pointer,
    y: Pointer,
    raw_ring: Pointer,
    step_ring: Pointer,
    raw_ring_size: Scalar,
    step_ring_size: Scalar,
    scale: Scalar,
    eps: Scalar,
    DEPTH: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    SIGMOID: tl.constexpr,
    PADDED: tl.constexpr,
    VECTORS: tl.constexpr,
    COPIED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Computes norm(scale x) silu(gate), or with a SIGMOID, for VECTORS heads. The chains' launch zeroes other rows.

    In that launch, a row's further programs each copy COPIED of its columns to the rings. That overwrites entries
    which the layer's other kernels read, so it must come last, and here it costs no launch.
    """
    await_inputs(EARLY)
    RAW: tl.constexpr = 2 * QUERIES + HEADS * (DIM + 1 + DECAYS)
    NORMS: tl.constexpr = (HEADS + VECTORS - 1) // VECTORS
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    raw_row, replay = projected + row * (RAW + HEADS * DIM), replays + tl.load(segments + row) * FIELDS
    start, end, row_zero = extent(replay)
    position = tl.program_id(0) - row_zero
    valid = (start <= position) & (position < end)
    if block < NORMS:
        heads, d = block * VECTORS + tl.arange(0, VECTORS)[:, None], tl.arange(0, PADDED)[None, :]
        columns, inside = heads * DIM + d, (heads < HEADS) & (d < DIM)
        values = tl.load(x + row * HEADS * DIM + columns, inside & valid, 0.0) * scale
        values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * tl.load(gain + d, d < DIM, 0.0)
        gate = tl.load(raw_row + RAW + columns, inside & valid, 0.0).to(tl.float32)
        values = (values if SIGMOID else values * gate) * tl.sigmoid(gate)
        tl.store(y + row * HEADS * DIM + columns, values, inside & (valid | (DEPTH == 0)))
    elif valid:
        state = tl.load(replay + STATE)
        # Of a segment's rows that share an entry, only the last is written.
        if end - position <= raw_ring_size:
            entry = raw_ring + (state * raw_ring_size + position % raw_ring_size) * RAW
            _copy(raw_row, entry, block - NORMS, RAW, COPIED)
        if (end - position <= step_ring_size) & ~_continues_chunk(position, start):
            entry = step_ring + (state * step_ring_size + position % step_ring_size) * (RAW - QUERIES)
            _copy(steps + row * (RAW - QUERIES), entry, block - NORMS, RAW - QUERIES, COPIED)
