"""Sampled text follows the target's exact distribution, and a seed fixes it."""

import random
from collections import Counter
from dataclasses import asdict
from itertools import product

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from spd import SamplingParams
from spd.engine.requests import params
from spd.speculation import rules
from spd.speculation.sampling.ratio import Proposal, by_ratio
from spd.speculation.sampling.sampler import PROPOSAL, Draw, Sampler, settings_of
from spd.stages.backends.native.sampler import NativeSampler
from spd.stages.backends.sampler import SamplingRow, Settings
from tests import models
from tests.drafters import Oracle, local, scattered
from tests.heads import random_flex, random_head

CPU, KERNELS = torch.device("cpu"), NativeSampler()
PROMPT, LENGTH, SAMPLES = [0, 1], 3, 2000
SETTINGS = SamplingParams(
    temperature=2.0,
    top_k=3,
    top_p=0.97,
    min_p=0.02,
    repetition_penalty=1.2,
    frequency_penalty=0.3,
    presence_penalty=0.2,
)


def exact_probabilities(model, prompt, output, settings):
    """For the token after `output`, by transformers' processors."""
    logits = models.reference_logits(model, prompt, [*output, 0])[-1:].clone()
    logits = RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)(torch.tensor([[*prompt, *output]]), logits)
    for token, count in Counter(output).items():
        logits[0, token] -= settings.frequency_penalty * count + settings.presence_penalty
    warpers = [
        TemperatureLogitsWarper(settings.temperature),
        TopKLogitsWarper(settings.top_k),
        TopPLogitsWarper(settings.top_p),
        MinPLogitsWarper(settings.min_p),
    ]
    return LogitsProcessorList(warpers)(None, logits).softmax(1)[0]


@pytest.fixture(scope="module")
def four_tokens(tmp_path_factory):
    """A model with a vocabulary of 4, weights for each method, and the probability of each of the 64 outputs."""
    folder = tmp_path_factory.mktemp("four")
    model = models.save_model(folder / "model", vocab_size=4, num_hidden_layers=2)
    random_head(model, folder / "head", [0, 1, 2])
    random_flex(model, folder / "flex")
    draft = {"draft_model": models.save_blurred(model, folder / "draft", 0.5)}
    weights = {
        "spd": {"head": folder / "head"},
        "flexdraft": {"head": folder / "flex"},
        "draft": draft,
        "minedraft": draft,
    }
    joint = {(): 1.0}
    for length in range(LENGTH):
        steps = {start: exact_probabilities(model, PROMPT, start, SETTINGS) for start in joint}
        joint = {
            text: joint[text[:-1]] * steps[text[:-1]][text[-1]].item() for text in product(range(4), repeat=length + 1)
        }
    return model, weights, joint


def fit(four_tokens, method="spd", **engine):
    """The p-value of the engine's samples, and their share of accepted drafts."""
    model, weights, joint = four_tokens
    with local(model, 2, method, dtype="float32", max_batch=64, max_rows=512, **weights[method] | engine) as llm:
        (result,) = llm.generate(
            [PROMPT], SamplingParams(**asdict(SETTINGS) | {"n": SAMPLES, "seed": 1, "max_tokens": LENGTH})
        )
    counts = Counter(tuple(choice.token_ids) for choice in result.choices)
    assert all(joint[text] > 0 for text in counts)
    possible = [text for text in joint if joint[text] > 0]
    assert len(possible) > 12
    p_value = chisquare([counts[text] for text in possible], [SAMPLES * joint[text] for text in possible]).pvalue
    return p_value, result.stats["accepted"] / result.stats["drafted"]


@pytest.mark.parametrize(
    "engine",
    [
        {"width": 1},
        {"width": 2},
        {"width": 4},
        {"width": 1, "rule": "ratio"},
        {"method": "draft"},
        {"method": "draft", "rule": "ratio"},
        {"method": "minedraft", "width": 2, "extra": 1},
        {"method": "minedraft", "rule": "ratio"},
        {"method": "flexdraft", "parallel_batch": 0},
        {"method": "flexdraft", "parallel_batch": 64},
    ],
    ids=str,
)
@pytest.mark.every(3)
def test_samples_follow_the_enumerated_distribution(four_tokens, engine):
    p_value, accepted = fit(four_tokens, **engine)
    assert p_value > 0.001
    assert 0.2 < accepted < 0.999


def test_a_ratio_test_with_the_wrong_q_is_caught(four_tokens, monkeypatch):
    def biased(logits, draws, proposal, kernels):
        return by_ratio(logits, draws, Proposal(proposal.token, torch.full_like(proposal.probabilities, 0.25)), kernels)

    monkeypatch.setattr(rules, "by_ratio", biased)
    assert fit(four_tokens, width=1, rule="ratio")[0] < 1e-6


def test_a_seeded_rule_that_favours_a_token_is_caught(four_tokens, monkeypatch):
    def biased(kernels, logits, settings, right=NativeSampler.choose):
        others = Settings.of([row._replace(key=row.key // 3) for row in settings.rows], CPU)
        second = right(kernels, logits, others)
        return torch.where(second == 2, second, right(kernels, logits, settings))

    monkeypatch.setattr(NativeSampler, "choose", biased)
    assert fit(four_tokens, width=1)[0] < 1e-6


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.65}])
@pytest.mark.every(2)
def test_the_ratio_rule_under_filters(cut):
    p, q, count = torch.tensor([0.5, 0.3, 0.15, 0.05]), torch.tensor([0.3, 0.4, 0.2, 0.1]), 6000
    draws = [Draw(Sampler(key=key, temperature=1.0, **cut), 0) for key in range(count)]
    settings = settings_of(draws, CPU, PROPOSAL)
    scores = KERNELS.filtered(q.log().expand(count, 4), settings)
    drafts = KERNELS.perturbed(scores, settings, torch.arange(4)).argmax(1).tolist()
    proposals = map(Proposal, drafts, scores.softmax(1))
    tokens = [by_ratio(p.log()[None], *each, KERNELS) for each in zip(draws, proposals, strict=True)]
    shares = torch.cat(tokens).bincount(minlength=4) / count
    assert shares.tolist() == pytest.approx([0.625, 0.375, 0, 0], abs=0.015)


def test_the_native_and_pytorch_samplers_agree_on_a_mixed_batch():
    kinds = [
        {},
        {"temperature": 1.0},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.5, "top_p": 0.8},
        {"temperature": 9.0, "top_k": 1500, "top_p": 0.9},
        {"temperature": 2.0, "min_p": 0.1},
        {"temperature": 1e-30, "top_p": 0.5},
    ]
    draws = [Draw(Sampler(key=key, **kinds[key % len(kinds)]), key) for key in range(350)]
    logits = 3 * torch.randn(350, 2003, generator=torch.Generator().manual_seed(0))
    logits[:, ::7] = -torch.inf

    def choose(logits, draws):
        return KERNELS.choose(logits, settings_of(draws, CPU))

    native = choose(logits, draws)
    assert torch.equal(native, KERNELS.choose(logits, settings_of(draws, CPU)._replace(rows=None)))  # as in a graph
    assert torch.equal(native, choose(logits.double(), draws))
    assert torch.equal(
        native, torch.cat([choose(row[None].double(), [draw]) for row, draw in zip(logits, draws, strict=True)])
    )


def test_one_seed_gives_one_text(llama):
    prompts = [models.random_prompt(3 + index, index) for index in range(6)]
    settings = [SamplingParams(temperature=1.0, top_p=0.9, seed=index or 42, max_tokens=40) for index in range(6)]
    with local(llama) as llm:
        alone = [llm.generate([prompt], [each])[0].token_ids for prompt, each in zip(prompts, settings, strict=True)]
    oracle = Oracle(answers=dict(zip(map(tuple, prompts), alone, strict=True)), place=scattered, width=4, siblings=True)
    unseeded = SamplingParams(temperature=1.0, max_tokens=40)
    for speculation in ("none", oracle):
        with local(llama, 3, speculation) as llm:
            *results, one, other = llm.generate([*prompts[::-1], [7], [7]], [*settings[::-1], unseeded, unseeded])
        assert [result.token_ids for result in results[::-1]] == alone
        assert all(result.stats["accepted"] > 15 for result in results) == (speculation is oracle)
        assert one.token_ids != other.token_ids


@pytest.mark.parametrize(
    ("off", "on"),
    [({"top_p": 1}, {"top_p": 0.9}), ({"top_k": -1}, {"top_k": 5}), ({"top_k": 0, "min_p": 0}, {"min_p": 0.1})],
    ids=str,
)
def test_a_filter_that_is_off_leaves_a_greedy_model_greedy(off, on):
    assert params.resolve({}, off) == params.resolve({}, on, off) == params.resolve({})
    assert (
        params.resolve({}, off, on)["temperature"] == 1 and params.resolve({"temperature": 2}, off)["temperature"] == 2
    )


def test_samples_and_repeated_prompts_differ_under_a_shared_seed(llama):
    with local(llama) as llm:
        first, again = (llm.generate([[7], [7]], SamplingParams(seed=1, n=4, max_tokens=10)) for _ in range(2))
    assert len({tuple(choice.token_ids) for result in first for choice in result.choices}) == 8
    assert [result.choices for result in first] == [result.choices for result in again]
    assert first[0].usage == {"prompt_tokens": 1, "completion_tokens": 40, "cached_tokens": 0}


def test_penalties_count_every_token_of_an_accepted_block(llama):
    settings = SamplingParams(
        temperature=1.0,
        top_k=1,
        top_p=1.0,
        min_p=0.0,
        repetition_penalty=1.3,
        frequency_penalty=2.0,
        presence_penalty=0.5,
        max_tokens=40,
    )
    prompt, answer = [1, 2, 3], []
    for _ in range(40):
        answer.append(int(exact_probabilities(llama, prompt, answer, settings).argmax()))
    with local(llama, 2, Oracle(answers={tuple(prompt): answer}, width=5)) as llm:
        (result,) = llm.generate([prompt], settings)
    assert result.token_ids == answer != models.greedy(llama, tuple(prompt), 40)
    assert result.stats["accepted"] == 39


@pytest.mark.parametrize("size", [5, 96, 5000])
def test_the_native_ranking_is_pytorchs(size):
    choose, logits = random.Random(size), 3 * torch.randn(48, size, generator=torch.Generator().manual_seed(0))
    rows = [
        SamplingRow(choose.choice([0.3, 1, 2]), *map(choose.choice, ([0, 0, 3, 50], [1, 0.9, 0.2], [0, 0, 0.1])), key)
        for key in range(40)
    ]
    settings, tokens = Settings.of(rows + [SamplingRow()] * 8, CPU), 7 * torch.arange(size)
    ours, theirs = (KERNELS.rank(each, settings, tokens, min(8, size), True) for each in (logits, logits.double()))
    assert torch.equal(ours[0][theirs[1] > 0], theirs[0][theirs[1] > 0]) and torch.equal(ours[1] > 0, theirs[1] > 0)
    assert torch.allclose(ours[1], theirs[1], rtol=2e-3)
