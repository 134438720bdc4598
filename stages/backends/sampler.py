"""The kernels that sampling needs. `speculation/sampling/sampler.py` explains the rule and makes the noise keys."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.transfers import uploaded

# A token's noise is hashed from key + token * STRIDE by SplitMix64's two rounds of (shift, factor).
STRIDE, MIXER = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class SamplingRow(NamedTuple):
    """How to sample from one row of logits."""

    temperature: float = 0.0  # 0 means greedy, with no noise
    top_k: int = 0  # 0 turns top-k off
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0  # the seed of the row's noise, a signed 64-bit integer
    # The kernels do not read these two. They are here so that one upload serves a whole graph.
    hidden_row: int = 0  # the row of hidden states that the logits are computed from
    probe: int = 0  # a token that the graph needs for this row


LINE = Struct("dqddqqq")  # a SamplingRow, as the device reads it


class Settings(NamedTuple):
    """A SamplingRow for each row of logits."""

    table: Tensor  # int64 [rows, 7] on the device. A float is stored as its bits.
    # The same rows on the host, where they allow shortcuts. A graph has None, since its settings change between runs.
    rows: list[SamplingRow] | None

    @classmethod
    def of(cls, rows: Sequence[SamplingRow], device: torch.device) -> "Settings":
        return cls.of_lines(b"".join(LINE.pack(*row) for row in rows), device)

    @classmethod
    def of_lines(cls, packed: bytes, device: torch.device) -> "Settings":
        table = torch.from_numpy(np.frombuffer(packed, np.int64).reshape(-1, len(SamplingRow._fields)).copy())
        return cls(uploaded(table, device), list(map(SamplingRow._make, LINE.iter_unpack(packed))))

    @property
    def hidden_rows(self) -> Tensor:
        return self.table[:, -2]

    @property
    def probes(self) -> Tensor:
        return self.table[:, -1]


class SamplerKernels(ABC):
    """Logits and scores are [rows, vocabulary]. No method waits for the device, so all can be part of a graph."""

    most_graph_rows = 128  # More rows are sampled eagerly, because a graph keeps the memory of its logits.

    @abstractmethod
    def penalise(self, logits: Tensor, edits: Tensor) -> Tensor:
        """Returns a penalised copy of the logits, in float32 or wider.

        `edits` is float64 [lines, 4]. Its first value says how many of the lines after the first are in use. Each of
        those gives a logit's row, token, divisor and subtrahend, and no logit is named twice. A positive logit is
        divided by the divisor and a negative one is multiplied by it, as in transformers' repetition penalty. The
        subtrahend is then subtracted.
        """

    @abstractmethod
    def filtered(self, logits: Tensor, settings: Settings) -> Tensor:
        """Returns unnormalised log-probabilities after temperature, top-k, top-p and min-p, applied in that order."""

    @abstractmethod
    def perturbed(self, scores: Tensor, settings: Settings, tokens: Tensor) -> Tensor:
        """Adds Gumbel noise to the rows that are not greedy. `tokens` gives the token id of each column."""

    @abstractmethod
    def choose(self, logits: Tensor, settings: Settings) -> Tensor:
        """Returns each row's token, [rows]: the argmax of its filtered and perturbed logits."""

    def greedy(self, logits: Tensor) -> Tensor:
        """Returns what `choose` does if every row is greedy."""
        return logits.argmax(1)

    @abstractmethod
    def likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns each row's top `count` tokens, best first, and its logsumexp: [rows, count] and [rows, 1]."""

    def rank(self, logits: Tensor, settings: Settings, tokens: Tensor, count: int, noisy: bool) -> Tensor:
        """Returns float64 [2, rows, count]: each row's best `tokens` under its filters and noise, and their softmax.

        `noisy` says whether any row samples. Where the filters leave too few tokens, the others have probability 0.
        """
        scores = self.perturbed(self.filtered(logits, settings), settings, tokens) if noisy else logits
        columns, total = self.likeliest(scores.to(logits.dtype), count)
        return torch.stack([tokens[columns].double(), (scores.gather(1, columns) - total).exp().double()])
