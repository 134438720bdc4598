"""Finds the large logits of one row without a sort. One program does it all, so its sums have one order.

The row is read as steps of LANES values. The largest value in each lane gives a bound that every wanted
logit passes and few others do. Those that pass go on a *shortlist* of token ids, and the later passes
read only that. If they do not fit it, the passes read the whole row, which a length of `size` says.

A logit's *mass* is exp((logit - top) * scale), where top is the row's largest and scale is 1 / temperature.
"""

import triton
import triton.language as tl

from spd.stages.backends.triton.common import INFINITY, LARGEST, Block, Pointer, Scalar


@triton.jit
def finite_above(logits: Block) -> Block:
    """NaN counts as -inf, and +inf as the largest number, so that every search below ends."""
    return tl.where(logits > -INFINITY, tl.minimum(logits, LARGEST), -INFINITY)


@triton.jit
def read(
    row: Pointer, shortlist: Pointer, size: Scalar, length: Scalar, start: Scalar, LANES: tl.constexpr
) -> tuple[Block, Block]:
    """One step's logits and their tokens. Past the end, they are -inf and `size`."""
    places = start + tl.arange(0, LANES)
    listed = tl.load(shortlist + places, (places < length) & (length < size), size)
    tokens = tl.where(length < size, listed, tl.minimum(places, size))
    return finite_above(tl.load(row + tokens, places < length, -INFINITY)), tokens


@triton.jit
def lane_maxima(row: Pointer, size: Scalar, LANES: tl.constexpr) -> tuple[Block, Scalar]:
    """Also returns the top, which is finite."""
    maxima = tl.full((LANES,), -INFINITY, tl.float32)
    for start in range(0, size, LANES):
        places = start + tl.arange(0, LANES)
        maxima = tl.maximum(maxima, finite_above(tl.load(row + places, places < size, -INFINITY)))
    return maxima, tl.maximum(tl.max(maxima, 0), -LARGEST)


@triton.jit
def whole_mass(row: Pointer, size: Scalar, top: Scalar, scale: Scalar, LANES: tl.constexpr) -> Scalar:
    masses = tl.zeros((LANES,), tl.float32)
    for start in range(0, size, LANES):
        places = start + tl.arange(0, LANES)
        masses += tl.exp((finite_above(tl.load(row + places, places < size, -INFINITY)) - top) * scale)
    return tl.sum(masses, 0)


@triton.jit
def lower_bound(maxima: Block, weights: Block, needed: Scalar, top: Scalar) -> Scalar:
    """A value such that the lanes' maxima from there up weigh as much as is needed; -inf if all of them do not."""
    low, high = tl.min(tl.where(maxima > -INFINITY, maxima, top), 0), top
    for _ in range(12):
        middle = 0.5 * low + 0.5 * high
        enough = tl.sum(tl.where(maxima >= middle, weights, 0.0), 0) >= needed
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return tl.where(tl.sum(tl.where(maxima >= low, weights, 0.0), 0) >= needed, low, -INFINITY)


@triton.jit
def make_shortlist(row: Pointer, shortlist: Pointer, size: Scalar, bound: Scalar, LANES: tl.constexpr) -> Scalar:
    """Lists the tokens whose logits reach the bound, and returns the length that `read` takes."""
    length = size
    if bound > -INFINITY:
        length = 0
        for start in range(0, size, LANES):
            tokens = start + tl.arange(0, LANES)
            passes = finite_above(tl.load(row + tokens, tokens < size, -INFINITY)) >= bound
            places = length + tl.cumsum(passes.to(tl.int32), 0) - 1
            tl.store(shortlist + places, tokens, passes & (places < LANES))
            length += tl.sum(passes.to(tl.int32), 0)
        tl.debug_barrier()  # other threads read the list
        length = tl.where(length <= LANES, length, size)
    return length


@triton.jit
def weigh_above(
    row: Pointer,
    shortlist: Pointer,
    size: Scalar,
    length: Scalar,
    pivot: Scalar,
    top: Scalar,
    scale: Scalar,
    LANES: tl.constexpr,
) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """The number and the mass of the logits above the pivot, the least of them, and the largest of the others."""
    count, mass = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    next_up, next_down = tl.full((LANES,), INFINITY, tl.float32), tl.full((LANES,), -INFINITY, tl.float32)
    for start in range(0, length, LANES):
        logits, _ = read(row, shortlist, size, length, start, LANES)
        above = logits > pivot
        count += above.to(tl.float32)
        mass += tl.where(above, tl.exp((logits - top) * scale), 0.0)
        next_up = tl.minimum(next_up, tl.where(above, logits, INFINITY))
        next_down = tl.maximum(next_down, tl.where(above, -INFINITY, logits))
    return tl.sum(count, 0), tl.sum(mass, 0), tl.min(next_up, 0), tl.max(next_down, 0)


@triton.jit
def threshold(
    row: Pointer,
    shortlist: Pointer,
    size: Scalar,
    length: Scalar,
    needed: Scalar,
    top: Scalar,
    scale: Scalar,
    BY_MASS: tl.constexpr,
    LANES: tl.constexpr,
) -> Scalar:
    """The largest logit such that those from it up have the needed mass, or number.

    It bisects, and moves each end to a logit that exists, so it takes about log2(length) passes.
    """
    low, high = tl.full((), -INFINITY, tl.float32), top
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((low <= middle) & (middle < high), middle, low)
        count, mass, next_up, next_down = weigh_above(row, shortlist, size, length, pivot, top, scale, LANES)
        enough = (mass if BY_MASS else count) >= needed
        low, high = tl.where(enough, next_up, low), tl.where(enough, high, next_down)
    return high
