"""What the checks share: their comparisons, their random inputs and the PyTorch reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spd.stages.backends.interface import Norm
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.triton.kernels.card import Card
from spd.stages.backends.triton.kernels.norm import TritonNorm
from spd.stages.weights.packed import Code, Packing, Weight

# The largest error allowed, relative to a row's L2 norm. The float32 value allows for TF32.
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 4e-3}
TYPICAL_VALUES = {Code.INT8: 74, Code.INT4: 4.6, Code.FP8: 0.6, Code.FP4: 2.9}  # of the random codes


class KernelFault(Exception):
    pass


def require_close(ours: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Compares row by row, so that one wrong row is not averaged away.

    Each error is relative to the row's norm, or to the mean norm if that is larger.
    """
    ours, expected = ours.float(), expected.float()
    lengths = expected.norm(dim=-1)
    error = float(((ours - expected).norm(dim=-1) / lengths.clamp(min=lengths.mean())).max())
    if not error < TOLERANCE[dtype]:
        raise KernelFault(f"it differs from PyTorch by {error:.2%}")


def require_same(ours: Tensor, expected: Tensor, where: str) -> None:
    if not torch.equal(ours, expected):
        raise KernelFault(f"a row gets other bits {where}")


def summary(error: Exception) -> str:
    """Returns the error's last line, because a compiler's message quotes the source first and names the fault last."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]


class Checks:
    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        self.card, self.dtype = card, dtype
        # The checks also allocate through this backend, so the engine's `block_limit` does not apply to them.
        self.reference = TorchBackend(card.device, dtype)
        self._generator = torch.Generator(card.device)

    def require_working_card(self, name: str, error: Exception) -> None:
        """Raises if `error` means that memory ran out or the GPU crashed. Neither is a kernel's own limit."""
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        if "out of memory" in summary(error):  # Triton's words when a kernel cannot be loaded
            raise torch.OutOfMemoryError(f"The GPU ran out of memory in the check of the Triton {name}.") from error
        try:
            self.reference.zeros(1, dtype=self.dtype).item()
        except RuntimeError:  # after a bad address, CUDA refuses all further work
            raise RuntimeError(f"The Triton {name} crashed the GPU in its check. Use kernels=torch.") from error

    def random(self, *shape: int, seed: int, scale: float = 1.0) -> Tensor:
        generator = self._generator.manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=self.dtype, device=self.card.device).mul_(scale)

    def random_weight(self, packing: Packing | None, *shape: int, seed: int) -> Weight:
        """Returns a matrix, or a stack of them, whose outputs are about as large as its inputs."""
        scale = shape[-1] ** -0.5
        if packing is None:
            return self.random(*shape, seed=seed, scale=scale)
        weight, generator = packing.allocate(self.reference.zeros, *shape), self._generator.manual_seed(seed)
        weight.codes.random_(generator=generator)
        if packing.code == Code.FP8:
            weight.codes &= 0xBF  # This leaves out the large values, and NaN.
        weight.scales.uniform_(0.5, 1.5, generator=generator).mul_(scale / TYPICAL_VALUES[packing.code])
        if weight.factors is not None:
            weight.factors.uniform_(0.5, 1.5, generator=generator)
        if weight.zeros is not None:
            middle = 2 ** (packing.code.bits - 1)
            weight.zeros.random_(middle - 2, middle + 3, generator=generator)
        return weight

    def level_weight(self, packing: Packing | None, *shape: int) -> Weight:
        """Returns a matrix, or a stack of them, in which each row repeats one random weight."""
        weight = self.random_weight(packing, *shape, seed=0)
        for part in [weight] if isinstance(weight, Tensor) else weight.parts:
            part[...] = part[..., :1].clone()
        if not isinstance(weight, Tensor) and weight.packing.code.bits == 4:
            weight.codes.bitwise_and_(15).mul_(17)
        return weight

    def cancelling(self, rows: int, inputs: int) -> Tensor:
        """Returns rows that hold numbers of many sizes and their negatives, shuffled.

        Their product with a `level_weight` is exactly 0. So all that a kernel returns is what its sums lost in float32,
        which depends on their order, and is too small to be lost again when the result is rounded.
        """
        generator, device = self._generator.manual_seed(0), self.card.device
        sizes = torch.rand(rows, inputs // 2, generator=generator, device=device).mul_(16).sub_(2).exp2_()
        x = torch.cat([sizes, -sizes, sizes.new_zeros(rows, inputs % 2)], 1).to(self.dtype)
        return x[:, torch.rand(inputs, generator=generator, device=device).argsort()]

    def norm(self, shape: Sequence[int], gain_dtype: torch.dtype) -> None:
        x = self.random(37, *shape, seed=0)
        gain = (1 + self.random(*shape, seed=1, scale=0.2)).to(gain_dtype)
        ours = TritonNorm(gain, 1e-5, self.card)
        require_close(ours(x), Norm(gain, 1e-5)(x), self.dtype)
        require_same(ours(x[-1:]), ours(x)[-1:], "alone than in a batch")
