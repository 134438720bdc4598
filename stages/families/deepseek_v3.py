"""DeepSeek-V3 and Kimi K2, with latent attention. DeepSeek-V3.2 and GLM-5 make it sparse."""

from dataclasses import replace
from math import gcd, log
from typing import Any

from spd.stages.errors import InputError
from spd.stages.families import with_sigmoid_experts
from spd.stages.mixers import LatentSpec, Mixer
from spd.stages.spec import ModelSpec

SPARSE_TYPES = ["deepseek_v32", "glm_moe_dsa"]
MODEL_TYPES = ["deepseek_v3", "kimi_k2", "kimi_k25", *SPARSE_TYPES]
DRAFTERS_KV_HEADS = 8


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    yarn = config.rope_parameters
    is_scaled = yarn["rope_type"] != "default" and yarn.get("mscale_all_dim")
    magnitude = 1 + 0.1 * yarn["mscale_all_dim"] * log(max(1, yarn["factor"])) if is_scaled else 1
    mixer = LatentSpec(
        heads=spec.heads,
        query_rank=config.q_lora_rank or 0,
        latent=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        rope=spec.attention.rope,
        scale=magnitude**2 * config.qk_head_dim**-0.5,
        interleaved=config.model_type in SPARSE_TYPES or config.rope_interleave,
        bias=config.attention_bias,
    )
    layers: dict[int, Mixer] = dict.fromkeys(range(spec.num_layers), mixer)
    if config.model_type in SPARSE_TYPES:
        shared = replace(mixer, top=config.index_topk, index_interleaved=config.model_type == "glm_moe_dsa")
        full = replace(shared, index_heads=config.index_n_heads, index_dim=config.index_head_dim)
        kinds = getattr(config, "indexer_types", ["full"] * spec.num_layers)
        if kinds[0] == "shared":
            raise InputError("config.json gives the first layer no indexer. Repair it, or download it again.")
        layers = {layer: shared if kinds[layer] == "shared" else full for layer in layers}
    # No layer of the model has the usual attention, but a head that is trained for it does.
    return replace(with_sigmoid_experts(config, spec), own_mixers=layers, kv_heads=gcd(spec.heads, DRAFTERS_KV_HEADS))
