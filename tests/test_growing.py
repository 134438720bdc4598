"""`speculation=auto` with a draft model, which scores the trees' new nodes while earlier ones are in flight."""

from statistics import mean

import pytest
import torch

from spd import SamplingParams
from spd.speculation.policy.timings import MEASURED_ROWS, Timings
from tests import models
from tests.drafters import drafter_of, local, without_lookup
from tests.standin.ticks import counted_ticks, most

PROMPTS = [models.random_prompt(1 + 9 * index, index) for index in range(5)]
MIXED = [SamplingParams(max_tokens=24 + 5 * index, temperature=index % 2, seed=index) for index in range(5)]


def total(results, name):
    return sum(result.stats[name] for result in results)


def spy_on_guesses(llm):
    """Returns a list that gains (the tokens up to a node, its guesses) for each greedy node that is scored."""
    drafter, seen, paths = drafter_of(llm), [], {}
    evaluate, receive = drafter.evaluate, drafter._receive

    def evaluating(trees, wanted, readback):
        paths.update({n: t.tokens + [x.token for x in t.path(n)] for t, n in wanted if not t.sampler.temperature})
        evaluate(trees, wanted, readback)

    def receiving(nodes, results):
        receive(nodes, results)
        seen.extend((paths[node], node.head_guesses) for node in nodes if node in paths)

    drafter.evaluate, drafter._receive = evaluating, receiving
    return seen


@pytest.mark.parametrize(
    "settings",
    [
        {"stages": 1, "width": 4},
        {"stages": 2, "width": 1, "dedicated_head": True},
        {"stages": 3, "width": 5, "passes": 0, "dtype": "float32"},
        {"stages": 4, "width": 4, "passes": 2, "max_rows": 6},
        {"stages": 2, "width": 3, "cache_tokens": 96},
    ],
    ids=str,
)
@pytest.mark.every(2)
def test_each_node_gets_the_draft_models_own_probabilities_and_the_text_is_plain(llama, blurred, settings):
    with local(llama, dtype=settings.get("dtype", "float64")) as llm:
        plain = llm.generate(PROMPTS, MIXED)
    with local(llama, speculation="auto", draft_model=blurred, **settings) as llm:
        seen = spy_on_guesses(llm)
        results = llm.generate(PROMPTS, MIXED)
        assert llm.report()["settings"]["speculation"]["model"] == blurred
    assert [result.token_ids for result in results] == [result.token_ids for result in plain]
    assert total(results, "accepted") > 0.25 * total(results, "drafted") > 0 and len(seen) > 50
    for tokens, guesses in seen[:: len(seen) // 25]:
        expected = models.reference_logits(blurred, tokens, [0])[0].softmax(0)
        assert [guess.probability for guess in guesses] == pytest.approx(expected.topk(8).values.tolist(), abs=1e-4)


def test_a_token_that_was_a_draft_is_run_once(llama):
    with local(llama, 3, "auto", draft_model=llama, width=1, passes=0) as llm:
        without_lookup(llm)
        stage, rows = drafter_of(llm)._model.stage, []
        stage.forward = lambda packet, *rest, run=stage.forward: rows.append(packet.size) or run(packet, *rest)
        (result,) = llm.generate([PROMPTS[2]], SamplingParams(max_tokens=40))
    assert result.stats == {"ticks": 41, "drafted": 39, "accepted": 39}
    assert sum(rows) == len(PROMPTS[2]) + 39


def test_it_takes_fewer_ticks_than_rounds_or_the_lookup(llama, blurred):
    def ticks(method, **settings):
        with local(llama, 4, method, max_batch=1, **settings) as llm:
            return total(llm.generate(PROMPTS[:3], MIXED[:3]), "ticks")

    in_flight = ticks("auto", draft_model=blurred, width=8, passes=1)
    assert in_flight < 0.85 * min(ticks("draft", draft_model=blurred, width=width) for width in (4, 8))
    assert in_flight < 0.7 * ticks("lookup", width=8)


@pytest.mark.parametrize(
    ("method", "settings", "packed"),
    [
        ("auto", {}, None),
        ("auto", {"draft_quantization": "int4", "draft_vocabulary": 40}, "int4"),
        ("minedraft", {"draft_quantization": "int8"}, "int8"),
    ],
    ids=str,
)
def test_a_draft_model_may_be_packed_and_have_its_vocabulary_cut(llama, method, settings, packed):
    with local(llama, 2, method, draft_model=llama, width=3, dtype="float32", **settings) as llm:
        seen = spy_on_guesses(llm) if method == "auto" else []
        (result,) = llm.generate([PROMPTS[1]], SamplingParams(max_tokens=40))
        assert llm.report()["settings"]["speculation"]["draft_quantization"] == packed
    assert models.is_greedy(llama, PROMPTS[1], result.token_ids) and result.stats["accepted"] > 20
    guessed = {guess.token for _, guesses in seen for guess in guesses}
    assert guessed.isdisjoint(range(40, 56)) == (method != "auto" or "draft_vocabulary" in settings)


def tuned(llm, draft_pass):
    policy = llm.pipeline.driver.policy
    policy.tune(Timings([[1.0] * 5], [0.0] * 5, draft_pass))
    return policy


def test_measured_times_decide_on_each_pass(llama, blurred):
    ticks, passes = [], []
    for seconds in (0.002, 0.05, 0.3):
        with local(llama, 1, "auto", draft_model=blurred) as llm:
            policy, counts = tuned(llm, [seconds] * 5), []
            policy.record = lambda *rest, p=policy, run=policy.record, c=counts: c.append(p._passes) or run(*rest)
            ticks.append(total(llm.generate([PROMPTS[1]], SamplingParams(max_tokens=80)), "ticks"))
        passes.append(counts)
    assert ticks[0] < ticks[2] < 60 and len(set(passes[1])) > 2
    assert mean(passes[0]) > mean(passes[1]) > mean(passes[2])


def test_a_long_prompt_is_read_only_once_the_answer_may_repay_that(llama):
    with local(llama, 1, "auto", draft_model=llama, prefix=False) as llm:
        tuned(llm, [0.05 * rows for rows in MEASURED_ROWS])  # Ten tokens of a prompt cost what one token saves.
        seen, starts = spy_on_guesses(llm), []
        for length in (100, 500):
            llm.generate([models.random_prompt(length)], SamplingParams(max_tokens=40))
            starts.append(min(len(tokens) for tokens, _ in seen) - length)
            seen.clear()
    assert starts[0] == 1 and 18 <= starts[1] < 30


def test_on_a_gpu_it_runs_in_graphs_and_adds_no_sync(cuda, unchecked, llama, blurred):
    settings = {"draft_model": blurred, "width": 3, "passes": 0, "dtype": "float32", "max_rows": 8, "max_batch": 2}
    with local(llama, 2, "auto", **settings) as llm:
        llm.pipeline.driver.syncs_cost_nothing = False
        expected = llm.generate(PROMPTS[:2], MIXED[:2])
    with local(llama, 2, "auto", device="cuda", max_context=64, **settings) as llm, counted_ticks() as ticks:
        results = llm.generate(PROMPTS[:2], MIXED[:2])
    assert [(each.token_ids, each.stats) for each in results] == [(each.token_ids, each.stats) for each in expected]
    assert most(ticks.driver, "sync") == 1 and most(ticks.driver, "launch") <= 2


@pytest.mark.parametrize("target", ["hybrid", "alternating"])
def test_any_target_takes_a_draft_model_with_a_window_a_short_context_and_more_tokens(request, tmp_path, target):
    model = request.getfixturevalue(target)
    draft = models.save_model(tmp_path, "mistral", sliding_window=5, max_position_embeddings=32, vocab_size=104)
    with local(model, 2, "auto", draft_model=draft, width=4) as llm:
        seen = spy_on_guesses(llm)
        (result,) = llm.generate([PROMPTS[1]], SamplingParams(max_tokens=40))
    assert models.is_greedy(model, PROMPTS[1], result.token_ids)
    tokens, guesses = max(seen, key=lambda each: len(each[0]))
    assert len(tokens) == 32 and guesses[0].token == torch.argmax(models.reference_logits(draft, tokens, [0])[0, :96])


@pytest.mark.parametrize(
    "settings", [{"stages": 3, "width": 6}, {"stages": 2, "width": 1}, {"width": 4, "max_rows": 5}]
)
def test_a_recurrent_draft_model_scores_each_path_from_its_own_state(hybrid, tmp_path, settings):
    draft = models.save_blurred(hybrid, tmp_path)
    with local(hybrid, speculation="auto", draft_model=draft, **settings) as llm:
        seen = spy_on_guesses(llm)
        results = llm.generate(PROMPTS[:3], SamplingParams(max_tokens=30))
    assert all(models.is_greedy(hybrid, p, each.token_ids) for p, each in zip(PROMPTS, results, strict=False))
    assert total(results, "accepted") > 0.15 * total(results, "drafted") > 0
    for tokens, guesses in seen[:: len(seen) // 20]:
        expected = models.reference_logits(draft, tokens, [0])[0].softmax(0)
        assert [guess.probability for guess in guesses] == pytest.approx(expected.topk(8).values.tolist(), abs=1e-4)


def test_a_recurrent_target_takes_fewer_ticks_with_a_wide_tree(hybrid, tmp_path):
    draft, ticks = models.save_blurred(hybrid, tmp_path), []
    with local(hybrid) as llm:
        plain = llm.generate(PROMPTS[:3], MIXED[:3])
    for width in (1, 16):
        with local(hybrid, 3, "auto", draft_model=draft, width=width, passes=1) as llm:
            results = llm.generate(PROMPTS[:3], MIXED[:3])
        assert [result.token_ids for result in results] == [result.token_ids for result in plain]
        ticks.append(total(results, "ticks"))
    assert ticks[1] < 0.8 * ticks[0]
