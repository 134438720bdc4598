"""An MTP layer: a map of the token's embedding and the earlier state, a decoder layer, and the target's LM head."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spd.speculation.methods.eagle.head import StepNetwork
from spd.stages.backends.interface import Linear, View
from spd.stages.layers.decoder import Layer, layer_of
from spd.stages.layers.dense import Mlp
from spd.stages.layers.experts import Experts
from spd.stages.loading.connections import ConnectedLinear, final_connection
from spd.stages.loading.loader import LoadedModel, Loader
from spd.stages.loading.weights import Weights
from spd.stages.mixers import CompressedSpec, LatentSpec, Mixer
from spd.stages.spec import ModelSpec

REPEATED_TABLES = ("embed_tokens.", "shared_head.head.", "emb.", "lm_head.")  # Some layers come with the target's.


class MtpNames(NamedTuple):
    """Where a checkpoint keeps the layer's modules."""

    root: str
    token_norm: str
    state_norm: str
    projection: str  # of the token and the state together, unless the state has one of its own
    layer: str
    norm: str
    state_projection: str = ""


def find_mtp(weights: Weights, spec: ModelSpec) -> MtpNames | None:
    """Returns the first MTP layer's names. Fine-tunes and quantised copies often lack the one that their config has."""
    qwens = "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    layouts = [
        MtpNames(f"{weights.prefix}layers.{spec.num_layers}.", "enorm", "hnorm", "eh_proj", "", "shared_head.norm"),
        MtpNames("mtp.0.", "enorm", "hnorm", "e_proj", "", "norm", "h_proj"),
        MtpNames("mtp.", *qwens, "fc_embedding", "layers.0.", "", "fc_hidden"),
        *(MtpNames(f"{prefix}mtp.", *qwens, "fc", "layers.0.", "norm") for prefix in ("", weights.prefix)),
    ]
    return next((names for names in layouts if weights.has_module(names.root + names.projection)), None)


def mtp_mixer(spec: ModelSpec) -> Mixer:
    """It is like the model's first layer that attends. But it has no window, or in DeepSeek-V4 nothing else."""
    first = next((mixer for mixer in spec.mixers if not mixer.is_recurrent), spec.attention).with_fp8(False)
    if isinstance(first, CompressedSpec):
        return replace(first, latest=replace(first.latest, rope=spec.attention.rope), pooled=None, indexer=None)
    return first if isinstance(first, LatentSpec) or first.records else spec.attention


def load_network(names: MtpNames, target: LoadedModel) -> StepNetwork:
    """In GLM, the layer has one stream even if the model has several."""
    spec = target.spec if names.state_projection else replace(target.spec, streams=None)
    load = Loader(target.backend, spec, target.weights, names.root, target.quantization)
    own = replace(load, prefix=names.root + names.layer)
    mlp = Experts(own) if target.weights.has_module(f"{own.prefix}mlp.gate") else Mlp.of_layer(own)
    layer = layer_of(own, mtp_mixer(target.spec), 0, mlp)
    network = (StreamMtp if names.state_projection else Mtp)(names, load, layer, target)
    network.spec, network.cached = spec, layer.cached
    network.token_ids = torch.arange(spec.vocab_size, device=target.backend.device)
    for name in target.weights.names:
        if name.startswith(own.prefix) and name.removeprefix(own.prefix).startswith(REPEATED_TABLES):
            target.weights.waive(name)
    target.weights.require_all_read(own.prefix)
    return network


def _single_lm_head(target: LoadedModel) -> Linear:
    return target.lm_head.inner if isinstance(target.lm_head, ConnectedLinear) else target.lm_head


class Mtp(StepNetwork):
    def __init__(self, names: MtpNames, load: Loader, layer: Layer, target: LoadedModel) -> None:
        hidden, self._layer = load.spec.hidden_size, layer
        self._embedding, self._final_norm = target.embedding, target.final_norm
        self._connection = target.final_connection if target.spec.streams else None
        self._token_norm, self._state_norm = load.norm(names.token_norm, hidden), load.norm(names.state_norm, hidden)
        self._projection = load.linear({names.projection: hidden}, 2 * hidden)
        self._norm = load.norm(names.norm, hidden)
        self.lm_head = _single_lm_head(target).with_norm(self._norm)

    def state_of_taps(self, taps: Tensor) -> Tensor:
        return self._final_norm(self._connection.read(taps[:, 0]).x if self._connection else taps[:, 0])

    def state_of_output(self, outputs: Tensor) -> Tensor:
        return self._norm(outputs)

    def step(self, tokens: Tensor, states: Tensor, view: View) -> Tensor:
        both = torch.cat([self._token_norm(self._embedding.rows(tokens)), self._state_norm(states)], 1)
        return self._layer(self._projection(both), view, None, {})


class StreamMtp(StepNetwork):
    """Its state is all the streams. Each is projected by itself, and the token's projection is added to each."""

    def __init__(self, names: MtpNames, load: Loader, layer: Layer, target: LoadedModel) -> None:
        hidden, self._layer, self._embedding = load.spec.hidden_size, layer, target.embedding
        self._token = load.linear({names.projection: hidden}, hidden, load.norm(names.token_norm, hidden))
        # DeepSeek normalises each stream, and Qwen all of them together.
        self._state_norm = load.norm(names.state_norm, hidden if names.norm else load.spec.width)
        self._state, lm_head = load.linear({names.state_projection: hidden}, hidden), _single_lm_head(target)
        lm_head = lm_head.with_norm(load.norm(names.norm, hidden)) if names.norm else lm_head
        self.lm_head = ConnectedLinear(final_connection(load), lm_head)

    def state_of_taps(self, taps: Tensor) -> Tensor:
        return taps[:, 0]

    def state_of_output(self, outputs: Tensor) -> Tensor:
        return outputs

    def step(self, tokens: Tensor, states: Tensor, view: View) -> Tensor:
        token, normed = (
            self._token(self._embedding.rows(tokens)),
            self._state_norm(states.view(-1, len(self._state_norm.weight))),
        )
        projected = self._state(normed.view(-1, token.shape[1])).unflatten(0, (len(token), -1))
        return self._layer((projected + token[:, None]).flatten(1), view, None, {})
