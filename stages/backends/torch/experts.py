"""Routed experts in PyTorch, over any backend's linear maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor
from torch.nn import functional as F

from spd.stages.backends.interface import Backend, ExpertWeights, Linear, RoutedExperts
from spd.stages.backends.joined import linear_of
from spd.stages.backends.precision import widened
from spd.stages.backends.torch.linear import Held, TorchLinear
from spd.stages.spec import Gate, ModelSpec
from spd.stages.weights.packed import Weight


@dataclass
class Stack(Generic[Held]):
    """One of the two linear maps of every expert."""

    weight: Held  # [experts, outputs, inputs]
    bias: Tensor | None  # [experts, outputs]


def route(spec: ModelSpec, logits: Tensor, score_bias: Tensor | None, given: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each row's experts' weights and indices, [rows, active]. Without a `score_bias`, it takes a softmax."""
    if score_bias is None:
        shares, chosen = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32)).topk(
            spec.active_experts
        )
    else:
        wide = widened(logits)
        scores = (F.softplus(wide).sqrt() if spec.softplus_scores else wide.sigmoid()).to(score_bias.dtype)
        ranking = (scores + score_bias).unflatten(1, (spec.expert_groups, -1))
        if spec.active_groups < spec.expert_groups:  # A group is as good as its two best experts together.
            worst = ranking.topk(2).values.sum(2).topk(spec.expert_groups - spec.active_groups, largest=False).indices
            ranking = ranking.scatter(1, worst[..., None].expand(-1, -1, ranking.shape[2]), -torch.inf)
        chosen = ranking.flatten(1).topk(spec.active_experts).indices if given is None else given.long()
        shares = scores.gather(1, chosen)
    if spec.normalise_experts:
        shares = shares / shares.sum(-1, keepdim=True)
    return shares if spec.expert_scale == 1 else shares * spec.expert_scale, chosen


class GroupedExperts(RoutedExperts):
    """Groups rows by expert, so that each expert's weights are read once.

    The host reads the router's result to size the groups, so this cannot run in a CUDA graph.
    """

    fits_graphs = False

    def __init__(self, spec: ModelSpec, experts: list[tuple[Linear, Linear]], score_bias: Tensor | None) -> None:
        self._spec, self._experts, self._score_bias = spec, experts, score_bias

    @classmethod
    def load(
        cls, backend: Backend, spec: ModelSpec, weights: Sequence[ExpertWeights], score_bias: Tensor | None
    ) -> "GroupedExperts":
        experts = [
            (linear_of(backend, gate_up, None, gate_up_bias, spec.gate), linear_of(backend, [down], None, down_bias))
            for gate_up, down, gate_up_bias, down_bias in weights
        ]
        return cls(spec, experts, score_bias)

    @staticmethod
    def maps_of(
        spec: ModelSpec, gate_up: Stack[Weight], down: Stack[Weight], dtype: torch.dtype
    ) -> list[tuple[Linear, Linear]]:
        def of(stack: Stack[Weight], index: int, gate: Gate) -> Linear:
            return TorchLinear(
                stack.weight[index], None, None if stack.bias is None else stack.bias[index], gate, dtype
            )

        return [(of(gate_up, index, spec.gate), of(down, index, Gate.NONE)) for index in range(spec.experts)]

    def __call__(self, x: Tensor, router_logits: Tensor, given: Tensor | None = None) -> Tensor:
        shares, chosen = route(self._spec, router_logits, self._score_bias, given)
        shares = shares if self.scales is None else shares * self.scales[chosen]
        outputs = self._outputs(x, chosen) if self.shards.count == 1 else self._gathered(x, chosen)
        return (outputs * shares.to(x.dtype)[..., None]).sum(1)

    def _gathered(self, x: Tensor, chosen: Tensor) -> Tensor:
        own, outputs = chosen - self.shards.span(self._spec.experts).start, x.new_zeros(*chosen.shape, x.shape[1])
        rows, ranks = ((own >= 0) & (own < len(self._experts))).nonzero().unbind(1)
        if len(rows):
            outputs[rows, ranks] = self._outputs(x[rows], own[rows, ranks, None])[:, 0]
        return self.shards.add_up(outputs)

    def _outputs(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Returns the output of each row's chosen experts, [rows, active, hidden]."""
        order = chosen.flatten().argsort()
        counts = chosen.flatten().bincount(minlength=len(self._experts)).tolist()
        groups = zip(self._experts, x[order // chosen.shape[1]].split(counts), strict=True)
        outputs = torch.cat([down(gate_up(rows)) for (gate_up, down), rows in groups if len(rows)])
        return outputs[order.argsort()].unflatten(0, chosen.shape)
