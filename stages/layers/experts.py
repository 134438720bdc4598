"""A mixture of experts in place of a layer's MLP."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from spd.stages.backends.interface import ExpertWeights, RoutedExperts
from spd.stages.backends.precision import evenly
from spd.stages.layers.dense import Mlp
from spd.stages.loading.loader import Loader
from spd.stages.loading.weights import PIECE_ELEMENTS
from spd.stages.weights.matrix import Matrix

SCORE_BIAS = "e_score_correction_bias"


class Experts:
    def __init__(self, layer: Loader, is_hashed: bool = False) -> None:
        spec, backend = layer.spec, layer.backend
        load = layer.under("block_sparse_moe" if layer.either("mlp", "block_sparse_moe.gate") != "mlp" else "mlp")
        exact = replace(load, quantization=None)  # A small error in a router's logits would choose another expert.
        self.norm, self._adds_input = layer.input_norm("post_attention_layernorm"), not spec.streams
        router = load.either("gate", "router")
        self.router = exact.linear({router: spec.experts}, spec.hidden_size, bias=spec.expert_bias)
        score_bias = self._table = None
        if is_hashed:
            shape, score_bias = (
                (spec.vocab_size, spec.active_experts),
                backend.zeros(spec.experts, dtype=backend.precise_dtype),
            )
            self._table = load.weights.indices(f"{load.prefix}{router}.tid2eid", spec.experts, *shape).to(
                backend.device
            )
            load.weights.waive(f"{load.prefix}{router}.{SCORE_BIAS}")
        elif spec.sigmoid_routing:
            owner = load if f"{load.prefix}{SCORE_BIAS}" in load.weights.names else load.under(router)
            score_bias = owner.precise(SCORE_BIAS, spec.experts)
        self.routed = _routed(load, score_bias)
        self.shared = self.shared_gate = None
        if spec.shared_expert_size:
            name = "shared_expert" if spec.shared_expert_gated else "shared_experts"
            self.shared = Mlp.load(load.under(name), spec.shared_expert_size)
            if spec.shared_expert_gated:
                self.shared_gate = exact.linear({"shared_expert_gate": 1}, spec.hidden_size)

    def __call__(self, x: Tensor, tokens: Tensor | None = None) -> Tensor:
        normed = self.norm(x) if self.norm else x
        y = self.routed(normed, self.router(normed), None if self._table is None else self._table[tokens])
        if self.shared and self.shared_gate:
            gate = evenly(Tensor.sigmoid, self.shared_gate(normed))
            y += gate * self.shared.down(self.shared.gate_up(normed))
        elif self.shared:
            y = self.shared.down(self.shared.gate_up(normed), y)
        return y.add_(x) if self._adds_input else y


class ExpertsBesideMlp:
    """Gemma 4's experts. They and the MLP each have a norm before and after, and their sum has one more."""

    def __init__(self, layer: Loader) -> None:
        spec, backend, hidden = layer.spec, layer.backend, layer.spec.hidden_size
        self._mlp = Mlp.of_layer(layer)
        names = "post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"
        self._after_mlp, self._before, self._after = (layer.norm(name, hidden) for name in names)
        router = replace(layer.under("router"), quantization=None)
        norm = backend.norm(router.tensor("scale", hidden).double() * hidden**-0.5, spec.eps)
        self._router = router.linear({"proj": spec.experts}, hidden, norm)
        self.routed = _routed(layer)
        self.routed.scales = router.precise("per_expert_scale", spec.experts)

    def __call__(self, x: Tensor) -> Tensor:
        mlp = self._mlp
        assert mlp.output_norm
        y = self._after_mlp(mlp.down(mlp.gate_up(x))) + self._after(self.routed(self._before(x), self._router(x)))
        return mlp.output_norm(y) + x


def _routed(load: Loader, score_bias: Tensor | None = None) -> RoutedExperts:
    read = _interleaved if load.spec.interleaved_experts else _stacked if load.either("", "experts") else _separate
    routed = load.backend.experts(load.spec, list(read(load.under("experts"))), score_bias)
    routed.shards, own, prefix = load.shards, load.shards.span(load.spec.experts), f"{load.prefix}experts."
    others = tuple(f"{prefix}{index}." for index in range(load.spec.experts) if index not in own)
    for name in load.weights.names if others else ():
        if name.startswith(prefix) and name.startswith(others):
            load.weights.waive(name)
    return routed


def _separate(load: Loader) -> Iterator[ExpertWeights]:
    """Each expert has tensors of its own, under Llama's names or Mixtral's."""
    size, hidden = load.spec.expert_size, load.spec.hidden_size
    *gate_up, down = ("w1", "w3", "w2") if load.either("", "0.w1") else ("gate_proj", "up_proj", "down_proj")
    for index in load.shards.span(load.spec.experts):
        matrices = [load.matrix(f"{index}.{name}.weight", size, hidden) for name in gate_up]
        yield ExpertWeights(matrices, load.matrix(f"{index}.{down}.weight", hidden, size))


def _stacked(load: Loader) -> Iterator[ExpertWeights]:
    """Two tensors hold all the experts."""
    count, size, hidden = load.spec.experts, load.spec.expert_size, load.spec.hidden_size
    for index in load.shards.span(count):
        gate_up = load.matrix("gate_up_proj", 2 * size, hidden, (index, count))
        yield ExpertWeights([gate_up], load.matrix("down_proj", hidden, size, (index, count)))


def _interleaved(load: Loader) -> Iterator[ExpertWeights]:
    """gpt-oss stacks its experts, with biases. Gate and up outputs alternate, and unquantised inputs come first."""
    count, size, hidden = load.spec.experts, load.spec.expert_size, load.spec.hidden_size
    gate_up_bias = load.tensor("gate_up_proj_bias", count, 2 * size).unflatten(1, (size, 2)).mT.flatten(1)
    down_bias = load.tensor("down_proj_bias", count, hidden)

    def matrix(name: str, outputs: int, inputs: int, index: int) -> Matrix:
        weights, stored, step = load.weights, load.prefix + name, max(1, PIECE_ELEMENTS // inputs)
        if stored not in weights.names:
            return weights.matrix(stored, outputs, inputs, (index, count))
        weights.claim(stored, (count, inputs, outputs))
        columns = [slice(start, min(start + step, outputs)) for start in range(0, outputs, step)]
        return Matrix(outputs, inputs, lambda: (weights.read(stored, index, slice(None), each).T for each in columns))

    for index in load.shards.span(count):
        gate_up = list(map(load.packed, matrix("gate_up_proj", 2 * size, hidden, index).alternate(1)))
        down = load.packed(matrix("down_proj", hidden, size, index))
        yield ExpertWeights(gate_up, down, gate_up_bias[index], down_bias[index])
