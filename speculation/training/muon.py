"""Muon (Jordan et al., 2024): momentum whose singular values are evened out before each step.

torch.optim has one too, but it iterates in bfloat16, which is ten times slower on most CPUs.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# These coefficients define a Newton-Schulz step that pushes every singular value in (0, 1] towards 1.
QUINTIC = (3.4445, -4.7750, 2.0315)
ITERATIONS = 4
LEAST_FAST_SIZE = 1024


def fast_products(device: torch.device, size: int) -> torch.autocast:
    """Multiplies in bfloat16 where that is several times faster: on a GPU, and for a wide model on some CPUs."""
    is_wide = size >= LEAST_FAST_SIZE
    pays = device.type == "cuda" or (is_wide and torch.cpu.get_capabilities().get("avx512_bf16", False))
    return torch.autocast(device.type, torch.bfloat16, enabled=bool(pays))


def orthogonalised(x: Tensor) -> Tensor:
    if x.shape[0] > x.shape[1]:
        return orthogonalised(x.T).T
    x = x / (x.norm() + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=QUINTIC[1], alpha=QUINTIC[2]), x, beta=QUINTIC[0])
    return x


class Muon(torch.optim.Optimizer):
    """Optimizes only 2-D weights, which may be given as a flat list or as parameter groups."""

    def __init__(self, matrices: Iterable[Any], lr: float, weight_decay: float, momentum: float = 0.9) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                with fast_products(weight.device, min(weight.shape)):
                    update = orthogonalised(weight.grad.lerp(average, group["momentum"]))
                scale = max(1.0, weight.shape[0] / weight.shape[1]) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * scale)
