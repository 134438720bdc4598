"""EAGLE-3's network. Its first layer attends over the token's embedding and the earlier state, side by side."""

import torch
from torch import Tensor

from spd.speculation.methods.eagle.checkpoint import EagleCheckpoint
from spd.speculation.methods.eagle.head import StepNetwork
from spd.stages.backends.interface import AttentionLayer, View
from spd.stages.layers.dense import Attention, Mlp
from spd.stages.loading.loader import LoadedModel, Loader
from spd.stages.mixers import AttentionSpec


class EagleNetwork(StepNetwork):
    def __init__(self, stored: EagleCheckpoint, target: LoadedModel) -> None:
        self.spec = spec = stored.spec
        self._stored, weights = stored, stored.weights
        load = Loader(target.backend, spec, weights)
        hidden, tapped, taps = spec.hidden_size, target.spec.hidden_size, len(stored.taps)
        self._order, self._embedding = stored.tap_order(target), stored.embedding(load, target)
        self._tap_norms = [load.norm(f"fc_norm.{index}", tapped) for index in range(taps * stored.fc_norm)]
        input_norm = load.norm("input_norm", taps * tapped) if stored.norm_before_fc else None
        self._fc = load.linear({"fc": hidden}, taps * tapped, input_norm, bias="fc.bias" in weights.names)

        first, *others = map(load.under, stored.layer_names)
        self._token_norm, self._state_norm = (first.norm(name, hidden) for name in ("input_layernorm", "hidden_norm"))
        attention, queries, keys = first.under("self_attn"), spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self._qkv = attention.linear(parts, 2 * hidden, bias=spec.qkv_bias)
        self._output = attention.linear({"o_proj": hidden}, queries, bias=spec.output_bias)
        q_norm, k_norm = (attention.norm(n, spec.head_dim) if spec.qk_norm else None for n in ("q_norm", "k_norm"))
        mixers = [mixer for mixer in spec.mixers if isinstance(mixer, AttentionSpec)]  # All of them are.
        self._attention = AttentionLayer(0, mixers[0], q_norm, k_norm)
        self._mlp = Mlp.of_layer(first)
        self._others = [(Attention(x, i, mixers[i]), Mlp.of_layer(x)) for i, x in enumerate(others, 1)]
        self.cached = [self._attention, *(attention.layer for attention, _ in self._others)]

        self._norm = load.norm("norm", hidden)
        self.lm_head, self.token_ids = stored.lm_head(load, target, self._norm)
        stored.require_all_read()

    def state_of_taps(self, taps: Tensor) -> Tensor:
        taps = taps[:, self._order]
        if self._tap_norms:
            taps = torch.stack([norm(taps[:, i].contiguous()) for i, norm in enumerate(self._tap_norms)], 1)
        return self._fc(taps.flatten(1).contiguous())

    def state_of_output(self, outputs: Tensor) -> Tensor:
        return self._norm(outputs) if self._stored.norm_output else outputs

    def step(self, tokens: Tensor, states: Tensor, view: View) -> Tensor:
        normed = self._state_norm(states)
        both = torch.cat([self._token_norm(self._embedding.rows(tokens)), normed], 1)
        attended = view.attend(self._attention, self._qkv(both))
        x = self._mlp(self._output(attended, normed if self._stored.norm_before_residual else states))
        for attention, mlp in self._others:
            x = mlp(attention(x, view))
        return x
