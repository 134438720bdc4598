"""Samples the target's token after each row. Under either rule, a draft is accepted if it equals that token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spd.speculation.sampling import (
    ACCEPTANCE,
    ANY_DEVICE,
    Draw,
    choose,
    filtered,
    penalise,
    perturbed,
    to_device,
    uniform,
)
from spd.stages.backends.sampler import SamplerKernels


class Proposal(NamedTuple):
    """A draft token for the ratio rule, min(1, p/q), with the exact distribution q that it was drawn from."""

    token: int
    probabilities: Tensor  # [vocabulary]


def next_tokens(
    logits: Tensor, draws: Sequence[Draw], proposals: dict[int, Proposal], kernels: SamplerKernels = ANY_DEVICE
) -> Tensor:
    """Samples the token that follows each row: logits [rows, vocabulary] -> tokens [rows].

    Rows whose index is in `proposals` use the ratio rule (rejection sampling). The others use the seeded rule, which is
    described in `sampling.py`.
    """
    logits = penalise(logits, draws, kernels)
    tokens = choose(logits, draws, kernels)
    for row, proposal in proposals.items():
        tokens[row : row + 1] = _by_ratio(logits[row : row + 1], draws[row : row + 1], proposal, kernels)
    return tokens


def _by_ratio(logits: Tensor, draws: Sequence[Draw], proposal: Proposal, kernels: SamplerKernels) -> Tensor:
    """Returns one row's draft token with probability min(1, p/q), and otherwise a sample from max(p - q, 0)."""
    p = filtered(logits, draws, kernels)[0].softmax(0)
    q = proposal.probabilities
    token = to_device([proposal.token], torch.int64, logits)
    residual = (p - q).clamp(min=0)
    accepted = (uniform(draws, token, ACCEPTANCE)[0] * q[token] < p[token]) | (residual.sum() == 0)
    vocabulary = torch.arange(len(p), device=p.device)
    replacement = perturbed(residual.log()[None], draws, vocabulary, kernels=kernels).argmax(1)
    return torch.where(accepted, token, replacement)
