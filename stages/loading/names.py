"""Renames the tensors of checkpoints whose names are not those that transformers holds in memory, which we use."""

# The modules between the last layer and the LM head. A model has some of them.
FINAL_MODULES = ("norm", "hc_head", "hyper_connection_mixer")

_PARTS = ("fn", "base", "scale")
_CONNECTIONS = {f"hc_{block}_{part}": f"{block}_hc.{part}" for block in ("attn", "ffn") for part in _PARTS}
_GLM_5_NEXT = _CONNECTIONS | {
    f"self_attn.{name}": f"self_attn.forget_gate.{name}" for name in ("f_a_proj", "f_b_proj", "dt_bias", "A_log")
}
_DEEPSEEK_V4 = {
    "scale": "weight_scale_inv",
    **{f"{block}_hc.weight_scale_inv": f"{block}_hc.scale" for block in ("attn", "ffn")},
    **_CONNECTIONS,
    **{f"hc_head_{part}": f"hc_head.hc_{part}" for part in _PARTS},
    "embed": "embed_tokens",
    "head": "lm_head",
    "attn": "self_attn",
    "attn_norm": "input_layernorm",
    "attn_sink": "sinks",
    "wq_a": "q_a_proj",
    "q_norm": "q_a_norm",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "self_attn.norm": "self_attn.kv_norm",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "wgate": "gate_proj",
    "ape": "position_bias",
    "compressor.norm": "compressor.kv_norm",
    "indexer.compressor": "indexer",
    "self_attn.indexer": "self_attn.compressor.indexer",
    "indexer.weights_proj": "indexer.scorer.weights_proj",
    "ffn": "mlp",
    "ffn_norm": "post_attention_layernorm",
    "gate.bias": "gate.e_score_correction_bias",
    "shared_experts.w1": "shared_experts.gate_proj",
    "shared_experts.w3": "shared_experts.up_proj",
    "shared_experts.w2": "shared_experts.down_proj",
}
# By model type: whole words of a name, which are replaced in this order. A name that we use comes out as it is.
RENAMED = {"deepseek_v4": _DEEPSEEK_V4, "glm5_next": _GLM_5_NEXT, "glm5_next_text": _GLM_5_NEXT}


def usual_name(model_type: str | None, name: str) -> str:
    if model_type not in RENAMED:
        return name
    dotted = f".{name.removeprefix('model.')}."
    for stored, usual in RENAMED[model_type].items():
        dotted = dotted.replace(f".{stored}.", f".{usual}.")
    return dotted[1:-1] if dotted.startswith((".lm_head.", ".mtp.")) else f"model{dotted[:-1]}"
