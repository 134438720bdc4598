"""The token that follows each row. A draft is accepted when it equals that token, under either rule."""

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
    """A draft for the min(1, p/q) rule, with the very distribution that it was drawn from."""

    token: int
    probabilities: Tensor  # [vocabulary]


def next_tokens(
    logits: Tensor, draws: Sequence[Draw], proposals: dict[int, Proposal], kernels: SamplerKernels = ANY_DEVICE
) -> Tensor:
    """[rows, vocabulary] -> [rows]. Rows in `proposals` follow the ratio rule, the others the seeded one."""
    logits = penalise(logits, draws, kernels)
    tokens = choose(logits, draws, kernels)
    for row, proposal in proposals.items():
        tokens[row : row + 1] = _by_ratio(logits[row : row + 1], draws[row : row + 1], proposal, kernels)
    return tokens


def _by_ratio(logits: Tensor, draws: Sequence[Draw], proposal: Proposal, kernels: SamplerKernels) -> Tensor:
    """For one row: the draft with probability min(1, p/q), and otherwise a draw from max(p - q, 0)."""
    p, q = filtered(logits, draws, kernels)[0].softmax(0), proposal.probabilities
    token = to_device([proposal.token], torch.int64, logits)
    residual = (p - q).clamp(min=0)
    accepted = (uniform(draws, token, ACCEPTANCE)[0] * q[token] < p[token]) | (residual.sum() == 0)
    vocabulary = torch.arange(len(p), device=p.device)
    replacement = perturbed(residual.log()[None], draws, vocabulary, kernels=kernels).argmax(1)
    return torch.where(accepted, token, replacement)
