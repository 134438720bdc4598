"""The kernels that sampling needs. `speculation/sampling.py` explains the sampling rule and makes the noise keys."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# A token's noise is hashed from key + token * STRIDE by SplitMix64's two rounds of (shift, factor).
STRIDE, MIXER = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class SamplingRow(NamedTuple):
    """How to sample from one row of logits."""

    temperature: float = 0.0  # 0 means greedy, with no noise
    top_k: int = 0  # 0 turns top-k off
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0  # the seed of the row's noise, a signed 64-bit integer


class SamplerKernels(ABC):
    """Logits and scores are [rows, vocabulary]. No method waits for the device."""

    @abstractmethod
    def penalise(self, logits: Tensor, edits: NDArray[np.float64]) -> Tensor:
        """Returns a penalised copy of the logits, in float32 or wider.

        `edits` is [4, logits to change], and gives each one's row, token, divisor and subtrahend. A positive logit is
        divided by the divisor and a negative one is multiplied by it, as in transformers' repetition penalty. The
        subtrahend is then subtracted.
        """

    @abstractmethod
    def filtered(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        """Returns unnormalised log-probabilities after temperature, top-k, top-p and min-p, applied in that order."""

    @abstractmethod
    def perturbed(self, scores: Tensor, rows: Sequence[SamplingRow], tokens: Tensor) -> Tensor:
        """Adds Gumbel noise to the rows that are not greedy. `tokens` gives the token id of each column."""

    @abstractmethod
    def choose(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        """Returns each row's token, [rows]: the argmax of its filtered and perturbed logits."""

    @abstractmethod
    def likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns each row's top `count` tokens, best first, and its logsumexp: [rows, count] and [rows, 1]."""
