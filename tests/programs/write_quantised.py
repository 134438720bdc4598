"""Writes tests/samples/quantised: tiny checkpoints that each format's own library has packed.

Beside each is what transformers makes of its twin, which the same library has unpacked. Existing samples are kept.
Run `python -m tests.programs.write_quantised` after
`pip install --no-deps compressed-tensors==0.21.0 loguru autoawq==0.2.9 auto-gptq==0.7.1`.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import models

SAMPLES = Path(__file__).parents[1] / "samples/quantised"
SHAPE = {"num_hidden_layers": 3, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUP, PROMPT, TOKENS = 16, models.random_prompt(5), 24


def bare_import(name):
    """Imports a module without its packages' __init__.py, which in AutoAWQ and AutoGPTQ need an old transformers."""
    top, *inner, _ = name.split(".")
    folder = Path(sys.modules[top].__path__[0] if top in sys.modules else find_spec(top).submodule_search_locations[0])
    for depth in range(len(inner) + 1):
        package = sys.modules.setdefault(path := ".".join([top, *inner[:depth]]), ModuleType(path))
        package.__path__ = [str(folder.joinpath(*inner[:depth]))]
    return import_module(name)


def rewrite(folder, twin, dtype, config, pack, model_type="llama", **shape):
    """Saves a model whose projections `pack(name, weight)` has turned into (tensors by suffix, the twin's weight)."""
    models.save_model(twin, model_type, **SHAPE | shape)
    plain = {name: x.to(dtype) for name, x in load_file(twin / "model.safetensors").items()}
    tensors = dict(plain)
    for name in [
        name for name in plain if name.endswith(("_proj.weight", "experts.gate_up_proj", "experts.down_proj"))
    ]:
        parts, unpacked = pack(name, tensors.pop(name))
        plain[name] = unpacked.contiguous()
        tensors |= {name.removesuffix(".weight") + suffix: x.contiguous() for suffix, x in parts.items()}
    save_file({name: x.float() for name, x in plain.items()}, twin / "model.safetensors")
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    raw = json.loads((twin / "config.json").read_text())
    raw |= {"dtype": str(dtype).removeprefix("torch."), "quantization_config": config}
    (folder / "config.json").write_text(json.dumps(raw, indent=1))


def ranges(weight, bits, owners):
    """Returns a linear layer of `weight`, and scales and zeros that cover each group, both [outputs, groups]."""
    groups = torch.stack([weight[:, owners == group].float() for group in owners.unique()], 1)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((high - low) / (2**bits - 3)).half().float()
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.float()
    return linear, scales, (-low / scales).round() + 1


def awq(folder, twin, **shape):
    layer = bare_import("awq.modules.linear.gemm")

    def pack(_, weight):
        linear, scales, zeros = ranges(weight, 4, torch.arange(weight.shape[1]) // GROUP)
        packed = layer.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
        unpacked = layer.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T
        return {f".{name}": x for name, x in packed.state_dict().items()}, unpacked

    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    rewrite(folder, twin, torch.float16, config, pack, **shape)


def gptq(folder, twin, bits, desc_act):
    kind = bare_import("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def pack(name, weight):
        outputs, inputs = weight.shape
        owners = torch.arange(inputs) // GROUP
        if desc_act:  # q, k and v read one input and so share an order. Gate and up get different ones.
            seed = 0 if "self_attn" in name else len(name)
            owners = owners[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
        linear, scales, zeros = ranges(weight, bits, owners)
        packed = kind(bits, GROUP, inputs, outputs, bias=False)
        packed.pack(linear, scales, zeros, owners.int())
        parts = {f".{name}": x.half() if name == "scales" else x for name, x in packed.state_dict().items()}
        return parts, packed(torch.eye(inputs)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": desc_act, "sym": False}
    rewrite(folder, twin, torch.float16, config, pack)


def block_fp8(folder, twin):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    quantiser = SimpleNamespace(quantization_config=config)

    def pack(name, weight):
        codes, scales = Fp8Quantize(quantiser)._quantize_one(name, weight).values()
        unpacked = Fp8Dequantize(quantiser)._dequantize_one(codes, scales, torch.float32)
        return {".weight": codes, ".weight_scale_inv": scales}, unpacked

    rewrite(folder, twin, torch.bfloat16, config.to_dict(), pack, "qwen3_moe", **EXPERTS)


def mxfp4(folder, twin):
    """transformers packs this format only on a GPU. So the codes are random, and it unpacks them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name, weight):
        if "experts" not in name:
            return {".weight": weight}, weight
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 125, blocks.shape[:3], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    shape = {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 8}
    rewrite(folder, twin, torch.bfloat16, {"quant_method": "mxfp4"}, pack, "gpt_oss", **shape)


def compressed_tensors(folder, twin, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors.nvfp4 import base as nvfp4
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = transformers.AutoModelForCausalLM.from_pretrained(models.save_model(twin, **SHAPE), dtype=torch.bfloat16)
    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = GROUP
    if scheme.weights.block_structure:
        scheme.weights.block_structure = [GROUP, GROUP]
        scheme.input_activations.group_size = GROUP
    library.apply_quantization_config(
        model, library.QuantizationConfig(config_groups={"0": scheme}, ignore=["lm_head"])
    )
    for module in filter(lambda module: hasattr(module, "weight_scale"), model.modules()):
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        blocks = module.weight.data.unflatten(0, (rows, -1)).unflatten(2, (columns, -1))
        whole = None
        if hasattr(module, "weight_global_scale"):
            whole = module.weight_global_scale.data.copy_(generate_gparam(blocks.min()[None], blocks.max()[None]))
            module.input_global_scale.data.fill_(1)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, whole)
        module.weight_scale.data.view(rows, columns).copy_(scales)
        if not scheme.weights.symmetric:
            module.weight_zero_point.data.copy_(zeros)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    (folder / "generation_config.json").unlink()
    # The library unpacks in its scales' dtype. It gets them in float32, so that the twin's weights are not rounded.
    nvfp4.unpack_fp4_from_uint8 = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    wide, tensors = shutil.copytree(folder, twin / "wide"), load_file(folder / "model.safetensors")
    save_file({name: x.float() if "scale" in name else x for name, x in tensors.items()}, wide / "model.safetensors")
    unpacking = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True), "dtype": torch.float32}
    unpacked = transformers.AutoModelForCausalLM.from_pretrained(wide, **unpacking).state_dict()
    save_file({name: x for name, x in unpacked.items() if name.endswith(".weight")}, twin / "model.safetensors")


WRITERS = {
    "awq": partial(awq, model_type="qwen2"),
    "awq-experts": partial(awq, model_type="qwen3_moe", **EXPERTS),
    "gptq-act-order": partial(gptq, bits=4, desc_act=True),
    "gptq-8": partial(gptq, bits=8, desc_act=False),
    "block-fp8-experts": block_fp8,
    "mxfp4": mxfp4,
} | {
    f"compressed-{preset.lower().replace('_', '-')}": partial(compressed_tensors, preset=preset)
    for preset in ("W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "NVFP4")
}

if __name__ == "__main__":
    for name, write in WRITERS.items():
        if not (SAMPLES / name).exists():
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as twin:
                write(SAMPLES / name, Path(twin))
                tokens = models.greedy(twin, tuple(PROMPT), TOKENS)
                logprobs = models.reference_logits(twin, PROMPT, tokens).log_softmax(1).amax(1).tolist()
            expected = {"prompt": PROMPT, "token_ids": tokens, "logprobs": logprobs}
            (SAMPLES / name / "expected.json").write_text(json.dumps(expected) + "\n")
