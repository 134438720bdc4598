"""A linear map for each head, as latent attention has before and after it."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from spd.stages.backends.triton.kernels.card import Card, aligned
from spd.stages.backends.triton.kernels.common import Pointer, Scalar, await_inputs
from spd.stages.backends.triton.kernels.product import plain_product

# Every packet has this tile, so a row's sums are always the same.
ROWS, OUTPUTS, STEP = tl.constexpr(32), tl.constexpr(64), tl.constexpr(64)


@triton.jit(do_not_specialize=["count"])
def head_linear(
    x: Pointer,
    weight: Pointer,
    y: Pointer,
    count: Scalar,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """[count, HEADS, INPUTS] -> [count, HEADS, WIDTH]"""
    await_inputs(EARLY)
    rows, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    outputs, vectors = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), rows * HEADS + head
    own = weight + (head * WIDTH + outputs % WIDTH) * INPUTS
    total = plain_product(own, x + vectors * INPUTS, rows < count, INPUTS, STEP, INPUTS % STEP == 0)
    inside = (rows < count)[:, None] & (outputs < WIDTH)[None, :]
    tl.store(y + vectors[:, None] * WIDTH + outputs[None, :], tl.trans(total), inside)


@dataclass
class TritonHeadLinear:
    weight: Tensor  # [heads, outputs, inputs]
    card: Card

    def __call__(self, x: Tensor) -> Tensor:
        heads, width, inputs = self.weight.shape
        y = x.new_empty(len(x), heads, width)
        grid = triton.cdiv(len(x), ROWS.value), triton.cdiv(width, OUTPUTS.value), heads
        self.card.launch(head_linear, grid, aligned(x), self.weight, y, len(x), heads, width, inputs, stages=3)
        return y
