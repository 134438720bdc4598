"""Turns a checkpoint's config.json into a ModelSpec.

A family is a module of this package with `MODEL_TYPES`, and a `describe(config, spec)` that returns
the spec with whatever sets the family apart from a plain Llama.
"""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

from spd.stages.errors import InputError
from spd.stages.rotary import rotary_from_config
from spd.stages.spec import ModelSpec


def families() -> dict[str, ModuleType]:
    modules = [importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)]
    return {model_type: module for module in modules for model_type in module.MODEL_TYPES}


def describe_model(raw: dict[str, Any]) -> ModelSpec:
    """Builds the spec from a parsed config.json. Raises InputError for a model that spd cannot run exactly."""
    family = _find_family(raw)
    # Importing transformers takes seconds, and only the driver reads configs, so the import is not at the top.
    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**raw).get_text_config()
    except Exception as error:  # transformers validates with error types of its own
        raise InputError(f"config.json is not valid: {error}. Repair it, or download it again.") from error
    if config.hidden_act != "silu":
        raise InputError(f"The activation {config.hidden_act!r} is not supported. Use a model with silu.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale, context = rotary_from_config(config, head_dim)
    bias = getattr(config, "attention_bias", False)
    spec = ModelSpec(
        family=config.model_type,
        dtype=str(config.dtype or raw.get("dtype") or raw.get("torch_dtype") or "float32").split(".")[-1],
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, "intermediate_size", 0),
        num_layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        eps=config.rms_norm_eps,
        context=context,
        tied=raw.get("tie_word_embeddings", config.tie_word_embeddings),
        rotary_frequencies=frequencies,
        rotary_scale=scale,
        qkv_bias=bias,
        output_bias=bias,
    )
    return family.describe(config, spec)


def layers_of_type(config: Any, layer_type: str) -> list[int]:
    return [layer for layer, kind in enumerate(config.layer_types) if kind == layer_type]


def _find_family(raw: dict[str, Any]) -> ModuleType:
    known = families()
    model_type, architectures = raw.get("model_type"), raw.get("architectures") or []
    generates = all(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in architectures)
    if model_type not in known or not generates:
        raise InputError(
            f"The architecture {', '.join(architectures) or 'of this model'} (model_type {model_type!r}) is "
            f"not supported. Use a text-generation model of one of these types: {', '.join(sorted(known))}."
        )
    quantisation = raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config")
    if quantisation:
        raise InputError(
            f"This checkpoint is quantised ({quantisation.get('quant_method', 'unnamed method')}), which is "
            "not supported. Use the model's bfloat16, float16 or float32 checkpoint."
        )
    return known[model_type]
