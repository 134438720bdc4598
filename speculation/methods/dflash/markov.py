"""DSpark's Markov head, which corrects each position's logits by the draft before it."""

import torch
from torch import Tensor

from spd.speculation.methods.dflash.checkpoint import BlockCheckpoint
from spd.stages.backends.interface import Norm
from spd.stages.loading.loader import Loader


class MarkovHead:
    """A `Correction`."""

    def __init__(self, stored: BlockCheckpoint, load: Loader, norm: Norm) -> None:
        load, rank, hidden = load.under("markov_head"), stored.markov_rank, stored.spec.hidden_size
        self.length, self._kind, self._norm = stored.drafts, stored.markov_kind, norm
        self._table = load.linear({"markov_w1": stored.spec.vocab_size}, rank)
        self._output = load.linear({"markov_w2": stored.draft_vocab_size}, rank)
        if self._kind == "gated":
            self._gates = load.linear({"gate_proj": rank}, hidden + rank, bias=True)
        elif self._kind == "rnn":
            self._gates = load.linear({"joint_proj": 3 * rank}, 2 * rank + hidden, bias=True)

    def step(self, hidden: Tensor, previous: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = self._table.rows(previous)
        if self._kind == "gated":
            x = x * self._gates(torch.cat([self._norm(hidden), x], 1)).sigmoid()
        elif self._kind == "rnn":
            state = torch.zeros_like(x) if state is None else state[: len(x)]
            keep, fresh, output = self._gates(torch.cat([state, x, self._norm(hidden)], 1)).chunk(3, 1)
            x, state = output.tanh(), torch.lerp(fresh.tanh(), state, keep.sigmoid())
        return self._output(x.contiguous()), state
