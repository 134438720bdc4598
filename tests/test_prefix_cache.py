"""Shared prefixes are computed once, and change neither the text nor the drafts."""

import random
from collections import Counter

import pytest

from spd import SamplingParams
from spd.engine.core import prefixes
from spd.engine.core.pool import Pool
from spd.engine.planning import memory
from spd.engine.requests.prompts import Style
from spd.speculation.method import Method, Needs
from tests import models
from tests.drafters import Oracle, drafter_of, local, scattered
from tests.heads import random_flex, random_head, spy_on_logits
from tests.standin import streams

FAMILIES = ["llama", "windowed", "alternating", "hybrid"]
HANDBOOK = models.random_prompt(200, 1)
QUESTIONS = [HANDBOOK + models.random_prompt(9 + 5 * index, 10 + index) for index in range(8)]
SHORT = SamplingParams(max_tokens=5)


def tokens(results):
    return [[choice.token_ids for choice in result.choices] for result in results]


def cached(results):
    return [result.usage["cached_tokens"] for result in results]


@pytest.mark.parametrize("max_batch", [1, 8])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_handbook_is_prefilled_once(request, family, max_batch):
    model = request.getfixturevalue(family)
    with local(model, 3, max_batch=max_batch) as llm:
        results, report = llm.generate(QUESTIONS, SHORT), llm.report()
    assert all(models.is_greedy(model, prompt, each.token_ids) for prompt, each in zip(QUESTIONS, results, strict=True))
    # Alone, the second request has only a guess at where it branches off, and saves the state for the others.
    assert cached(results) == [0, 176 if (family, max_batch) == ("hybrid", 1) else 192] + [192] * 6
    assert report["prefill_tokens"] + report["cached_tokens"] == report["prompt_tokens"]


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_and_later_turns_share(request, family):
    model, sampling = request.getfixturevalue(family), SamplingParams(max_tokens=45, n=8, seed=1)
    with local(model, 2, prefix=False) as llm:
        expected = llm.generate([HANDBOOK], sampling)
        assert llm.report()["prefill_tokens"] == 8 * 200 and cached(expected) == [0]
    with local(model, 2) as llm:
        results = llm.generate([HANDBOOK], sampling)
        assert tokens(results) == tokens(expected) and llm.report()["prefill_tokens"] == 200 + 7 * 8
        turn = HANDBOOK + results[0].choices[3].token_ids + [1, 2, 3]
        (second,) = llm.generate([turn], SHORT)
        assert cached([second]) == [240] and models.is_greedy(model, turn, second.token_ids)
        (exact,) = llm.generate([HANDBOOK[:192]], SHORT)  # Its last token is computed again, for its logits.
        assert cached([exact])[0] <= 176 and models.is_greedy(model, HANDBOOK[:192], exact.token_ids)


def drafting(method, model, folder):
    """Returns the engine's settings for a method, with weights made for this model."""
    if method in ("spd", "auto"):
        random_head(model, folder, [0, 1, 4])
        return {"head": folder, "width": 1 if method == "spd" else 4}
    if method == "flexdraft":
        random_flex(model, folder)
        return {"head": folder, "parallel_batch": 2}
    if method in ("draft", "minedraft"):
        return {"draft_model": models.save_blurred(model, folder), "width": 4}
    return {"width": 4} if method == "lookup" else {}


METHODS = ["none", "lookup", "spd", "auto", "draft", "minedraft", "flexdraft"]
CASES = [(method, family) for method in METHODS for family in FAMILIES if (method, family) != ("flexdraft", "hybrid")]


@pytest.mark.parametrize(("method", "family"), CASES)
@pytest.mark.every(5)
def test_the_text_is_the_same_in_a_cache_that_must_evict(request, tmp_path, method, family):
    model, number = request.getfixturevalue(family), CASES.index((method, family))
    stems = [models.random_prompt(50 + 7 * stem, stem) for stem in range(4)]
    prompts = [stems[index % 4] + models.random_prompt(index, index) for index in range(8)]
    sampling = SamplingParams(max_tokens=18, temperature=0.6, seed=number, n=2)
    engine = {"dtype": "float64" if family == "hybrid" else "float32", "max_rows": 32, "max_batch": 4}
    with local(model, prefix=False, **engine) as llm:
        expected = tokens(llm.generate(prompts, sampling))
    stages = 1 + (number + number // 4) % 4
    with local(model, stages, method, cache_tokens=192, **engine | drafting(method, model, tmp_path)) as llm:
        first, again = llm.generate(prompts, sampling), llm.generate(prompts[:3], sampling)
        report = llm.report()
    assert tokens(first) == expected and tokens(again) == expected[:3]
    assert sum(cached(first)) > 0 and 0 in cached(again), "some prefixes are shared, and some were evicted"
    assert report["accepted"] > 0 or method == "none" or (stages, method) == (1, "spd")


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_the_head_sees_a_cached_prompt_as_it_would_a_computed_one(request, tmp_path, family, stages):
    model = request.getfixturevalue(family)
    random_head(model, tmp_path, [0, 1, 4])
    turn = QUESTIONS[1] + models.greedy(model, tuple(QUESTIONS[1]), 27)  # 241 tokens: the answer completes a block
    logits = {}
    for prefix in (False, True):
        with local(model, stages, "spd", head=tmp_path, width=2, prefix=prefix) as llm:
            llm.generate([HANDBOOK[:193]], SamplingParams(max_tokens=1))
            logits[prefix] = spy_on_logits(llm)
            results = [llm.generate([prompt], SamplingParams(max_tokens=27))[0] for prompt in (QUESTIONS[1], turn)]
        assert cached(results) == ([192, 240] if prefix else [0, 0])
    assert len(logits[True]) > 40
    for ours, theirs in zip(logits[True], logits[False], strict=True):
        assert ours[:2] == theirs[:2] and ours[2].tolist() == pytest.approx(theirs[2].tolist(), abs=1e-9)


def test_a_head_that_rested_leaves_a_shared_prefix_as_it_was(llama, tmp_path):
    random_head(llama, tmp_path, [0, 1, 4])
    with local(llama, 2, "spd", head=tmp_path, width=1) as llm:
        seen, head = spy_on_logits(llm), drafter_of(llm)
        llm.generate([QUESTIONS[0]], SHORT)
        before, evaluate, calls = [each[2].tolist() for each in seen], head.evaluate, iter(range(999))
        head.evaluate = lambda trees, *rest: next(calls) < 9 or evaluate(trees, *rest)
        assert llm.generate([QUESTIONS[1]], SamplingParams(max_tokens=40))[0].stats["drafted"] > 20
        seen.clear()
        llm.generate([QUESTIONS[0]], SHORT)
    assert [each[2].tolist() for each in seen] == [pytest.approx(each, abs=1e-9) for each in before]


@pytest.mark.parametrize("method", ["draft", "minedraft", "flexdraft"])
def test_rounds_accept_as_much_and_a_draft_model_skips_the_prefix_too(llama, tmp_path, method):
    settings, stats, rows = drafting(method, llama, tmp_path), {}, Counter()
    for prefix in (False, True):
        with local(llama, 2, method, prefix=prefix, **settings) as llm:
            if model := getattr(drafter_of(llm), "_model", None):
                add = model.add_committed
                model.add_committed = lambda *a, add=add, prefix=prefix: rows.update({prefix: len(a[2])}) or add(*a)
            results = llm.generate(QUESTIONS, SamplingParams(max_tokens=16, temperature=1, seed=0))
            stats[prefix] = [(each.stats["drafted"], each.stats["accepted"]) for each in results]
    assert stats[True] == stats[False] and sum(accepted for _, accepted in stats[True]) > 0
    assert rows[False] - rows[True] == (0 if method == "flexdraft" else 7 * 192)


@pytest.mark.parametrize("family", ["alternating", "hybrid"])
def test_graphs_serve_saved_states_and_windows(cuda, unchecked, tmp_path, family):
    shape = {"model_type": "qwen3_5_text", **models.HYBRID, "layer_types": ["linear_attention", "full_attention"]}
    if family == "alternating":
        layers = ["sliding_attention", "full_attention"]
        shape = {"model_type": "qwen3", **models.ALTERNATING, "layer_types": layers, "sliding_window": 6}
    model = models.save_model(tmp_path, **shape | {"num_hidden_layers": 2})
    first = HANDBOOK[:45]
    second = first + models.greedy(model, tuple(first), 5) + [1]
    answers = {tuple(prompt): models.greedy(model, tuple(prompt), 5) for prompt in (first, second)}
    oracle = Oracle(answers=answers, place=scattered, width=2, siblings=True)
    engine = {"device": "cuda", "dtype": "float32"}
    with local(model, 1, oracle, max_context=80, max_rows=16, max_batch=1, **engine) as llm:
        results = [llm.generate([prompt], SHORT)[0] for prompt in (first, second)]
        assert bool(llm.pipeline.size.window_blocks) == (family == "alternating")
    assert [each.token_ids for each in results] == list(answers.values()) and cached(results) == [0, 48]
    assert streams.counts()["replay"] and results[1].stats["accepted"] > 0


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.every(3)
def test_block_counts_hold_under_random_arrivals_and_aborts(request, seed):
    choose, model = random.Random(seed), request.getfixturevalue(FAMILIES[seed % 4])
    prompts = [[]]
    for index in range(20):
        stem = choose.choice(prompts)
        prompts.append(stem[: choose.randint(0, 70)] + models.random_prompt(choose.randint(1, 45), 99 * seed + index))
    prompts, settings = prompts[1:], {"max_tokens": 30}
    with local(model, prefix=False) as llm:
        solo = [result.token_ids for result in llm.generate(prompts, settings)]
    answers = dict(zip(map(tuple, prompts), solo, strict=True))
    oracle = Oracle(answers=answers, place=scattered, width=3, siblings=seed % 4 != 3)
    with local(model, choose.randint(2, 4), oracle, cache_tokens=176, max_rows=choose.choice([9, 40])) as llm:
        engine, maker, scheduler = llm.pipeline.engine, llm.pipeline.maker, llm.pipeline.driver.scheduler
        blocks = scheduler.blocks
        pools = [each.pool for each in (blocks, blocks.saved, blocks.windows) if each]
        capacities = [pool.available for pool in pools]
        requests = [maker.make(0, prompt, maker.settings(0, settings, {}), Style()) for prompt in prompts]
        arriving = requests[::-1]
        while arriving or engine.has_unfinished:
            if arriving and choose.random() < 0.4:
                engine.add(arriving.pop())
            if choose.random() < 0.15 and scheduler.unstarted:  # Others may be waiting for its blocks.
                engine.abort(next(each for each in scheduler.running if each in scheduler.unstarted).request)
            engine.step()
            trees = scheduler.running.values()
            assert blocks.pool.users == Counter(block for tree in trees for block in tree.table.blocks)
            assert [len(pool.users) + pool.available for pool in pools] == capacities
            for tree in trees:
                assert all(blocks.pool.users[block] == 1 for block in tree.table.blocks[tree.table.published // 16 :])
        assert [pool.available for pool in pools] == capacities and not blocks._computing
        assert not blocks.windows or blocks.windows.unreserved == capacities[-1]
    finished = [(each, text) for each, text in zip(requests, solo, strict=True) if not each.unfinished]
    assert 3 < len(finished) < 20 and any(each.cached_tokens for each in requests)
    assert all(each.result().token_ids == text for each, text in finished)


def test_the_longest_idle_place_is_evicted_first_and_untouched_ones_are_spared():
    emptied = []
    pool = Pool(range(1, 100), kept=3, on_emptied=emptied.append)
    for key in "abc":
        pool.publish(place := pool.take(), key)
        pool.release(place)
    pool.hold(pool.find("a"))
    pool.release(pool.find("a"))
    assert pool.take() == 2 == emptied[0] and pool.find("b") is None and pool.find("a") == 1
    assert pool.take() == 4, "only two are idle now"


def test_with_nothing_shared_a_long_job_keeps_to_the_same_memory(llama, monkeypatch):
    monkeypatch.setitem(memory.KEPT_TOKENS, "cpu", 256)
    with local(llama, dtype="float32", max_batch=2) as llm:
        llm.generate([models.random_prompt(40, seed) for seed in range(150)], SamplingParams(max_tokens=1))
        pool = llm.pipeline.driver.scheduler.blocks.pool
    assert len(pool._keys) <= pool._unused.start <= 16 + 2 * 3 + 1


def test_requests_with_one_prefix_run_together(llama, monkeypatch):
    prompts = [models.random_prompt(100, index % 3) + [index] for index in range(12)]
    for ahead, expected in [(256, [0] * 3 + [96] * 9), (6, ([0] * 3 + [96] * 3) * 2)]:
        monkeypatch.setattr(prefixes, "AHEAD_REQUESTS", ahead)
        with local(llama, max_batch=1, cache_tokens=112) as llm:
            assert cached(llm.generate(prompts, SHORT)) == expected


def test_a_preempted_sample_finds_its_own_text(llama):
    prompts, prefilled = [models.random_prompt(60, seed) for seed in range(2)], {}
    for prefix in (False, True):
        with local(llama, cache_tokens=192, prefix=prefix) as llm:
            llm.generate(prompts, SamplingParams(max_tokens=50))
            assert llm.report()["preemptions"] == 1
            prefilled[prefix] = llm.report()["prefill_tokens"]
    assert prefilled[False] - prefilled[True] == 80


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.every(2)
def test_a_window_needs_no_more_cache_however_long_the_text(windowed, alternating, dtype):
    for model, settings in [(windowed, {"cache_tokens": 64}), (alternating, {"max_rows": 16})]:
        with local(model, 2, "lookup", width=3, max_batch=1, dtype=dtype, **settings) as llm:
            (result,) = llm.generate([HANDBOOK], SamplingParams(max_tokens=300))
            size = llm.pipeline.size
        assert models.is_greedy(model, HANDBOOK, result.token_ids) and len(result.token_ids) == 300
        assert size.window_blocks - 1 - size.spare_blocks <= 8 and size.context == 1024


def test_windows_let_a_context_fit_that_would_not_otherwise(alternating, monkeypatch):
    per_layer = 2 * 2 * 8 * 8  # keys and values, heads, their size, and the bytes of a float64
    monkeypatch.setattr(memory, "rank_needs", lambda *a, of=memory.rank_needs: [without_weights(x) for x in of(*a)])
    monkeypatch.setattr("spd.engine.runtime.device.free_memory", lambda _: 3 * per_layer * 1024)
    with local(alternating, memory_fraction=1) as llm:
        size = llm.pipeline.size
    assert size.context == 1024 and 3 * 64 - 5 < 2 * size.blocks + 3 * size.window_blocks <= 3 * 64


def without_weights(needs):
    needs.weights = 0
    return needs


def test_a_drafter_of_ones_own_that_reads_hidden_states_still_gets_every_row(llama, caplog):
    with local(llama, 1, Method("mine", needs=Needs(taps=[2]))) as llm:
        assert cached(llm.generate(QUESTIONS[:2], SHORT)) == [0, 0]
        assert llm.report()["settings"]["cache"]["prefix"] is False
    assert "the prefix cache is off" in caplog.text
