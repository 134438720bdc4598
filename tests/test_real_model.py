"""SmolLM2 with the bundled weights. The models are downloaded once."""

import json
import random
from itertools import islice

import pytest
import torch

from spd import LLM, InputError, SamplingParams
from spd.configs.schema import DEFAULT_MODEL
from spd.engine.requests.prompts import Style
from spd.engine.training.problems import one_of_each_kind
from tests import models

PROMPTS = ["Why is the sky blue?", "Write a Python function that reverses a string."]
GREEDY = SamplingParams(temperature=0, max_tokens=48)


@pytest.fixture(scope="module")
def llm():
    try:
        engine = LLM(stages=2, device="cpu", speculation="spd", width=1)
    except InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(str(error))
    with engine:
        yield engine


def reference_logits(llm, prompt, result, dtype):
    torch.set_num_threads(2)
    return models.reference_logits(DEFAULT_MODEL, llm.pipeline.maker.encode(prompt, Style()), result.token_ids, dtype)


@pytest.mark.slow
def test_float32_text_equals_transformers(llm):
    with LLM(stages=2, device="cpu", dtype="float32", transport="local", width=4) as wide:
        results = wide.generate(PROMPTS, GREEDY)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert reference_logits(llm, prompt, result, torch.float32).argmax(1).tolist() == result.token_ids
        assert result.stats["accepted"] > 0.3 * len(result.token_ids)


@pytest.mark.slow
def test_bfloat16_tokens_lie_within_transformers_own_bfloat16_error_of_the_best(llm):
    (result,) = llm.generate(PROMPTS[0], GREEDY)
    exact, rounded = (reference_logits(llm, PROMPTS[0], result, dtype) for dtype in (torch.float32, torch.bfloat16))
    best = exact.topk(2)
    margin = (rounded.float().gather(1, best.indices).diff() - best.values.diff()).abs().max()
    gaps = best.values[:, 0] - exact.gather(1, torch.tensor(result.token_ids)[:, None])[:, 0]
    assert gaps.max() <= margin < 1


def test_bfloat16_text_does_not_depend_on_the_method_stages_or_batch(llm):
    settings = [GREEDY, SamplingParams(temperature=1.0, seed=3, max_tokens=48)]
    alone = [llm.generate(prompt, [each])[0].token_ids for prompt, each in zip(PROMPTS, settings, strict=True)]
    for engine in ({"speculation": "none"}, {"stages": 4, "width": 4}):
        with LLM(device="cpu", transport="local", **engine) as other:
            assert [result.token_ids for result in other.generate(PROMPTS, settings)] == alone


def test_the_bundled_head_is_accepted(llm, shared):
    prompts = []
    for path in sorted((shared / "data/eval").glob("*.jsonl")):
        prompts += [json.loads(line)["turns"][0] for line in islice(path.read_text().splitlines(), 0, None, 40)]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=96))
    assert sum(r.stats["accepted"] for r in results) / sum(r.stats["drafted"] for r in results) > 0.5


@pytest.mark.slow
def test_the_bundled_arbitrator_suits_its_models_and_keeps_some_mismatches(llm):
    choose = random.Random(1)
    engine = {"speculation": "cospec", "head": "bundled", "draft_model": DEFAULT_MODEL, "device": "cpu"}
    with LLM("HuggingFaceTB/SmolLM2-360M-Instruct", **engine) as cospec:
        cospec.generate([prompt for prompt, _ in one_of_each_kind(choose)[:6]], GREEDY, system_prompt="Be brief.")
        report = cospec.report()
    assert report["kept_mismatches"] > 0 and report["accepted"] < report["drafted"]


def test_the_bundled_flexdraft_weights_are_accepted(llm):
    with LLM(stages=2, device="cpu", transport="local", speculation="flexdraft") as flex:
        results = flex.generate(PROMPTS, GREEDY)
        assert flex.report()["tokens_per_pass"] > 1.4
    assert [result.token_ids for result in results] == [result.token_ids for result in llm.generate(PROMPTS, GREEDY)]
