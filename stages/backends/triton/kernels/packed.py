"""Reads tiles of a packed matrix inside a kernel. panels.py describes the layout, and the way from bits to weights."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spd.stages.backends.triton.kernels.common import Block, Pointer, Scalar
from spd.stages.backends.triton.kernels.panels import Panels, moves

BOTH = tl.constexpr(0x10001)  # Times this, a 16-bit mask is in both halves of a word.


class Form(NamedTuple):
    """What a kernel is compiled for, of a `Packing`."""

    bits: int
    is_float: bool
    group: int
    has_zeros: bool


def weight_arguments(weight: Tensor | Panels) -> tuple[tuple[Tensor | None, ...], Form | None]:
    """Returns a kernel's (weight, scales, factors), and its FORM."""
    if isinstance(weight, Tensor):
        return (weight, None, None), None
    code, group, _, has_zeros, _ = weight.packing
    return (weight.codes, weight.scales, weight.factors), Form(code.bits, code.is_float, group, has_zeros)


@triton.jit
def panel_chunks(inputs: Scalar, FORM: tl.constexpr) -> Scalar:
    return tl.cdiv(inputs, 256 // FORM.bits)


@triton.jit
def _fma(a: Block, b: Block, c: Block) -> Block:
    """Returns a x b + c in 16-bit floats, two at a time, whichever two. It rounds once, and keeps subnormals."""
    PTX: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if a.dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2)


@triton.jit
def opaque(weights: Block) -> Block:
    """Returns 16-bit weights as they are. Each is a sum of one term, which costs nothing but hides where it came from.

    When the compiler sees codes being unpacked, it deals the inputs out to the tensor cores in another order, and not
    in the same one for every tile.
    """
    bits = tl.reshape(weights.to(tl.int16, bitcast=True), weights.shape + (1,))
    return tl.sum(bits, len(weights.shape), dtype=tl.int16).to(weights.dtype, bitcast=True)


@triton.jit
def _moved(words: Block, SHIFT: tl.constexpr, MASK: tl.constexpr) -> Block:
    return (words << SHIFT if SHIFT > 0 else words >> -SHIFT) & MASK * BOTH


@triton.jit
def _pair(words: Block, INDEX: tl.constexpr, FORM: tl.constexpr, HALF: tl.constexpr) -> Block:
    """Returns pair number INDEX of each word, as the bits of two floats of type HALF."""
    MOVES: tl.constexpr = moves(FORM.bits, FORM.is_float, HALF.is_bf16(), INDEX)
    return _moved(words, MOVES[0], MOVES[1]) | _moved(words, MOVES[2], MOVES[3])


@triton.jit
def _halves(words: Block, HALF: tl.constexpr) -> Block:
    """[...] -> [..., 2], the low half first"""
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def _chunks(
    codes: Pointer,
    panels: Block,
    firsts: Block,
    start: Scalar,
    inputs: Scalar,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    FORM: tl.constexpr,
) -> Block:
    """Loads [chunks, panels, 128]. As a list of chunks in this order, each warp gets the panels that it multiplies."""
    INPUTS: tl.constexpr = 256 // FORM.bits
    COUNT: tl.constexpr = STEP // INPUTS * panels.shape[0]
    in_panel = tl.arange(0, STEP // INPUTS)[:, None] + (firsts // INPUTS)[None, :]
    numbers = tl.reshape(panels[None, :] * panel_chunks(inputs, FORM) + in_panel, (COUNT,))
    places = codes + numbers[:, None] * 128 + tl.arange(0, 128) + start.to(tl.uint32) // INPUTS * 128
    exists = tl.reshape(in_panel, (COUNT,))[:, None] * INPUTS < inputs - start
    return tl.reshape(tl.load(places) if EVEN else tl.load(places, exists, 0), (STEP // INPUTS, panels.shape[0], 128))


@triton.jit
def _values(words: Block, FORM: tl.constexpr, HALF: tl.constexpr) -> Block:
    """[chunks, panels, 128] -> [panels, h, g, chunks, word, pair, t, half], which is by row and then by input"""
    words = tl.reshape(words.to(tl.uint32, bitcast=True), (words.shape[0], words.shape[1], 8, 4, 2, 2))
    pairs = tl.join(_pair(words, 0, FORM, HALF), _pair(words, 8 // FORM.bits, FORM, HALF))
    if FORM.bits == 4:
        pairs = tl.join(pairs, tl.join(_pair(words, 1, FORM, HALF), _pair(words, 3, FORM, HALF)))
        pairs = tl.reshape(pairs, (words.shape[0], words.shape[1], 8, 4, 2, 2, 4))
    return tl.permute(_halves(pairs, HALF), (1, 4, 2, 0, 5, 6, 3, 7))


@triton.jit
def _scales(scales: Pointer, groups: Block, exists: Block, EVEN: tl.constexpr, FORM: tl.constexpr) -> Block:
    """Loads the scales of `groups`, [panels, groups], as [panels, groups, g, h]. With zeros, a last axis has both."""
    DTYPE: tl.constexpr = scales.dtype.element_ty
    WORDS: tl.constexpr = (1 + FORM.has_zeros) * DTYPE.primitive_bitwidth // 2  # Only whole words are copied ahead.
    places = scales.to(tl.pointer_type(tl.uint32)) + groups[:, :, None] * WORDS + tl.arange(0, WORDS)
    words = tl.load(places) if EVEN else tl.load(places, exists[:, :, None], 0)
    numbers = words.to(DTYPE, bitcast=True) if DTYPE.is_fp32() else _halves(words, DTYPE)
    if FORM.has_zeros:
        numbers = tl.permute(tl.reshape(numbers, (groups.shape[0], groups.shape[1], 8, 2, 2)), (0, 1, 2, 4, 3))
    else:
        numbers = tl.reshape(numbers, (groups.shape[0], groups.shape[1], 8, 2))
    return numbers


@triton.jit
def _by_row(numbers: Block) -> Block:
    """[panels, groups, g, h] -> [panels, h, g, groups, 1]"""
    return tl.expand_dims(tl.permute(numbers, (0, 3, 2, 1)), 4)


@triton.jit
def unpack(
    codes: Pointer,
    scales: Pointer,
    panels: Block,
    firsts: Block,
    start: Scalar,
    inputs: Scalar,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    FORM: tl.constexpr,
) -> Block:
    """Returns STEP inputs of each panel from its `firsts + start` on, [16 x panels, STEP], without the rows' factors.

    The weights have the scales' dtype, and those past the end of a row are finite.
    """
    DTYPE: tl.constexpr = scales.dtype.element_ty
    HALF: tl.constexpr = tl.float16 if tl.float32 == DTYPE else DTYPE
    GROUPS: tl.constexpr = max(1, STEP // FORM.group)
    words = _chunks(codes, panels, firsts, start, inputs, STEP, EVEN, FORM)
    values = tl.reshape(_values(words, FORM, HALF), (panels.shape[0], 2, 8, GROUPS, STEP // GROUPS))

    in_row = ((firsts + start).to(tl.uint32) // FORM.group)[:, None] + tl.arange(0, GROUPS)[None, :]
    groups, exists = panels[:, None] * tl.cdiv(inputs, FORM.group) + in_row, in_row < tl.cdiv(inputs, FORM.group)
    scale = _scales(scales, groups, exists, EVEN, FORM)
    if FORM.has_zeros:
        scale, minus_zeros = tl.split(scale)
        values = _fma(values, tl.full((), 1, HALF), _by_row(minus_zeros.to(HALF)))
    # Without zeros, an integer's zero is the middle of its range. That is a power of two, so its product is exact.
    CENTRED: tl.constexpr = not FORM.has_zeros and not FORM.is_float
    nothing = tl.full((), 0x8000, tl.uint16).to(HALF, bitcast=True)
    minus_middle = tl.full((), 0x8080 if CENTRED else 0x8000, tl.uint16).to(HALF, bitcast=True)
    if tl.float32 == DTYPE:
        weights = (values.to(tl.float32) + minus_middle.to(tl.float32)) * _by_row(scale)
    else:
        shift = _by_row(_fma(scale, minus_middle, nothing)) if CENTRED else nothing
        weights = opaque(_fma(values, _by_row(scale), shift))
    return tl.reshape(weights, (panels.shape[0] * 16, STEP))
