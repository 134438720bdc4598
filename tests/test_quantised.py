"""Quantised checkpoints against their unpacked copies, `quantization=`, and the variants that we refuse."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from spd import InputError, SamplingParams
from spd.stages.loading import formats
from spd.stages.weights.quantising import LM_HEAD_PACKING, PACKINGS, pack
from tests import models
from tests.drafters import Oracle, local, scattered
from tests.heads import random_head
from tests.test_families import edit_config
from tests.test_prefix_cache import METHODS, drafting

SAMPLES = Path(__file__).parent / "samples/quantised"
NAMES = sorted(path.name for path in SAMPLES.iterdir())


def assert_unpacked_text(folder, stages=1, drafts=False, count=24, **settings):
    expected = json.loads((folder / "expected.json").read_text())
    prompt, tokens = expected["prompt"], expected["token_ids"][:count]
    oracle = Oracle(answers={tuple(prompt): tokens}, place=scattered, width=3, siblings=True)
    with local(folder, stages, oracle if drafts else "none", dtype="float32", max_context=32, **settings) as llm:
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=count, logprobs=0))
    assert result.token_ids == tokens and (result.stats["accepted"] > 0) == drafts
    assert [each["logprob"] for each in result.logprobs] == pytest.approx(expected["logprobs"][:count], abs=1e-4)


@pytest.mark.parametrize("kernels", ["torch", "native", "portable", "triton"])
@pytest.mark.parametrize("name", NAMES)
def test_each_format_gives_the_tokens_of_its_unpacked_copy(interpreted, name, kernels):
    is_slow = kernels == "triton"
    for stages, drafts in [(1, False), (3, True), (3, False), (1, True)][: 2 if is_slow else 4]:
        assert_unpacked_text(SAMPLES / name, stages, drafts, 2 + drafts if is_slow else 24, kernels=kernels)


@pytest.mark.parametrize("name", NAMES)
def test_a_matrix_may_come_in_many_pieces(name, monkeypatch):
    monkeypatch.setattr(formats, "PIECE_WEIGHTS", 24 * 32)
    assert_unpacked_text(SAMPLES / name)


def edited(name, folder, change):
    shutil.copytree(SAMPLES / name, folder, dirs_exist_ok=True)
    tensors = load_file(SAMPLES / name / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_gptqs_second_version_stores_its_zeros_as_they_are(tmp_path):
    def add_one(tensors):
        for name in tensors:
            tensors[name] += 0x11111111 if name.endswith("qzeros") else 0

    edited("gptq-act-order", tmp_path, add_one)
    edit_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"})
    assert_unpacked_text(tmp_path)


def modelopt(kind, **others):
    return {"quant_algo": kind, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]} | others


@pytest.mark.parametrize(
    ("name", "shape", "config", "beside"),
    [
        ("compressed-fp8", lambda x: x.squeeze(), None, {"quantization": modelopt("FP8")}),
        ("compressed-fp8", lambda x: x.squeeze(), modelopt("FP8"), None),
        ("compressed-fp8-dynamic", lambda x: x[:, 0], None, modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
        ("compressed-fp8-block", lambda x: x[:, None, :, None], modelopt("FP8_PB_WO", quant_method="modelopt"), None),
        ("compressed-fp8-dynamic", lambda x: x, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, None),
    ],
)
def test_modelopt_and_fbgemm_store_the_same_fp8_in_other_shapes(tmp_path, name, shape, config, beside):
    def reshape(tensors):
        tensors |= {key: shape(each.float()).contiguous() for key, each in tensors.items() if "weight_scale" in key}
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(1.0)

    edit_config(edited(name, tmp_path, reshape), quantization_config=config)
    if beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    assert_unpacked_text(tmp_path)
    with pytest.raises(InputError, match=r"quantised already \((modelopt|fbgemm_fp8)\)"):
        local(tmp_path, quantization="int8")


def test_modelopts_nvfp4_multiplies_by_its_tensors_scale(tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_packed")]:
            stem = name.removesuffix("_packed")
            tensors[stem], tensors[f"{stem}_scale_2"] = tensors.pop(name), 1 / tensors.pop(f"{stem}_global_scale")[0]

    edit_config(edited("compressed-nvfp4", tmp_path, rename), quantization_config=modelopt("NVFP4", group_size=16))
    assert_unpacked_text(tmp_path)


@pytest.mark.parametrize("kernels", ["native", "triton"])
@pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.experts.1.up_proj"])
def test_a_module_that_was_left_unquantised_runs_beside_the_others(interpreted, tmp_path, module, kernels):
    def unpack(tensors):
        name = f"model.layers.1.{module}.weight"
        scales = tensors.pop(f"{name}_scale_inv").repeat_interleave(16, 0).repeat_interleave(16, 1)
        tensors[name] = tensors[name].float() * scales

    assert_unpacked_text(edited("block-fp8-experts", tmp_path, unpack), count=3, kernels=kernels)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", lambda t: t.pop("model.layers.1.mlp.up_proj.qzeros"), "lacks the tensor .*up_proj.qzeros"),
        ("awq", lambda t: t.update({"model.layers.1.mlp.act.scales": torch.ones(64)}), "holds the tensor .*act.scales"),
        ("compressed-fp8", lambda t: t.pop("model.layers.0.mlp.up_proj.weight_scale"), "has no scales"),
        ("gptq-8", lambda t: t["model.layers.0.mlp.up_proj.g_idx"].zero_(), "g_idx does not give each group"),
    ],
)
def test_a_tensor_that_is_missing_or_left_over_is_an_error(tmp_path, name, change, message):
    with pytest.raises(InputError, match=message):
        local(edited(name, tmp_path, change))


def compressed(weights=(), **changes):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 128} | dict(weights)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}} | changes


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "bits": 3}, "gptq at 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up_proj": {"bits": 2}}}, "2 bits"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (modelopt("W4A8_AWQ"), "ModelOpt's W4A8_AWQ"),
        (compressed(transform_config={"config_groups": {}}), "transform"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
        (compressed({"type": "float", "group_size": 32}, format="mxfp4-pack-quantized"), "mxfp4"),
        (modelopt("NVFP4", group_size=32), "NVFP4 in groups of 32"),
        (compressed({"group_size": 48}), "groups of 48"),
    ],
)
def test_a_variant_is_refused_by_name_from_the_config_alone(llama, tmp_path, config, named):
    shutil.copy(Path(llama, "config.json"), tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(InputError, match=named):
        local(tmp_path)


def test_quantization_is_refused_where_it_cannot_apply(llama):
    with pytest.raises(InputError, match="quantised already"):
        local(SAMPLES / "awq", quantization="int8")
    with pytest.raises(InputError, match="int8, int4, fp8"):
        local(llama, quantization="awq")


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.008), ("int4", 0.095), ("fp8", 0.03)])
def test_packing_rounds_to_the_nearest_code(kind, error):
    weight = torch.randn(64, 200, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    unpacked = pack(weight.clone(), PACKINGS[kind]).unpacked(torch.float32)
    assert error / 2 < (unpacked - weight).norm() / weight.norm() < error and not unpacked[0].any()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", PACKINGS)
def test_quantization_gives_the_text_of_the_rounded_weights(tmp_path, kind, tied):
    model = models.save_model(tmp_path / "model", "qwen3_moe", tie_word_embeddings=tied, **models.EXPERTS)
    unpacked, tensors = shutil.copytree(model, tmp_path / "unpacked"), load_file(Path(model, "model.safetensors"))
    for name, weight in tensors.items():
        if name.endswith("_proj.weight") or ("embed" if tied else "lm_head") in name:
            tensors[name] = pack(weight.clone(), PACKINGS[kind] if "proj" in name else LM_HEAD_PACKING).unpacked(
                weight.dtype
            )
    save_file(tensors, unpacked / "model.safetensors")
    prompt = models.random_prompt(9)
    for stages, kernels in [(1, "native"), (3, "native"), (2, "torch")]:
        with local(model, stages, quantization=kind, kernels=kernels, dtype="float32") as llm:
            (result,) = llm.generate([prompt], SamplingParams(max_tokens=30, logprobs=0))
            assert llm.report()["settings"]["quantization"] == kind
        expected = models.reference_logits(str(unpacked), prompt, result.token_ids).log_softmax(1).amax(1).tolist()
        assert [each["logprob"] for each in result.logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", METHODS[1:])
def test_weights_made_for_the_unquantised_model_draft_for_the_quantised_one(llama, tmp_path, method):
    engine, prompts = (
        {"quantization": "int4", "dtype": "bfloat16"},
        [models.random_prompt(9, seed) for seed in range(4)],
    )
    sampling = SamplingParams(max_tokens=40, temperature=0.7, seed=0, logprobs=0)
    with local(llama, max_batch=1, **engine) as llm:
        expected = [result.logprobs for result in llm.generate(prompts, sampling)]
    with local(llama, 2, method, **engine | drafting(method, llama, tmp_path)) as llm:
        assert [result.logprobs for result in llm.generate(prompts, sampling)] == expected
        assert llm.report()["accepted"] > 0


def test_a_head_serves_a_checkpoint_that_was_rounded_to_float16(tmp_path):
    original = models.save_model(tmp_path / "model", "qwen2", num_hidden_layers=3, head_dim=16)
    random_head(original, tmp_path / "head", [0, 1, 3])
    with local(SAMPLES / "awq", 2, "spd", head=tmp_path / "head", width=1) as llm:
        assert llm.generate([[1, 2]], SamplingParams(max_tokens=9))[0].stats["drafted"] > 0
