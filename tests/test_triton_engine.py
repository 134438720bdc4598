"""The engine on the Triton kernels: under the interpreter alone, and in graphs on the stand-in for CUDA."""

import json

import pytest
import torch
from safetensors.torch import load_file

from spd import InputError, SamplingParams
from tests import models
from tests.drafters import Oracle, local, scattered
from tests.heads import random_arbitrator, random_flex, random_head, spy_on_logits
from tests.standin.ticks import counted_ticks, most
from tests.test_families import FAMILIES, assert_logprobs

TRITON = {"kernels": "triton", "dtype": "float32", "max_context": 48, "max_rows": 16}
ON_CARDS = TRITON | {"device": "cuda"}
PROMPTS, TOKENS = [models.random_prompt(length, length) for length in (2, 19)], 7
TWO_LAYERS = {"num_hidden_layers": 2}
HYBRID = models.HYBRID | TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]}
SHAPES = {
    "dense": {"model_type": "qwen2", **TWO_LAYERS},
    "experts": {"model_type": "qwen3_moe", **models.EXPERTS, **TWO_LAYERS},
    "hybrid": {"model_type": "qwen3_5_moe_text", **HYBRID, **models.EXPERTS, "shared_expert_intermediate_size": 16},
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("dense"), **SHAPES["dense"])


@pytest.mark.parametrize("family", ["gemma3", "phi4", "glm4_moe", "gpt_oss"])
def test_the_families_that_need_more_of_the_kernels(interpreted, tmp_path, family):
    model_type, changes = FAMILIES[family]
    model = models.save_model(tmp_path, model_type, num_hidden_layers=3, **changes)
    with local(model, **TRITON) as llm:
        (result,) = llm.generate(PROMPTS[1:], SamplingParams(max_tokens=3, logprobs=9))
    assert_logprobs(model, PROMPTS[1], result, 1e-3)


def oracle(answers):
    pairs = zip(map(tuple, PROMPTS), answers, strict=True)
    return Oracle(answers=dict(pairs), place=scattered, width=3, siblings=True)


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("kind", SHAPES)
def test_two_stages_give_transformers_tokens(interpreted, tmp_path, kind, drafts):
    model = models.save_model(tmp_path, **SHAPES[kind])
    answers = [models.greedy(model, tuple(prompt), TOKENS) for prompt in PROMPTS]
    with local(model, 2, oracle(answers) if drafts else "none", **TRITON) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=TOKENS))
    assert [result.token_ids for result in results] == answers
    assert all(result.stats["accepted"] >= 2 * drafts for result in results)


@pytest.mark.parametrize("kind", SHAPES)
def test_bfloat16_logprobs_are_bitwise_the_same_eagerly_alone_and_in_graphs_with_drafts(
    cuda, interpreted, tmp_path, kind
):
    model, engine = models.save_model(tmp_path, **SHAPES[kind]), TRITON | {"dtype": "bfloat16"}
    settings = [
        SamplingParams(max_tokens=TOKENS, logprobs=1, temperature=0.8, top_p=0.9, seed=1),
        SamplingParams(max_tokens=TOKENS, logprobs=1, repetition_penalty=1.2),
    ]
    with local(model, max_batch=1, **engine | {"max_rows": 32}) as llm:
        alone = llm.generate(PROMPTS, settings)
    engine |= {"max_rows": 8, "device": "cuda"}
    with (
        local(model, 2, oracle([result.token_ids for result in alone]), **engine) as llm,
        counted_ticks() as ticks,
    ):
        together = llm.generate(PROMPTS, settings)
    assert [result.logprobs for result in together] == [result.logprobs for result in alone]
    assert all(result.stats["accepted"] >= 2 for result in together)
    # Outside graphs are the transport's copy and a skipped packet's moves, or the copies of a recurrent layer's upkeep.
    assert most(ticks.driver + ticks.workers, "launch") <= 2 + 2 * (kind == "hybrid")


def test_a_cpu_is_pointed_to_the_stand_in(dense):
    with pytest.raises(InputError, match=r"kernels=triton does not run on cpu.*make cuda-standin"):
        local(dense, **TRITON)


def test_float64_is_refused_by_name(cuda, dense):
    with pytest.raises(InputError, match=r"kernels=triton cannot be used.*float64"):
        local(dense, kernels="triton", device="cuda")


@pytest.mark.parametrize("name", ["spd_qwen3", "spd_qwen35"])
def test_the_first_cycles_of_the_recorded_runs(interpreted, shared, name):
    folder, cycles = shared / "fixtures" / name, 7
    case = json.loads((folder / "expected.json").read_text())["cases"][0]
    tensors = load_file(folder / "expected.safetensors")
    with local(folder / "target", 4, "spd", head=folder / "head.pt", width=1, kernels="triton", dtype="float32") as llm:
        driver, drafts, verified = llm.pipeline.driver, spy_on_logits(llm), []
        driver.syncs_cost_nothing, lm_head = False, driver.chooser.lm_head  # as on a GPU
        driver.chooser.lm_head = lambda hidden: verified.append(lm_head(hidden)) or verified[-1]
        (result,) = llm.generate([case["prompt"]], SamplingParams(max_tokens=cycles))
    assert result.token_ids == case["tokens"][:cycles]
    assert result.stats["accepted"] == sum(case["accepted_flags"][1:cycles]) > 0
    torch.testing.assert_close(torch.cat(verified[1:]), tensors["case0.verify_logits"][: cycles - 1], atol=1e-4, rtol=0)
    for cycle, (_, depths, logits), expected in zip(
        case["cycles"][:5], drafts, tensors["case0.draft_logits"], strict=False
    ):
        assert depths[::-1] == [each["depth"] for each in cycle["in_flight"]]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert len(drafts) >= 5


@pytest.mark.parametrize("method", ["spd", "minedraft", "flexdraft", "flexdraft in parallel", "cospec"])
@pytest.mark.every(2)
def test_every_drafter_in_graphs_drafts_as_it_does_in_pytorch(cuda, unchecked, dense, tmp_path, monkeypatch, method):
    draft = models.save_blurred(dense, tmp_path / "draft", 0.03)
    random_head(dense, tmp_path / "spd", [0, 1, 2])
    random_flex(dense, tmp_path / "flexdraft")
    if method == "cospec":
        random_arbitrator(dense, draft, tmp_path / "cospec")
    engine = TRITON | {"max_rows": 4, "max_batch": 2}
    engine |= {
        "spd": {"head": tmp_path / "spd", "width": 3, "passes": 0},
        "minedraft": {"draft_model": draft, "rule": "ratio"},
        "flexdraft": {"head": tmp_path / "flexdraft", "parallel_batch": 0, "confidence": 0},
        "flexdraft in parallel": {"head": tmp_path / "flexdraft", "parallel_batch": 1, "confidence": 0},
        "cospec": {"head": tmp_path / "cospec", "draft_model": draft, "threshold": 0.3},
    }[method]
    settings = SamplingParams(max_tokens=7, temperature=4.0, top_k=60, seed=1)  # the shared noise makes drafts pass
    with local(dense, 2, method.split()[0], **engine | {"kernels": "torch"}) as llm:
        expected = llm.generate(PROMPTS[:1], settings)
    with local(dense, 2, method.split()[0], **engine | {"device": "cuda"}) as llm:
        monkeypatch.setattr(type(llm.pipeline.driver.stage.cache), "view", None)  # no forward pass may run eagerly
        assert llm.generate(PROMPTS[:1], settings) == expected
    assert expected[0].stats["accepted"] > 0


def test_a_dense_layer_takes_nine_launches(cuda, unchecked, tmp_path):
    launches = []
    for layers in (1, 2):
        model = models.save_model(tmp_path / str(layers), num_hidden_layers=layers)
        with local(model, graphs=False, **ON_CARDS) as llm, counted_ticks() as ticks:
            llm.generate([[1]], SamplingParams(max_tokens=3))
        launches.append(ticks.driver[-1]["launch"])
    assert launches[1] - launches[0] == 9
