"""The packed forms of a quantised matrix. Every checkpoint format maps onto them, and every backend reads them.

W[n, k] = (value(codes[n, k]) - zeros[n, k // group]) x scales[n, k // group] x factors[n]

An integer's value is its unsigned code, and its zero is the middle of the range unless `zeros` says otherwise. A float
(e4m3 or e2m1) has no zero. Two 4-bit codes share a byte, and the earlier input has the low half.
Only NVFP4 has `factors`. They hold its tensor's own scale, by row so that maps with different ones can be fused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

FP8_LARGEST = 448.0
LEAST_GROUP = 16
INPUTS_STEP = 8  # A packed matrix has a multiple of this many inputs, so that each row is whole 32-bit words.


class Code(IntEnum):
    """The values are those of `Storage` in the native kernels."""

    INT8, INT4, FP8, FP4 = range(3, 7)

    @property
    def bits(self) -> int:
        return 8 if self in (Code.INT8, Code.FP8) else 4

    @property
    def is_float(self) -> bool:
        return self in (Code.FP8, Code.FP4)


class Packing(NamedTuple):
    code: Code
    group: int  # The inputs that share a scale: a power of two. A row's last group may be partial.
    scale_dtype: torch.dtype
    has_zeros: bool = False
    has_factors: bool = False  # never together with zeros

    def __str__(self) -> str:
        scales = str(self.scale_dtype).removeprefix("torch.") + " scales" + " and zeros" * self.has_zeros
        scales += " and factors" * self.has_factors
        return f"{self.code.name.lower()} in groups of {self.group} with {scales}"

    @property
    def bits_per_weight(self) -> float:
        return self.code.bits + 8 * (self.scale_dtype.itemsize + self.has_zeros) / self.group

    def allocate(self, zeros: Callable[..., Tensor], *shape: int) -> "Packed":
        """Returns a matrix, or a stack of them, whose parts `zeros(*shape, dtype=)` makes."""
        *rows, inputs = shape
        groups = ceil(inputs / self.group)
        return Packed(
            self,
            zeros(*rows, inputs * self.code.bits // 8, dtype=torch.uint8),
            zeros(*rows, groups, dtype=self.scale_dtype),
            zeros(*rows, groups, dtype=torch.uint8) if self.has_zeros else None,
            zeros(*rows, 1, dtype=torch.float32) if self.has_factors else None,
        )

    def of(self, codes: Tensor, scales: Tensor, last: Tensor | None = None) -> "Packed":
        """Undoes `Packed.parts`."""
        return Packed(self, codes, scales, *((None, last) if self.has_factors else (last, None)))


@dataclass
class Packed:
    """It is indexed like a tensor of [..., outputs, inputs], but never along the inputs."""

    packing: Packing
    codes: Tensor  # uint8, [..., outputs, inputs x bits / 8]
    scales: Tensor  # [..., outputs, groups]
    zeros: Tensor | None = None  # uint8, [..., outputs, groups]
    factors: Tensor | None = None  # float32, [..., outputs, 1]

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in (self.codes, self.scales, self.zeros, self.factors) if part is not None]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.packing.code.bits

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Packed":
        return self.packing.of(*(part[index] for part in self.parts))

    def __setitem__(self, index: Any, other: Any) -> None:
        for ours, theirs in zip(self.parts, other.parts, strict=True):
            ours[index] = theirs

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        """Returns the weights. It reads nothing on the host, so it can be part of a graph."""
        (code, group, *_), inputs = self.packing, self.shape[-1]
        precise = torch.promote_types(dtype, torch.float32)

        def by_input(x: Tensor) -> Tensor:
            return x.to(precise).repeat_interleave(min(group, inputs), -1)[..., :inputs]

        codes = self.codes if code.bits == 8 else split_nibbles(self.codes)
        if code == Code.FP8:
            values = codes.view(torch.float8_e4m3fn).to(precise)
        elif code == Code.FP4:  # In a float16's fields, the code stands for its value times 2^-14.
            values = ((codes.short() & 7) << 9 | (codes.short() & 8) << 12).view(torch.float16).to(precise) * 2**14
        else:
            values = codes.to(precise).sub_(2 ** (code.bits - 1) if self.zeros is None else by_input(self.zeros))
        values.mul_(by_input(self.scales))
        return (values if self.factors is None else values.mul_(self.factors)).to(dtype)


Weight = Tensor | Packed  # a matrix, or some of its rows


def split_nibbles(pairs: Tensor) -> Tensor:
    """[..., n] -> [..., 2n], in uint8"""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    """[..., 2n] -> [..., n], in uint8"""
    return codes[..., ::2] | codes[..., 1::2] << 4
