"""The start-up check of the maps that each head has of its own."""

import torch

from spd.stages.backends.triton.checks.base import Checks, require_close, require_same
from spd.stages.backends.triton.kernels.head_linear import TritonHeadLinear


def check_head_linear(checks: Checks, heads: int, outputs: int, inputs: int) -> None:
    weight = checks.random(heads, outputs, inputs, seed=0, scale=inputs**-0.5)
    x, ours = checks.random(37, heads, inputs, seed=1), TritonHeadLinear(weight, checks.card)
    batch = ours(x)
    require_close(batch, torch.einsum("rhi,hoi->rho", x, weight), checks.dtype)
    require_same(ours(x[-1:]), batch[-1:], "alone than in a batch")
