"""Turns a checkpoint's config.json into a ModelSpec.

A family is a module of this package with `MODEL_TYPES`, and a `describe(config, spec)` that returns
the spec with whatever sets the family apart from a plain Llama. If its head size or its RoPE differs by layer, its
`usual_layer(config)` returns the config and the type of the layer that the spec's own fields describe.
"""

import importlib
import pkgutil
from copy import deepcopy
from dataclasses import replace
from types import ModuleType
from typing import Any

from spd.stages.errors import InputError
from spd.stages.rotary import rotary_from_config
from spd.stages.spec import SILU_LIMIT, Gate, ModelSpec
from spd.stages.weights.schemes import read_scheme, with_bits

GATES = {"silu": Gate.SILU, "gelu_pytorch_tanh": Gate.GELU}
KNOWN_AS = {"kimi_k2": "deepseek_v3"}  # transformers' name for a model type that it does not list


def families() -> dict[str, ModuleType]:
    modules = [importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)]
    return {model_type: module for module in modules for model_type in module.MODEL_TYPES}


def describe_model(raw: dict[str, Any], max_context: int | None = None) -> ModelSpec:
    """Builds the spec from a parsed config.json. Raises InputError for a model that spd cannot run exactly."""
    family, scheme = _find_family(raw), read_scheme(raw)
    # Importing transformers takes seconds, and only the driver reads configs, so the import is not at the top.
    from transformers import AutoConfig

    model_type = KNOWN_AS.get(raw["model_type"], raw["model_type"])
    try:
        config = AutoConfig.for_model(**deepcopy(raw) | {"model_type": model_type}).get_text_config()
    except Exception as error:  # transformers validates with error types of its own
        raise InputError(f"config.json is not valid: {error}. Repair it, or download it again.") from error
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in GATES:
        raise InputError(f"The activation {activation!r} is not supported. Use a model with {' or '.join(GATES)}.")
    usual, layer_type = family.usual_layer(config) if hasattr(family, "usual_layer") else (config, "full_attention")
    head_dim = getattr(usual, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary = rotary_from_config(usual, head_dim, layer_type, max_context or 0)
    dtype = config.dtype or raw.get("dtype") or raw.get("torch_dtype") or ("bfloat16" if scheme else "float32")
    bias = getattr(config, "attention_bias", False)
    spec = ModelSpec(
        family=config.model_type,
        dtype=str(dtype).split(".")[-1],
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, "intermediate_size", 0),
        num_layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=usual.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        eps=config.rms_norm_eps,
        context=rotary.context,
        tied=raw.get("tie_word_embeddings", config.tie_word_embeddings),
        rotary_frequencies=rotary.frequencies,
        rotary_scale=rotary.scale,
        long_rotary=rotary.is_long,
        gate=GATES[activation],
        qkv_bias=bias,
        output_bias=bias,
    )
    if config.model_type not in family.MODEL_TYPES:
        raise InputError(
            f"This {model_type} has a text model of the type {config.model_type!r}, which is not supported. Use one "
            f"of these types: {', '.join(family.MODEL_TYPES)}."
        )
    spec = family.describe(config, spec)
    if len({mixer.cache_format for mixer in spec.mixers if mixer.is_recurrent}) > 1:
        raise InputError("This model's recurrent layers differ in kind or size. Use one in which they are alike.")
    return replace(with_bits(spec, scheme.bits_of), quantised=scheme.method) if scheme else spec


def refuse_settings(config: Any, **required: Any) -> None:
    """Raises if the config gives one of these settings another value, since the shared layers have only that one."""
    for name, value in required.items():
        if (found := getattr(config, name, value)) != value and (found or value):
            raise InputError(f"config.json has {name}={found}, which is not supported. Use a model with {value}.")


def layers_of_type(config: Any, layer_type: str) -> list[int]:
    return [layer for layer, kind in enumerate(config.layer_types) if kind == layer_type]


def with_sigmoid_experts(config: Any, spec: ModelSpec) -> ModelSpec:
    """DeepSeek's MLPs: dense ones first, and then experts that sigmoids choose, beside shared ones that always run."""
    refuse_settings(config, scoring_func="sigmoid", moe_layer_freq=1, mlp_bias=False)
    kinds = getattr(config, "mlp_layer_types", None)
    layers = range(0 if kinds else config.first_k_dense_replace, spec.num_layers)
    return replace(
        spec,
        expert_layers=[layer for layer in layers if not kinds or kinds[layer] == "sparse"],
        experts=config.n_routed_experts,
        active_experts=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        shared_expert_size=config.moe_intermediate_size * config.n_shared_experts,
        shared_expert_gated=False,
        normalise_experts=config.norm_topk_prob,
        sigmoid_routing=True,
        expert_groups=config.n_group,
        active_groups=config.topk_group,
        expert_scale=config.routed_scaling_factor,
    )


def limited_gate(config: Any) -> Gate:
    refuse_settings(config, hidden_act="silu", swiglu_limit=SILU_LIMIT)
    return Gate.LIMITED


def _find_family(raw: dict[str, Any]) -> ModuleType:
    known = families()
    model_type, architectures = raw.get("model_type"), raw.get("architectures") or []
    generates = all(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in architectures)
    if model_type not in known or not generates:
        raise InputError(
            f"The architecture {', '.join(architectures) or 'of this model'} (model_type {model_type!r}) is "
            f"not supported. Use a text-generation model of one of these types: {', '.join(sorted(known))}."
        )
    return known[model_type]
