"""Sampling on the Triton kernels.

Logits are always converted to float32 first. A penalty on any row converts the whole batch, so with a separate 16-bit
kernel, one row's penalty could change the rounding of another row's sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from spd.stages.backends.sampler import SamplerKernels, SamplingRow
from spd.stages.backends.triton import sampling
from spd.stages.backends.triton.card import Card, aligned

LANES = 4096  # the logits read per step by a program that handles a whole row
# Without this register limit, the compiler spills registers to fit two such programs on a multiprocessor.
WHOLE_ROW = {"warps": 8, "registers": 255}
ELEMENTS = 1024  # the logits per program in the elementwise kernels


@dataclass
class TritonSampler(SamplerKernels):
    card: Card

    def penalise(self, logits: Tensor, edits: NDArray[np.float64]) -> Tensor:
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        count = edits.shape[1]
        grid = (triton.cdiv(count, ELEMENTS),)
        self.card.launch(sampling.penalise, grid, logits, self._upload(edits), logits.shape[1], count, ELEMENTS)
        return logits

    def filtered(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        return self._by_row(sampling.filter_scores, logits, rows, logits.new_empty(logits.shape, dtype=torch.float32))

    def perturbed(self, scores: Tensor, rows: Sequence[SamplingRow], tokens: Tensor) -> Tensor:
        size = scores.shape[1]
        scores = aligned(scores.float())
        results = torch.empty_like(scores)
        grid = len(rows), triton.cdiv(size, ELEMENTS)
        tensors = scores, self._settings(rows, size), aligned(tokens.long()), results
        self.card.launch(sampling.perturb, grid, *tensors, size, ELEMENTS)
        return results

    def choose(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        if not any(row.temperature for row in rows):
            return logits.argmax(1)
        return self._by_row(sampling.choose, logits, rows, logits.new_empty(len(rows), dtype=torch.int64))

    def likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rows, size = logits.shape
        logits = aligned(logits.float())
        tokens = logits.new_empty(rows, max(1, count), dtype=torch.int64)
        totals = logits.new_empty(rows, 1)
        shortlists = logits.new_empty(rows, LANES, dtype=torch.int32)
        tensors = logits, shortlists, tokens, totals
        self.card.launch(sampling.likeliest, (rows,), *tensors, size, count, LANES, **WHOLE_ROW)
        return tokens[:, :count], totals

    def _by_row(self, kernel: object, logits: Tensor, rows: Sequence[SamplingRow], results: Tensor) -> Tensor:
        size = logits.shape[1]
        shortlists = logits.new_empty(len(rows), LANES, dtype=torch.int32)
        tensors = aligned(logits.float()), self._settings(rows, size), shortlists, results
        self.card.launch(kernel, (len(rows),), *tensors, size, LANES, **WHOLE_ROW)
        return results

    def _settings(self, rows: Sequence[SamplingRow], size: int) -> Tensor:
        """Uploads the rows' settings in the layout of `sampling.py`. 1 / temperature is clamped to fit float32."""
        whole = np.array([(row.key, min(row.top_k or size, size)) for row in rows], np.int64)
        scales = [1 / min(max(row.temperature, 1e-30), 1e30) if row.temperature else -1.0 for row in rows]
        real = np.array([(scale, row.top_p, row.min_p) for scale, row in zip(scales, rows, strict=True)], np.float64)
        return self._upload(np.concatenate([whole, real.view(np.int64)], 1))

    def _upload(self, values: NDArray[np.number]) -> Tensor:
        return aligned(torch.from_numpy(values).to(self.card.device, non_blocking=True))
