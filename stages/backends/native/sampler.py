"""Sampling through the native kernels, for float32 logits on a CPU. Other logits go to PyTorch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends import native
from spd.stages.backends.sampler import SamplingRow, Settings
from spd.stages.backends.torch.sampler import TorchSampler


def _suits(logits: Tensor) -> bool:
    return logits.is_cpu and logits.dtype == torch.float32 and not native.MISSING


def _row_addresses(logits: Tensor) -> range:
    """Returns the address of each row. The logits must be contiguous float32, and the caller must keep them alive."""
    return range(logits.data_ptr(), logits.data_ptr() + logits.nbytes, 4 * logits.shape[1])


def _choose(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    logits, size = logits.contiguous(), logits.shape[1]
    tokens = [
        native.kernels.choose(address, size, temperature, min(top_k or size, size), top_p, min_p, key)
        for address, (temperature, top_k, top_p, min_p, key, _, _) in zip(_row_addresses(logits), rows, strict=True)
    ]
    return torch.from_numpy(np.array(tokens, np.int64))


class NativeSampler(TorchSampler):
    def choose(self, logits: Tensor, settings: Settings) -> Tensor:
        return _choose(logits, settings.rows) if settings.rows and _suits(logits) else super().choose(logits, settings)

    def greedy(self, logits: Tensor) -> Tensor:
        return _choose(logits, [SamplingRow()] * len(logits)) if _suits(logits) else super().greedy(logits)

    def likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if not _suits(logits):
            return super().likeliest(logits, count)
        logits = logits.contiguous()
        rows = [native.kernels.likeliest(row, logits.shape[1], count) for row in _row_addresses(logits)]
        return torch.tensor([row[0] for row in rows], dtype=torch.int64), torch.tensor([row[1:] for row in rows])
