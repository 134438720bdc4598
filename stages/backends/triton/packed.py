"""Reads tiles of a packed matrix inside a kernel. stages/packed.py describes the forms."""

from typing import Any

import triton
import triton.language as tl

from spd.stages.backends.triton.common import Block, Pointer, Scalar
from spd.stages.packed import Code, Packed, Weight

INT8, INT4, FP8, FP4 = (tl.constexpr(int(code)) for code in Code)


def weight_arguments(weight: Weight) -> tuple[tuple[Any, ...], tuple[int, int]]:
    """Returns a kernel's (weight, scales, zeros, row_length, groups), and its (CODE, GROUP), or zeros if plain."""
    if not isinstance(weight, Packed):
        return (weight, None, None, weight.shape[-1], 0), (0, 0)
    sizes = weight.codes.shape[-1], weight.scales.shape[-1]
    return (weight.codes, weight.scales, weight.zeros, *sizes), (int(weight.packing.code), weight.packing.group)


@triton.jit
def _load(pointers: Block, inside: Block, EVEN: tl.constexpr) -> Block:
    return tl.load(pointers) if EVEN else tl.load(pointers, inside[None, :], 0)


@triton.jit
def _values(codes: Block, CODE: tl.constexpr) -> Block:
    """A float's code moves into a float16's fields, where only the exponent's bias differs."""
    if CODE == FP8:
        bits = codes.to(tl.uint16)
        values = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif CODE == FP4:
        bits = codes.to(tl.uint16)
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        values = codes.to(tl.float32)
    return values


@triton.jit
def unpack(
    codes: Block,
    scales: Pointer,
    zeros: Pointer,
    first_groups: Block,
    start: Scalar,
    inputs: Scalar,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
) -> Block:
    """Returns the float32 weights of STEP inputs from `start` on, [rows of W, STEP]. Those past the end are finite.

    `codes` points to each row's first byte, and `first_groups` is the index of each row's first scale.
    """
    if CODE == INT8 or CODE == FP8:  # noqa: SIM109 - Triton has no `in`
        places = start + tl.arange(0, STEP)
        values = _values(_load(codes[:, None] + places[None, :], places < inputs, EVEN), CODE)
    else:
        places = tl.multiple_of(start // 2, STEP // 2) + tl.arange(0, STEP // 2)
        pairs = _load(codes[:, None] + places[None, :], places < inputs // 2, EVEN)
        values = tl.interleave(_values(pairs & 15, CODE), _values(pairs >> 4, CODE))

    SHARED: tl.constexpr = min(GROUP, STEP)  # how many of the tile's inputs have one scale
    firsts = start + tl.arange(0, STEP // SHARED) * SHARED
    groups = first_groups[:, None] + (firsts // GROUP)[None, :]
    values = tl.reshape(values, (codes.shape[0], STEP // SHARED, SHARED))
    if zeros is not None:
        values -= _load(zeros + groups, firsts < inputs, EVEN).to(tl.float32)[:, :, None]
    elif CODE == INT8:
        values -= 128.0
    elif CODE == INT4:
        values -= 8.0
    values *= _load(scales + groups, firsts < inputs, EVEN).to(tl.float32)[:, :, None]
    return tl.reshape(values, (codes.shape[0], STEP))
