"""A decoder layer: a mixer and an MLP, each joined to the residual stream or to several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

from torch import Tensor

from spd.stages.backends.grouped import Cached
from spd.stages.backends.interface import Recur, RoutedExperts, View
from spd.stages.layers.compressed import CompressedAttention
from spd.stages.layers.delta import DeltaNet, KimiDeltaNet
from spd.stages.layers.dense import Attention, Mlp
from spd.stages.layers.experts import Experts, ExpertsBesideMlp
from spd.stages.layers.latent import LatentAttention
from spd.stages.layers.ngrams import Ngrams
from spd.stages.layers.shares import shared_out
from spd.stages.loading.connections import Connection, layer_connections
from spd.stages.loading.loader import Loader
from spd.stages.mixers import AttentionSpec, CompressedSpec, DeltaSpec, KimiDeltaSpec, LatentSpec, Mixer


class MixerLayer(Protocol):
    """It and the MLP add their input to their result, unless the model has several streams."""

    cached: list[Cached]  # its parts that have entries in a KV cache

    def __call__(self, x: Tensor, view: Any, /) -> Tensor:
        """`view` is the packet's `View` of the KV cache, or for a recurrent layer a `Recur`."""


class MlpLayer(Protocol):
    @property
    def routed(self) -> RoutedExperts | None: ...

    def __call__(self, x: Tensor, /) -> Tensor: ...


@dataclass
class Scaled:
    inner: MlpLayer
    scale: Tensor

    @property
    def routed(self) -> RoutedExperts | None:
        return self.inner.routed

    def __call__(self, x: Tensor) -> Tensor:
        return self.inner(x) * self.scale


@dataclass
class Layer:
    mixer: MixerLayer
    mlp: MlpLayer
    is_recurrent: bool = False
    connections: tuple[Connection, Connection] | None = None
    ngrams: Ngrams | None = None
    is_hashed: bool = False  # whether its experts are chosen by the tokens

    @property
    def cached(self) -> list[Cached]:
        return self.mixer.cached + (self.ngrams.cached if self.ngrams else [])

    def __call__(self, x: Tensor, view: View, recur: Recur | None, inputs: dict[str, Tensor]) -> Tensor:
        own = recur if self.is_recurrent else view
        if not self.connections:
            return self.mlp(self.mixer(x, own))
        x = self.ngrams(x, view, inputs) if self.ngrams else x
        x = self.connections[0].around(lambda read: self.mixer(read, own), x)
        mlp = partial(cast(Experts, self.mlp), tokens=inputs["tokens"]) if self.is_hashed else self.mlp
        return self.connections[1].around(mlp, x)


# Each is built from the layer's weights, its index in the cache, and its spec.
MIXERS: dict[type[Mixer], Callable[[Loader, int, Any], MixerLayer]] = {
    AttentionSpec: Attention,
    LatentSpec: LatentAttention,
    CompressedSpec: CompressedAttention,
    DeltaSpec: DeltaNet,
    KimiDeltaSpec: KimiDeltaNet,
}


def layer_of(load: Loader, mixer: Mixer, cache_index: int, mlp: MlpLayer) -> Layer:
    connections = layer_connections(load) if load.spec.streams else None
    own = MIXERS[type(mixer)](shared_out(load, mixer), cache_index, mixer.share(load.shards))
    return Layer(own, mlp, mixer.is_recurrent, connections)


def load_layer(model: Loader, number: int, cache_index: int) -> Layer:
    load, spec, backend = model.under(f"layers.{number}"), model.spec, model.backend
    mlp: MlpLayer
    if number not in spec.expert_layers:
        mlp = Mlp.of_layer(load)
    else:
        mlp = ExpertsBesideMlp(load) if spec.experts_beside_mlp else Experts(load, number in spec.hashed_layers)
    if spec.layer_scales:
        mlp = Scaled(mlp, load.tensor("layer_scalar", 1).to(backend.device, backend.activation_dtype))
    layer = layer_of(load, spec.mixers[number], cache_index, mlp)
    layer.is_hashed = number in spec.hashed_layers
    layer.ngrams = Ngrams(load.under("ple"), spec.ngrams[number]) if number in spec.ngrams else None
    model.weights.require_all_read(load.prefix)
    return layer
