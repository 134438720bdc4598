"""The arithmetic of the connections between residual streams, in PyTorch. `loading/connections.py` explains them.

Streams are [rows, count x hidden].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from spd.stages.backends.precision import widened
from spd.stages.parts import StreamSpec


class Mixing(NamedTuple):
    """A mixing connection's parameters, in float32 or wider. Its logits are scale x (matrix . norm(x)) + bias."""

    matrix: Tensor  # [weights, count x hidden]
    scale: Tensor  # [3]: for reading, writing and mixing
    bias: Tensor  # [weights]
    eps: float  # of the norm, which has no gain


class Reading(NamedTuple):
    """A block's input, and how its output joins the streams."""

    x: Tensor  # [rows, hidden]
    logits: Tensor  # [rows, count], perhaps a slice. A stream gets the output times twice its sigmoid.
    mixture: Tensor | None = None  # [rows, from stream, to stream]


@dataclass
class StreamKernels:
    spec: StreamSpec

    def read_mixed(self, streams: Tensor, mixing: Mixing) -> Reading:
        count, eps, wide = self.spec.count, self.spec.eps, widened(streams)
        products = torch.rms_norm(wide, wide.shape[1:], eps=mixing.eps) @ mixing.matrix.to(wide.dtype).T
        sizes = [count, count, count * count]
        parts = zip(products.split(sizes, 1), mixing.scale, mixing.bias.split(sizes), strict=True)
        read, write, mix = (product * scale + bias for product, scale, bias in parts)
        mixture = mix.unflatten(1, (count, count)).softmax(2) + eps
        for step in range(2 * self.spec.iterations - 1):  # It makes the columns and the rows sum to 1 in turn.
            mixture = mixture / (mixture.sum(1 + step % 2, keepdim=True) + eps)
        x = (wide.unflatten(1, (count, -1)) * (read.sigmoid() + eps)[..., None]).sum(1)
        return Reading(x.to(streams.dtype), write, mixture)

    def read_gated(self, streams: Tensor, gates: Tensor) -> Tensor:
        """Returns the mean over the streams of sigmoid(gates) x streams."""
        return (widened(gates).sigmoid() * streams).unflatten(1, (self.spec.count, -1)).mean(1).to(streams.dtype)

    def write(self, streams: Tensor, y: Tensor, reading: Reading) -> Tensor:
        kept = widened(streams).unflatten(1, (self.spec.count, -1))
        kept = kept if reading.mixture is None else reading.mixture.mT @ kept
        return (kept + 2 * widened(reading.logits).sigmoid()[..., None] * y[:, None]).flatten(1).to(streams.dtype)
