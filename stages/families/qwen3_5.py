"""Qwen3.5's text model, dense or MoE: mostly gated delta net layers, and gated attention between them."""

from dataclasses import replace
from typing import Any

from spd.stages.families import layers_of_type
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    return replace(
        with_experts(config, spec) if "moe" in config.model_type else spec,
        qk_norm=True,
        gated_attention=True,
        norm_offset=1.0,
        delta_layers=layers_of_type(config, "linear_attention"),
        delta_key_heads=config.linear_num_key_heads,
        delta_value_heads=config.linear_num_value_heads,
        delta_key_dim=config.linear_key_head_dim,
        delta_value_dim=config.linear_value_head_dim,
        delta_kernel=config.linear_conv_kernel_dim,
    )


def with_experts(config: Any, spec: ModelSpec) -> ModelSpec:
    return replace(
        spec,
        expert_layers=list(range(spec.num_layers)),
        experts=config.num_experts,
        active_experts=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        shared_expert_size=config.shared_expert_intermediate_size,
    )
