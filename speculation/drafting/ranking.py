"""Turns a drafter's hidden states into its likeliest tokens, under the target's own filters and noise."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spd.speculation.sampling.choosing import Pick
from spd.speculation.sampling.readback import Readback, Receiver
from spd.speculation.sampling.sampler import PROPOSAL, digest
from spd.speculation.tree import Guess, as_guesses
from spd.stages.backends.interface import Backend
from spd.stages.backends.row_runner import RowRunner
from spd.stages.backends.sampler import LINE, SamplingRow, Settings


class Correction(Protocol):
    """Corrects the logits of each position in a block by the best guess for the position before."""

    length: int  # A block has this many picks in a row. Its first one's probe is the token before the block.

    def step(self, hidden: Tensor, previous: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Takes one position of each block. Returns what to add to its logits, and a state for the next step."""


class GuessRanker:
    def __init__(
        self,
        backend: Backend,
        source: Tensor,
        lm_head: Callable[[Tensor, Tensor], Tensor],
        token_ids: Tensor,
        count: int,
        most_rows: int,
        ratio_rule: bool = False,
        correction: Correction | None = None,
    ) -> None:
        """`lm_head` maps hidden states and the picks' probes to logits, whose columns stand for `token_ids`.

        `source` is the buffer in which the drafter's graphs leave the hidden states.
        """
        self._backend, self._kernels = backend, backend.sampler
        self.lm_head, self._token_ids = lm_head, token_ids
        self.count = min(count, len(token_ids))
        self._ratio_rule, self._correction = ratio_rule, correction
        # Under the ratio rule, the distributions that the last call sampled from: [picks, token ids]. They outlive the
        # call, so those calls have no graph.
        self.distributions: Tensor | None = None
        self.run = RowRunner(backend, source, self._compute, [False] if ratio_rule else [False, True], most_rows)

    def queue(self, levels: Tensor, picks: Sequence[Pick], readback: Readback, receive: Receiver) -> None:
        """`receive` gets [2, at least as many rows as picks, count]: tokens, best first, and their probabilities."""
        lines, noisy = [], False
        for sampler, position, row, probe in picks:
            key = 0
            if sampler.temperature:
                noisy = True
                key = digest(sampler.key, position, PROPOSAL) if self._ratio_rule else sampler.noise_key(position)
            lines.append(LINE.pack(*sampler.filters, key, row, probe))
        self.distributions = None
        readback.download(self._backend.downloads, self.run(levels, lines, noisy), receive)

    def guesses(self, results: NDArray[Any], rows: int) -> list[list[Guess]]:
        """Unpacks what `receive` got, for so many picks."""
        count, (tokens, chances) = self.count, results[:, :rows].reshape(2, -1)
        guesses = as_guesses(tokens.astype(np.int64).tolist(), probabilities := chances.tolist())
        lists = [guesses[start : start + count] for start in range(0, len(guesses), count)]
        # The filters may leave fewer tokens than were asked for.
        return lists if all(probabilities) else [[each for each in own if each[1]] for own in lists]

    def idle(self, levels: Tensor, rows: int) -> None:
        """Queues the work of `rows` greedy picks, so that it can be timed."""
        self.run(levels, [LINE.pack(*SamplingRow())] * rows, False)

    def _compute(self, hidden: Tensor, settings: Settings, noisy: bool) -> Tensor:
        logits = self.lm_head(hidden, settings.probes).to(self._backend.precise_dtype)
        if noisy and self._ratio_rule:
            self.distributions = self._kernels.filtered(logits, settings).softmax(1)
        if not (correction := self._correction):
            return self._kernels.rank(logits, settings, self._token_ids, self.count, noisy)
        results = logits.new_empty(2, len(logits), self.count, dtype=torch.float64)
        previous, state = settings.probes[:: correction.length], None
        for depth in range(min(correction.length, len(logits))):  # A graph's padding may end in part of a block.
            rows = slice(depth, None, correction.length)
            own = Settings(settings.table[rows].contiguous(), settings.rows and settings.rows[rows])
            bias, state = correction.step(hidden[rows].contiguous(), previous[: len(own.table)].contiguous(), state)
            results[:, rows] = ranked = self._kernels.rank(logits[rows] + bias, own, self._token_ids, self.count, noisy)
            previous = ranked[0, :, 0].long()
        return results
