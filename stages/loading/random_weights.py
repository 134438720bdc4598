"""Random weights, for timing a model's architecture without downloading its checkpoint."""

from collections.abc import Iterator
from zlib import crc32

import torch
from torch import Tensor

from spd.stages.loading.weights import Weights


class RandomWeights(Weights):
    """Generates any requested tensor on the device. Its name seeds the generator, so all ranks get the same values."""

    prefix = "model."

    def __init__(self, device: torch.device) -> None:
        super().__init__("random weights", ())
        self._generator = torch.Generator(device)

    def pieces(self, name: str, *shape: int, expert: tuple[int, int] | None = None) -> Iterator[Tensor]:
        generator = self._generator.manual_seed(crc32(f"{name}{expert or ''}".encode()))
        noise = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.bfloat16)
        if len(shape) == 1:  # A vector is usually a norm's weight, so its values are near 1.
            yield noise.mul_(0.1).add_(1)
        else:  # Scaling by 1 / sqrt(inputs) keeps activations about the same size from layer to layer.
            yield noise if "embed" in name else noise.mul_(shape[-1] ** -0.5)

    def indices(self, name: str, limit: int, *shape: int) -> Tensor:
        generator = self._generator.manual_seed(crc32(name.encode()))
        return torch.randint(limit, shape, generator=generator, device=generator.device).float()
