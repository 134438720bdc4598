"""Finds the largest logits of a row without sorting. One program handles the row, so its sums have a fixed order.

The row is read in steps of LANES values. The maxima of the lanes give a lower bound that every wanted logit reaches and
few others do. The ids of the tokens that reach it go on a *shortlist*, and later passes read only those. If they do not
fit in it, the shortlist's length is set to `size`, which makes the passes read the whole row.

A logit's *mass* is exp((logit - top) * scale), where top is the row's largest logit and scale is 1 / temperature.
"""

import triton
import triton.language as tl

from spd.stages.backends.triton.common import INFINITY, LARGEST, Block, Pointer, Scalar


@triton.jit
def finite_above(logits: Block) -> Block:
    """Maps NaN to -inf and +inf to LARGEST, so that every search in this module terminates."""
    return tl.where(logits > -INFINITY, tl.minimum(logits, LARGEST), -INFINITY)


@triton.jit
def read(
    row: Pointer, shortlist: Pointer, size: Scalar, length: Scalar, start: Scalar, LANES: tl.constexpr
) -> tuple[Block, Block]:
    """Returns the logits and token ids of the step at `start`. Lanes past the end give -inf and the id `size`."""
    places = start + tl.arange(0, LANES)
    listed = tl.load(shortlist + places, (places < length) & (length < size), size)
    tokens = tl.where(length < size, listed, tl.minimum(places, size))
    return finite_above(tl.load(row + tokens, places < length, -INFINITY)), tokens


@triton.jit
def lane_maxima(row: Pointer, size: Scalar, LANES: tl.constexpr) -> tuple[Block, Scalar]:
    """Returns the largest logit in each lane, and the row's largest logit, which is clamped to be finite."""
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
    """Bisects for a value such that the lanes whose maxima reach it have a total weight of at least `needed`.

    Returns -inf if all lanes together weigh less than that.
    """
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
        tl.debug_barrier()  # Other threads of the program read the shortlist next.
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
    """Returns the count, mass and minimum of the logits above the pivot, and the maximum of the other logits."""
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
    """Returns the largest logit such that those at or above it reach `needed`, in mass if BY_MASS or else in count.

    It bisects, and snaps each end of the interval to an actual logit, so it takes about log2(length) passes.
    """
    low, high = tl.full((), -INFINITY, tl.float32), top
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((low <= middle) & (middle < high), middle, low)
        count, mass, next_up, next_down = weigh_above(row, shortlist, size, length, pivot, top, scale, LANES)
        enough = (mass if BY_MASS else count) >= needed
        low, high = tl.where(enough, next_up, low), tl.where(enough, high, next_down)
    return high
