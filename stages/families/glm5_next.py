"""GLM-5.3-Flash's text model: several streams, Kimi's delta net, and sparse latent attention without RoPE."""

from dataclasses import replace
from typing import Any

from spd.stages.errors import InputError
from spd.stages.families import limited_gate, refuse_settings, with_sigmoid_experts
from spd.stages.families.deepseek_v3 import latent_attention, with_indexers
from spd.stages.mixers import LOWEST_FLOOR, KimiDeltaSpec, Mixer
from spd.stages.parts import RecordSpec, StreamSpec
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["glm5_next", "glm5_next_text"]


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    refuse_settings(config, index_kpool_always_select_tail=True)
    heads, dim, floor = config.linear_num_heads, config.linear_head_dim, config.linear_lower_bound
    if floor is None or not LOWEST_FLOOR <= floor < 0:
        raise InputError(
            f"config.json has linear_lower_bound={floor}, which is not supported. Use a model with one from "
            f"{LOWEST_FLOOR:g} up to 0."
        )
    sizes = {"key_heads": heads, "value_heads": heads, "key_dim": dim, "value_dim": dim}
    delta = KimiDeltaSpec(**sizes, kernel=config.linear_conv_kernel_dim, decay_floor=floor, sigmoid_gate=True)
    latent, ratio = replace(latent_attention(config, spec), eps=spec.eps), config.index_kpool
    keys = RecordSpec(
        width=config.index_head_dim,
        heads=config.index_n_heads,
        top=config.index_topk // ratio,
        ratio=ratio,
        weighted=True,
    )
    layers: list[Mixer] = [delta if kind == "linear_attention" else latent for kind in config.layer_types]
    return replace(
        with_sigmoid_experts(config, spec),
        own_mixers=with_indexers(config, layers, keys),
        streams=StreamSpec(count=config.hc_mult, iterations=config.hc_sinkhorn_iters, eps=config.hc_eps, averaged=True),
        kv_heads=1,  # No layer has the usual attention, which is the unit of a drafter's cache.
        gate=limited_gate(config),
    )
