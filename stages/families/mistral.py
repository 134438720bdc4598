"""Mistral: a Llama whose layers may all have a sliding window. Ministral 3's queries grow with their position."""

from dataclasses import replace
from typing import Any

from spd.stages.families import layers_of_type
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["mistral", "ministral", "ministral3", "mistral3"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    if growth := config.model_type == "ministral3" and config.rope_parameters.get("llama_4_scaling_beta"):
        spec = replace(
            spec, query_growth=growth, growth_period=config.rope_parameters["original_max_position_embeddings"]
        )
    mixed = getattr(config, "layer_types", None)
    layers = layers_of_type(config, "sliding_attention") if mixed else list(range(spec.num_layers))
    return replace(spec, window=config.sliding_window or 0, window_layers=layers)
