"""MiniMax-M2: Mixtral's experts, which sigmoids choose, and norms that span all heads' queries and keys."""

from dataclasses import replace
from typing import Any

from spd.stages.families import refuse_settings
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["minimax_m2"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    refuse_settings(
        config, use_qk_norm=True, qk_norm_type="per_layer", scoring_func="sigmoid", shared_intermediate_size=0
    )
    return replace(
        spec,
        joint_qk_norm=True,
        expert_layers=list(range(spec.num_layers)),
        experts=config.num_local_experts,
        active_experts=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        sigmoid_routing=True,
    )
