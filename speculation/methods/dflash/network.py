"""DFlash's layers. A committed token has no row in them: its keys and values come straight from its tapped states."""

from functools import partial
from itertools import groupby
from typing import cast

from torch import Tensor

from spd.speculation.method import DriverContext
from spd.speculation.methods.dflash.checkpoint import BlockCheckpoint
from spd.speculation.methods.dflash.markov import MarkovHead
from spd.stages.backends.interface import View
from spd.stages.backends.runner import Runner
from spd.stages.layers.dense import Attention, Mlp
from spd.stages.loading.loader import Loader
from spd.stages.mixers import AttentionSpec


class BlockNetwork:
    def __init__(self, stored: BlockCheckpoint, context: DriverContext) -> None:
        self._stored, target, size = stored, context.target, context.size
        backend, spec, hidden = target.backend, stored.spec, stored.spec.hidden_size
        load, taps = Loader(backend, spec, stored.weights), len(set(stored.taps))
        self._order, self._embedding = stored.tap_order(target), stored.embedding(load, target)
        self._fc = load.linear({"fc": hidden}, len(stored.taps) * target.spec.hidden_size)
        self._layers = []
        for index, mixer in enumerate(spec.mixers):
            layer = load.under(f"layers.{index}")
            self._layers.append((Attention(layer, index, cast(AttentionSpec, mixer)), Mlp.of_layer(layer)))
        state_norm, norm = load.norm("hidden_norm", hidden), load.norm("norm", hidden)
        self._of_states = [attention.qkv.with_norm(state_norm) for attention, _ in self._layers]
        self._lm_head, self.token_ids = stored.lm_head(load, target, norm)
        self.markov = MarkovHead(stored, load, norm) if stored.markov_rank else None
        # DSpark's confidence head judges one chain. A tree needs a probability for each guess, which the lookup gives.
        stored.require_all_read("confidence_head.")

        self.features = backend.zeros(
            taps, context.row_numbers, target.spec.hidden_size, dtype=backend.activation_dtype
        )
        cache = backend.cache([attention.layer for attention, _ in self._layers], size.blocks)
        runner = partial(Runner, backend, cache, size, hidden_size=hidden)
        # One call may have the finished rows of two packets.
        self.writer = runner(self._write, lambda rows: {"rows": (rows,)}, most_rows=2 * size.max_rows)
        # A packet says what its rows see. So each run of causal layers, and of the others, has a runner of its own.
        self.runners: list[tuple[bool, Runner]] = []
        for causal, indices in groupby(range(spec.num_layers), stored.causal.__getitem__):
            compute, is_first = partial(self._compute, list(indices)), not self.runners
            self.runners.append((causal, runner(compute, lambda rows: {"tokens": (rows,)}, takes_hidden=not is_first)))
        self.runner = self.runners[-1][1]

    def logits(self, outputs: Tensor, probes: Tensor) -> Tensor:
        logits, scale, cap = self._lm_head(outputs), self._stored.logit_scale, self._stored.logit_cap
        if cap:
            return (logits * (scale / cap)).tanh() * cap
        return logits if scale == 1 else logits * scale

    def _write(self, view: View, inputs: dict[str, Tensor]) -> Tensor:
        """Caches the keys and values of the rows with these row numbers. Nothing reads what they attend to."""
        states = self._fc(self.features.transpose(0, 1)[inputs["rows"]][:, self._order].flatten(1).contiguous())
        for qkv, (attention, _) in zip(self._of_states, self._layers, strict=True):
            view.attend(attention.layer, qkv(states))
        return states[None]

    def _compute(self, indices: list[int], view: View, inputs: dict[str, Tensor]) -> Tensor:
        x = inputs["hidden"] if indices[0] else self._embedding.rows(inputs["tokens"]) * self._stored.embedding_scale
        for attention, mlp in map(self._layers.__getitem__, indices):
            x = mlp(attention(x, view))
        return x[None]
