"""Tiny models that are shrunk from published configs, against transformers, on every backend."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spd import InputError, SamplingParams
from spd.stages.weights.quantising import PACKINGS, pack
from tests import models
from tests.drafters import Oracle, local, scattered
from tests.processes import run, torchrun
from tests.standin import streams
from tests.test_families import FAMILIES, LATENT, SPARSE, edit_config
from tests.test_loading import PEAK_MEMORY

SIZES = {key: value for key, value in models.SHAPE.items() if key != "max_position_embeddings"}
SIZES |= {"num_hidden_layers": 3}
UNBIASED = {"attention_bias": False}
SHARING = {"num_hidden_layers": 5, "indexer_types": ["full", "full", "shared", "shared", "full"]}
SHRUNK = {
    "DeepSeek-V3": LATENT | UNBIASED,
    "Kimi-K2-Instruct": LATENT | UNBIASED | {"n_group": 1, "topk_group": 1},
    "Kimi-K2.5": LATENT | UNBIASED | {"n_group": 1, "topk_group": 1},
    "DeepSeek-V3.2": SPARSE | UNBIASED,
    "GLM-5.2-FP8": SPARSE | UNBIASED | SHARING | {"mlp_layer_types": ["dense"] + ["sparse"] * 4, "qk_head_dim": 16},
    "MiniMax-M2.5": {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 4},
    "gemma-4-26B-A4B": FAMILIES["gemma4 with experts"][1],
}
PROMPT, TOKENS = models.random_prompt(21), 12


def shrunk(shared, name, folder):
    """Returns the folder of transformers' text model, and that of a checkpoint in the published config's own layout."""
    raw = json.loads((shared / f"published/configs/{name}.json").read_text())
    text = raw.get("text_config", raw)
    text |= SIZES | SHRUNK[name] | {"dtype": "float32", "torch_dtype": "float32"}
    for each in (raw, text):
        each.pop("quantization_config", None)
    known = {key: value for key, value in text.items() if key not in ("auto_map", "use_mtp")}
    known["model_type"] = known["model_type"].replace("kimi_k2", "deepseek_v3")
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(known)))
    models.randomise(transformers.AutoModelForCausalLM.from_config(config), 0).save_pretrained(folder / "text")

    tensors = load_file(folder / "text/model.safetensors")
    if name == "Kimi-K2.5":
        tensors = {f"language_model.{key}": each for key, each in tensors.items()}
    elif text is not raw:
        tensors = {key.replace("model.", "model.language_model.", 1): each for key, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(raw | {"tie_word_embeddings": False, "eos_token_id": None}))
    return str(folder / "text"), folder


def expected(model):
    tokens = models.greedy(model, tuple(PROMPT), TOKENS)
    return tokens, models.reference_logits(model, PROMPT, tokens).log_softmax(1).amax(1).tolist()


def answer(model, stages, width, tokens, **engine):
    oracle = Oracle(answers={tuple(PROMPT): tokens}, place=scattered, width=width, siblings=True)
    with local(model, stages, oracle if width else "none", dtype="float32", max_context=64, **engine) as llm:
        first, again = (llm.generate([PROMPT], SamplingParams(max_tokens=TOKENS, logprobs=0))[0] for _ in range(2))
        assert llm.report()["cached_tokens"] > 0
    assert first.token_ids == again.token_ids == tokens and (first.stats["accepted"] > 3) == bool(width)
    return [each["logprob"] for each in first.logprobs]


@pytest.mark.parametrize("name", SHRUNK)
def test_tokens_and_logprobs_equal_transformers(shared, tmp_path, name):
    text, model = shrunk(shared, name, tmp_path)
    tokens, logprobs = expected(text)
    native = [answer(model, stages, width, tokens) for stages in (1, 3) for width in (0, 16)]
    assert all(each == native[0] for each in native) and native[0] == pytest.approx(logprobs, abs=1e-4)
    for kernels in ("torch", "portable"):
        assert answer(model, 3, 16, tokens, kernels=kernels) == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize(
    "family",
    ["glm_moe_dsa", "gemma4 with experts", "deepseek_v3", "deepseek_v32", "minimax_m2", "qwen3_next", "ministral3"],
)
@pytest.mark.every(2)
def test_the_same_in_graphs_on_cuda(any_cuda, unchecked, tmp_path, family):
    model_type, changes = FAMILIES[family]
    model = models.save_model(tmp_path, model_type, **{"num_hidden_layers": 3} | changes)
    tokens, logprobs = expected(model)
    engine = {"device": "cuda", "kernels": "triton", "max_rows": 16, "max_batch": 1}
    assert answer(model, 2, 16, tokens, **engine) == pytest.approx(logprobs, abs=1e-4)
    assert torch.cuda.is_available() and (streams.counts()["replay"] or torch.version.cuda)


def test_the_text_model_of_mistral_3(tmp_path):
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text = models.SHAPE | FAMILIES["ministral3"][1] | {"model_type": "ministral3"}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision | {"num_attention_heads": 2})
    whole = models.randomise(transformers.AutoModelForImageTextToText.from_config(config), 0)
    whole.save_pretrained(tmp_path)
    with local(tmp_path, 3) as llm:
        (result,) = llm.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    right = whole.double()(torch.tensor([PROMPT])).logits[0].log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert [each["logprob"] for each in result.prompt_logprobs[1:]] == pytest.approx(right.tolist(), abs=1e-3)


@pytest.mark.parametrize("kernels", ["native", "torch", "triton"])
@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_next", "minimax_m2", "gemma4"])
def test_an_fp8_checkpoint_gives_the_text_of_its_unpacked_copy(interpreted, tmp_path, family, kernels):
    model_type, changes = FAMILIES[family]
    plain, packed = (models.save_model(tmp_path / x, model_type, **{"num_hidden_layers": 3} | changes) for x in "ab")
    unpacked = load_file(Path(plain, "model.safetensors"))
    tensors = dict(unpacked)
    for name, weight in unpacked.items():
        if ".layers." in name and weight.dim() == 2 and not any(x in name for x in ("gate.", "weights_proj")):
            codes = pack(weight.clone(), PACKINGS["fp8"])
            tensors |= {name: codes.codes.contiguous().view(torch.float8_e4m3fn), f"{name}_scale_inv": codes.scales}
            unpacked[name] = codes.unpacked(torch.float32).contiguous()
    save_file(unpacked, Path(plain, "model.safetensors"), {"format": "pt"})
    save_file(tensors, Path(packed, "model.safetensors"))
    edit_config(packed, quantization_config={"quant_method": "fp8"})
    with local(packed, kernels=kernels, dtype="float32", max_context=32) as llm:
        (result,) = llm.generate([PROMPT], SamplingParams(max_tokens=3, logprobs=0))
    assert [each["logprob"] for each in result.logprobs] == pytest.approx(expected(plain)[1][:3], abs=1e-4)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "gemma4 with experts", "qwen3_next"])
def test_new_weights_give_a_fresh_engines_text(tmp_path, family):
    model_type, changes = FAMILIES[family]
    old, new = (
        models.save_model(tmp_path / str(i), model_type, i, **{"num_hidden_layers": 3} | changes) for i in (0, 1)
    )
    with local(old, 2, dtype="float32") as llm:
        llm.update_weights(load_file(Path(new, "model.safetensors")))
        assert llm.generate([PROMPT], SamplingParams(max_tokens=TOKENS))[0].token_ids == expected(new)[0]


def test_no_stage_begins_with_a_layer_that_shares_an_indexer(tmp_path):
    model = models.save_model(tmp_path, "glm_moe_dsa", **SPARSE | SHARING)
    with local(model, 3) as llm:
        assert llm.pipeline.plan.split == [1, 3, 1]
    with pytest.raises(InputError, match=r"layer 2.*\[0, 1, 4\]"):
        local(model, 2, layers=[2, 3])
    with pytest.raises(InputError, match="at most 3 stages"):
        local(model, 4)


@pytest.mark.slow
def test_a_rank_holds_little_more_than_its_own_layers_while_it_loads(tmp_path):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 4, "first_k_dense_replace": 0, "n_routed_experts": 24}
    sizes |= {"moe_intermediate_size": 512, "q_lora_rank": 512, "kv_lora_rank": 512, "qk_nope_head_dim": 128}
    model = models.save_model(tmp_path, "deepseek_v32", **SPARSE | sizes | {"v_head_dim": 128})
    assert run(*torchrun(2, script=PEAK_MEMORY), model, json.dumps({"layers": [2, 2], "max_context": 64})).code == 0
    half = Path(model, "model.safetensors").stat().st_size / 2
    assert all(half < int(Path(model, f"{rank}.txt").read_text()) < half + 150e6 for rank in range(2))
