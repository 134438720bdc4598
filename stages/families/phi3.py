"""Phi-3 and Phi-4: a Llama whose checkpoint fuses q, k and v, and gate and up."""

from dataclasses import replace
from typing import Any

from spd.stages.spec import ModelSpec

MODEL_TYPES = ["phi3"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    return replace(
        spec,
        fused_projections=True,
        qkv_bias=False,
        output_bias=False,
        window=config.sliding_window or 0,
        window_layers=list(range(spec.num_layers)),
    )
