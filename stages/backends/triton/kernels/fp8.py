"""Reads and writes the e4m3 codes of an FP8 cache. It works on their bits, because Ampere has no such type."""

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.common import Block, Pointer, Scalar
from spd.stages.backends.triton.kernels.packed import opaque
from spd.stages.weights.packed import FP8_LARGEST

LARGEST = tl.constexpr(FP8_LARGEST)
SHRUNK = tl.constexpr(256.0)  # In a float16's fields, a code stands for its value divided by this.


@triton.jit
def cache_scale(scales: Pointer, PLANE: tl.constexpr) -> Scalar:
    return 1.0 if scales is None else tl.load(scales + PLANE)


@triton.jit
def read_scale(entries: Pointer, scales: Pointer, PLANE: tl.constexpr) -> Scalar:
    """Returns the factor that `read_entries` leaves out."""
    return cache_scale(scales, PLANE) * SHRUNK if entries.dtype.element_ty == tl.uint8 else 1.0


@triton.jit
def read_entries(places: Block, mask: Block, DTYPE: tl.constexpr, KEEPS_NAN: tl.constexpr) -> Block:
    x = tl.load(places, mask, 0)
    if x.dtype == tl.uint8:
        codes = x.to(tl.uint16)
        bits = (codes & 0x7F) << 7 | (codes & 0x80) << 8
        if KEEPS_NAN:
            bits = tl.where((codes & 0x7F) == 0x7F, 0x7E00, bits).to(tl.uint16)
        x = bits.to(tl.float16, bitcast=True).to(DTYPE)
        if DTYPE.primitive_bitwidth == 16:
            x = opaque(x)
    return x


@triton.jit
def write_entries(places: Block, x: Block, mask: Block, scales: Pointer, PLANE: tl.constexpr) -> None:
    """x is float32."""
    if places.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.div_rn(tl.abs(x), cache_scale(scales, PLANE)), LARGEST)
        # Adding 2^20 times the number's power of two leaves three bits of its mantissa, rounded to even.
        power = tl.maximum((size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6)
        rounded = (size + power * 2.0**20) - power * 2.0**20
        codes = (rounded / SHRUNK).to(tl.float16).to(tl.uint16, bitcast=True) >> 7
        x = tl.where(x == x, codes | tl.where(x < 0, 0x80, 0), 0x7F).to(tl.uint8)
    tl.store(places, x, mask)
