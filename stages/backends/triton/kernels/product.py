"""The matrix product of one tile, which linear maps and routed experts share.

W is the left operand because tensor cores work best when that side is tall, and x may have few rows.
"""

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.common import Block, Pointer, Scalar
from spd.stages.backends.triton.kernels.packed import unpack
from spd.stages.backends.triton.kernels.tiles import SLICE_STEP
from spd.stages.spec import CLAMP_LIMIT, CLAMP_SLOPE, SILU_LIMIT, Gate

GELU, CLAMPED, LIMITED = (tl.constexpr(int(gate)) for gate in (Gate.GELU, Gate.CLAMPED, Gate.LIMITED))
LIMIT, SLOPE, BOUND = map(tl.constexpr, (CLAMP_LIMIT, CLAMP_SLOPE, SILU_LIMIT))
SLICE_UNIT = tl.constexpr(SLICE_STEP)


@triton.jit
def weight_rows(width: Scalar, OUTPUTS: tl.constexpr, GATE: tl.constexpr) -> Block:
    """Returns the rows of W in this program's tile. Gate and up rows alternate, and rows past the end wrap round."""
    lanes = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = (lanes // 2) % width + lanes % 2 * width if GATE else lanes % width
    return rows.to(tl.int64)


@triton.jit
def weight_panels(
    matrix: Scalar, width: Scalar, OUTPUTS: tl.constexpr, GATE: tl.constexpr, COPIES: tl.constexpr
) -> Block:
    """Returns the panels in this program's tile of a packed matrix of a stack, each COPIES times."""
    count = tl.cdiv(width * (2 if GATE else 1), 16)
    panels = tl.program_id(1) * (OUTPUTS // 16) + tl.arange(0, COPIES * OUTPUTS // 16) // COPIES
    return (matrix * count + tl.minimum(panels, count - 1)).to(tl.int64)


@triton.jit
def plain_product(
    weight: Block, x: Block, valid: Block, inputs: Scalar, STEP: tl.constexpr, EVEN: tl.constexpr
) -> Block:
    """Multiplies rows of W by rows of x, both given as pointers, into a float32 tile of [W's rows, x's rows]."""
    steps = tl.arange(0, STEP)
    left, right = weight[:, None] + steps[None, :], x[None, :] + steps[:, None]
    total = tl.zeros((weight.shape[0], x.shape[0]), tl.float32)
    for start in range(0, inputs, STEP):
        inside = steps < inputs - start
        a = tl.load(left) if EVEN else tl.load(left, inside[None, :], 0.0)
        b = tl.load(right, valid[None, :] if EVEN else inside[:, None] & valid[None, :], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += STEP
        right += STEP
    return total


@triton.jit
def packed_product(
    codes: Pointer,
    scales: Pointer,
    panels: Block,
    x: Block,
    valid: Block,
    inputs: Scalar,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    FORM: tl.constexpr,
    SLICES: tl.constexpr,
) -> Block:
    """The same for panels of a packed W, without their rows' factors. It sums the slices one after another."""
    steps, firsts = tl.arange(0, STEP), tl.zeros(panels.shape, tl.int32)
    length = inputs if SLICES == 1 else tl.cdiv(inputs, SLICES * SLICE_UNIT) * SLICE_UNIT
    total = tl.zeros((panels.shape[0] * 16, x.shape[0]), tl.float32)
    for index in tl.range(SLICES, flatten=SLICES > 1):
        part = tl.zeros(total.shape, tl.float32)
        for offset in range(0, length, STEP):
            start = tl.multiple_of(index * length + offset, STEP)
            a = unpack(codes, scales, panels, firsts, start, inputs, STEP, EVEN, FORM)
            inside = valid[None, :] if EVEN else (steps < inputs - start)[:, None] & valid[None, :]
            part = tl.dot(a, tl.load(x[None, :] + steps[:, None] + start, inside, 0.0), part, input_precision="ieee")
        total = part if SLICES == 1 else total + part
    return total


@triton.jit
def sliced_product(
    codes: Pointer,
    scales: Pointer,
    panels: Block,
    x: Block,
    valid: Block,
    inputs: Scalar,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    FORM: tl.constexpr,
) -> Block:
    """Gives the bits of `packed_product` for four slices, with a warp for each. `panels` names each four times."""
    COUNT: tl.constexpr = panels.shape[0] // 4
    length = tl.cdiv(inputs, 4 * SLICE_UNIT) * SLICE_UNIT
    firsts = tl.arange(0, 4 * COUNT) % 4 * length
    steps = tl.arange(0, 4)[:, None, None] * length + tl.arange(0, STEP)[None, :, None]
    parts = tl.zeros((4, COUNT * 16, x.shape[0]), tl.float32)
    for start in range(0, length, STEP):
        a = unpack(codes, scales, panels, firsts, start, inputs, STEP, EVEN, FORM)
        inside = valid[None, None, :] if EVEN else (steps < inputs - start) & valid[None, None, :]
        a = tl.permute(tl.reshape(a, (COUNT, 4, 16, STEP)), (1, 0, 2, 3))
        parts = tl.dot(
            tl.reshape(a, (4, COUNT * 16, STEP)), tl.load(x[None, None, :] + steps + start, inside, 0.0), parts
        )
    even, odd = tl.split(tl.reshape(tl.permute(parts, (1, 2, 0)), (COUNT * 16, x.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first + second + third + fourth


@triton.jit
def product(
    weight: Pointer,
    scales: Pointer,
    factors: Pointer,
    matrix: Scalar,
    outputs: Block,
    x: Pointer,
    rows: Block,
    valid: Block,
    width: Scalar,
    inputs: Scalar,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    SLICES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    GATE: tl.constexpr,
    FORM: tl.constexpr,
) -> Block:
    """Multiplies this program's rows of W, `outputs`, by `rows` of x, into a float32 tile of [W's rows, x's rows].

    W is number `matrix` of a stack, and `outputs` counts from the stack's start.
    """
    if FORM is not None:
        inputs = inputs // 8 * 8  # It is a multiple of 8, and the compiler needs to know that to load 16 bytes at once.
        panels, starts = weight_panels(matrix, width, outputs.shape[0], GATE, AT_ONCE), x + rows * inputs
        if AT_ONCE > 1:
            total = sliced_product(weight, scales, panels, starts, valid, inputs, STEP // 4, EVEN, FORM)
        else:
            total = packed_product(weight, scales, panels, starts, valid, inputs, STEP, EVEN, FORM, SLICES)
        total *= tl.load(factors + outputs)[:, None]
    else:
        total = plain_product(weight + outputs * inputs, x + rows * inputs, valid, inputs, STEP, EVEN)
    return total


@triton.jit
def activate(total: Block, GATE: tl.constexpr) -> tuple[Block, Block]:
    """Transposes a [W's rows, x's rows] tile and applies any gate. Returns it with its columns' indices in y."""
    y = tl.trans(total)
    if GATE:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        if GATE == LIMITED:  # These comparisons let a NaN through.
            gate, up = (
                tl.where(gate > BOUND, BOUND, gate),
                tl.where(up > BOUND, BOUND, tl.where(up < -BOUND, -BOUND, up)),
            )
        if GATE == CLAMPED:
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            y = gate * tl.sigmoid(gate * SLOPE) * (tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1)
        elif GATE == GELU:  # 1 + tanh(u) = 2 sigmoid(2u)
            y = gate * tl.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate)) * up
        else:
            y = gate * tl.sigmoid(gate) * up
    return y, tl.program_id(1) * y.shape[1] + tl.arange(0, y.shape[1])
