"""What the kernels share: the names of their argument types, the packet's layout, and early launch."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from spd.stages import packet

# Inside a kernel all three are tensors. The names only tell the reader what to expect.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

HEADER, COLUMNS = tl.constexpr(packet.HEADER), tl.constexpr(packet.COLUMNS)
# The indices of the header words that stages/packet.py lists. Word 0 is the number of rows.
MOVES_AT, TABLES_AT, TAILS_AT, EDITS_AT, KEPT_AT = map(tl.constexpr, range(2, packet.HEADER))
POSITION, SLOT, HORIZON = tl.constexpr(packet.POSITION), tl.constexpr(packet.SLOT), tl.constexpr(packet.HORIZON)
TABLE_START, TAIL_START = tl.constexpr(packet.TABLE_START), tl.constexpr(packet.TAIL_START)
TAIL_LENGTH = tl.constexpr(packet.TAIL_LENGTH)

INFINITY = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3e38)  # about float32's largest finite value


@triton.jit
def column(data: Pointer, rows: Block, valid: Block, COLUMN: tl.constexpr) -> Block:
    """Loads one column of the packet's rows. Rows that are not `valid` give 0."""
    return tl.load(data + HEADER + rows * COLUMNS + COLUMN, valid, 0)


@triton.jit
def entry_of(slots: Block, spares: Scalar, STRIDE: tl.constexpr) -> Block:
    """See stages/backends/records.py."""
    return slots if STRIDE == 1 else tl.where(slots < spares, slots, spares + (slots - spares) // STRIDE)


@triton.jit
def softplus(x: Block) -> Block:
    """Computes log(1 + e^x) by the series of atanh. A plain log would round a small result to zero."""
    small = tl.exp(-tl.abs(x))
    z = small / (2 + small)  # at most 1/3
    series = tl.zeros_like(z)
    for power in tl.static_range(13, 0, -2):
        series = tl.fma(series, z * z, 2 / power)
    return tl.maximum(x, 0.0) + z * series


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Waits for the previous kernel's results. Every program calls this before it touches anything but weights.

    With programmatic dependent launch (EARLY, or "early launch"), a kernel starts while the previous one still runs,
    which hides the gap between launches. Without it, this does nothing.
    """
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
