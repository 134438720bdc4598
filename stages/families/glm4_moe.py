"""GLM-4.5: DeepSeek's experts, behind ordinary attention."""

from dataclasses import replace
from typing import Any

from spd.stages.families import with_sigmoid_experts
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["glm4_moe"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    return replace(with_sigmoid_experts(config, spec), output_bias=False, qk_norm=config.use_qk_norm)
