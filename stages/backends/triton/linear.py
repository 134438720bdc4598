"""Linear maps, with their bias, gate and residual. The routed experts share the tile's arithmetic."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from spd.stages.backends.torch.linear import TorchLinear
from spd.stages.backends.triton.card import Card, aligned
from spd.stages.backends.triton.common import Block, Pointer, Scalar, await_inputs
from spd.stages.backends.triton.tiles import Tiling, tile_for


@triton.jit
def weight_rows(width: Scalar, OUTPUTS: tl.constexpr, GATED: tl.constexpr) -> Block:
    """The rows of W in this program's tile. Gate and up rows alternate. Rows past the end wrap round."""
    lanes = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = (lanes // 2) % width + lanes % 2 * width if GATED else lanes % width
    return rows.to(tl.int64)


@triton.jit
def product(weights: Block, x: Block, valid: Block, inputs: Scalar, STEP: tl.constexpr, EVEN: tl.constexpr) -> Block:
    """Pointers to rows of W and of x -> [W's rows, x's rows]. W is on the left: tensor cores want that side tall."""
    steps = tl.arange(0, STEP)
    left, right = weights[:, None] + steps[None, :], x[None, :] + steps[:, None]
    total = tl.zeros((weights.shape[0], x.shape[0]), tl.float32)
    for start in range(0, inputs, STEP):
        if EVEN:
            a, b = tl.load(left), tl.load(right, valid[None, :], 0.0)
        else:
            inside = steps < inputs - start
            a, b = tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None] & valid[None, :], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += STEP
        right += STEP
    return total


@triton.jit
def activate(total: Block, GATED: tl.constexpr) -> tuple[Block, Block]:
    """[W's rows, x's rows] -> this program's results, [x's rows, columns], and the columns' indices"""
    y = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = gate * tl.sigmoid(gate) * up
    return y, tl.program_id(1) * y.shape[1] + tl.arange(0, y.shape[1])


@triton.jit
def _prefetch(weights: Block, inputs: Scalar) -> None:
    """Sends the start of each row to the L2 cache while the kernel before this one finishes."""
    lines = weights[:, None] + tl.minimum(tl.arange(0, 8) * 64, inputs - 1)[None, :]
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )


# The bias and the residual are switched at run time, so the code that start-up checks is the code that runs.
@triton.jit(do_not_specialize=["count", "has_bias", "has_residual"])
def linear(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    y: Pointer,
    count: Scalar,
    width: Scalar,
    inputs: Scalar,
    has_bias: Scalar,
    has_residual: Scalar,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    GATED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """y = residual + gate(x W^T + bias): [count, inputs] -> [count, width]"""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    outputs = weight_rows(width, OUTPUTS, GATED)
    if EARLY and ROWS <= 32:
        _prefetch(weight + outputs * inputs, inputs)
    await_inputs(EARLY)
    total = product(weight + outputs * inputs, x + rows * inputs, rows < count, inputs, STEP, EVEN)
    total += tl.load(bias + outputs, has_bias != 0, 0.0).to(tl.float32)[:, None]
    results, columns = activate(total, GATED)
    places = rows[:, None] * width + columns[None, :]
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    results += tl.load(residual + places, inside & (has_residual != 0), 0.0).to(tl.float32)
    tl.store(y + places, results, inside)


@dataclass
class TritonLinear(TorchLinear):
    card: Card
    tiling: Tiling

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = aligned(self.norm(x) if self.norm else x)
        (count, inputs), width = x.shape, len(self.weight) // (1 + self.gated)
        y, tile = x.new_empty(count, width), tile_for(self.tiling, count)
        # Programs that share weights are neighbours in the grid, so all but the first find them in the L2 cache.
        grid = triton.cdiv(count, tile.rows), triton.cdiv(len(self.weight), tile.outputs)
        # An absent tensor is never read, and y stands in for it.
        tensors = x, self.weight, y if self.bias is None else self.bias, y if residual is None else aligned(residual), y
        sizes = count, width, inputs, int(self.bias is not None), int(residual is not None)
        fixed = tile.rows, tile.outputs, tile.inputs, inputs % tile.inputs == 0, self.gated
        self.card.launch(linear, grid, *tensors, *sizes, *fixed, warps=tile.warps, stages=tile.stages)
        return y
