"""Mixtral: a Mistral with routed experts in place of every MLP."""

from dataclasses import replace
from typing import Any

from spd.stages.spec import ModelSpec

MODEL_TYPES = ["mixtral"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    layers = list(range(spec.num_layers))
    return replace(
        spec,
        window=config.sliding_window or 0,
        window_layers=layers,
        expert_layers=layers,
        experts=config.num_local_experts,
        active_experts=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
    )
