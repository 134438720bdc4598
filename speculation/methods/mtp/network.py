"""An MTP layer: a map of the token's embedding and the earlier state, a decoder layer, and the target's LM head."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spd.speculation.methods.eagle.head import StepNetwork
from spd.stages.backends.interface import View
from spd.stages.layers.decoder import MIXERS
from spd.stages.layers.dense import Mlp
from spd.stages.layers.experts import Experts
from spd.stages.loading.loader import LoadedModel, Loader
from spd.stages.loading.weights import Weights
from spd.stages.mixers import LatentSpec, Mixer
from spd.stages.spec import ModelSpec


class MtpNames(NamedTuple):
    """Where a checkpoint keeps the layer's modules."""

    token_norm: str
    state_norm: str
    projection: str
    layer: str
    norm: str


def find_mtp(weights: Weights, spec: ModelSpec) -> MtpNames | None:
    """Returns the first MTP layer's names. Fine-tunes and quantised copies often lack the one that their config has."""
    extra = f"{weights.prefix}layers.{spec.num_layers}"
    glm = MtpNames(f"{extra}.enorm", f"{extra}.hnorm", f"{extra}.eh_proj", extra, f"{extra}.shared_head.norm")
    parts = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm"
    qwen = [MtpNames(*(f"{prefix}mtp.{part}" for part in parts)) for prefix in ("", weights.prefix)]
    return next((names for names in (glm, *qwen) if weights.has_module(names.projection)), None)


def mtp_mixer(spec: ModelSpec) -> Mixer:
    """The first layer of a sparse model has an indexer, as its MTP layer does."""
    first = spec.mixers[0]
    return replace(first, fp8=False) if isinstance(first, LatentSpec) else spec.attention


class MtpNetwork(StepNetwork):
    def __init__(self, names: MtpNames, target: LoadedModel) -> None:
        self.spec, hidden = target.spec, target.spec.hidden_size
        load = Loader(target.backend, target.spec, target.weights, "", target.quantization)
        self._embedding, self._final_norm = target.embedding, target.final_norm
        self._token_norm, self._state_norm = load.norm(names.token_norm, hidden), load.norm(names.state_norm, hidden)
        self._projection = load.linear({names.projection: hidden}, 2 * hidden)
        layer = load.under(names.layer)
        mixer = mtp_mixer(target.spec)
        self._attention = MIXERS[type(mixer)](layer, 0, mixer)
        self.cached = self._attention.cached
        self._mlp = Experts(layer) if target.weights.has_module(f"{layer.prefix}mlp.gate") else Mlp.of_layer(layer)
        self._norm = load.norm(names.norm, hidden)
        self.lm_head = target.lm_head.with_norm(self._norm)
        self.token_ids = torch.arange(target.spec.vocab_size, device=target.backend.device)
        for name in target.weights.names:  # GLM and DeepSeek repeat the target's two tables.
            if name.startswith((f"{layer.prefix}embed_tokens.", f"{layer.prefix}shared_head.head.")):
                target.weights.waive(name)
        target.weights.require_all_read(layer.prefix)

    def state_of_taps(self, taps: Tensor) -> Tensor:
        return self._final_norm(taps[:, 0])

    def state_of_output(self, outputs: Tensor) -> Tensor:
        return self._norm(outputs)

    def step(self, tokens: Tensor, states: Tensor, view: View) -> Tensor:
        both = torch.cat([self._token_norm(self._embedding.rows(tokens)), self._state_norm(states)], 1)
        return self._mlp(self._attention(self._projection(both), view))
