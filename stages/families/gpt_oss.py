"""gpt-oss: attention with sinks, a window on every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from spd.stages.families import layers_of_type, refuse_settings
from spd.stages.spec import CLAMP_LIMIT, CLAMP_SLOPE, Gate, ModelSpec

MODEL_TYPES = ["gpt_oss"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    refuse_settings(config, swiglu_limit=CLAMP_LIMIT, swiglu_alpha=CLAMP_SLOPE)
    return replace(
        spec,
        gate=Gate.CLAMPED,
        sinks=True,
        window=config.sliding_window or 0,
        window_layers=layers_of_type(config, "sliding_attention"),
        expert_layers=list(range(spec.num_layers)),
        experts=config.num_local_experts,
        active_experts=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        expert_bias=True,
        interleaved_experts=True,
    )
