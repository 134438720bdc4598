"""Qwen3-Next: Qwen3.5's layers, with the delta net's projections stored by head, and Qwen3-MoE's choice of layers."""

from dataclasses import replace
from typing import Any

from spd.stages.families import qwen3_5, qwen3_moe
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["qwen3_next"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    spec = qwen3_5.describe(config, qwen3_moe.with_experts(config, spec))
    return replace(spec, shared_expert_size=config.shared_expert_intermediate_size, delta_by_head=True)
