"""Sampling on the Triton kernels.

Logits are always converted to float32 first. A penalty on any row converts the whole batch, so with a separate 16-bit
kernel, one row's penalty could change the rounding of another row's sums.
"""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from spd.stages.backends.sampler import SamplerKernels, Settings
from spd.stages.backends.triton import sampling
from spd.stages.backends.triton.card import Card, aligned

LANES = 4096  # the logits read per step by a program that handles a whole row
# Without this register limit, the compiler spills registers to fit two such programs on a multiprocessor.
WHOLE_ROW = {"warps": 8, "registers": 255}
ELEMENTS = 1024  # the logits per program in the elementwise kernels


@dataclass
class TritonSampler(SamplerKernels):
    card: Card

    def penalise(self, logits: Tensor, edits: Tensor) -> Tensor:
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        grid = (triton.cdiv(len(edits) - 1, ELEMENTS),)
        self.card.launch(sampling.penalise, grid, logits, aligned(edits), logits.shape[1], ELEMENTS)
        return logits

    def filtered(self, logits: Tensor, settings: Settings) -> Tensor:
        scores = logits.new_empty(logits.shape, dtype=torch.float32)
        return self._by_row(sampling.filter_scores, logits, settings, scores)

    def perturbed(self, scores: Tensor, settings: Settings, tokens: Tensor) -> Tensor:
        rows, size = scores.shape
        scores = aligned(scores.float())
        results = torch.empty_like(scores)
        tensors = scores, aligned(settings.table), aligned(tokens.long()), results
        self.card.launch(sampling.perturb, (rows, triton.cdiv(size, ELEMENTS)), *tensors, size, ELEMENTS)
        return results

    def choose(self, logits: Tensor, settings: Settings) -> Tensor:
        return self._by_row(sampling.choose, logits, settings, logits.new_empty(len(logits), dtype=torch.int64))

    def likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rows, size = logits.shape
        logits = aligned(logits.float())
        tokens = logits.new_empty(rows, max(1, count), dtype=torch.int64)
        totals = logits.new_empty(rows, 1)
        shortlists = logits.new_empty(rows, LANES, dtype=torch.int32)
        tensors = logits, shortlists, tokens, totals
        self.card.launch(sampling.likeliest, (rows,), *tensors, size, count, LANES, **WHOLE_ROW)
        return tokens[:, :count], totals

    def _by_row(self, kernel: object, logits: Tensor, settings: Settings, results: Tensor) -> Tensor:
        rows, size = logits.shape
        shortlists = logits.new_empty(rows, LANES, dtype=torch.int32)
        tensors = aligned(logits.float()), aligned(settings.table), shortlists, results
        self.card.launch(kernel, (rows,), *tensors, size, LANES, **WHOLE_ROW)
        return results
