"""The connections between residual streams. Every packet has the same tiles, so a row's sums are always the same."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from spd.stages.backends.streams import Mixing, Reading, StreamKernels
from spd.stages.backends.triton.kernels.card import Card, aligned
from spd.stages.backends.triton.kernels.common import INFINITY, Block, Pointer, Scalar, await_inputs
from spd.stages.backends.triton.kernels.packets import padded_size

# A mixing connection's matrix has few rows, so its inputs are cut into SLICES to fill the card.
ROWS, STEP, SLICES = tl.constexpr(16), tl.constexpr(64), tl.constexpr(32)
COLUMNS = tl.constexpr(512)  # what one program takes of each stream


@triton.jit(do_not_specialize=["count"])
def project_streams(
    streams: Pointer,
    matrix: Pointer,
    sums: Pointer,
    count: Scalar,
    WIDTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes `sums`, [count, SLICES, WEIGHTS + 1]: each slice's products, and the sum of its squares."""
    await_inputs(EARLY)
    LENGTH: tl.constexpr = (WIDTH + SLICES * STEP - 1) // (SLICES * STEP) * STEP
    PRECISION: tl.constexpr = "ieee" if streams.dtype.element_ty == tl.float32 else "tf32"
    rows, outputs = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    products, squares = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS, STEP), tl.float32)
    for start in range(0, LENGTH, STEP):
        inputs = tl.program_id(1) * LENGTH + start + tl.arange(0, STEP)
        x = tl.load(streams + rows * WIDTH + inputs[None, :], (rows < count) & (inputs < WIDTH)[None, :], 0.0)
        own = tl.load(matrix + outputs * WIDTH + inputs[:, None], (outputs < WEIGHTS) & (inputs < WIDTH)[:, None], 0.0)
        wide = x.to(tl.float32)
        products, squares = tl.dot(wide, own, products, input_precision=PRECISION), squares + wide * wide
    results = sums + (rows * SLICES + tl.program_id(1)) * (WEIGHTS + 1)
    tl.store(results + outputs, products, (rows < count) & (outputs < WEIGHTS))
    tl.store(results + WEIGHTS, tl.sum(squares, 1)[:, None], rows < count)


@triton.jit
def _logits(sums: Pointer, bias: Pointer, weights: Block, exists: Block, scale: Scalar) -> Block:
    """`sums` is [SLICES, 1, 1], and `weights` has two dimensions."""
    return tl.sum(tl.load(sums + weights[None, :, :], exists[None, :, :], 0.0), 0) * scale + tl.load(
        bias + weights, exists, 0.0
    )


@triton.jit
def read_mixed(
    streams: Pointer,
    sums: Pointer,
    scales: Pointer,
    bias: Pointer,
    x: Pointer,
    logits: Pointer,
    mixtures: Pointer,
    norm_eps: Scalar,
    eps: Scalar,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    HIDDEN: tl.constexpr,
    ITERATIONS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row's first program finds the weights for writing, and each of the others reads COLUMNS of the streams."""
    await_inputs(EARLY)
    WEIGHTS: tl.constexpr = COUNT * (2 + COUNT)
    row, i, j = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    slices = sums + (row * SLICES + tl.arange(0, SLICES)) * (WEIGHTS + 1)
    factor, own = tl.rsqrt(tl.sum(tl.load(slices + WEIGHTS), 0) / (COUNT * HIDDEN) + norm_eps), slices[:, None, None]
    if tl.program_id(1) == 0:
        tl.store(
            logits + row * COUNT + j, _logits(own, bias, COUNT + j, j < COUNT, factor * tl.load(scales + 1)), j < COUNT
        )
        exists = (i < COUNT) & (j < COUNT)
        mixture = _logits(own, bias, (2 + i) * COUNT + j, exists, factor * tl.load(scales + 2))
        mixture = tl.where(j < COUNT, mixture, -INFINITY)
        mixture = tl.exp(mixture - tl.max(mixture, 1)[:, None])
        mixture = tl.where(exists, mixture / tl.sum(mixture, 1)[:, None] + eps, 0.0)
        mixture = tl.where(exists, mixture / (tl.sum(mixture, 0)[None, :] + eps), 0.0)
        for _ in range(ITERATIONS - 1):
            mixture = tl.where(exists, mixture / (tl.sum(mixture, 1)[:, None] + eps), 0.0)
            mixture = tl.where(exists, mixture / (tl.sum(mixture, 0)[None, :] + eps), 0.0)
        tl.store(mixtures + (row * COUNT + i) * COUNT + j, mixture, exists)
    else:
        shares = tl.sigmoid(_logits(own, bias, i, i < COUNT, factor * tl.load(scales))) + eps
        columns = (tl.program_id(1) - 1) * COLUMNS + tl.arange(0, COLUMNS)
        values = tl.load(
            streams + (row * COUNT + i) * HIDDEN + columns[None, :], (i < COUNT) & (columns < HIDDEN)[None, :], 0.0
        )
        tl.store(x + row * HIDDEN + columns, tl.sum(values.to(tl.float32) * shares, 0), columns < HIDDEN)


@triton.jit
def read_gated(
    streams: Pointer, gates: Pointer, x: Pointer, COUNT: tl.constexpr, HIDDEN: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for stream in tl.static_range(COUNT):
        places = (row * COUNT + stream) * HIDDEN + columns
        gate = tl.sigmoid(tl.load(gates + places, columns < HIDDEN, 0.0).to(tl.float32))
        total += gate * tl.load(streams + places, columns < HIDDEN, 0.0).to(tl.float32)
    tl.store(x + row * HIDDEN + columns, total / COUNT, columns < HIDDEN)


@triton.jit
def write_streams(
    streams: Pointer,
    y: Pointer,
    logits: Pointer,
    mixtures: Pointer,
    written: Pointer,
    PITCH: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    HIDDEN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places, inside = (row * COUNT + i) * HIDDEN + columns, (i < COUNT) & (columns < HIDDEN)
    shares = 2 * tl.sigmoid(tl.load(logits + row * PITCH + i, i < COUNT, 0.0).to(tl.float32))
    total = shares * tl.load(y + row * HIDDEN + columns, columns < HIDDEN, 0.0).to(tl.float32)
    if mixtures is None:
        total += tl.load(streams + places, inside, 0.0).to(tl.float32)
    else:
        for stream in tl.static_range(COUNT):
            values = tl.load(streams + (row * COUNT + stream) * HIDDEN + columns, columns < HIDDEN, 0.0).to(tl.float32)
            total += values * tl.load(mixtures + (row * COUNT + stream) * COUNT + i, i < COUNT, 0.0)
    tl.store(written + places, total, inside)


@dataclass
class TritonStreams(StreamKernels):
    card: Card

    def read_mixed(self, streams: Tensor, mixing: Mixing) -> Reading:
        spec, streams, (rows, width) = self.spec, aligned(streams), streams.shape
        count, hidden = spec.count, width // spec.count
        sums = streams.new_empty(rows, SLICES.value, spec.weights + 1, dtype=torch.float32)
        arguments = streams, mixing.matrix, sums, rows, width, spec.weights, padded_size(spec.weights)
        self.card.launch(project_streams, (triton.cdiv(rows, ROWS.value), SLICES.value), *arguments, stages=3)
        reading = Reading(
            streams.new_empty(rows, hidden), sums.new_empty(rows, count), sums.new_empty(rows, count, count)
        )
        tensors = streams, sums, mixing.scale, mixing.bias, *reading
        fixed = count, triton.next_power_of_2(count), hidden, spec.iterations
        grid = rows, 1 + triton.cdiv(hidden, COLUMNS.value)
        self.card.launch(read_mixed, grid, *tensors, mixing.eps, spec.eps, *fixed)
        return reading

    def read_gated(self, streams: Tensor, gates: Tensor) -> Tensor:
        x = streams.new_empty(len(streams), streams.shape[1] // self.spec.count)
        grid = len(x), triton.cdiv(x.shape[1], COLUMNS.value)
        self.card.launch(read_gated, grid, aligned(streams), aligned(gates), x, self.spec.count, x.shape[1])
        return x

    def write(self, streams: Tensor, y: Tensor, reading: Reading) -> Tensor:
        written, count, (rows, hidden) = streams.new_empty(streams.shape), self.spec.count, y.shape
        tensors = aligned(streams), aligned(y), reading.logits, reading.mixture, written
        fixed = reading.logits.stride(0), count, triton.next_power_of_2(count), hidden
        self.card.launch(write_streams, (rows, triton.cdiv(hidden, COLUMNS.value)), *tensors, *fixed)
        return written
