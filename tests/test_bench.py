"""The benchmark's bookkeeping. Speed itself is never asserted."""

import json
from types import SimpleNamespace

import pytest

from spd import InputError, SamplingParams
from spd.configs.schema import BenchConfig, Config, PipelineConfig, SpeculationConfig
from spd.engine.bench import bandwidth, projection
from spd.engine.bench.figures import share_in_loops, wilson_interval
from spd.engine.bench.random_model import llama_config
from spd.engine.bench.run import bench
from spd.engine.bench.trial import Trial
from spd.engine.core.driver import Driver
from spd.engine.jobs.answers import final_answer, load_checker
from spd.stages.families import describe_model
from tests import models
from tests.processes import write_lines


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Runs a benchmark on the sets in `tmp_path`, and returns its report."""
    monkeypatch.setattr(bandwidth, "BYTES", 1 << 20)

    def run(model, settings, apart=False, **others):
        if not apart:
            monkeypatch.setattr(Trial, "run_apart", Trial.run)
        config = Config(
            task="bench", model=model, device="cpu", threads=1, input=str(tmp_path), bench=settings,
            report=str(tmp_path / "report.json"), pipeline=PipelineConfig(transport="local"),
            sampling=SamplingParams(max_tokens=21), **others,
        )  # fmt: skip
        assert bench(config) == 0
        return json.loads((tmp_path / "report.json").read_text())

    for name, prompts in {"short": [[1], [2], [3, 4]], "long": [[5] * 30]}.items():
        write_lines(tmp_path / f"{name}.jsonl", [{"prompt_token_ids": prompt} for prompt in prompts])
    return run


@pytest.mark.parametrize(("repeat", "texts"), [(True, "6/6"), (False, "3/3")])
def test_contenders_are_compared_on_each_set(llama, compare, tmp_path, capsys, repeat, texts):
    contenders = ["none", "lookup/width:3/stages:3", "chain", "transformers/max_batch:2/threads:1"]
    report = compare(
        llama, BenchConfig(contenders, rounds=2, every=2, repeat=repeat, plot=str(tmp_path / "a/plot.svg"))
    )
    results = report["contenders"]
    assert [results[label]["same_text"] for label in contenders] == [texts] * 4
    assert results["none"]["sets"]["short"]["ideal_speedup"] == 21 / 20
    assert results["chain"]["acceptance"] is not None and results[contenders[-1]]["ideal_speedup"] is None
    assert [label for label in contenders if results[label]["bandwidth_share"]] == ["none"]
    assert results["none"]["speedup"] == 1 and len(results["chain"]["rounds"]) == 2
    assert "lookup/width:3/stages:3" in capsys.readouterr().out
    assert "lookup/width:3/stages:3" in (tmp_path / "a/plot.svg").read_text()


def test_a_contender_runs_in_a_process_of_its_own(llama, compare):
    result = compare(llama, BenchConfig(["none"], rounds=1), apart=True)["contenders"]["none"]
    assert result["same_text"] == "4/4" and 0.1 < result["peak_memory_gb"] < 10


def test_methods_with_a_draft_model_and_their_baselines(llama, blurred, compare):
    lossless = ["none", "draft", "minedraft/dedicated_head:1", "lockstep"]
    lossy = ["random/keep:0.5", f"none/target:{blurred}"]
    speculation = SpeculationConfig(model=blurred, width=3)
    results = compare(llama, BenchConfig(lossy + lossless, rounds=1), speculation=speculation, max_batch=3)[
        "contenders"
    ]
    assert [label for label, each in results.items() if each["lossless"]] == lossless
    assert [label for label, each in results.items() if each["same_text"] == "4/4"] == lossless
    assert len({results[label]["tokens_per_pass"] for label in lossless[1:]}) == 1
    assert results[lossy[0]]["tokens_per_pass"] > results["draft"]["tokens_per_pass"] > 1.3
    assert 0.3 < results[lossy[0]]["mismatches_kept"] < 0.7


@pytest.mark.parametrize("scaling", [{}, {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}], ids=str)
def test_llama_cpp_runs_the_same_model(tmp_path, compare, scaling):
    pytest.importorskip("llama_cpp", reason="needs the peers extra")
    contenders = ["none", "llama.cpp/threads:1", "llama.cpp/threads:1/flash:0/lookup:3"]
    results = compare(models.save_model(tmp_path / "model", **scaling), BenchConfig(contenders, rounds=1))["contenders"]
    assert all(results[label]["same_text"] in ("3/4", "4/4") for label in contenders)  # its cache is float16


def test_answers_are_scored_by_the_users_checker(chatty, compare, tmp_path):
    write_lines(tmp_path / "short.jsonl", [{"prompt": "Hi", "answer": number} for number in range(4)])
    (tmp_path / "mine.py").write_text("def check(text, answer):\n    return len(text) > 0 and answer > 0\n")
    report = compare(chatty, BenchConfig(["none"], rounds=2), checker=f"{tmp_path}/mine.py:check")
    assert report["contenders"]["none"]["accuracy"] == 0.75
    assert report["contenders"]["none"]["accuracy_interval"] == pytest.approx([0.3006, 0.9544], abs=1e-3)
    assert report["contenders"]["none"]["sets"]["long"]["accuracy"] is None
    assert wilson_interval(0, 10)[0] == pytest.approx(0)
    with pytest.raises(InputError, match="was not found"):
        load_checker("json:missing")


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("2 + 3 = 5.", 5, True),
        ("5, or rather 6", "5", False),
        ("It costs $1,200.00", "1200", True),
        ("10-3", -3, False),
        ("It is -3", -3, True),
        ("No idea", 0, False),
        ("The capital is PARIS.\n", "Paris", True),
        ("Paris? No, comparis", "Paris", False),
    ],
)
def test_the_built_in_checker(text, answer, right):
    assert final_answer(text, answer) == right


@pytest.mark.parametrize("label", ["vllm", "none/width:2", "transformers/stages:2", "random", "draft"])
def test_a_contender_that_cannot_run(llama, label):
    with pytest.raises(InputError, match=label.split("/")[0]):
        bench(Config(task="bench", model=llama, bench=BenchConfig([label])))


def test_a_setting_that_no_contender_reads_is_refused(llama):
    with pytest.raises(InputError, match=r"No contender reads speculation\.extra"):
        bench(Config(task="bench", model=llama, speculation=SpeculationConfig(extra=1), bench=BenchConfig(["auto"])))


def test_a_projection_follows_the_slowest_stage():
    spec = describe_model(llama_config(1024, 1024, 8, 8, 8, 1))
    free, dear = (projection.project(spec, 4, 2 / 3, 4.0, 0, overhead) for overhead in (0, 1))
    assert free["projected_speedup"] == pytest.approx(2, abs=0.01) == dear["ideal_speedup"]
    with_head = projection.project(spec, 4, 2 / 3, 4.0, 4 * spec.layer_costs[0], 0)
    assert with_head["projected_speedup"] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("stages", [1, 2])
def test_the_cost_of_a_tick_is_the_time_of_one(monkeypatch, stages):
    clock, tick = [0], Driver.tick
    monkeypatch.setattr(Driver, "tick", lambda driver: clock.append(clock.pop() + 1) or tick(driver))
    clocks = SimpleNamespace(perf_counter=lambda: 3.0 * clock[0], thread_time=lambda: 2.0 * clock[0])
    monkeypatch.setattr(projection, "time", clocks)
    monkeypatch.setattr(projection, "TICKS", 10)
    assert projection.tick_cost(stages, "cpu") == {"wall_seconds": 3.0, "driver_seconds": 2.0}


def test_the_share_of_tokens_in_loops():
    assert share_in_loops([list(range(20)) * 2, list(range(40))]) == 0.25
