"""Qwen3-MoE: Qwen3's attention, with routed experts in place of most MLPs."""

from dataclasses import replace
from typing import Any

from spd.stages.spec import ModelSpec

MODEL_TYPES = ["qwen3_moe"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    window, layers = config.sliding_window or 0, list(range(spec.num_layers))
    return replace(with_experts(config, spec), qk_norm=True, window=window, window_layers=layers)


def with_experts(config: Any, spec: ModelSpec) -> ModelSpec:
    sparse = range(config.decoder_sparse_step - 1, spec.num_layers, config.decoder_sparse_step)
    return replace(
        spec,
        expert_layers=[layer for layer in sparse if layer not in config.mlp_only_layers],
        experts=config.num_experts,
        active_experts=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        normalise_experts=config.norm_topk_prob,
    )
