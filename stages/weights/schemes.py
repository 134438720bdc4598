"""Reads a model's `quantization_config`: refuses what we cannot run, and says how many bits each module has.

The bits serve only to plan memory before any weight is fetched. Loading goes by the tensors that it finds.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from spd.stages.errors import InputError
from spd.stages.spec import ModelSpec
from spd.stages.weights.packed import LEAST_GROUP

REMEDY = "Use its FP8, compressed-tensors, AWQ, GPTQ, MXFP4 or NVFP4 checkpoint, or a plain one with quantization=."
COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
MXFP4_BITS = 4.5
NVFP4_FORMAT, NVFP4_GROUP = "nvfp4-pack-quantized", 16
# The bits per weight of ModelOpt's kinds, with the scales as we hold them
MODELOPT_BITS = {"FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8, "FP8_PB_WO": 8.25, "NVFP4": 5, "W4A16_NVFP4": 5}


class Scheme(NamedTuple):
    method: str  # `quant_method`, or "gptq_v2"
    bits_of: Callable[[str], float]  # a module's name -> bits per weight with scales and zeros, or 0 if unquantised


def read_scheme(raw: dict[str, Any]) -> Scheme | None:
    if not (config := quantization_config(raw)):
        return None
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else "an unnamed method")
    method = str(method).lower().replace("_tensors", "-tensors")
    _require(method in READERS, method)
    try:
        return READERS[method]({"expert_dtype": raw.get("expert_dtype")} | config)
    except (AttributeError, TypeError, KeyError, re.error) as error:
        raise InputError(f"The model's {method} settings are not valid ({error!r}). Download it again.") from error


def with_bits(spec: ModelSpec, bits_of: Callable[[str], float]) -> ModelSpec:
    """Notes the packed sizes in the spec. Each part of a layer is taken to be packed as its last map is."""

    def last_maps(layer: int) -> list[str]:
        has_mixtrals_names = spec.family in ("mixtral", "minimax_m2")
        expert = "block_sparse_moe.experts.0.w2" if has_mixtrals_names else "mlp.experts.0.down_proj"
        shared = "mlp.shared_expert.down_proj" if spec.shared_expert_gated else "mlp.shared_experts.down_proj"
        if spec.experts_beside_mlp:
            expert, shared = "experts.0.down_proj", "mlp.down_proj"
        return [spec.mixers[layer].last_map, expert if layer in spec.expert_layers else "mlp.down_proj", shared]

    layers = [[bits_of(f"model.layers.{i}.{name}") for name in last_maps(i)] for i in range(spec.num_layers)]
    return replace(spec, layer_bits=layers, lm_head_bits=0 if spec.tied else bits_of("lm_head"))


def quantization_config(raw: dict[str, Any]) -> dict[str, Any] | None:
    configs = [raw.get("quantization_config"), (raw.get("text_config") or {}).get("quantization_config")]
    return next(filter(None, [*configs, raw.get("compression_config")]), None)


def _require(holds: object, what: str) -> None:
    if not holds:
        raise InputError(f"This checkpoint is quantised with {what}, which is not supported. {REMEDY}")


def _per_weight(method: str, bits: Any, group: int | None, group_bits: int) -> float:
    _require(bits in (4, 8), f"{method} at {bits} bits")
    if group is None or group < 0:  # a scale for each row
        return bits
    _require(group >= LEAST_GROUP and group.bit_count() == 1, f"{method} in groups of {group}")
    return bits + group_bits / group


def _unless_skipped(bits: float, config: dict[str, Any]) -> Callable[[str], float]:
    keys = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    listed = [name for key in keys for name in config.get(key) or ()]
    patterns = (re.escape(_plain(name)).replace(r"\*", ".*") for name in ["lm_head", *listed])
    skipped = re.compile(rf"(^|\.)({'|'.join(patterns)})(\.|$)")
    return lambda name: 0 if skipped.search(name) else bits


def _plain(name: str) -> str:
    """Returns the name that a module of a multimodal checkpoint has in a text-only one."""
    return name.replace("language_model.", "")


def _fp8(config: dict[str, Any]) -> Scheme:
    _require(config.get("fmt", "e4m3") in ("e4m3", "float8_e4m3fn"), f"fp8 in the format {config.get('fmt')}")
    rows, group = config.get("weight_block_size") or (1, None)
    _require(rows.bit_count() == 1, f"fp8 in blocks of {rows} rows")
    bits = _unless_skipped(_per_weight("fp8", 8, group, 32), config)
    has_fp4 = config["expert_dtype"] == "fp4"
    return Scheme("fp8", lambda name: MXFP4_BITS if has_fp4 and ".experts." in name else bits(name))


def _fbgemm_fp8(config: dict[str, Any]) -> Scheme:
    return Scheme("fbgemm_fp8", _unless_skipped(8, config))


def _modelopt(config: dict[str, Any]) -> Scheme | None:
    config = config.get("quantization", config)
    if config["quant_algo"] is None:  # Only its KV cache was quantised.
        return None
    kind = config["quant_algo"].upper()
    _require(kind in MODELOPT_BITS, f"ModelOpt's {kind}")
    group = config.get("group_size") or NVFP4_GROUP
    _require("NVFP4" not in kind or group == NVFP4_GROUP, f"{kind} in groups of {group}")
    return Scheme("modelopt", _unless_skipped(MODELOPT_BITS[kind], config))


def _awq(config: dict[str, Any]) -> Scheme:
    version, bits = str(config.get("version") or config.get("format") or "gemm").lower(), config.get("bits", 4)
    _require(version == "gemm", f"awq in its {version} layout")
    _require(bits == 4, f"awq at {bits} bits")
    _require(config.get("zero_point", True), "awq without zero points")
    return Scheme("awq", _unless_skipped(_per_weight("awq", bits, config.get("group_size", 128), 24), config))


def _gptq(config: dict[str, Any]) -> Scheme:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    layout = "marlin" if config.get("is_marlin_format") else layout
    _require(layout in ("gptq", "gptq_v2"), f"gptq in the {layout} layout")
    _require(config.get("pack_dtype", "int32") == "int32", f"gptq in words of {config.get('pack_dtype')}")
    for key in ("rotation", "adapter"):
        _require(not config.get(key), f"gptq with its {key}")

    def bits(settings: dict[str, Any]) -> float:
        return _per_weight("gptq", settings.get("bits"), settings.get("group_size", -1), 24)

    # A pattern that starts with "-:" leaves its modules out. Any other overrides their settings.
    rules = [
        (re.compile(re.sub("^[-+]:", "", pattern)), 0 if pattern.startswith("-:") else bits(config | own))
        for pattern, own in (config.get("dynamic") or {}).items()
    ]
    rules += [(re.compile("lm_head"), bits(config) if config.get("lm_head") else 0)]
    others = _unless_skipped(bits(config), config)
    return Scheme(layout, lambda name: next((each for rule, each in rules if rule.match(name)), others(name)))


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    name = "compressed-tensors"
    _require(not config.get("transform_config"), f"{name} with a transform")
    for key in ("sparsity_config", "moe_sparsity_config"):  # The dense format stores its zeros like any weight.
        stored = (config.get(key) or {"format": "dense"}).get("format")
        _require(stored == "dense", f"{name} with sparsity in the format {stored}")
    rules = [(_matcher(config.get("ignore") or ()), 0.0)]
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        layout, bits = group.get("format") or config.get("format"), weights["num_bits"]
        rows, size = weights.get("block_structure") or (1, weights.get("group_size"))
        per_weight = _per_weight(name, bits, size, 16 if weights.get("symmetric", True) else 24)
        _require(layout in (*COMPRESSED_FORMATS, NVFP4_FORMAT), f"{name} in the format {layout}")
        is_fp4 = bits == 4 and weights.get("type", "int") != "int"
        _require(not is_fp4 or size == NVFP4_GROUP, f"{name} in 4-bit floats in groups of {size}")
        _require(rows.bit_count() == 1, f"{name} in blocks of {rows} rows")
        rules.append((_matcher(group.get("targets") or ()), per_weight))
    return Scheme(name, lambda module: next((bits for matches, bits in rules if matches(module)), 0))


def _matcher(entries: Iterable[str]) -> Callable[[str], bool]:
    """An entry is a class's name, a module's name, or "re:" and a pattern."""
    names = {_plain(entry) for entry in entries}
    patterns = [re.compile(_plain(entry)[3:]) for entry in entries if entry.startswith("re:")]
    return lambda name: "Linear" in names or name in names or any(each.match(name) for each in patterns)


def _mxfp4(_: dict[str, Any]) -> Scheme:
    return Scheme("mxfp4", lambda name: MXFP4_BITS if ".experts." in name else 0)


READERS: dict[str, Callable[[dict[str, Any]], Scheme | None]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
}
