"""Weights that come from nowhere, for timing a model's shape without downloading it."""

from collections.abc import Iterator
from zlib import crc32

import torch
from torch import Tensor

from spd.stages.loading.weights import Weights


class RandomWeights(Weights):
    """Any tensor that is asked for, drawn on the device. Its name is its seed, so every rank draws the same."""

    prefix = "model."

    def __init__(self, device: torch.device) -> None:
        super().__init__("random weights", ())
        self._generator = torch.Generator(device)

    def pieces(self, name: str, *shape: int) -> Iterator[Tensor]:
        generator = self._generator.manual_seed(crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.bfloat16)
        if len(shape) == 1:  # a norm's gains, most often
            yield noise.mul_(0.1).add_(1)
        else:  # activations keep about the same size from layer to layer
            yield noise if "embed" in name else noise.mul_(shape[-1] ** -0.5)
