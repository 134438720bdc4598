"""Sampling in PyTorch. Scores are float64, so that a near-tie does not depend on how a batch is vectorised."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spd.stages.backends.sampler import MIXER, STRIDE, SamplerKernels, SamplingRow


def to_device(values: object, dtype: torch.dtype, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def hashed_uniform(keys: Sequence[int], tokens: Tensor) -> Tensor:
    """Hashes each pair of key and token to a uniform value in (0, 1). Returns [keys, tokens]."""
    x = to_device(keys, torch.int64, tokens)[:, None] + tokens * (STRIDE - 2**64)
    for shift, factor in MIXER:
        x ^= (x >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        x *= factor - 2**64
    return (x >> 12).double().add_(2**51 + 0.5).mul_(2.0**-52)


def _descending(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # NumPy's sort is vectorised, and many times faster
        return torch.from_numpy(np.sort(scores.numpy())).flip(-1)
    return scores.sort(descending=True).values


class TorchSampler(SamplerKernels):
    def penalise(self, logits: Tensor, edits: NDArray[np.float64]) -> Tensor:
        rows, tokens, divisor, subtrahend = to_device(edits, torch.float64, logits)
        where = rows.long(), tokens.long()
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        seen = logits[where].double()
        logits[where] = (torch.where(seen > 0, seen / divisor, seen * divisor) - subtrahend).to(logits.dtype)
        return logits

    def filtered(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        size = logits.shape[1]
        settings = [(row.temperature or 1.0, min(row.top_k or size, size), row.top_p, row.min_p) for row in rows]
        temperature, top_k, top_p, min_p = to_device(settings, torch.float64, logits).T[:, :, None]
        scores = logits.double()
        scores = (scores - scores.amax(1, keepdim=True)) / temperature
        cutting = [k for (_, k, p, _) in settings if k < size or p < 1]
        if not cutting and not any(row.min_p for row in rows):
            return scores
        floor = min_p.log()
        if cutting:
            best = _descending(scores) if max(cutting) > 1024 else scores.topk(max(cutting)).values
            rank = torch.arange(best.shape[1], device=best.device)
            mass = best.exp() * (rank < top_k)
            nucleus = (mass.cumsum(1) - mass < top_p * mass.sum(1, keepdim=True)) & (rank < top_k)
            cut = best.gather(1, nucleus.sum(1, keepdim=True) - 1)
            floor = torch.where((top_k < size) | (top_p < 1), floor.maximum(cut), floor)
        return scores.masked_fill_(scores < floor, -torch.inf)

    def perturbed(self, scores: Tensor, rows: Sequence[SamplingRow], tokens: Tensor) -> Tensor:
        noise = hashed_uniform([row.key for row in rows], tokens).log_().neg_().log_()
        if not all(row.temperature for row in rows):
            noise *= to_device([row.temperature > 0 for row in rows], torch.float64, scores)[:, None]
        return scores - noise

    def choose(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        if not any(row.temperature for row in rows):
            return logits.argmax(1)
        tokens = torch.arange(logits.shape[1], device=logits.device)
        return self.perturbed(self.filtered(logits, rows), rows, tokens).argmax(1)

    def likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return wide.topk(count).indices, wide.logsumexp(1, keepdim=True)
