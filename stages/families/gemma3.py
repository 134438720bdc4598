"""Gemma 3's text model: a norm after each branch, and sliding-window layers with a RoPE of their own."""

from dataclasses import replace
from math import sqrt
from typing import Any

from spd.stages.families import layers_of_type, refuse_settings
from spd.stages.rotary import rotary_from_config
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["gemma3", "gemma3_text"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    refuse_settings(
        config, final_logit_softcapping=None, attn_logit_softcapping=None, use_bidirectional_attention=False
    )
    local = rotary_from_config(config, spec.head_dim, "sliding_attention")
    return replace(
        spec,
        qk_norm=True,
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=sqrt(spec.hidden_size),
        query_scale=sqrt(spec.head_dim / config.query_pre_attn_scalar),
        window=config.sliding_window or 0,
        window_layers=layers_of_type(config, "sliding_attention"),
        window_frequencies=local.frequencies,
        window_rotary_scale=local.scale,
    )
