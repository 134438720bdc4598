"""Linear maps with a fused bias, gate and residual. The routed experts reuse the tile functions here."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from spd.stages.backends.torch.linear import TorchLinear
from spd.stages.backends.triton.card import Card, aligned
from spd.stages.backends.triton.common import Block, Pointer, Scalar, await_inputs
from spd.stages.backends.triton.packed import unpack, weight_arguments
from spd.stages.backends.triton.tiles import Tiling, tile_for
from spd.stages.spec import CLAMP_LIMIT, CLAMP_SLOPE, Gate

GELU, CLAMPED = tl.constexpr(int(Gate.GELU)), tl.constexpr(int(Gate.CLAMPED))
LIMIT, SLOPE = tl.constexpr(CLAMP_LIMIT), tl.constexpr(CLAMP_SLOPE)


@triton.jit
def weight_rows(width: Scalar, OUTPUTS: tl.constexpr, GATE: tl.constexpr) -> Block:
    """Returns the rows of W in this program's tile. Gate and up rows alternate, and rows past the end wrap round."""
    lanes = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = (lanes // 2) % width + lanes % 2 * width if GATE else lanes % width
    return rows.to(tl.int64)


@triton.jit
def product(
    weight: Pointer,
    scales: Pointer,
    zeros: Pointer,
    row_length: Scalar,
    groups: Scalar,
    outputs: Block,
    x: Block,
    valid: Block,
    inputs: Scalar,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
) -> Block:
    """Multiplies W's rows `outputs` by rows of x, given as pointers, into a float32 tile of [W's rows, x's rows].

    W is the left operand because tensor cores work best when that side is tall, and x may have few rows. A packed W is
    unpacked into x's dtype a step at a time, so it is summed just as a plain one.
    """
    steps, starts = tl.arange(0, STEP), weight + outputs * row_length
    left, right = starts[:, None] + steps[None, :], x[None, :] + steps[:, None]
    total = tl.zeros((outputs.shape[0], x.shape[0]), tl.float32)
    for start in range(0, inputs, STEP):
        inside = steps < inputs - start
        if CODE:
            a = unpack(starts, scales, zeros, outputs * groups, start, inputs, STEP, EVEN, CODE, GROUP)
        else:
            a = tl.load(left) if EVEN else tl.load(left, inside[None, :], 0.0)
            left += STEP
        b = tl.load(right, valid[None, :] if EVEN else inside[:, None] & valid[None, :], 0.0)
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
        right += STEP
    return total


@triton.jit
def activate(total: Block, GATE: tl.constexpr) -> tuple[Block, Block]:
    """Transposes a [W's rows, x's rows] tile and applies any gate. Returns it with its columns' indices in y."""
    y = tl.trans(total)
    if GATE:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        if GATE == CLAMPED:  # These comparisons let a NaN through.
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            y = gate * tl.sigmoid(gate * SLOPE) * (tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1)
        elif GATE == GELU:  # 1 + tanh(u) = 2 sigmoid(2u)
            y = gate * tl.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate)) * up
        else:
            y = gate * tl.sigmoid(gate) * up
    return y, tl.program_id(1) * y.shape[1] + tl.arange(0, y.shape[1])


@triton.jit
def _prefetch(weights: Block, row_length: Scalar) -> None:
    """Prefetches the start of each row of W into the L2 cache while the previous kernel finishes."""
    lines = weights[:, None] + tl.minimum(tl.arange(0, 8) * 64, row_length - 1)[None, :]
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )


# The bias and the residual are run-time flags, so the compiled kernel that is checked at start-up is the one that runs.
@triton.jit(do_not_specialize=["count", "has_bias", "has_residual"])
def linear(
    x: Pointer,
    weight: Pointer,
    scales: Pointer,
    zeros: Pointer,
    row_length: Scalar,
    groups: Scalar,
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
    GATE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """y = residual + gate(x W^T + bias): [count, inputs] -> [count, width]"""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    outputs = weight_rows(width, OUTPUTS, GATE)
    if EARLY and ROWS <= 32:
        _prefetch(weight + outputs * row_length, row_length)
    await_inputs(EARLY)
    total = product(
        weight,
        scales,
        zeros,
        row_length,
        groups,
        outputs,
        x + rows * inputs,
        rows < count,
        inputs,
        STEP,
        EVEN,
        CODE,
        GROUP,
    )
    total += tl.load(bias + outputs, has_bias != 0, 0.0).to(tl.float32)[:, None]
    results, columns = activate(total, GATE)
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
        count, inputs = x.shape
        width = len(self.weight) // 2 if self.gate else len(self.weight)
        y = x.new_empty(count, width)
        tile = tile_for(self.tiling, count)
        # Programs that share weights are neighbours in the grid, so all but the first find them in the L2 cache.
        grid = triton.cdiv(count, tile.rows), triton.cdiv(len(self.weight), tile.outputs)
        # The kernel never reads an absent bias or residual, so y is passed as a placeholder.
        bias = y if self.bias is None else self.bias
        added = y if residual is None else aligned(residual)
        weight, packing = weight_arguments(self.weight)
        tensors = x, *weight, bias, added, y
        sizes = count, width, inputs, int(self.bias is not None), int(residual is not None)
        fixed = tile.rows, tile.outputs, tile.inputs, inputs % tile.inputs == 0, int(self.gate), *packing
        self.card.launch(linear, grid, *tensors, *sizes, *fixed, warps=tile.warps, stages=tile.stages)
        return y
