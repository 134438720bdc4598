"""Turns hidden states into tokens: an LM head, the penalties, the sampler and the logprobs, as one graph.

Sampling settings, penalties and constraints' masks are inputs of the graphs, so a tick costs the host the same whatever
they are. Each has graphs of its own, so a job that does not use it does none of its work.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import ceil
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from spd.speculation.sampling.constraint import mask_bytes
from spd.speculation.sampling.readback import Readback, Receiver
from spd.speculation.sampling.sampler import Sampler
from spd.stages.backends.interface import Backend
from spd.stages.backends.row_runner import RowRunner
from spd.stages.backends.sampler import LINE, SamplingRow, Settings
from spd.stages.backends.transfers import InputBuffer, uploaded

# One token to choose: (the sequence's sampler, the token's position, its row of hidden states, its probe). The probe
# is a token whose logprob is wanted too, or 0.
Pick = tuple[Sampler, int, int, int]
# Takes the penalised logits and the tokens of the seeded rule, and returns the tokens to use in their place.
Resample = Callable[[Tensor, Tensor], Tensor]

# The columns of a row's result. From BEST on, the likeliest tokens alternate with their logprobs.
TOKEN, LOGPROB, PROBE_LOGPROB, BEST = range(4)
NOT_FINITE = -1  # With `checked`, this is the token of a row that has a NaN or an infinity among its logits.
GRAPH_LOGPROBS = 20  # OpenAI's limit. A request for more likeliest tokens is sampled eagerly.
EDITS_PER_ROW = 2048  # The largest graph has room to penalise this many logits per row, on average.


class Variant(NamedTuple):
    noisy: bool  # whether any row samples
    best: int | None  # how many of the likeliest tokens to report; None leaves out all logprobs
    penalised: bool = False
    rule: Resample | None = None  # A rule has no graph.
    masked: bool = False


class Unread(Protocol):
    """Drafts that have been chosen, and that the host has not read. Both methods are part of the penalised graphs."""

    def penalise(self, logits: Tensor, scores: Tensor) -> None:
        """Corrects the penalised `scores` in place, so that they count those drafts too."""

    def add(self, tokens: Tensor) -> None: ...


class TokenChooser:
    def __init__(
        self,
        backend: Backend,
        source: Tensor,
        lm_head: Callable[[Tensor], Tensor],
        vocabulary: int,
        most_rows: int,
        *,
        best: int | None = None,  # the least that every call reports; see `Variant`
        checked: bool = False,
        feed: Tensor | None = None,  # [most_rows]; each call also leaves its tokens here, on the device
        unread: Unread | None = None,
    ) -> None:
        """`source` is the buffer in which a stage's graphs leave their output."""
        self._backend, self.kernels = backend, backend.sampler
        self.lm_head, self._vocabulary, self._feed = lm_head, vocabulary, feed
        self._checked, self._unread = checked, unread
        self._best = None if best is None else min(best, vocabulary)
        # Besides the plain graphs, there are full ones, for any penalties and logprobs that requests ask for.
        self._plain = [Variant(noisy, self._best) for noisy in (False, True)]
        self._full_best = min(max(GRAPH_LOGPROBS, best or 0), vocabulary)
        self._full = [Variant(noisy, self._full_best, penalised=True) for noisy in (False, True)]
        self._most_edits = min(most_rows * vocabulary, self.kernels.most_graph_rows * EDITS_PER_ROW)
        lines = 1 + self._most_edits if backend.recorder else 1
        self._edits = InputBuffer(backend.zeros(8 * lines, dtype=torch.int32))  # a line is four float64
        self._graph_edits = self._edits.device.view(torch.float64).view(-1, 4)
        # Row b has what a mask's byte b adds to its eight logits.
        allowed = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._mask_terms = torch.where(allowed == 1, 0, -torch.inf).to(backend.device, torch.float32)
        self._free_mask = b"\xff" * mask_bytes(vocabulary)
        rows = min(most_rows, self.kernels.most_graph_rows) if backend.recorder else 0
        self._masks = InputBuffer(backend.zeros(ceil(rows * len(self._free_mask) / 4), dtype=torch.int32))
        self._graph_masks = self._masks.device.view(torch.uint8)
        variants = [each._replace(masked=masked) for masked, each in product((False, True), self._plain + self._full)]
        self.run = RowRunner(backend, source, self._compute, variants, most_rows)

    def queue(
        self,
        levels: Tensor,
        picks: Sequence[Pick],
        drafts_before: Callable[[int], Sequence[int]],
        readback: Readback,
        receive: Receiver,
        logprobs: int | None = None,
        rule: Resample | None = None,
    ) -> None:
        """Queues the choice of a token for each pick. `receive` gets [at least as many rows as picks, columns].

        `drafts_before(i)` returns the drafts between the committed tokens and pick i, which its penalties and its
        constraint count.
        `logprobs` asks for that many of the likeliest tokens, if it is more than `best`.
        """
        lines: list[bytes] = []
        edits, masks, noisy = [], {}, False
        for sampler, position, row, probe in picks:
            key = 0
            if sampler.temperature:
                noisy, key = True, sampler.noise_key(position)
            if sampler.penalties or position < sampler.first_stop_position:
                edits.append(sampler.edits(len(lines), position, drafts_before(len(lines))))
            state = sampler.constraint and sampler.constraint.after(drafts_before(len(lines)))
            if state and state.mask and state.restricts:
                masks[len(lines)] = state.mask
            lines.append(LINE.pack(*sampler.filters, key, row, probe))
        variant = self._plain[noisy]
        if edits or masks or rule or logprobs is not None:
            variant = self._prepare(levels, len(lines), noisy, edits, masks, logprobs, rule)
        readback.download(self._backend.downloads, self.run(levels, lines, variant), receive)

    def idle(self, levels: Tensor, rows: int) -> None:
        """Queues the work of `rows` greedy picks, so that it can be timed."""
        self.run(levels, [LINE.pack(*SamplingRow())] * rows, self._plain[False])

    def _prepare(
        self,
        levels: Tensor,
        rows: int,
        noisy: bool,
        edits: list[np.ndarray],
        masks: dict[int, bytes],
        logprobs: int | None,
        rule: Resample | None,
    ) -> Variant:
        """Uploads the penalties and masks, and returns the variant for a call that may need more than the plain one."""
        count = sum(map(len, edits))
        best = self._best if logprobs is None else min(max(logprobs, self._best or 0), self._vocabulary)
        variant = (self._full if count or best != self._best else self._plain)[noisy]
        if not variant.penalised and not masks and not rule:
            return variant
        variant, lines = variant._replace(masked=bool(masks)), [np.full((1, 4), float(count)), *edits]
        bits = bytearray().join(masks.get(row, self._free_mask) for row in range(rows if masks else 0))
        fits = not rule and count <= self._most_edits and (best or 0) <= self._full_best
        if fits and self.run.graph(levels, rows, variant):
            if variant.penalised:
                np.concatenate(lines, out=self._edits.host.view(np.float64).reshape(-1, 4)[: 1 + count])
                self._edits.upload(8 * (1 + count))
            if masks:
                self._masks.bytes[: len(bits)] = bits
                self._masks.upload(ceil(len(bits) / 4))
            return variant
        if count:
            self._eager_edits = uploaded(torch.from_numpy(np.concatenate(lines)), self._backend.device)
        if masks:
            self._eager_masks = uploaded(torch.frombuffer(bits, dtype=torch.uint8), self._backend.device)
        # A variant that has a rule has no graph, so this one cannot be mistaken for a recorded one.
        return Variant(noisy, best, count > 0, rule or _seeded_rule, bool(masks))

    def _compute(self, hidden: Tensor, settings: Settings, variant: Variant) -> Tensor:
        kernels = self.kernels
        logits = scores = self.lm_head(hidden)
        if variant.penalised:
            edits = self._eager_edits if variant.rule else self._graph_edits[: 1 + logits.numel()]
            scores = kernels.penalise(logits, edits)
            if self._unread:
                self._unread.penalise(logits, scores)
        if variant.masked:  # A padding row's mask may allow nothing. It still gets some token.
            masks = self._eager_masks if variant.rule else self._graph_masks[: len(scores) * len(self._free_mask)]
            terms = self._mask_terms.index_select(0, masks.int())
            scores = scores + terms.view(len(scores), -1)[:, : self._vocabulary]
        tokens = kernels.choose(scores, settings) if variant.noisy else kernels.greedy(scores)
        if variant.rule:
            tokens = variant.rule(scores, tokens)
        if self._feed is not None:
            self._feed[: len(tokens)] = tokens
        if self._unread and variant.penalised:
            self._unread.add(tokens)
        reported = tokens
        if self._checked:
            reported = tokens.where(logits.sum(1, dtype=self._backend.precise_dtype).isfinite(), NOT_FINITE)
        if variant.best is None:
            return reported[:, None]
        best, total = kernels.likeliest(logits, variant.best)
        listed = torch.cat([tokens[:, None], settings.probes[:, None], best], 1)
        logprobs = logits.gather(1, listed).double() - total
        pairs = torch.stack([best.double(), logprobs[:, 2:]], 2).flatten(1)
        return torch.cat([reported[:, None].double(), logprobs[:, :2], pairs], 1)


def _seeded_rule(scores: Tensor, tokens: Tensor) -> Tensor:
    return tokens
