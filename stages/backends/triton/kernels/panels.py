"""The kernels hold a packed matrix in the order in which the tensor cores take it, so that unpacking moves nothing.

A *panel* is 16 rows of W. A *chunk* is the 512 bytes of a panel that a warp loads at once: 64 inputs at 4 bits, and 32
at 8 bits. The tensor cores want each thread to hold two neighbouring inputs, a *pair*, in the halves of one register.
Thread 4 g + t holds rows g and g + 8, and of every 8 inputs the pair at 2 t. So its 16 bytes of a chunk are 2 words for
each of the two rows, and a shift and a mask, or at most two, turn a word into a pair.

The mask leaves an integer in the low bits of a 16-bit float, and a small float in that float's own fields. Either way
the bits are a number as they stand: the code's value times a tiny power of two. The scales undo that. They are in the
activations' dtype, and each row's are moved to the top of its range by a power of two. The row's *factor* takes back
what is left of both, in float32, after the sum. So a weight is rounded once, to the bits that `Packed.unpacked` gives,
unless its scale has more bits than the activations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil, log2

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional as F

from spd.stages.weights.packed import Code, Packed, Packing, Weight, split_nibbles

PANEL = 16
CHUNK_ROW = 32  # the bytes of one row in a chunk


@dataclass
class Panels:
    """A packed matrix, or a stack of them. Row 16 p + 8 h + g lies at [p, ..., g, ..., h] of each part."""

    packing: Packing
    shape: tuple[int, ...]  # [..., outputs, inputs]
    gated: bool  # whether the rows [gate; up] are dealt out in turn, so that a tile has both
    codes: Tensor  # int32 [..., panels, chunks, 8, 4, 2, 2]
    # [..., panels, groups, 8, 1 or 2, 2]. A scale may be followed by its zero: the number that the code's bits are,
    # made negative.
    scales: Tensor
    factors: Tensor  # float32 [..., outputs], in the rows' own order

    @classmethod
    def allocate(
        cls, zeros: Callable[..., Tensor], packing: Packing, dtype: torch.dtype, gated: bool, *shape: int
    ) -> "Panels":
        """Returns a matrix whose parts `zeros(*shape, dtype=)` makes, for activations in `dtype`."""
        *stack, outputs, inputs = shape
        panels, groups = ceil(outputs / PANEL), ceil(inputs / packing.group)
        chunks = ceil(inputs * packing.code.bits / 8 / CHUNK_ROW)
        return cls(
            packing,
            shape,
            gated,
            zeros(*stack, panels, chunks, 8, 4, 2, 2, dtype=torch.int32),
            zeros(*stack, panels, groups, 8, 1 + packing.has_zeros, 2, dtype=dtype),
            zeros(*stack, outputs, dtype=torch.float32),
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | tuple[int, ...]) -> "Panels":
        """Returns one matrix of a stack."""
        return Panels(
            self.packing, self.shape[-2:], self.gated, self.codes[index], self.scales[index], self.factors[index]
        )

    def __setitem__(self, rows: slice, piece: Packed) -> None:
        device, code = self.codes.device, self.packing.code
        places = torch.arange(rows.start, rows.stop, device=device)
        if self.gated:
            places = places % (len(self) // 2) * 2 + places // (len(self) // 2)
        panel, h, g = places // PANEL, places // 8 % 2, places % 8
        half = torch.float16 if self.scales.dtype == torch.float32 else self.scales.dtype
        self.codes[panel, :, g, :, h] = _words(piece.codes.to(device), code, half)
        scales, factors = _scales_and_factors(piece.scales.to(device), code, half)
        self.factors[rows] = factors if piece.factors is None else factors * piece.factors.to(device)[:, 0]
        self.scales[panel, :, g, 0, h] = scales.to(self.scales.dtype)
        if piece.zeros is not None:
            negatives = (piece.zeros.to(device, torch.int16) << (8 - code.bits) | -0x8000).view(half)
            self.scales[panel, :, g, 1, h] = negatives.to(self.scales.dtype)


def arranged(weight: Weight, dtype: torch.dtype, gated: bool) -> Tensor | Panels:
    """Returns a matrix, or a stack of them, as the kernels hold it."""
    if isinstance(weight, Tensor):
        return weight
    zeros = partial(torch.zeros, device=weight.codes.device)
    panels = Panels.allocate(zeros, weight.packing, dtype, gated, *weight.shape)
    for index in np.ndindex(weight.shape[:-2]):
        panels[index][0 : weight.shape[-2]] = weight[index]
    return panels


@triton.constexpr_function
def moves(bits: int, is_float: bool, in_bfloat16: bool, pair: int) -> tuple[int, int, int, int]:
    """Returns two (left shift, mask). Together they take a pair's bits from a word to their places in 16-bit floats.

    An integer goes to the top of the low byte. The bits of floats are spread over the word so that few shifts do.
    """
    if not is_float:
        return 8 - bits * (pair + 1), 256 - (256 >> bits), 0, 0
    if bits == 8 and in_bfloat16:
        return [(0, 0x87F0, 0, 0), (4, 0x80F0, -4, 0x0700)][pair]
    if bits == 8:
        return [(0, 0xBF80, 0, 0), (1, 0x8000, 7, 0x3F80)][pair]
    if in_bfloat16:
        return [(0, 0x81C0, 0, 0), (3, 0x81C0, 0, 0), (1, 0x8000, 6, 0x01C0), (2, 0x8000, -3, 0x01C0)][pair]
    return [(0, 0x8E00, 0, 0), (3, 0x8E00, 0, 0), (1, 0x8000, 6, 0x0E00), (2, 0x8000, 9, 0x0E00)][pair]


def _words(codes: Tensor, code: Code, half: torch.dtype) -> Tensor:
    """[rows, bytes] -> int32 [rows, chunks, 4 threads, 2 words]"""
    codes = F.pad(codes, (0, -codes.shape[1] % CHUNK_ROW))
    codes = (codes if code.bits == 8 else split_nibbles(codes)).int()
    if code.is_float:  # The two mantissas begin at the same bit.
        lowest = (7 if half == torch.bfloat16 else 10) - (3 if code == Code.FP8 else 1)
        floats = codes >> (code.bits - 1) << 15 | codes % 2 ** (code.bits - 1) << lowest
    else:
        floats = codes << (8 - code.bits)
    # [rows, chunk, word, pair, thread, half] -> [pair, rows, chunk, thread, word, half]
    pairs = floats.unflatten(1, (-1, 2, 16 // code.bits, 4, 2)).permute(3, 0, 1, 4, 2, 5)
    halves = floats.new_zeros(pairs.shape[1:])
    for index, pair in enumerate(pairs):
        both = moves(code.bits, code.is_float, half == torch.bfloat16, index)
        for shift, mask in (both[:2], both[2:]):
            halves |= (pair & mask) >> shift if shift > 0 else (pair & mask) << -shift
    return halves[..., 0] | halves[..., 1] << 16


def _scales_and_factors(scales: Tensor, code: Code, half: torch.dtype) -> tuple[Tensor, Tensor]:
    """[rows, groups] -> [rows, groups] and [rows], in float32"""
    info = torch.finfo(half)
    # What the bits of a code's value 1 mean. A small float's least normal number becomes the least one of 16 bits.
    least = info.smallest_normal
    one = {Code.INT8: least * info.eps, Code.INT4: least * info.eps * 16, Code.FP8: least * 64, Code.FP4: least}[code]
    top = 2.0 ** (int(log2(info.max)) - 1)  # The bits of any code, times twice this, are still finite.
    scales = scales.float()
    exponents = scales.abs().amax(1).clamp(min=2.0**-100).view(torch.int32) & 0x7F800000
    powers = exponents.view(torch.float32)
    return scales / powers[:, None] * top, powers / (one * top)
