"""Linear maps in PyTorch."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from spd.stages.backends.interface import Linear, Norm


def silu_gate(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate) * up


def fill(weight: Tensor, pieces: Iterable[Tensor]) -> Tensor:
    """Copies the pieces into consecutive rows of `weight`, and returns it."""
    start = 0
    for piece in pieces:
        weight[start : start + len(piece)] = piece
        start += len(piece)
    return weight


@dataclass
class TorchLinear(Linear):
    weight: Tensor
    norm: Norm | None
    bias: Tensor | None
    gated: bool

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = F.linear(self.norm(x) if self.norm else x, self.weight, self.bias)
        y = silu_gate(y) if self.gated else y
        return y if residual is None else y.add_(residual)

    def rows(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight)
