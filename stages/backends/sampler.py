"""What sampling needs from a device. `speculation/sampling.py` explains the rule, and makes the keys."""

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

    temperature: float = 0.0  # 0: greedy, with no noise
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0  # of the noise; a signed 64-bit integer


class SamplerKernels(ABC):
    """Logits and scores are [rows, vocabulary]. No method waits for the device."""

    @abstractmethod
    def penalise(self, logits: Tensor, edits: NDArray[np.float64]) -> Tensor:
        """A copy in float32 or wider. `edits` is [4, logits to change]: row, token, divisor and subtrahend.

        A positive logit is divided and a negative one multiplied, as in transformers' repetition penalty.
        """

    @abstractmethod
    def filtered(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        """Log-probabilities up to a constant, after temperature, top-k, top-p and min-p, in that order."""

    @abstractmethod
    def perturbed(self, scores: Tensor, rows: Sequence[SamplingRow], tokens: Tensor) -> Tensor:
        """Adds Gumbel noise to the rows that sample. `tokens` are the ids of the columns."""

    @abstractmethod
    def choose(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        """The argmax of the filtered and perturbed logits: -> [rows]"""

    @abstractmethod
    def likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's `count` best tokens, best first, and its logsumexp: [rows, count] and [rows, 1]."""
