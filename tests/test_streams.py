"""The families whose layers pass on several hidden states: DeepSeek-V4, GLM-5.3-Flash and Qwen4-Exp."""

import json
import re
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spd import InputError, SamplingParams
from spd.stages.families import describe_model
from spd.stages.layers import ngrams
from spd.stages.loading.names import usual_name
from spd.stages.spec import ModelSpec
from tests import models
from tests.drafters import Oracle, local, scattered
from tests.standin import streams
from tests.test_eagle_and_mtp import PROMPT_LENGTH, chained_logits, steps_of
from tests.test_families import DEEPSEEK_V4, FAMILIES, edit_config

NAMES = ["deepseek_v4", "glm5_next", "qwen4_exp"]
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def saved(folder, family, seed=0, save=None, **changes):
    model_type, shape = FAMILIES[family]
    return models.save_model(folder, model_type, seed, save, **{"num_hidden_layers": 3} | shape | changes)


def rewritten(model, change):
    path = Path(model, "model.safetensors")
    save_file(change(load_file(path)), path, {"format": "pt"})
    return model


def answers(model, prompts, count=8, stages=1, speculation="none", **engine):
    with local(model, stages, speculation, **{"dtype": "float32", "max_context": 384} | engine) as llm:
        return llm.generate(prompts, SamplingParams(max_tokens=count, logprobs=0, ignore_eos=True))


def logprobs(result):
    return [each["logprob"] for each in result.logprobs]


def assert_like_transformers(model, prompt, result):
    expected = models.reference_logits(model, prompt, result.token_ids).log_softmax(1).max(1)
    assert result.token_ids == expected.indices.tolist()
    assert logprobs(result) == pytest.approx(expected.values.tolist(), abs=3e-4)


def oracle_of(prompts, results):
    known = {tuple(prompt): result.token_ids for prompt, result in zip(prompts, results, strict=True)}
    return Oracle(answers=known, place=scattered, width=16, siblings=True)


def as_deepseek_names_it(name):
    return name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")


def published_v4(tensors):
    return {as_deepseek_names_it(name).replace("attn.norm", "attn.kv_norm"): x for name, x in tensors.items()}


def test_deepseek_v4_with_its_published_config_and_names(shared, tmp_path):
    """Its window and its groups keep their real sizes. One answer closes the second large group."""
    raw = json.loads((shared / "published/configs/DeepSeek-V4-Flash.json").read_text())
    real = ("layer_types", "mlp_layer_types", "compress_rates", "sliding_window", "intermediate_size")
    raw |= {
        key: value
        for key, value in (models.SHAPE | DEEPSEEK_V4).items()
        if key not in (*real, "max_position_embeddings")
    }
    raw |= {"torch_dtype": "float32", "index_topk": 8}
    del raw["quantization_config"], raw["expert_dtype"]
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(raw)))
    models.randomise(transformers.AutoModelForCausalLM.from_config(config), 0).save_pretrained(tmp_path / "theirs")
    save_file(published_v4(load_file(tmp_path / "theirs/model.safetensors")), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(raw))

    prompts = [models.random_prompt(250)]
    (plain,) = answers(tmp_path, prompts, 14)
    assert_like_transformers(str(tmp_path / "theirs"), prompts[0], plain)
    for stages, rows in ((1, 512), (3, 19)):
        (drafted,) = answers(tmp_path, prompts, 14, stages, oracle_of(prompts, [plain]), max_rows=rows)
        assert drafted.logprobs == plain.logprobs and drafted.stats["accepted"] > 5


@pytest.mark.parametrize("family", NAMES)
@pytest.mark.parametrize(("kernels", "stages"), [("native", 1), ("native", 3), ("torch", 3)])
def test_trees_in_a_batch_after_a_shared_prefix(tmp_path, family, kernels, stages):
    """The window blocks are used many times over. Qwen's n-grams meet their separator."""
    model, stem = saved(tmp_path, family), models.random_prompt(67)
    prompts = [[*stem, 7, 3], [*stem, 1, 2, 7], [5], models.random_prompt(150, 1)]
    plain = answers(model, prompts, 20, kernels=kernels)
    engine = {"kernels": kernels, "dtype": "float32", "max_context": 192, "max_rows": 24, "max_batch": 3}
    with local(model, stages, oracle_of(prompts, plain), **engine) as llm:
        params = SamplingParams(max_tokens=20, logprobs=0, ignore_eos=True)
        results = llm.generate(prompts[:1], params) + llm.generate(prompts, params)
        assert llm.report()["cached_tokens"] >= 64 and llm.pipeline.size.window_blocks
    for prompt, result in zip(prompts[:1] + prompts, results, strict=True):
        assert_like_transformers(model, prompt, result)
        assert result.stats["accepted"] > 5
    assert kernels == "torch" or list(map(logprobs, results[1:])) == list(map(logprobs, plain))


@pytest.mark.parametrize("family", NAMES)
def test_the_same_in_graphs_on_cuda(any_cuda, unchecked, tmp_path, family):
    model, prompts = saved(tmp_path, family), [models.random_prompt(37)]
    oracle = oracle_of(prompts, answers(model, prompts, 12))
    engine = {"device": "cuda", "kernels": "triton", "max_rows": 16, "max_batch": 1, "max_context": 64}
    plain, drafted = (answers(model, prompts, 12, *how, **engine)[0] for how in ((1, "none"), (3, oracle)))
    assert_like_transformers(model, prompts[0], drafted)
    assert drafted.logprobs == plain.logprobs and drafted.stats["accepted"] > 3
    assert streams.counts()["replay"] or torch.version.cuda


@pytest.mark.parametrize("family", NAMES)
def test_an_fp8_cache_changes_the_text_a_little_and_the_same_in_a_tree(interpreted, tmp_path, family):
    model, prompts = saved(tmp_path, family, num_experts_per_tok=4), [models.random_prompt(9)]
    exact, rounded = (answers(model, prompts, 6, cache_dtype=dtype) for dtype in ("auto", "fp8"))
    assert 0 < abs(logprobs(exact[0])[0] - logprobs(rounded[0])[0]) < 0.3
    for kernels in ("native", "triton"):
        (tree,) = answers(model, prompts, 6, 2, oracle_of(prompts, rounded), cache_dtype="fp8", kernels=kernels)
        assert logprobs(tree) == pytest.approx(logprobs(rounded[0]), abs=1e-3)


@pytest.mark.parametrize("kernels", ["native", "torch", "triton"])
@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
def test_the_mlps_gates_are_limited(interpreted, tmp_path, family, kernels):
    def louder(tensors):
        return {name: x * (8 if re.search("ffn_norm|post_attention", name) else 1) for name, x in tensors.items()}

    model, prompt = rewritten(saved(tmp_path, family, routed_scaling_factor=0.1), louder), models.random_prompt(9)
    assert_like_transformers(model, prompt, *answers(model, [prompt], 2, kernels=kernels))


@pytest.mark.parametrize("kernels", ["native", "torch", "triton"])
def test_deepseek_v4s_fp4_experts_and_powers_of_two(interpreted, tmp_path, kernels):
    """The published form: FP4 in signed bytes and FP8 in blocks, each with a `scale` that is an exponent."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "intermediate_size": 64}
    plain, packed = (saved(tmp_path / name, "deepseek_v4", **sizes) for name in "ab")
    tensors, stored, generator = load_file(Path(plain, "model.safetensors")), {}, torch.Generator().manual_seed(0)
    for name, weight in tensors.items():
        stored[name], is_fp4 = weight, ".experts." in name
        if is_fp4 or re.search(r"attn\.w|wq_b|shared_experts", name):
            block = (1, 32) if is_fp4 else (16, 16)
            exponents = torch.randint(
                -5, -3, (-(-len(weight) // block[0]), -(-weight.shape[1] // block[1])), generator=generator
            )
            scales = exponents.exp2().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight)]
            if is_fp4:
                codes = torch.randint(16, weight.shape, generator=generator, dtype=torch.uint8)
                stored[name], values = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8), FP4_VALUES[codes.long()]
            else:
                stored[name] = values = (weight / scales).to(torch.float8_e4m3fn)
            stored[name.replace(".weight", ".scale")] = exponents.exp2().to(torch.float8_e8m0fnu)
            tensors[name] = values.float() * scales
    rewritten(plain, lambda _: tensors)
    rewritten(packed, lambda _: published_v4(stored))
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]}
    edit_config(packed, quantization_config=scheme, expert_dtype="fp4")
    prompt = models.random_prompt(21)
    assert_like_transformers(plain, prompt, *answers(packed, [prompt], 3, kernels=kernels))


def test_an_ngram_table_in_fp8(tmp_path):
    def coded(name, x):
        return (x * 8).to(torch.float8_e4m3fn) if ".shard_" in name else x

    plain, packed = (saved(tmp_path / name, "qwen4_exp") for name in "ab")
    scales = {f"model.layers.{i}.ple.ple_embedding.ngram_embedding.weight_scale": torch.tensor([1 / 8]) for i in (1, 3)}
    rewritten(packed, lambda tensors: {name: coded(name, x) for name, x in tensors.items()} | scales)
    rewritten(plain, lambda tensors: {k: coded(k, x).float() / 8 if ".shard_" in k else x for k, x in tensors.items()})
    prompt = models.random_prompt(21)
    assert_like_transformers(plain, prompt, *answers(packed, [prompt], 3))


@pytest.mark.parametrize("family", NAMES)
def test_the_names_that_transformers_holds_load_too(tmp_path, family, caplog):
    models_ = [saved(tmp_path / str(x), family, save={"save_original_format": x}) for x in (True, False)]
    with caplog.at_level("WARNING", "spd"):
        first, second = (answers(model, [models.random_prompt(21)])[0] for model in models_)
    assert first.logprobs == second.logprobs and "no part of its text model" not in caplog.text
    held = load_file(Path(models_[1], "model.safetensors"))
    assert all(usual_name(FAMILIES[family][0], name) == name for name in held)


@pytest.mark.parametrize("family", NAMES)
def test_new_weights_in_two_halves_give_a_fresh_engines_text(tmp_path, family):
    old, new = (saved(tmp_path / str(seed), family, seed) for seed in (0, 1))
    pairs, prompt = list(load_file(Path(new, "model.safetensors")).items()), models.random_prompt(21)
    with local(old, 2, dtype="float32") as llm:
        llm.update_weights(pairs[::2])
        llm.update_weights(pairs[1::2])
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=5, logprobs=0, ignore_eos=True))
    assert_like_transformers(new, prompt, result)


@pytest.mark.parametrize("family", NAMES)
def test_random_and_packed_weights_run(tmp_path, family):
    model, prompts = saved(tmp_path, family, hidden_size=64), [[1, 2, 3] * 9]
    edit_config(model, random_weights=True)
    plain = answers(model, prompts, 12, quantization="int8")
    (drafted,) = answers(model, prompts, 12, 2, oracle_of(prompts, plain), quantization="int8")
    assert plain[0].token_ids == drafted.token_ids and drafted.stats["accepted"] > 3


@pytest.mark.parametrize("family", NAMES)
def test_other_ranks_get_the_same_spec(tmp_path, family):
    spec = describe_model(json.loads(Path(saved(tmp_path, family), "config.json").read_text()))
    assert ModelSpec.from_json(json.loads(json.dumps(asdict(spec)))) == spec


@pytest.mark.parametrize("family", NAMES)
def test_the_planner_counts_the_parameters_that_there_are(tmp_path, family):
    model = saved(tmp_path, family)
    spec = describe_model(json.loads(Path(model, "config.json").read_text()))
    small = re.compile("visual|conv1d|tid2eid|ape$|shared_expert_gate")
    tensors = {
        k: x for k, x in load_file(Path(model, "model.safetensors")).items() if x.dim() > 1 and not small.search(k)
    }
    stored = sum(x.numel() * (2 if name.endswith("_fn") else 1) for name, x in tensors.items() if ".layers." in name)
    layers = range(spec.num_layers)
    assert sum(map(spec.layer_parameters, layers)) + spec.host_bytes(layers, 1) == stored


MTP_LAYERS = {
    "deepseek_v4": {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
    "glm5_next": {"layer_types": ["full_attention"], "mlp_layer_types": ["sparse"]},
    "qwen4_exp": {"layer_types": ["full_attention"], "ple_layer_ids": []},
}


def with_mtp(folder, family):
    """Gives a model the layer of another, of one layer, under the published names. Returns it and the layer's step."""
    model, donor = (
        saved(folder / "model", family),
        saved(folder / "donor", family, 1, num_hidden_layers=1, **MTP_LAYERS[family]),
    )
    target, block, generator = models.reference(model), models.reference(donor).get_decoder(), torch.Generator()
    embed, is_qwen, layer = target.get_input_embeddings(), family == "qwen4_exp", block.layers[0]
    shapes = (32,), (128 if is_qwen else 32,), (32, 32), (32, 32)
    e_gain, h_gain, e_map, h_map = (
        torch.randn(x, generator=generator.manual_seed(i)).double() for i, x in enumerate(shapes)
    )
    e_map, h_map, eps = e_map / 6, h_map / 6, block.config.rms_norm_eps

    def step(tokens, states):
        token = torch.rms_norm(embed(tokens), (32,), e_gain + is_qwen, eps) @ e_map.T
        normed = torch.rms_norm(states.unflatten(2, (-1, len(h_gain))), h_gain.shape, h_gain + is_qwen, eps)
        x = normed.flatten(2).unflatten(2, (-1, 32)) @ h_map.T + token[:, :, None]
        if family == "glm5_next":
            x = x[:, :, 0]
            x = x + layer.self_attn(layer.input_layernorm(x), torch.arange(x.shape[1] + 1)[None])[0]
            x = block.norm(x + layer.mlp(layer.post_attention_layernorm(x)))
            return x, target.lm_head(x)
        with layer.register_forward_pre_hook(lambda *_: x.flatten(2) if is_qwen else x), kept_output(layer) as outputs:
            final = block(tokens, use_cache=False).last_hidden_state
        return outputs[0].flatten(2), target.lm_head(final)

    stored = {
        as_deepseek_names_it(k).removeprefix("language_model."): x
        for k, x in load_file(Path(donor, "model.safetensors")).items()
    }
    own = {k: x for k, x in stored.items() if not k.startswith(("embed", "head", "lm_head", "visual"))}
    maps = {"enorm": e_gain, "hnorm": h_gain, "e_proj": e_map, "h_proj": h_map}
    if is_qwen:
        root, names = "mtp.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc_embedding", "fc_hidden")
        maps = dict(zip(names, maps.values(), strict=True))
    else:
        root, own = "mtp.0.", {k.removeprefix("layers.0."): x for k, x in own.items()}
    if family == "glm5_next":
        root, own = "model.language_model.layers.3.", {k: x for k, x in own.items() if not k.startswith("hc_")}
        maps |= {
            "eh_proj": torch.cat([maps.pop("e_proj"), maps.pop("h_proj")], 1),
            "shared_head.norm": own.pop("norm.weight"),
        }
    own |= {f"{name}.weight": x.float() for name, x in maps.items()}
    rewritten(model, lambda tensors: tensors | {root + name: x for name, x in own.items()})
    edit_config(model, num_nextn_predict_layers=1)
    return model, step


@contextmanager
def kept_output(module):
    outputs = []
    with module.register_forward_hook(lambda _, __, output: outputs.append(output)):
        yield outputs


@pytest.mark.parametrize("family", NAMES)
@pytest.mark.parametrize("kernels", ["native", "triton"])
@torch.no_grad()
def test_the_mtp_layer_has_the_logits_of_its_parts(request, unchecked, tmp_path, family, kernels):
    model, step = with_mtp(tmp_path, family)
    prompt, decoder = tuple(models.random_prompt(PROMPT_LENGTH)), models.reference(model).get_decoder()
    text = [*prompt, *answers(model, [prompt], 14)[0].token_ids]
    with kept_output(decoder.norm if family == "glm5_next" else decoder.layers[-1]) as outputs:
        decoder(torch.tensor([text]))
    engine = {"speculation": "auto", "dtype": "float32", "kernels": kernels}
    if kernels == "triton":
        request.getfixturevalue("cuda")
        engine |= {"device": "cuda", "max_rows": 16, "max_batch": 1, "max_context": 64}
    for root, depth, logits in steps_of(model, text, PROMPT_LENGTH, **engine):
        expected = chained_logits(step, outputs[0].flatten(2), text, root, depth)
        torch.testing.assert_close(logits.cpu().double(), expected, atol=5e-4, rtol=0)


def test_a_draft_model_drafts_for_streams_but_may_not_have_them(tmp_path):
    target, draft = saved(tmp_path / "target", "deepseek_v4"), models.save_model(tmp_path / "draft")
    prompt = models.random_prompt(9)
    with local(target, 2, "draft", draft_model=draft, dtype="float32") as llm:
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=8, logprobs=0))
    assert_like_transformers(target, prompt, result)
    with pytest.raises(InputError, match="draft model's layers"):
        local(draft, 1, "draft", draft_model=target)


def test_a_head_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"pass on 4 hidden states.*mtp"):
        local(saved(tmp_path, "deepseek_v4"), 1, "auto", learn=str(tmp_path / "head"))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "deepseek_v4", "swiglu_limit": 7.0}, "swiglu_limit"),
        ({"model_type": "deepseek_v4", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "glm5_next_text", "linear_lower_bound": -9.0}, "linear_lower_bound"),
        ({"model_type": "glm5_next_text", "index_kpool_always_select_tail": False}, "always_select_tail"),
        ({"model_type": "glm5_next_text", "index_topk_freq": 4}, "layer 3 no indexer"),
        ({"model_type": "qwen4_exp_text"}, "indexer_budget"),
    ],
)
def test_a_setting_that_the_layers_lack_is_refused(config, named):
    with pytest.raises(InputError, match=named):
        describe_model(config)


@pytest.mark.parametrize(
    ("family", "tensor", "named"),
    [("deepseek_v4", "tid2eid", "outside 0 to 3"), ("qwen4_exp", "layer_multipliers", "does not follow")],
)
def test_a_table_of_wrong_numbers_is_refused(tmp_path, family, tensor, named):
    model = rewritten(saved(tmp_path, family), lambda all: {k: x + 2 * (tensor in k) for k, x in all.items()})
    with pytest.raises(InputError, match=f"{tensor}.*{named}"):
        local(model)


def test_an_ngram_table_that_the_host_cannot_hold_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(ngrams, "psutil", SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=100)))
    with pytest.raises(InputError, match=r"n-gram table needs.*host memory"):
        local(saved(tmp_path, "qwen4_exp"))
