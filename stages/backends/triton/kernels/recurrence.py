"""The gated delta net's recurrence,  S <- decay S;  S <- S + u k^T with u = beta (v - S k);  y = S q,  on tensor cores.

It is solved for a *chunk* of CHUNK positions at once. Chunks start at multiples of CHUNK, and S is stored only there.
A segment that starts inside a chunk reads the chunk's earlier steps from the ring, and runs all of it. So prefill,
decoding and replay give a position the same sums, in which the later positions' terms are exact zeros.

With S as it is at the chunk's start, and D[i, j] the decay from position j to position i:

    u[i] = beta[i] (v[i] - D[i, start] S k[i] - sum over j < i of D[i, j] (k[i] . k[j]) u[j])
    y[i] = D[i, start] S q[i] + sum over j <= i of D[i, j] (q[i] . k[j]) u[j]

With a FLOOR, each key channel has its own decay, so the decays go into q and k before their products. D[i, j] is then
D[i, middle] / D[j, middle], where the floor keeps both within float32's range.

`solve_chunks` does what needs no S, for all chunks in parallel, and `recur` carries S through them. `steps.py` defines
the other arguments.
"""

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.common import LARGEST, Block, Pointer, Scalar, await_inputs, softplus
from spd.stages.backends.triton.kernels.steps import CHUNK, FIELDS, KEEP, SETTLED, STATE, extent, pool_entry

DOUBLINGS = tl.constexpr(CHUNK.value.bit_length() - 1)


@triton.jit
def _chunk_start(position: Pointer) -> Scalar:
    return tl.load(position).to(tl.int32) // CHUNK * CHUNK


@triton.jit
def _find_steps(
    paths: Pointer,
    queries: Pointer,
    steps: Pointer,
    step_ring: Pointer,
    ring_size: Scalar,
    spares: Scalar,
    state: Scalar,
    first: Scalar,
    start: Scalar,
    row_zero: Scalar,
    DEPTH: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[Pointer, Pointer]:
    """Returns the q and the (k v, b, a) of each position of the chunk that begins at `first`, as [CHUNK, 1]."""
    row, i = (row_zero + first).to(tl.int64), tl.arange(0, CHUNK)[:, None]
    entry = state * ring_size + first % ring_size
    if DEPTH:
        path = paths + (row_zero + start).to(tl.int64) * DEPTH
        step = step_ring + pool_entry(path, start - first - i, entry + i, spares, DEPTH) * WIDTH
    else:
        step = tl.where(first < start, step_ring + entry * WIDTH, steps + row * WIDTH) + i * WIDTH
    return queries + row * QUERIES + i * QUERIES, step


@triton.jit
def _channel_decays(
    a: Pointer, biases: Pointer, rate: Scalar, exists: Block, inside: Block, FLOOR: tl.constexpr
) -> Block:
    """Returns the log of the decay from the chunk's start to each position, [CHUNK, channels]."""
    logits = tl.load(a, exists & inside, 0.0).to(tl.float32) + tl.load(biases, inside, 0.0)
    return tl.cumsum(FLOOR * tl.sigmoid(-rate * logits), 0)


@triton.jit
def _fits(x: Block, dtype: tl.constexpr) -> Block:
    """Returns whether x is finite, and stays so in `dtype`."""
    return tl.abs(x) <= (65504.0 if dtype == tl.float16 else LARGEST)


@triton.jit
def _invert(lower: Block, PRECISION: tl.constexpr) -> Block:
    """Returns the inverse of I + `lower`, which is strictly lower triangular, by doubling its diagonal blocks.

    A series in the powers of `lower` would cancel badly where keys repeat.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, DOUBLINGS):
        links = tl.dot(inverse, tl.where((i ^ j) >> level == 1, -lower, 0.0), input_precision=PRECISION)
        inverse = tl.dot(links, inverse, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["ring_size", "spares"])
def solve_chunks(
    counts: Pointer,
    replays: Pointer,
    first_chunks: Pointer,
    paths: Pointer,
    queries: Pointer,
    steps: Pointer,
    step_ring: Pointer,
    matrices: Pointer,
    decays: Pointer,
    rates: Pointer,
    step_biases: Pointer,
    chunk_segments: Pointer,
    ring_size: Scalar,
    spares: Scalar,
    DEPTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    FLOOR: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes two [i, j] `matrices` and two `decays` for each chunk and head.

    The first matrix turns v - D S k into u, and the second turns u into y's sum. The decays are those from the chunk's
    start to each position, and from each position to its end.
    """
    await_inputs(EARLY)
    QUERIES: tl.constexpr = KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = QUERIES + HEADS * (VALUE_DIM + 1 + DECAYS)
    PRECISION: tl.constexpr = "ieee" if steps.dtype.element_ty == tl.float32 else "tf32"
    head, d = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    channels, gate = head // (HEADS // KEY_HEADS) * KEY_DIM + d, QUERIES + HEADS * VALUE_DIM + head
    rate = tl.load(rates + head)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]

    for chunk in range(tl.program_id(1), tl.load(counts + 1).to(tl.int32), tl.num_programs(1)):
        segment = tl.load(chunk_segments + chunk)
        replay = replays + segment * FIELDS
        start, end, row_zero = extent(replay)
        first = _chunk_start(replay + SETTLED) + (chunk - tl.load(first_chunks + segment).to(tl.int32)) * CHUNK
        state = tl.load(replay + STATE)
        query, step = _find_steps(
            paths, queries, steps, step_ring, ring_size, spares, state, first, start, row_zero, DEPTH, QUERIES, WIDTH
        )
        exists = first + i < end
        q = tl.load(query + channels, exists & (first + i >= start) & (d < KEY_DIM), 0.0)
        k = tl.load(step + channels, exists & (d < KEY_DIM), 0.0)
        beta = tl.sigmoid(tl.load(step + gate, exists, 0.0).to(tl.float32))
        index = 2 * (chunk * HEADS + head).to(tl.int64)
        if FLOOR != 0:
            channel = head * DECAYS + d
            a = step + QUERIES + HEADS * (VALUE_DIM + 1) + channel
            since_start = _channel_decays(a, step_biases + channel, rate, exists, d < KEY_DIM, FLOOR)
            since_middle = since_start - FLOOR * CHUNK / 2
            shrunk, earlier = tl.exp(since_middle), tl.trans(k * tl.exp(-since_middle))
            lower = beta * tl.dot(k * shrunk, earlier, input_precision=PRECISION)
            scores = tl.dot(q * shrunk, earlier, input_precision=PRECISION)
        else:
            a = tl.load(step + gate + HEADS, exists, 0.0).to(tl.float32)
            log_decay = rate * softplus(a + tl.load(step_biases + head))
            # Each stretch has its own sum. A difference of running sums would lose a slow decay after a fast one.
            after = tl.where(i > j, log_decay, 0.0)
            between = tl.exp(tl.cumsum(after, 0))
            lower = beta * between * tl.dot(k, tl.trans(k), input_precision="ieee")
            scores = between * tl.dot(q, tl.trans(k), input_precision="ieee")
            tl.store(decays + index * CHUNK + i, tl.exp(tl.cumsum(log_decay, 0)))
            tl.store(decays + (index + 1) * CHUNK + j, tl.exp(tl.sum(after, 0))[None, :])

        # A later position that is not finite must not meet the zeros of an earlier one. `recur` finds it again.
        inverse = _invert(tl.where((i > j) & _fits(lower, tl.float32), lower, 0.0), PRECISION)
        tl.store(matrices + (index * CHUNK + i) * CHUNK + j, tl.where(i >= j, inverse * tl.trans(beta), 0.0))
        tl.store(matrices + ((index + 1) * CHUNK + i) * CHUNK + j, tl.where(i >= j, scores, 0.0))


@triton.jit(do_not_specialize=["ring_size", "spares"])
def recur(
    counts: Pointer,
    replays: Pointer,
    first_chunks: Pointer,
    paths: Pointer,
    queries: Pointer,
    steps: Pointer,
    step_ring: Pointer,
    matrices: Pointer,
    decays: Pointer,
    rates: Pointer,
    step_biases: Pointer,
    states: Pointer,
    y: Pointer,
    ring_size: Scalar,
    spares: Scalar,
    DEPTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    FLOOR: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Carries VALUES rows of one head's S through a segment's chunks. S is summed in float32.

    Positions are columns here. Every left operand is then the result of an earlier product, and stays in registers.
    """
    await_inputs(EARLY)
    QUERIES: tl.constexpr = KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = QUERIES + HEADS * (VALUE_DIM + 1 + DECAYS)
    DTYPE: tl.constexpr = steps.dtype.element_ty
    head, d = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    own = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    keys, values = head // (HEADS // KEY_HEADS) * KEY_DIM + d, QUERIES + head * VALUE_DIM + own[None, :]
    has_key, has_value = d < KEY_DIM, own[None, :] < VALUE_DIM
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]

    for segment in range(tl.program_id(2), tl.load(counts).to(tl.int32), tl.num_programs(2)):
        replay = replays + segment * FIELDS
        start, end, row_zero = extent(replay)
        state, settled, keep = tl.load(replay + STATE), _chunk_start(replay + SETTLED), _chunk_start(replay + KEEP)
        stored = states + (state * HEADS + head) * VALUE_DIM * KEY_DIM + (own[:, None] * KEY_DIM + d)
        inside = (own[:, None] < VALUE_DIM) & has_key
        s = tl.load(stored, inside & (settled > 0), 0.0)
        chunk_zero = tl.load(first_chunks + segment) - settled // CHUNK

        # One run of chunks ends where S is stored, and a second takes the rest. A store inside the loop would need
        # shared memory beside the pipeline's.
        low = settled // CHUNK
        while low * CHUNK < end:
            high = tl.where(low * CHUNK < keep, keep // CHUNK, tl.cdiv(end, CHUNK))
            for chunk in tl.range(low, high, num_stages=STAGES):
                first, index = chunk * CHUNK, 2 * ((chunk_zero + chunk) * HEADS + head)
                query, step = _find_steps(
                    paths,
                    queries,
                    steps,
                    step_ring,
                    ring_size,
                    spares,
                    state,
                    first,
                    start,
                    row_zero,
                    DEPTH,
                    QUERIES,
                    WIDTH,
                )
                exists, is_new = first + i < end, (first + i >= start) & (first + i < end)
                q = tl.load(query + keys, is_new & has_key, 0.0)
                k = tl.load(step + keys, exists & has_key, 0.0)
                v = tl.load(step + values, exists & has_value, 0.0)
                pair, decay = matrices + index * CHUNK * CHUNK + (i * CHUNK + j), decays + index * CHUNK
                solution, scores = tl.load(pair), tl.load(pair + CHUNK * CHUNK)
                if FLOOR != 0:
                    channel = head * DECAYS + d
                    a = step + QUERIES + HEADS * (VALUE_DIM + 1) + channel
                    logs = _channel_decays(a, step_biases + channel, tl.load(rates + head), exists, has_key, FLOOR)
                    last, shrunk = tl.sum(tl.where(i == CHUNK - 1, logs, 0.0), 0)[None, :], tl.exp(logs)
                    since_start, to_end, whole, written = 1.0, 1.0, tl.exp(last), (k * tl.exp(last - logs)).to(DTYPE)
                    q, k = (q * shrunk).to(DTYPE), (k * shrunk).to(DTYPE)
                else:
                    since_start, to_end = tl.load(decay + j), tl.load(decay + CHUNK + j)
                    whole, written = tl.load(decay + CHUNK - 1), k

                rounded = s.to(DTYPE)
                errors = tl.trans(v).to(tl.float32) - since_start * tl.dot(rounded, tl.trans(k), input_precision="ieee")
                # What is not finite is left out of the products, where it would spoil earlier positions. It makes the
                # outputs NaN from its own position on.
                is_sound = _fits(errors, DTYPE)
                u = tl.dot(tl.where(is_sound, errors, 0.0).to(DTYPE), tl.trans(solution), input_precision="ieee")
                is_sound &= _fits(u, DTYPE)
                outputs = since_start * tl.dot(rounded, tl.trans(q), input_precision="ieee")
                outputs = tl.dot(
                    tl.where(is_sound, u, 0.0).to(DTYPE), tl.trans(scores), outputs, input_precision="ieee"
                )
                outputs = tl.where(j < tl.min(tl.where(is_sound, CHUNK, j), 1)[:, None], outputs, float("nan"))
                places = y + ((row_zero + first).to(tl.int64) * HEADS + head) * VALUE_DIM
                tl.store(places + (i * HEADS * VALUE_DIM + own[None, :]), tl.trans(outputs), is_new & has_value)

                u = tl.where(is_sound, u * to_end, float("nan")).to(DTYPE)
                s = tl.dot(u, written, s * whole, input_precision="ieee")
            if high * CHUNK == keep:
                tl.store(stored, s, inside)
            low = high
