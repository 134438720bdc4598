"""`quantization=`: packs ordinary weights as they load, by rounding each to the nearest code.

No step is a sum, so every rank, thread count and device arrives at the same codes.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from spd.stages.weights.matrix import Matrix
from spd.stages.weights.packed import FP8_LARGEST, INPUTS_STEP, Code, Packed, Packing, join_nibbles

PACKINGS = {
    "int8": Packing(Code.INT8, 128, torch.bfloat16),
    "int4": Packing(Code.INT4, 32, torch.bfloat16),
    "fp8": Packing(Code.FP8, 128, torch.bfloat16),
}
# An error in the LM head goes straight into the logits, so it always has the most exact form.
LM_HEAD_PACKING = PACKINGS["int8"]
# A CPU packs this many weights at a time. Larger temporaries leave holes in the heap, which add up to much of a model.
CPU_ELEMENTS = 1 << 17


def quantised(matrix: Matrix, packing: Packing | None, device: torch.device) -> Matrix:
    if packing is None or matrix.packing or matrix.inputs % INPUTS_STEP:
        return matrix
    rows = ceil(CPU_ELEMENTS / matrix.inputs) if device.type == "cpu" else matrix.outputs

    def pieces() -> Iterator[Packed]:
        for piece in matrix.pieces():
            for start in range(0, len(piece), rows):
                yield pack(cast(Tensor, piece)[start : start + rows].to(device), packing)

    return replace(matrix, pieces=pieces, packing=packing)


def pack(weight: Tensor, packing: Packing) -> Packed:
    inputs, half = weight.shape[1], 2 ** (packing.code.bits - 1)
    groups = F.pad(weight.float(), (0, -inputs % packing.group)).unflatten(1, (-1, packing.group))
    low, high = groups.amin(2), groups.amax(2)
    peak = torch.where(high > -low, high, low)
    # Integers reach one step further below their zero than above it. The scale's sign puts the largest weight there.
    scales = (peak * (1 / FP8_LARGEST if packing.code == Code.FP8 else -1 / half)).to(packing.scale_dtype)
    values = groups.div_(scales.float().where(scales != 0, 1)[..., None]).flatten(1)[:, :inputs]
    if packing.code == Code.FP8:
        codes = values.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = values.round_().add_(half).clamp_(0, 2 * half - 1).to(torch.uint8)
    return Packed(packing, codes if packing.code.bits == 8 else join_nibbles(codes), scales)
