"""Sampling with noise that depends only on (seed, sample, position, token).

The chosen token is the argmax of filtered log-probabilities plus Gumbel noise, which samples the
filtered distribution exactly. A drafter ranks its guesses with the same noise, so one seed gives one
text whatever the method, the stages or the batch. The arithmetic is a backend's `SamplerKernels`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
from torch import Tensor

from spd.stages.backends.native.sampler import NativeSampler
from spd.stages.backends.sampler import MIXER, STRIDE, SamplerKernels, SamplingRow
from spd.stages.backends.torch.sampler import hashed_uniform
from spd.stages.backends.torch.sampler import to_device as to_device

TARGET, PROPOSAL, ACCEPTANCE = range(3)  # These name three independent streams of noise.
ANY_DEVICE = NativeSampler()  # The default kernels, for callers that have no backend.


def digest(*parts: object) -> int:
    """A signed 64-bit hash that is the same in every process."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


@dataclass
class Sampler:
    """One sequence's sampling settings, and the token history that its penalties need."""

    key: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 turns top-k off.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_tokens: frozenset[int] = frozenset()
    first_stop_position: int = 0  # Stop tokens cannot be sampled before this position.
    prompt_tokens: frozenset[int] = frozenset()
    generated: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._noise_keys: dict[int, int] = {}

    def noise_key(self, position: int) -> int:
        """Returns the key of the target's noise at a position. Drafters ask for the same few many times."""
        if (key := self._noise_keys.get(position)) is None:
            if len(self._noise_keys) > 64:
                self._noise_keys.clear()
            key = self._noise_keys[position] = digest(self.key, position, TARGET)
        return key

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass
class Draw:
    """One sampling step: the token at `position`, which follows the committed tokens and the drafts in `path`."""

    sampler: Sampler
    position: int
    path: Sequence[int] = ()

    def key(self, stream: int) -> int:
        return digest(self.sampler.key, self.position, stream)

    def row(self, stream: int | None) -> SamplingRow:
        """Returns the settings in the form that the kernels take. The noise key is 0 if greedy or `stream` is None."""
        s = self.sampler
        key = self.key(stream) if s.temperature and stream is not None else 0
        return SamplingRow(s.temperature, s.top_k, s.top_p, s.min_p, key)

    def uniforms(self, tokens: Iterable[int]) -> Iterator[float]:
        """Yields the same values as `uniform` on the TARGET stream, computed on the host for a few tokens."""
        key = self.key(TARGET)
        for token in tokens:
            x = (key + token * STRIDE) % 2**64
            for shift, factor in MIXER:
                x = (x ^ x >> shift) * factor % 2**64
            yield (((x ^ 2**63) >> 12) + 0.5) * 2.0**-52


def penalise(logits: Tensor, draws: Sequence[Draw], kernels: SamplerKernels = ANY_DEVICE) -> Tensor:
    """Applies the penalties to the logits, and bans stop tokens before `first_stop_position`.

    The repetition penalty also counts the prompt, as in transformers. The presence and frequency penalties count only
    the output.
    """
    edits = []  # Each array has one column per logit that changes: (row, token, divisor, amount to subtract).
    for row, draw in enumerate(draws):
        sampler = draw.sampler
        banned = sampler.stop_tokens if draw.position < sampler.first_stop_position else frozenset()
        if not banned and not sampler.penalises:
            continue
        counts = dict.fromkeys(sampler.prompt_tokens, 0) if sampler.repetition_penalty != 1 else {}
        if sampler.penalises:
            counts |= sampler.generated
            for token in draw.path:
                counts[token] = counts.get(token, 0) + 1
        counts |= dict.fromkeys(banned, 0)
        tokens = np.array(list(counts), float)
        times = np.array(list(counts.values()), float)
        cost = sampler.frequency_penalty * times + sampler.presence_penalty * (times > 0)
        cost[np.isin(tokens, list(banned))] = np.inf
        edits.append(np.stack(np.broadcast_arrays(row, tokens, sampler.repetition_penalty, cost)))
    return kernels.penalise(logits, np.concatenate(edits, 1)) if edits else logits


def filtered(logits: Tensor, draws: Sequence[Draw], kernels: SamplerKernels = ANY_DEVICE) -> Tensor:
    return kernels.filtered(logits, [draw.row(None) for draw in draws])


def perturbed(
    scores: Tensor, draws: Sequence[Draw], tokens: Tensor, stream: int = TARGET, kernels: SamplerKernels = ANY_DEVICE
) -> Tensor:
    return kernels.perturbed(scores, [draw.row(stream) for draw in draws], tokens)


def choose(logits: Tensor, draws: Sequence[Draw], kernels: SamplerKernels = ANY_DEVICE) -> Tensor:
    return kernels.choose(logits, [draw.row(TARGET) for draw in draws])


def uniform(draws: Sequence[Draw], tokens: Tensor, stream: int) -> Tensor:
    """Returns [draws, tokens] uniform values in (0, 1), each a hash of the draw's key and the token."""
    return hashed_uniform([draw.key(stream) for draw in draws], tokens)


likeliest = ANY_DEVICE.likeliest
