"""The gated delta net's kernels. Prefill, decode and replay all take one position at a time, so they round alike.

A *raw* row is the input projection's output, (q k v, b, a). A *step* is a raw row after the convolution, with q and k
normalised. Both are kept in ring buffers indexed by position: the raw rows for later convolutions, and the steps for
replay. `replays` holds the fields of `Replay` for each segment, `segments` holds each row's segment, and `counts` is
(number of rows, number of segments).
"""

import triton
import triton.language as tl

from spd.stages.backends.replay import Replay
from spd.stages.backends.triton.common import Block, Pointer, Scalar, await_inputs

FIELDS = tl.constexpr(len(Replay._fields))
FIRST_ROW, ROWS, STATE, POSITION, SETTLED, KEEP = map(tl.constexpr, range(len(Replay._fields)))


@triton.jit
def _place(replays: Pointer, segments: Pointer, rows: Block, valid: Block) -> tuple[Block, Block, Block, Block]:
    """Returns each row's state and position, and the start and the exclusive end of its segment's positions."""
    replay = replays + tl.load(segments + rows, valid, 0) * FIELDS
    start = tl.load(replay + POSITION)
    return tl.load(replay + STATE), start + rows - tl.load(replay + FIRST_ROW), start, start + tl.load(replay + ROWS)


@triton.jit(do_not_specialize=["ring_size"])
def convolve(
    counts: Pointer,
    replays: Pointer,
    segments: Pointer,
    projected: Pointer,
    raw_ring: Pointer,
    filters: Pointer,
    steps: Pointer,
    ring_size: Scalar,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED: tl.constexpr,
    VECTORS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Turns the packet's raw rows into steps. Each program takes VECTORS vectors: q, k or v heads of single rows."""
    await_inputs(EARLY)
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    PROJECTED: tl.constexpr = WIDTH + HEADS * VALUE_DIM
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    rows, heads = vectors // (2 * KEY_HEADS + HEADS), vectors % (2 * KEY_HEADS + HEADS)
    valid, d, value_heads = rows < tl.load(counts), tl.arange(0, PADDED)[None, :], heads - 2 * KEY_HEADS
    is_value = value_heads >= 0
    channels = tl.where(is_value, 2 * KEY_HEADS * KEY_DIM + value_heads * VALUE_DIM, heads * KEY_DIM) + d
    inside = valid & (d < tl.where(is_value, VALUE_DIM, KEY_DIM))
    state, position, start, _ = _place(replays, segments, rows, valid)

    x = tl.zeros((VECTORS, PADDED), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = position - (TAPS - 1 - tap)
        in_packet = projected + (rows - (TAPS - 1 - tap)) * PROJECTED
        in_ring = raw_ring + (state * ring_size + earlier % ring_size) * WIDTH
        raw = tl.load(tl.where(earlier >= start, in_packet, in_ring) + channels, inside & (earlier >= 0), 0.0)
        x += raw.to(tl.float32) * tl.load(filters + channels * TAPS + tap, inside, 0.0)
    x *= tl.sigmoid(x)
    x *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None])
    tl.store(steps + rows * WIDTH + channels, x, inside)

    gates = CHANNELS + tl.arange(0, 2)[None, :] * HEADS + value_heads  # b and a are copied unchanged
    has_gates = valid & is_value
    tl.store(steps + rows * WIDTH + gates, tl.load(projected + rows * PROJECTED + gates, has_gates), has_gates)


@triton.jit
def _read_step(
    step: Pointer, exists: Scalar, queries: Block, keys: Block, values: Block, gate: Scalar, HEADS: tl.constexpr
) -> tuple[Block, Block, Block, Scalar, Scalar]:
    """Loads q, k, v, b and a from one step. Negative offsets mark padding, which reads as 0."""
    q, k = tl.load(step + queries, exists & (keys >= 0), 0.0), tl.load(step + keys, exists & (keys >= 0), 0.0)
    v = tl.load(step + values, exists & (values >= 0), 0.0)
    return q, k, v, tl.load(step + gate, exists, 0.0), tl.load(step + gate + HEADS, exists, 0.0)


@triton.jit
def _softplus(x: Scalar) -> Scalar:
    """Computes log(1 + e^x). A series handles very negative x, where the log would round a slow decay to zero."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit(do_not_specialize=["ring_size"])
def recur(
    counts: Pointer,
    replays: Pointer,
    steps: Pointer,
    step_ring: Pointer,
    rates: Pointer,
    step_biases: Pointer,
    states: Pointer,
    y: Pointer,
    ring_size: Scalar,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """S <- decay S;  S <- S + beta (v - S k) k^T;  y = S q.  A program holds VALUES rows of one head's S."""
    await_inputs(EARLY)
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    head, d = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    own = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    inside = (own < VALUE_DIM) & (d < KEY_DIM)
    queries = head // (HEADS // KEY_HEADS) * KEY_DIM + d
    keys = tl.where(d < KEY_DIM, queries + KEY_HEADS * KEY_DIM, -1)
    values = tl.where(own < VALUE_DIM, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + own, -1)
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)

    for segment in range(tl.program_id(2), tl.load(counts + 1).to(tl.int32), tl.num_programs(2)):
        replay = replays + segment * FIELDS
        state, start = tl.load(replay + STATE), tl.load(replay + POSITION).to(tl.int32)
        settled, keep = tl.load(replay + SETTLED).to(tl.int32), tl.load(replay + KEEP).to(tl.int32)
        end, row_zero = start + tl.load(replay + ROWS).to(tl.int32), tl.load(replay + FIRST_ROW) - start
        stored = states + ((state * HEADS + head) * VALUE_DIM + own) * KEY_DIM + d
        s = tl.load(stored, inside & (settled > 0), 0.0)

        # Each iteration loads the step at `position` while it applies the previous one, to hide the load's latency.
        first = tl.minimum(settled, start)
        q, k, v, b, a = _read_step(steps, first < 0, queries, keys, values, CHANNELS + head, HEADS)
        for position in range(first, end + 1):
            in_ring = step_ring + (state * ring_size + position % ring_size) * WIDTH
            step = tl.where(position < start, in_ring, steps + (row_zero + position) * WIDTH)
            following = _read_step(step, position < end, queries, keys, values, CHANNELS + head, HEADS)
            if position > first:
                key = k.to(tl.float32)
                s *= tl.exp(rate * _softplus(a.to(tl.float32) + step_bias))
                error = v.to(tl.float32) - tl.sum(s * key, 1)[:, None]
                s += tl.sigmoid(b.to(tl.float32)) * error * key
                result = tl.sum(s * q.to(tl.float32), 1)[:, None]
                place = ((row_zero + position - 1) * HEADS + head) * VALUE_DIM + own
                tl.store(y + place, result, (own < VALUE_DIM) & (position > start))
                tl.store(stored, s, inside & (position == keep))
            q, k, v, b, a = following


@triton.jit(do_not_specialize=["count"])
def gated_norm(
    counts: Pointer,
    x: Pointer,
    projected: Pointer,
    gain: Pointer,
    y: Pointer,
    count: Scalar,
    scale: Scalar,
    eps: Scalar,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PROJECTED: tl.constexpr,
    PADDED: tl.constexpr,
    VECTORS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Computes norm(scale x) silu(gate) for `count` vectors, one per row and head. Padding rows give zeros."""
    await_inputs(EARLY)
    vectors, d = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None], tl.arange(0, PADDED)[None, :]
    rows, heads = vectors // HEADS, vectors % HEADS
    inside = (rows < tl.load(counts)) & (d < DIM)
    values = tl.load(x + vectors * DIM + d, inside, 0.0) * scale
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * tl.load(gain + d, d < DIM, 0.0)
    gate = tl.load(projected + (rows + 1) * PROJECTED - (HEADS - heads) * DIM + d, inside, 0.0).to(tl.float32)
    tl.store(y + vectors * DIM + d, values * gate * tl.sigmoid(gate), (vectors < count) & (d < DIM))


@triton.jit(do_not_specialize=["ring_size"])
def remember(
    counts: Pointer,
    replays: Pointer,
    segments: Pointer,
    projected: Pointer,
    steps: Pointer,
    raw_ring: Pointer,
    step_ring: Pointer,
    ring_size: Scalar,
    WIDTH: tl.constexpr,
    PROJECTED: tl.constexpr,
    ELEMENTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes each segment's last rows to the rings. It runs last, as it overwrites entries that the others read."""
    await_inputs(EARLY)
    places = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    rows, columns = places // WIDTH, places % WIDTH
    valid = rows < tl.load(counts)
    state, position, _, end = _place(replays, segments, rows, valid)
    kept, entries = valid & (end - position <= ring_size), (state * ring_size + position % ring_size) * WIDTH + columns
    tl.store(raw_ring + entries, tl.load(projected + rows * PROJECTED + columns, kept), kept)
    tl.store(step_ring + entries, tl.load(steps + places, kept), kept)
