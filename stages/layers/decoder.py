"""Chooses the classes of a decoder layer's two parts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from spd.stages.backends.interface import AttentionLayer, RoutedExperts
from spd.stages.layers.delta import DeltaNet
from spd.stages.layers.dense import Attention, Mlp
from spd.stages.layers.experts import Experts, ExpertsBesideMlp
from spd.stages.layers.latent import LatentAttention
from spd.stages.loading.loader import Loader
from spd.stages.mixers import AttentionSpec, DeltaSpec, LatentSpec, Mixer


class MixerLayer(Protocol):
    cached: list[AttentionLayer]  # its parts that have entries in a KV cache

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


# Each is built from the layer's weights, its index in the cache, and its spec.
MIXERS: dict[type[Mixer], Callable[[Loader, int, Any], MixerLayer]] = {
    AttentionSpec: Attention,
    LatentSpec: LatentAttention,
    DeltaSpec: DeltaNet,
}


def load_layer(model: Loader, number: int, cache_index: int) -> tuple[MixerLayer, MlpLayer]:
    load, spec, backend = model.under(f"layers.{number}"), model.spec, model.backend
    mixer = MIXERS[type(spec.mixers[number])](load, cache_index, spec.mixers[number])
    experts = ExpertsBesideMlp if spec.experts_beside_mlp else Experts
    mlp: MlpLayer = experts(load) if number in spec.expert_layers else Mlp.of_layer(load)
    if spec.layer_scales:
        mlp = Scaled(mlp, load.tensor("layer_scalar", 1).to(backend.device, backend.activation_dtype))
    model.weights.require_all_read(load.prefix)
    return mixer, mlp
