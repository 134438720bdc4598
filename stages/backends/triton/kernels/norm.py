"""RMS norm."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from spd.stages.backends.interface import Norm
from spd.stages.backends.triton.kernels.card import Card, aligned, per_program
from spd.stages.backends.triton.kernels.common import Pointer, Scalar, await_inputs


@triton.jit(do_not_specialize=["count"])
def rms_norm(
    x: Pointer,
    gain: Pointer,
    y: Pointer,
    count: Scalar,
    eps: Scalar,
    GAINS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    inside = (rows < count) & (columns < SIZE)
    values = tl.load(x + rows * SIZE + columns, inside, 0.0).to(tl.float32)
    gains = tl.load(gain + (columns if GAINS == 1 else rows % GAINS * SIZE + columns), columns < SIZE, 0.0).to(
        tl.float32
    )
    factor = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)
    tl.store(y + rows * SIZE + columns, values * factor[:, None] * gains, inside)


@dataclass
class TritonNorm(Norm):
    card: Card

    def __call__(self, x: Tensor) -> Tensor:
        size = x.shape[-1]
        x = aligned(x)
        y = torch.empty_like(x)
        count = x.numel() // size
        padded = triton.next_power_of_2(size)
        rows = per_program(padded, 2048)
        grid = (triton.cdiv(count, rows),)
        warps = 4 if padded <= 2048 else 8
        fixed = self.weight.numel() // size, size, padded, rows
        self.card.launch(rms_norm, grid, x, self.weight, y, count, self.eps, *fixed, warps=warps)
        return y
