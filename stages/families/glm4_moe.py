"""GLM-4.5: dense layers first, and then experts that sigmoids choose, beside shared ones that always run."""

from dataclasses import replace
from typing import Any

from spd.stages.spec import ModelSpec

MODEL_TYPES = ["glm4_moe"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    return replace(
        spec,
        output_bias=False,
        qk_norm=config.use_qk_norm,
        expert_layers=list(range(config.first_k_dense_replace, spec.num_layers)),
        experts=config.n_routed_experts,
        active_experts=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        shared_expert_size=config.moe_intermediate_size * config.n_shared_experts,
        shared_expert_gated=False,
        normalise_experts=config.norm_topk_prob,
        sigmoid_routing=True,
        expert_groups=config.n_group,
        active_groups=config.topk_group,
        expert_scale=config.routed_scaling_factor,
    )
