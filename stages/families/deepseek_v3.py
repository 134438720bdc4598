"""DeepSeek-V3 and Kimi K2, with latent attention. DeepSeek-V3.2 and GLM-5 make it sparse."""

from dataclasses import replace
from math import gcd, log
from typing import Any

from spd.stages.errors import InputError
from spd.stages.families import with_sigmoid_experts
from spd.stages.mixers import LatentSpec, Mixer
from spd.stages.parts import RecordSpec
from spd.stages.spec import ModelSpec

SPARSE_TYPES = ["deepseek_v32", "glm_moe_dsa"]
MODEL_TYPES = ["deepseek_v3", "kimi_k2", "kimi_k25", *SPARSE_TYPES]
DRAFTERS_KV_HEADS = 8


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    yarn, mixer = config.rope_parameters, latent_attention(config, spec)
    is_scaled = yarn["rope_type"] != "default" and yarn.get("mscale_all_dim")
    magnitude = 1 + 0.1 * yarn["mscale_all_dim"] * log(max(1, yarn["factor"])) if is_scaled else 1
    interleaved = config.model_type in SPARSE_TYPES or config.rope_interleave
    layers: list[Mixer] = [replace(mixer, scale=magnitude**2 * mixer.scale, interleaved=interleaved)] * spec.num_layers
    own = dict(enumerate(layers))
    if config.model_type in SPARSE_TYPES:
        sizes = {"width": config.index_head_dim, "heads": config.index_n_heads, "top": config.index_topk}
        keys = RecordSpec(**sizes, rope=mixer.rope, interleaved=config.model_type == "glm_moe_dsa")
        own = with_indexers(config, layers, keys)
    # No layer of the model has the usual attention, but a head that is trained for it does.
    return replace(with_sigmoid_experts(config, spec), own_mixers=own, kv_heads=gcd(spec.heads, DRAFTERS_KV_HEADS))


def latent_attention(config: Any, spec: ModelSpec) -> LatentSpec:
    return LatentSpec(
        heads=spec.heads,
        query_rank=config.q_lora_rank or 0,
        latent=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        rope=spec.attention.rope,
        scale=config.qk_head_dim**-0.5,
        bias=config.attention_bias,
    )


def with_indexers(config: Any, layers: list[Mixer], keys: RecordSpec) -> dict[int, Mixer]:
    """Makes the latent layers sparse."""
    kinds, own = getattr(config, "indexer_types", ["full"] * len(layers)), dict(enumerate(layers))
    for layer, mixer in enumerate(layers):
        if isinstance(mixer, LatentSpec):
            is_shared = kinds[layer] == "shared"
            if is_shared and not isinstance(own.get(layer - 1), LatentSpec):
                raise InputError(f"config.json gives layer {layer} no indexer. Repair it, or download it again.")
            own[layer] = replace(mixer, shares_indexer=True) if is_shared else replace(mixer, indexer=keys)
    return own
