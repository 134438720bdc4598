"""What the engine chooses from the times that it measures after loading. The times here are made up."""

import json
import logging
import random
from dataclasses import replace

import pytest

from spd import SamplingParams
from spd.configs.schema import Config, PipelineConfig, SpeculationConfig
from spd.engine.bench.random_model import llama_config
from spd.engine.core.gain import Gain
from spd.engine.planning import measured_split
from spd.engine.planning.measured_split import SplitCache, better_split
from spd.engine.planning.memory import FreeMemory
from spd.engine.planning.needs import rank_needs
from spd.engine.planning.plan import make_plan
from spd.engine.runtime import tuning
from spd.engine.runtime.pipeline import Pipeline
from spd.engine.tasks.generate import generate
from spd.speculation.policy.rounds import RoundPlanner
from spd.speculation.policy.timings import MEASURED_ROWS, Timings
from tests import models
from tests.drafters import local
from tests.heads import random_head


def flat(seconds):
    return [seconds] * len(MEASURED_ROWS)


@pytest.fixture
def planned(tmp_path):
    """Plans a model of 32 equal layers on 4 stages, as a load would."""
    (tmp_path / "config.json").write_text(json.dumps(llama_config(512, 512, 32, 4, 4, 16) | {"random_weights": True}))

    def plan(**layout):
        config = Config(model=str(tmp_path), device="cpu", pipeline=PipelineConfig(4, **layout), max_batch=1)
        config.speculation = SpeculationConfig("lookup")
        plan, method = make_plan(config, None)
        return config, tuning.prepare(config, plan, method), method

    return plan


@pytest.mark.parametrize(
    ("stages", "lm_head", "drafter", "split"),
    [
        ([8, 8, 8, 8], 0.1, 0, None),
        ([8, 8, 8, 8], 2, 2, [9, 9, 9, 5]),
        ([8, 40, 8, 8], 0, 0, [10, 2, 10, 10]),  # one card is five times slower
    ],
)
def test_the_split_follows_the_measured_times(planned, stages, lm_head, drafter, split):
    _, plan, method = planned()
    assert plan.split == [8] * 4
    assert (
        better_split(
            replace(plan, device="cuda"), method, Timings(list(map(flat, stages)), flat(lm_head), flat(drafter))
        )
        == split
    )


def test_a_better_split_is_used_by_the_next_load_if_it_fits(planned):
    config, plan, method = planned()
    timings = Timings([flat(5), flat(20), flat(8), flat(8)], flat(4), flat(0))  # CPU ranks differ only by noise
    needs = rank_needs(plan, method)[0]
    tight = needs.weights + 2 * needs.per_token * 1500  # It has room for the cache, but not for another layer too.
    for free, split in [(tight, [8] * 4), (10**10, [9, 9, 9, 5])]:
        tuning.remember_split(config, plan, method, timings, [FreeMemory(str(rank), free) for rank in range(4)])
        assert planned()[1].split == split
    assert planned(layers=[5, 9, 9, 9])[1].split == [5, 9, 9, 9] and planned(transport="local")[1].split == [8] * 4
    for damaged in ("", "[]", '{"layers": [31, 1]}', '{"layers": [0, 0, 0, 32]}', '{"layers": "many"}'):
        SplitCache(config, plan, method).path.write_text(damaged)
        assert planned()[1].split == [8] * 4


def test_ranks_in_processes_time_themselves_and_the_text_stays(llama, monkeypatch, caplog):
    monkeypatch.setattr(measured_split, "LEAST_LAYER", 0)
    assemble, seen = tuning.assemble, []

    def with_a_slow_lm_head(*arguments):
        seen.append(assemble(*arguments))
        return replace(seen[-1], stages=[flat(3), flat(2)], lm_head=flat(6), in_turn=False)

    monkeypatch.setattr(tuning, "assemble", with_a_slow_lm_head)
    config = Config(model=llama, device="cpu", pipeline=PipelineConfig(2), speculation=SpeculationConfig("none"))
    with caplog.at_level(logging.INFO), Pipeline(config).load() as pipeline:
        assert pipeline.plan.split == [3, 2]
    assert all(seconds > 0 for curve in [*seen[0].stages, seen[0].lm_head] for seconds in curve)
    assert "The next load will use them" in caplog.text and Pipeline(config).plan.split == [4, 1]


@pytest.mark.parametrize(("head", "passes", "least_hit_rate"), [(0.05, 1, 0.25), (0.5, 0, 0.25), (9, 1, 9)])
def test_the_heads_time_decides_when_it_runs(llama, tmp_path, monkeypatch, head, passes, least_hit_rate):
    random_head(llama, tmp_path, [0, 2, 5])
    monkeypatch.setattr(tuning, "assemble", lambda *_: Timings([flat(1), flat(0.5)], flat(0), flat(head)))
    with local(llama, 2, "auto", head=tmp_path) as llm:
        assert llm.report()["settings"]["speculation"]["passes"] == passes
        assert llm.pipeline.driver.policy.drafter.least_hit_rate == pytest.approx(least_hit_rate, abs=0.01)
        (result,) = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=40))
    assert models.is_greedy(llama, [1, 2, 3], result.token_ids) and result.stats["accepted"] > 0


def test_the_time_of_a_row_decides_the_width(llama, monkeypatch):
    accepted = []
    for per_row in (0.001, 0.1, 5):
        stage = [1 + per_row * (rows - 1) for rows in MEASURED_ROWS]
        monkeypatch.setattr(tuning, "assemble", lambda *_, stage=stage: Timings([stage] * 2, flat(0), flat(0)))
        with local(llama, 2, "lookup", max_batch=1) as llm:
            results = llm.generate([[1, 2, 3]] * 2, SamplingParams(max_tokens=60))
        accepted.append(sum(result.stats["accepted"] for result in results))
    assert accepted[0] > accepted[1] > 2 * accepted[2] > 0  # One row is free in a tick that has no other.


def test_a_tick_is_as_long_as_its_slowest_rank():
    timings = Timings([flat(4), flat(3)], flat(2), flat(1), host_per_row=0.25)
    assert [timings.tick(2), timings.tick_with_head(2, 0), timings.tick_with_head(2, 2)] == [5.5, 6.5, 7.5]
    assert replace(timings, dedicated_head=True).tick_with_head(2, 0) == 6.5
    assert replace(timings, in_turn=True).tick_with_head(2, 0) == 10.5


def rising(fixed, per_row):
    return [fixed + per_row * rows for rows in MEASURED_ROWS]


@pytest.mark.parametrize(
    ("stage", "drafter", "running", "plan"),
    [
        (flat(1), flat(0.2), 8, (6, 1)),  # Where rows are free, a second group only adds passes.
        (rising(0.2, 0.1), flat(0.01), 8, (2, 2)),
        (rising(0, 0.1), flat(0.01), 32, (1, 2)),  # Where only rows cost, no draft can pay.
    ],
)
def test_minedraft_chooses_its_width_and_groups(stage, drafter, running, plan):
    planner = RoundPlanner(Timings([stage] * 2, flat(0), drafter), range(1, 9), range(1, 4), 512)
    assert planner.plan(running)[0] > 1
    planner.acceptance.record(drafted=400, accepted=300)
    assert planner.plan(running) == plan
    for _ in range(100):
        planner.acceptance.record(drafted=16, accepted=0)
    assert planner.plan(running)[0] == 1
    for _ in range(5000):
        planner.acceptance.record(0, 0)
    assert abs(planner.plan(running)[0] - plan[0]) <= 2


@pytest.mark.parametrize(("dedicated_head", "groups"), [(False, 2), (True, 3)])
def test_the_papers_extra_group_needs_a_rank_for_the_drafter(dedicated_head, groups):
    timings = Timings([rising(0.1, 0.02)] * 2, flat(0), rising(0, 0.025), 0, dedicated_head)
    assert RoundPlanner(timings, range(4, 5), range(1, 4), 512).plan(36) == (4, groups)


@pytest.mark.parametrize("dedicated_head", [False, True])
def test_minedraft_keeps_the_text_while_its_plan_changes(llama, blurred, monkeypatch, dedicated_head):
    choose, prompts = random.Random(0), [[index] * (1 + index) for index in range(7)]
    monkeypatch.setattr(RoundPlanner, "plan", lambda *_: (choose.randint(1, 5), choose.randint(1, 4)))
    with local(llama, 3, "minedraft", draft_model=blurred, dedicated_head=dedicated_head) as llm:
        results = llm.generate(prompts, [SamplingParams(max_tokens=20 + 4 * index) for index in range(7)])
    assert all(models.is_greedy(llama, prompt, each.token_ids) for prompt, each in zip(prompts, results, strict=True))
    assert sum(result.stats["accepted"] for result in results) > 50


def test_the_gain_is_against_plain_decoding_of_as_many_requests():
    gain = Gain(Timings([flat(1)] * 4, flat(0), flat(0)))
    assert gain.speedup is None
    gain.add_tick(seconds=2, running=1, tokens=2)  # Plain decoding takes 4 s for a token.
    assert gain.speedup == 4
    gain.add_tick(seconds=6, running=8, tokens=8)  # It takes 4 s for a token of each.
    assert gain.speedup == 1.5 and gain.running == 6.25


@pytest.mark.parametrize(
    ("settings", "lines", "named"),
    [
        ({}, 1, "speculation.model="),
        ({}, 8, "filled the pipeline"),
        ({"model": True, "width": 4}, 1, "speculation.width"),
    ],
)
def test_a_jobs_summary_has_the_gain_and_what_would_raise_it(llama, blurred, tmp_path, caplog, settings, lines, named):
    (tmp_path / "in.jsonl").write_text('{"prompt_token_ids": [1], "max_tokens": 80}\n' * lines)
    files = {
        key: str(tmp_path / f"{name}.jsonl") for key, name in [("input", "in"), ("output", "out"), ("report", "r")]
    }
    speculation = SpeculationConfig(**settings | {"model": blurred if settings else None})
    with caplog.at_level(logging.INFO):
        generate(Config(model=llama, device="cpu", threads=1, speculation=speculation, **files))
    gain = json.loads((tmp_path / "r.jsonl").read_text())["measured_speedup"]
    assert f"{gain:.2f} times as fast as plain" in caplog.messages[-2] and named in caplog.messages[-1]
