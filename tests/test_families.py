"""Each family and RoPE scaling against transformers, and the checkpoints that we refuse."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spd import InputError, SamplingParams
from tests import models
from tests.drafters import Oracle, always_wrong, half_right, local, scattered

WINDOW = {"use_sliding_window": True, "sliding_window": 8}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1.5, 2],
    "long_factor": [2, 5, 9],
    "partial_rotary_factor": 0.75,
}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 12, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA |= {"tie_word_embeddings": False}  # Tied to a scaled embedding, random weights only repeat the last token.
GLM = {
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 2.5,
    "use_qk_norm": True,
    "attention_bias": True,
}
LATENT = {key: value for key, value in GLM.items() if key != "use_qk_norm"} | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
}
# With few heads, many scores would be exactly 0, and transformers breaks a tie either way.
SPARSE = LATENT | {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 24}
DEEPSEEK_V4 = {
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "hash_moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
    "num_key_value_heads": 1, "head_dim": 24, "qk_rope_head_dim": 8, "q_lora_rank": 32, "sliding_window": 5,
    "o_groups": 2, "o_lora_rank": 16, "index_topk": 3, "index_head_dim": 16, "index_n_heads": 24,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 32,
}  # fmt: skip
GLM_5_NEXT = {
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 12,
    "index_topk": 12, "index_kpool": 4, "index_head_dim": 16, "index_n_heads": 24,
    "linear_head_dim": 16, "linear_num_heads": 3, "hc_mult": 3,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24,
}  # fmt: skip
QWEN_4 = models.HYBRID | models.EXPERTS | {
    "shared_expert_intermediate_size": 16, "output_gate_type": "sigmoid", "hc_lowrank": 8, "partial_rotary_factor": 0.5,
    "indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 12,
    "indexer_compress_ratio": 4, "ple_layer_ids": [2, 4], "ple_embed_dim": 24, "heads_per_ngram": 3,
    "ngram_vocab_size_base": 50, "split_ngram_parts": 4, "eos_token_id": 7,
}  # fmt: skip
GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "sliding_window": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": False,
}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA_4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
GROWING = YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama2": (
        "llama",
        {
            "num_key_value_heads": 4,
            "rope_parameters": {"rope_type": "linear", "factor": 8.0},
            "max_position_embeddings": 64,
        },
    ),
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen2": ("qwen2", WINDOW | ALTERNATING | {"rope_parameters": YARN, "max_position_embeddings": 512}),
    "qwen3": ("qwen3", WINDOW | ALTERNATING | {"rope_parameters": YARN, "max_position_embeddings": 512}),
    "qwen3_moe": ("qwen3_moe", models.EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "qwen3_5": ("qwen3_5_text", models.HYBRID | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", models.HYBRID | models.EXPERTS | {"shared_expert_intermediate_size": 16}),
    "gemma3": ("gemma3_text", ALTERNATING | GEMMA),
    "phi3": ("phi3", {"sliding_window": 8}),
    "phi4": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 400}),
    "mixtral": ("mixtral", {"sliding_window": 8, "num_local_experts": 4}),
    "glm4_moe": ("glm4_moe", GLM),
    "gpt_oss": ("gpt_oss", {"sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("deepseek_v3", LATENT | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}}),
    "deepseek_v3 without a query rank": ("deepseek_v3", LATENT | {"q_lora_rank": None, "rope_interleave": False}),
    "deepseek_v32": ("deepseek_v32", SPARSE),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        SPARSE | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "full"]},
    ),
    "gemma4": ("gemma4_text", GEMMA_4),
    "gemma4 with experts": ("gemma4_text", GEMMA_4 | GEMMA_4_EXPERTS),
    "minimax_m2": ("minimax_m2", {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 4}),
    "qwen3_next": ("qwen3_next", models.HYBRID | models.EXPERTS | {"shared_expert_intermediate_size": 16}),
    "ministral3": ("ministral3", {"rope_parameters": GROWING}),
    "deepseek_v4": ("deepseek_v4", DEEPSEEK_V4),
    "glm5_next": ("glm5_next", GLM_5_NEXT),
    "qwen4_exp": ("qwen4_exp_text", QWEN_4),
}


def assert_logprobs(model, prompt, result, tolerance):
    expected = models.reference_logits(model, prompt, result.token_ids).log_softmax(1)
    for row, entry in zip(expected, result.logprobs, strict=True):
        ours = {top["token_id"]: top["logprob"] for top in entry["top"]}
        assert row[list(ours)].tolist() == pytest.approx(list(ours.values()), abs=tolerance)


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


@pytest.mark.parametrize("count", [90, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_tokens_equal_transformers(tmp_path, family, count):
    model_type, changes = FAMILIES[family]
    model = models.save_model(tmp_path, model_type, **{"num_hidden_layers": 3} | changes)
    prompt = models.random_prompt(9)
    with local(model) as llm:
        (plain,) = llm.generate([prompt], SamplingParams(max_tokens=count, logprobs=96))
    assert models.is_greedy(model, prompt, plain.token_ids)
    assert_logprobs(model, prompt, plain, 1e-3)  # transformers keeps its norms in float32

    answers = {tuple(prompt): plain.token_ids}
    for stages, width, place, dtype in [
        (3, 1, always_wrong, "float64"),
        (3, 3, half_right, "float32"),
        (1, 4, half_right, "float32"),
    ]:
        with local(model, stages, Oracle(answers=answers, place=place, width=width), dtype=dtype) as llm:
            (result,) = llm.generate([prompt], SamplingParams(max_tokens=count))
        assert result.token_ids == plain.token_ids
        assert (result.stats["accepted"] > count / 3) == (place is half_right)


@pytest.mark.parametrize("family", ["mixtral", "glm4_moe", "qwen3_5_moe", "deepseek_v3", "minimax_m2"])
def test_experts_in_one_tensor_and_apart_are_the_same(tmp_path, family):
    (model_type, changes), prompt, results = FAMILIES[family], models.random_prompt(9), []
    for apart in (True, False):
        model = models.save_model(tmp_path / str(apart), model_type, save={"save_original_format": apart}, **changes)
        assert any(".experts.0." in name for name in load_file(Path(model, "model.safetensors"))) == apart
        with local(model, 2) as llm:
            results += llm.generate([prompt], SamplingParams(max_tokens=20, logprobs=3))
    assert results[0].logprobs == results[1].logprobs and models.is_greedy(model, prompt, results[0].token_ids)


def test_a_longer_context_has_longropes_long_factors(tmp_path):
    model, prompt = models.save_model(tmp_path, "phi3", **FAMILIES["phi4"][1]), models.random_prompt(401)
    with local(model) as llm, pytest.raises(InputError, match=r"400.*max_context"):
        llm.generate([prompt])
    with local(model, max_context=500) as llm:
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=10, logprobs=5))
    assert_logprobs(model, prompt, result, 1e-3)


def test_the_text_model_of_a_multimodal_gemma(tmp_path, caplog):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = models.SHAPE | GEMMA | {"num_hidden_layers": 7, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    whole = models.randomise(transformers.AutoModelForImageTextToText.from_config(config), 0)
    whole.save_pretrained(tmp_path)
    prompt = models.random_prompt(20)
    with caplog.at_level("INFO", "spd"), local(tmp_path, 3) as llm:
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=0))
    expected = whole.double()(torch.tensor([prompt])).logits[0].log_softmax(1)[range(19), prompt[1:]]
    assert [each["logprob"] for each in result.prompt_logprobs[1:]] == pytest.approx(expected.tolist(), abs=1e-3)
    assert "no part of its text model" in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_trees_and_prompts_around_the_windows_edge(tmp_path, dtype):
    model = models.save_model(tmp_path, "qwen3", num_hidden_layers=3, **WINDOW | ALTERNATING)
    prompts = [models.random_prompt(length, length) for length in (7, 8, 9)]
    answers = {tuple(prompt): models.greedy(model, tuple(prompt), 40) for prompt in prompts}
    oracle = Oracle(answers=answers, place=scattered, width=12, siblings=True)
    with local(model, 2, oracle, layers=[2, 1], dtype=dtype) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=40))
    assert [result.token_ids for result in results] == list(answers.values())


@pytest.mark.parametrize("max_rows", [3, 16, 200])
def test_recurrent_prefill_in_chunks_of_any_size(hybrid, max_rows):
    prompts = [models.random_prompt(length, length) for length in (1, 2, 150, 67)]
    with local(hybrid, 2, max_rows=max_rows) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=6, logprobs=5))
    for prompt, result in zip(prompts, results, strict=True):
        assert_logprobs(hybrid, prompt, result, 1e-3)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, model_type):
    text = models.SHAPE | FAMILIES[model_type][1]
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
    }
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    whole = models.randomise(
        transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager"), 0
    )
    whole.save_pretrained(tmp_path, save_original_format=False)  # which keeps all experts in one tensor
    prompt = models.random_prompt(9)
    with local(tmp_path, 3) as llm:
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=30))
    logits = whole.double()(torch.tensor([prompt + result.token_ids[:-1]])).logits[0, 8:]
    assert logits.argmax(1).tolist() == result.token_ids


def test_the_old_rope_spelling_means_the_same(tmp_path):
    changes = {"rope_parameters": YARN | {"rope_theta": 500.0}, "max_position_embeddings": 512, "num_hidden_layers": 2}
    new, prompt = models.save_model(tmp_path / "new", "qwen2", **changes), models.random_prompt(250)
    old = shutil.copytree(new, tmp_path / "old")
    scaling = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
    edit_config(old, rope_parameters=..., rope_scaling=scaling, rope_theta=500.0, max_position_embeddings=64)
    with local(old) as llm:
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=10, logprobs=5))
    assert_logprobs(new, prompt, result, 1e-3)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "custom"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "gemma4_text", "rope_parameters": ...}, "hidden_size_per_layer_input"),
        ({"model_type": "mistral3", "text_config": {"model_type": "qwen3"}}, "text model of the type 'qwen3'"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"rope_parameters": ..., "rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_refused_by_name_from_the_config_alone(llama, tmp_path, changes, named):
    shutil.copy(Path(llama, "config.json"), tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError, match=named):
        local(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.3.mlp.up_proj.weight"), "lacks the tensor model.layers.3"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head"),
        (lambda tensors: tensors.update({"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}), "q_proj.bias"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(31)}), "shape"),
    ],
)
def test_a_weight_that_is_missing_or_unloaded_is_an_error(llama, tmp_path, change, message):
    shutil.copy(Path(llama, "config.json"), tmp_path)
    tensors = load_file(Path(llama, "model.safetensors"))
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        local(tmp_path, 2)
