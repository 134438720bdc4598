"""Gemma 4's text model: full layers with larger heads of their own, normalised values, and perhaps experts."""

from dataclasses import replace
from math import sqrt
from typing import Any

from spd.stages.errors import InputError
from spd.stages.families import refuse_settings
from spd.stages.mixers import Mixer
from spd.stages.rotary import rotary_from_config
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["gemma4", "gemma4_text"]


def usual_layer(config: Any) -> tuple[Any, str]:
    return config.per_layer_config[0], config.layer_types[0]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    refuse_settings(config, hidden_size_per_layer_input=0, num_kv_shared_layers=0)
    if config.use_bidirectional_attention == "all":
        raise InputError("config.json has use_bidirectional_attention=all. Use a model that generates text.")

    def mixer(layer: int, kind: str) -> Mixer:
        own, is_full = config.per_layer_config[layer], kind == "full_attention"
        return replace(
            spec.attention,
            kv_heads=own.num_key_value_heads,
            head_dim=own.head_dim,
            rope=rotary_from_config(own, own.head_dim, kind).rope,
            window=0 if is_full else config.sliding_window,
            qk_norm=True,
            score_scale=sqrt(own.head_dim),
            value_norm=True,
            values_from_keys=is_full and config.attention_k_eq_v,
        )

    if config.enable_moe_block:
        spec = replace(
            spec,
            expert_layers=list(range(spec.num_layers)),
            experts=config.num_experts,
            active_experts=config.top_k_experts,
            expert_size=config.moe_intermediate_size,
            shared_expert_size=config.intermediate_size,
            experts_beside_mlp=True,
        )
    return replace(
        spec,
        own_mixers={layer: mixer(layer, kind) for layer, kind in enumerate(config.layer_types)},
        output_norms=True,
        layer_scales=True,
        embedding_scale=sqrt(spec.hidden_size),
        logit_cap=config.final_logit_softcapping or 0.0,
    )
