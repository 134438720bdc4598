"""Mask rows draft what training taught them, in either mode, and never touch the target's own path."""

import json
from functools import reduce
from pathlib import Path

import pytest
import torch

from spd import InputError, SamplingParams
from spd.configs.schema import SpeculationConfig, TrainConfig
from spd.speculation.methods.flexdraft.network import Text
from spd.speculation.tree import Guess, Node
from tests import models
from tests.drafters import drafter_of, local, without_lookup
from tests.heads import random_flex, reference_features
from tests.test_families import FAMILIES
from tests.test_rounds import MIXED, PROMPTS, total
from tests.test_training import train


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flex")
    settings = TrainConfig(tokens=6000, answer_tokens=48, epochs=8, layers=2, rank=128, batch_tokens=100)
    train(llama, folder, settings, stages=1, speculation=SpeculationConfig("flexdraft"))
    return folder


def spy_on_logits(llm):
    """Returns a list that gains (committed tokens, the block's logits) for each block."""
    drafter, seen = drafter_of(llm), []
    receive, outputs = drafter._receive, []
    drafter.ranker.lm_head = lambda *inputs: outputs.append(drafter.logits(*inputs)) or outputs[-1]

    def spy(trees, results):
        receive(trees, results)
        seen.extend(zip([list(tree.tokens) for tree in trees], outputs.pop().chunk(len(trees)), strict=True))

    drafter._receive = spy
    return seen


def trained_logits(model, network, tokens):
    features = reference_features(model, tokens, [0, 3, 4]).float()
    hidden = network([Text(features[:-1, 1:], torch.tensor([len(tokens) - 2]))])
    expected = network.calibrated(hidden, features[-1:, 0], torch.ones(1))[0, 1:]
    return expected @ models.reference(model).lm_head.weight.T.float()


@pytest.mark.parametrize("parallel_batch", [0, 8])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ({"model_type": "qwen3"}, "float32"),
        ({"model_type": "mistral", "sliding_window": 7}, "float64"),
        ({"model_type": "mistral", "sliding_window": 7}, "float32"),
        ({"model_type": "qwen3_moe", **models.EXPERTS}, "float64"),
        ({"model_type": "gemma3_text", **FAMILIES["gemma3"][1], **models.ALTERNATING, "sliding_window": 7}, "float32"),
        ({"model_type": "phi3"}, "float32"),
        ({"model_type": "gpt_oss", **FAMILIES["gpt_oss"][1]}, "float32"),
    ],
    ids=["qwen3", "window", "window-native", "experts", "gemma3", "phi3", "gpt_oss"],
)
def test_training_and_decoding_give_the_same_logits(tmp_path, shape, dtype, parallel_batch):
    model = models.save_model(tmp_path / "model", **shape)
    network = random_flex(model, tmp_path / "flex", layers=2)
    with local(model, 2, "flexdraft", head=tmp_path / "flex", parallel_batch=parallel_batch, dtype=dtype) as llm:
        seen = spy_on_logits(llm)
        llm.generate(PROMPTS[:4:3], SamplingParams(max_tokens=6))
    assert len(seen) >= 8
    for tokens, logits in seen:
        torch.testing.assert_close(logits.float(), trained_logits(model, network, tokens), atol=2e-3, rtol=0)


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_both_modes_and_a_switch_between_them_give_the_plain_text(llama, trained, stages):
    with local(llama, dtype="float32") as llm:
        plain, accepted = [result.token_ids for result in llm.generate(PROMPTS, MIXED)], set()
    for parallel_batch, modes in [(0, {False}), (3, {False, True}), (8, {True})]:
        with local(llama, stages, "flexdraft", head=trained, parallel_batch=parallel_batch, dtype="float32") as llm:
            drafter, used = drafter_of(llm), {}
            source = drafter.extra_rows or (lambda *_: None)

            def extra_rows(judged, running, source=source, used=used):
                result = source(judged, running)
                for tree, _ in judged:
                    used.setdefault(tree, set()).add(result is not None)
                return result

            drafter.extra_rows = extra_rows
            results = llm.generate(PROMPTS, MIXED)
        assert [result.token_ids for result in results] == plain
        assert max(used.values(), key=len) == modes
        accepted.add(total(results, "accepted"))
    assert len(accepted) == 1 and accepted.pop() > 30


def test_in_flight_the_mask_rows_see_the_siblings_that_were_committed(llama, tmp_path):
    network, prompt = random_flex(llama, tmp_path, layers=2), PROMPTS[1]
    text = prompt + models.greedy(llama, tuple(prompt), 34)
    with local(llama, 3, "flexdraft", head=tmp_path, width=6) as llm:
        without_lookup(llm)
        seen, blocks = spy_on_logits(llm), drafter_of(llm)._blocks
        blocks.receive = lambda tree, _, run=blocks.receive: run(
            tree, [[Guess((token + 1) % 96, 0.5), Guess(token, 0.4)] for token in text[len(tree.tokens) :][:2]]
        )
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=30))
    assert prompt + result.token_ids == text[:-4] and result.stats["accepted"] > 20
    for tokens, logits in seen:
        torch.testing.assert_close(logits.float(), trained_logits(llama, network, tokens), atol=2e-3, rtol=0)


@pytest.mark.parametrize("stages", [1, 3])
def test_in_flight_it_takes_fewer_ticks_than_its_rounds_or_the_lookup(llama, trained, stages):
    def run(method, **settings):
        with local(llama, stages, method, max_batch=1, dtype="float32", **settings) as llm:
            results = llm.generate(PROMPTS, MIXED)
        return [result.token_ids for result in results], total(results, "ticks")

    text, ticks = run("flexdraft", head=trained, width=8)
    for same, slower in run("flexdraft", head=trained, confidence=0), run("lookup", width=8):
        assert same == text and ticks < 0.9 * slower


def test_calibration_and_the_confidence_cut_both_matter(llama, trained):
    assert json.loads((trained / "config.json").read_text())["training"]["held_out_acceptance"] > 0.1  # of 60 tokens
    reports = {}
    for name, settings in {
        "whole": {"confidence": 0},
        "raw": {"calibrate": False, "confidence": 0},
        "cut": {"confidence": 1},
    }.items():
        with local(llama, 2, "flexdraft", head=trained, dtype="float32", **settings) as llm:
            llm.generate([models.random_prompt(4, seed) for seed in range(8)], SamplingParams(max_tokens=40))
            reports[name] = llm.report()
    assert reports["whole"]["acceptance"] > max(0.15, 1.5 * reports["raw"]["acceptance"])  # chance is 0.01
    assert (
        reports["cut"]["drafted"] <= reports["cut"]["passes"]
        and reports["whole"]["drafted"] > reports["whole"]["passes"]
    )


@pytest.mark.parametrize("parallel_batch", [0, 8])
def test_perfect_drafts_yield_the_full_block(llama, trained, parallel_batch):
    prompt = PROMPTS[1]
    text = prompt + models.greedy(llama, tuple(prompt), 44)
    with local(llama, 3, "flexdraft", head=trained, parallel_batch=parallel_batch) as llm:
        drafter_of(llm)._receive = lambda trees, _: reduce(
            Node.extend, [Guess(token, 1.0) for token in text[len(trees[0].tokens) :][:3]], trees[0].root
        )
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=41))
        assert llm.report()["tokens_per_pass"] == 4
    assert prompt + result.token_ids == text[:-3]


@pytest.mark.parametrize(
    ("stages", "settings", "message"),
    [
        (2, {"layers": [4, 1]}, "must all be on the last rank"),
        (2, {"dedicated_head": True}, "must all be on the last rank"),
        (5, {}, "at most 4 stages"),
        (1, {"width": 5, "confidence": 0}, "block of 4"),
        (1, {"passes": 1, "parallel_batch": 0}, "no effect on rounds"),
        (1, {"head": None}, "none is bundled"),
        (1, {"head": Path(__file__).parent / "samples/head-v1"}, "is not FlexDraft weights"),
    ],
)
def test_settings_that_cannot_work(llama, trained, stages, settings, message):
    with pytest.raises(InputError, match=message):
        local(llama, stages, "flexdraft", **{"head": trained} | settings)
