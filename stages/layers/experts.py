"""A mixture of experts in place of a layer's MLP."""

from collections.abc import Iterator
from itertools import chain

from torch import Tensor

from spd.stages.backends.interface import ExpertWeights
from spd.stages.layers.dense import Mlp
from spd.stages.loading.loader import Loader


class Experts:
    def __init__(self, layer: Loader) -> None:
        spec, load = layer.spec, layer.under("mlp")
        self.norm = layer.norm("post_attention_layernorm", spec.hidden_size)
        self.router = load.linear({"gate": spec.experts}, spec.hidden_size)
        self.routed = layer.backend.experts(spec, _read_experts(load))
        self.shared = None
        if spec.shared_expert_size:
            self.shared = Mlp.load(load.under("shared_expert"), spec.shared_expert_size)
            self.shared_gate = load.linear({"shared_expert_gate": 1}, spec.hidden_size)

    def __call__(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        y = self.routed(normed, self.router(normed))
        if self.shared:
            # The sigmoid runs in float64 because PyTorch rounds it differently in the last few elements of a tensor,
            # which would make a row's result depend on its place in the batch.
            gate = self.shared_gate(normed).double().sigmoid().to(x.dtype)
            y += gate * self.shared.down(self.shared.gate_up(normed))
        return y.add_(x)


def _read_experts(load: Loader) -> Iterator[ExpertWeights]:
    """Yields each expert's weights. A checkpoint has either separate tensors per expert, or stacked ones for all."""
    count, size, hidden = load.spec.experts, load.spec.expert_size, load.spec.hidden_size

    def pieces(name: str, *shape: int) -> Iterator[Tensor]:
        return load.weights.pieces(f"{load.prefix}experts.{name}", *shape)

    if f"{load.prefix}experts.gate_up_proj" in load.weights.names:
        gate_ups = chain.from_iterable(pieces("gate_up_proj", count, 2 * size, hidden))
        downs = chain.from_iterable(pieces("down_proj", count, hidden, size))
        yield from (ExpertWeights([gate_up], [down]) for gate_up, down in zip(gate_ups, downs, strict=True))
        return
    for index in range(count):
        gate, up = (pieces(f"{index}.{name}_proj.weight", size, hidden) for name in ("gate", "up"))
        yield ExpertWeights(chain(gate, up), pieces(f"{index}.down_proj.weight", hidden, size))
