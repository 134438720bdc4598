"""The sampler's kernels. They work in float32, and give the PyTorch sampler's tokens except at near-ties.

`settings` is the table of a `Settings`. `selection.py` defines top, scale, mass and shortlist.
"""

import triton
import triton.language as tl

from spd.stages.backends import sampler
from spd.stages.backends.triton.common import INFINITY, Block, Pointer, Scalar, await_inputs
from spd.stages.backends.triton.selection import (
    finite_above,
    lane_maxima,
    lower_bound,
    make_shortlist,
    read,
    threshold,
    weigh_above,
    whole_mass,
)

STRIDE = tl.constexpr(sampler.STRIDE)
(FIRST_SHIFT, FIRST_FACTOR), (SECOND_SHIFT, SECOND_FACTOR) = (map(tl.constexpr, step) for step in sampler.MIXER)
LINE = tl.constexpr(len(sampler.SamplingRow._fields))
TEMPERATURE, TOP_K, TOP_P, MIN_P, KEY = map(tl.constexpr, range(5))


@triton.jit
def _real(setting: Pointer) -> Scalar:
    return tl.load(setting).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _temperature(line: Pointer) -> Scalar:
    return tl.load(line + TEMPERATURE).to(tl.float64, bitcast=True)


@triton.jit
def _noise(line: Pointer, tokens: Block) -> Block:
    """Returns the Gumbel noise -log(-log u), with the same u as the PyTorch sampler, or 0 for a greedy row."""
    x = tl.load(line + KEY).to(tl.uint64, bitcast=True) + tokens.to(tl.uint64) * STRIDE
    x = (x ^ (x >> FIRST_SHIFT)) * FIRST_FACTOR
    x = (x ^ (x >> SECOND_SHIFT)) * SECOND_FACTOR
    # u is 1/2 + x / 2^64, with x signed. Winning tokens have u near 1, where float32 is too coarse, so the code works
    # with `gap`, the distance from u to the nearer of 0 and 1.
    steps = x.to(tl.int64, bitcast=True) >> 12
    gap = ((2**51 - 1 - tl.where(steps < 0, -1 - steps, steps)).to(tl.float32) + 0.5) * 2.0**-52
    series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4 + gap * (1 / 5 + gap / 6)))))
    exponential = tl.where((steps >= 0) & (gap < 1 / 16), series, -tl.log(tl.where(steps < 0, gap, 1 - gap)))
    return tl.where(_temperature(line) > 0, -tl.log(exponential), 0.0)


@triton.jit
def _apply_cuts(
    row: Pointer, shortlist: Pointer, size: Scalar, line: Pointer, LANES: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar, Scalar, Scalar]:
    """Prepares top-k, top-p and min-p for one row. Returns (top, scale, shortlist length, floor, nucleus mass).

    Top-k and min-p keep exactly the logits at or above the floor. Top-p is left to the caller: it keeps a logit if the
    larger logits together have less than the nucleus mass. That mass is inf without top-p.
    """
    top_k, top_p = tl.load(line + TOP_K), _real(line + TOP_P)
    top_k = tl.where(top_k > 0, top_k, size).to(tl.float32)
    temperature = tl.where(_temperature(line) > 0, _temperature(line), 1.0)
    scale = (1 / tl.minimum(tl.maximum(temperature, 1e-30), 1e30)).to(tl.float32)  # clamped to fit float32
    maxima, top = lane_maxima(row, size, LANES)
    floor = top + tl.log(_real(line + MIN_P)) / scale
    bound, nucleus = floor, tl.full((), INFINITY, tl.float32)
    if top_k < size:
        bound = lower_bound(maxima, tl.full((LANES,), 1.0, tl.float32), top_k, top)
    elif top_p < 1:
        nucleus = top_p * whole_mass(row, size, top, scale, LANES)
        bound = tl.maximum(floor, lower_bound(maxima, tl.exp((maxima - top) * scale), nucleus, top))
    length = make_shortlist(row, shortlist, size, bound, LANES)
    if top_k < size:
        bound = threshold(row, shortlist, size, length, top_k, top, scale, False, LANES)
        if top_p < 1:  # Top-p applies to the mass of exactly k logits, however many tie for the last place.
            count, mass, _, _ = weigh_above(row, shortlist, size, length, bound, top, scale, LANES)
            nucleus = top_p * (mass + (top_k - count) * tl.exp((bound - top) * scale))
    return top, scale, length, tl.maximum(floor, bound), nucleus


@triton.jit(do_not_specialize=["size"])
def choose(
    logits: Pointer,
    settings: Pointer,
    shortlists: Pointer,
    chosen: Pointer,
    size: Scalar,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Samples one token per row, as the argmax of the filtered logits plus Gumbel noise.

    Top-p works by rejection: if the winner is outside the nucleus, it is dropped together with all smaller logits, and
    the argmax is taken again.
    """
    await_inputs(EARLY)
    index = tl.program_id(0).to(tl.int64)
    row, shortlist, line = logits + index * size, shortlists + index * LANES, settings + index * LINE
    top, scale, length, floor, nucleus = _apply_cuts(row, shortlist, size, line, LANES)
    winner, undecided = 0, True
    while undecided:
        best, winners = tl.full((LANES,), -INFINITY, tl.float32), tl.zeros((LANES,), tl.int32)
        for start in range(0, length, LANES):
            values, tokens = read(row, shortlist, size, length, start, LANES)
            scores = tl.where(values >= floor, (values - top) * scale + _noise(line, tokens), -INFINITY)
            winners, best = tl.where(scores > best, tokens, winners), tl.maximum(best, scores)
        winner = tl.min(tl.where(best == tl.max(best, 0), winners, size), 0)
        undecided = False
        if nucleus < INFINITY:
            value = finite_above(tl.load(row + winner))
            count, mass, floor, _ = weigh_above(row, shortlist, size, length, value, top, scale, LANES)
            undecided = (count > 0) & (mass >= nucleus)
    tl.store(chosen + index, winner)


@triton.jit(do_not_specialize=["size"])
def filter_scores(
    logits: Pointer,
    settings: Pointer,
    shortlists: Pointer,
    scores: Pointer,
    size: Scalar,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    index = tl.program_id(0).to(tl.int64)
    row, shortlist = logits + index * size, shortlists + index * LANES
    top, scale, length, floor, nucleus = _apply_cuts(row, shortlist, size, settings + index * LINE, LANES)
    if nucleus < INFINITY:
        floor = tl.maximum(
            floor, tl.minimum(threshold(row, shortlist, size, length, nucleus, top, scale, True, LANES), top)
        )
    for start in range(0, size, LANES):
        values, tokens = read(row, shortlist, size, size, start, LANES)
        tl.store(
            scores + index * size + tokens, tl.where(values >= floor, (values - top) * scale, -INFINITY), tokens < size
        )


@triton.jit(do_not_specialize=["size"])
def perturb(
    scores: Pointer,
    settings: Pointer,
    token_ids: Pointer,
    results: Pointer,
    size: Scalar,
    ELEMENTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    index, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    places, inside = index * size + columns, columns < size
    noise = _noise(settings + index * LINE, tl.load(token_ids + columns, inside, 0))
    tl.store(results + places, tl.load(scores + places, inside, 0.0) + noise, inside)


@triton.jit(do_not_specialize=["size", "count"])
def likeliest(
    logits: Pointer,
    shortlists: Pointer,
    best_tokens: Pointer,
    logsumexps: Pointer,
    size: Scalar,
    count: Scalar,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes each row's logsumexp and top `count` tokens. Each pass finds the next one; ties go to the lower id."""
    await_inputs(EARLY)
    index = tl.program_id(0).to(tl.int64)
    row, shortlist = logits + index * size, shortlists + index * LANES
    maxima, top = lane_maxima(row, size, LANES)
    tl.store(logsumexps + index, top + tl.log(whole_mass(row, size, top, 1.0, LANES)))
    if count > 0:
        bound = lower_bound(maxima, tl.full((LANES,), 1.0, tl.float32), count.to(tl.float32), top)
        length = make_shortlist(row, shortlist, size, bound, LANES)
        value, token = tl.full((), INFINITY, tl.float32), -1
        for rank in range(count):
            best, winners = tl.full((LANES,), -INFINITY, tl.float32), tl.full((LANES,), size, tl.int32)
            for start in range(0, length, LANES):
                values, tokens = read(row, shortlist, size, length, start, LANES)
                comes_later = (values < value) | ((values == value) & (tokens > token))
                better = comes_later & ((values > best) | (winners == size))
                best, winners = tl.where(better, values, best), tl.where(better, tokens, winners)
            value = tl.max(best, 0)
            token = tl.min(tl.where(best == value, winners, size), 0)
            tl.store(best_tokens + index * count + rank, token)


@triton.jit(do_not_specialize=["size"])
def penalise(logits: Pointer, edits: Pointer, size: Scalar, ELEMENTS: tl.constexpr, EARLY: tl.constexpr) -> None:
    """Applies the penalties in place. `SamplerKernels.penalise` describes `edits`."""
    await_inputs(EARLY)
    numbers = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    edit, inside = edits + 4 * (1 + numbers), numbers < tl.load(edits).to(tl.int32)
    places = logits + tl.load(edit, inside, 0.0).to(tl.int64) * size + tl.load(edit + 1, inside, 0.0).to(tl.int64)
    divisor, subtrahend = tl.load(edit + 2, inside, 1.0), tl.load(edit + 3, inside, 0.0)
    seen = tl.load(places, inside, 0.0).to(tl.float64)
    tl.store(places, tl.where(seen > 0, seen / divisor, seen * divisor) - subtrahend, inside)
