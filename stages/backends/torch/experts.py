"""Routed experts in PyTorch, over any backend's linear maps."""

from collections.abc import Iterable

import torch
from torch import Tensor

from spd.stages.backends.interface import Backend, ExpertWeights, Linear, RoutedExperts
from spd.stages.backends.torch.linear import TorchLinear, fill, silu_gate
from spd.stages.spec import ModelSpec


class GroupedExperts(RoutedExperts):
    """Groups rows by expert, so that each expert's weights are read once.

    The host reads the router's result to size the groups, so this cannot run in a CUDA graph.
    """

    most_graph_rows = 0

    def __init__(self, spec: ModelSpec, experts: list[tuple[Linear, Linear]]) -> None:
        self._spec, self._experts = spec, experts

    @classmethod
    def load(cls, backend: Backend, spec: ModelSpec, weights: Iterable[ExpertWeights]) -> "GroupedExperts":
        size, hidden = spec.expert_size, spec.hidden_size
        experts = [
            (backend.linear(gate_up, 2 * size, hidden, gated=True), backend.linear(down, hidden, size))
            for gate_up, down in weights
        ]
        return cls(spec, experts)

    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        scores = router_logits.softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32))
        shares, chosen = scores.topk(self._spec.active_experts)  # [rows, active]
        if self._spec.normalise_experts:
            shares = shares / shares.sum(-1, keepdim=True)
        return (self._outputs(x, chosen) * shares.to(x.dtype)[..., None]).sum(1)

    def _outputs(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Returns the output of each row's chosen experts, [rows, active, hidden]."""
        order = chosen.flatten().argsort()
        counts = chosen.flatten().bincount(minlength=len(self._experts)).tolist()
        groups = zip(self._experts, x[order // chosen.shape[1]].split(counts), strict=True)
        outputs = torch.cat([down(gate_up(rows)) for (gate_up, down), rows in groups if len(rows)])
        return outputs[order.argsort()].unflatten(0, chosen.shape)


class StackedExperts(GroupedExperts):
    """For a few rows, gathers each row's expert weights on the device. That reads more, but works in a CUDA graph."""

    most_graph_rows = 8

    def __init__(self, spec: ModelSpec, gate_up: Tensor, down: Tensor) -> None:
        """`gate_up` is [experts, 2 x expert size, hidden], and `down` is [experts, hidden, expert size]."""
        pairs = zip(gate_up, down, strict=True)
        super().__init__(
            spec, [(TorchLinear(g, None, None, True), TorchLinear(d, None, None, False)) for g, d in pairs]
        )
        self._gate_up, self._down = gate_up, down

    def _outputs(self, x: Tensor, chosen: Tensor) -> Tensor:
        if len(x) > self.most_graph_rows:
            return super()._outputs(x, chosen)
        inner = silu_gate((self._gate_up[chosen] @ x[:, None, :, None])[..., 0])
        return (self._down[chosen] @ inner[..., None])[..., 0]


def stack_experts(backend: Backend, spec: ModelSpec, weights: Iterable[ExpertWeights]) -> tuple[Tensor, Tensor]:
    """Loads all experts onto the device, as [experts, 2 x expert size, hidden] and [experts, hidden, expert size]."""
    count, size, hidden = spec.experts, spec.expert_size, spec.hidden_size
    gate_up = backend.zeros(count, 2 * size, hidden, dtype=backend.dtype)
    down = backend.zeros(count, hidden, size, dtype=backend.dtype)
    for index, expert in enumerate(weights):
        fill(gate_up[index], expert.gate_up)
        fill(down[index], expert.down)
    return gate_up, down
