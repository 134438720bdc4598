"""Sampling through the native kernels, for float32 logits on a CPU. Other logits go to PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from spd.stages.backends import native
from spd.stages.backends.sampler import Settings
from spd.stages.backends.torch.sampler import TorchSampler


def _suits(logits: Tensor) -> bool:
    return logits.is_cpu and logits.dtype == torch.float32 and not native.MISSING


def _run(kernel: Callable[..., None], logits: Tensor, settings: Settings | None, count: int, *others: Tensor) -> None:
    """`others` are the kernel's own contiguous tensors."""
    logits, table = logits.contiguous(), settings.table.contiguous() if settings else None
    call = logits.data_ptr(), 0 if table is None else table.data_ptr(), *logits.shape, count
    kernel(call, *(each.data_ptr() for each in others))


class NativeSampler(TorchSampler):
    def choose(self, logits: Tensor, settings: Settings) -> Tensor:
        if not _suits(logits):
            return super().choose(logits, settings)
        _run(native.kernels.choose, logits, settings, 1, tokens := torch.empty(len(logits), dtype=torch.int64))
        return tokens

    def greedy(self, logits: Tensor) -> Tensor:
        if not _suits(logits):
            return super().greedy(logits)
        _run(native.kernels.choose, logits, None, 1, tokens := torch.empty(len(logits), dtype=torch.int64))
        return tokens

    def likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if not _suits(logits):
            return super().likeliest(logits, count)
        best, totals = torch.empty(len(logits), count, dtype=torch.int64), logits.new_empty(len(logits), 1)
        _run(native.kernels.likeliest, logits, None, count, best, totals)
        return best, totals

    def rank(self, logits: Tensor, settings: Settings, tokens: Tensor, count: int, noisy: bool) -> Tensor:
        if not (_suits(logits) and tokens.dtype == torch.int64):
            return super().rank(logits, settings, tokens, count, noisy)
        results = torch.empty(2, len(logits), count, dtype=torch.float64)
        _run(native.kernels.rank, logits, settings, count, tokens.contiguous(), results)
        return results
