"""The benchmark's bookkeeping. Speed itself is never asserted."""

import json
import math
import random
from importlib.util import find_spec

import pytest

from spd import InputError, SamplingParams
from spd.configs.schema import BenchConfig, Config, PipelineConfig, SpeculationConfig
from spd.engine.bench import bandwidth, contenders, long_form, simulation
from spd.engine.bench.divergence import divergences
from spd.engine.bench.figures import share_in_loops
from spd.engine.bench.intervals import ratio_interval, wilson_interval
from spd.engine.bench.run import bench
from spd.engine.bench.trial import Trial
from spd.engine.core import driver
from spd.engine.jobs.answers import final_answer, load_checker
from tests import models
from tests.heads import random_flex, random_head
from tests.processes import write_lines


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Runs a benchmark on the sets in `tmp_path`, and returns its report."""
    monkeypatch.setattr(bandwidth, "BYTES", 1 << 20)

    def run(model, settings, apart=False, **others):
        if not apart:
            monkeypatch.setattr(Trial, "run_apart", Trial.run)
        config = Config(
            task="bench", model=model, device="cpu", threads=1, bench=settings,
            report=str(tmp_path / "report.json"), pipeline=PipelineConfig(transport="local"),
            **{"sampling": SamplingParams(max_tokens=21), "input": str(tmp_path)} | others,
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


@pytest.mark.slow
def test_a_contender_runs_in_a_process_of_its_own(llama, compare, capfd):
    result = compare(llama, BenchConfig(["none"], rounds=1, interleave=False), apart=True)["contenders"]["none"]
    assert "One round cannot tell" in (shown := capfd.readouterr()).out
    assert result["same_text"] == "4/4" and 0.1 < result["peak_memory_gb"] < 10
    assert "Traceback" not in shown.err


@pytest.mark.parametrize(
    ("interleave", "max_batch", "order"),
    [(None, 1, "a1 b1 b1 a1 a1 b1 b1 a1"), (False, 1, "a1 a1 a1 a1 b1 b1 b1 b1"), (True, 2, "a1 b1 b3 a3")],
)
def test_contenders_take_turns(llama, compare, monkeypatch, interleave, max_batch, order):
    turns, run = [], contenders.Ours.__call__

    def noted(self, requests):
        if requests[0].id:  # the warm-up's id is 0
            turns.append(f"{'a' if self._pipeline.method.name == 'none' else 'b'}{len(requests)}")
        return run(self, requests)

    monkeypatch.setattr(contenders.Ours, "__call__", noted)
    report = compare(llama, BenchConfig(["none", "lookup"], rounds=1, interleave=interleave), max_batch=max_batch)
    assert " ".join(turns) == order and report["interleaved"] == (interleave is not False)
    result = report["contenders"]["lookup"]
    for ratio in ("speedup", "total_speedup"):
        assert result[f"{ratio}_interval"][0] < result[ratio] < result[f"{ratio}_interval"][1]
    assert result["sets"]["long"]["speedup_interval"] is None


def test_a_ratios_interval_holds_the_true_ratio_19_times_in_20():
    draw, inside = random.Random(0), {3: 0, 30: 0}
    for turns in inside:
        for _ in range(1000):
            spells = [draw.uniform(1, 1.3) for _ in range(turns)]
            ours, theirs = ([(100, s * cost * draw.lognormvariate(0, 0.1)) for s in spells] for cost in (1, 2))
            low, high = ratio_interval(sum(x for _, x in theirs) / sum(x for _, x in ours), ours, theirs)
            inside[turns] += low < 2 < high
    assert all(930 < count < 970 for count in inside.values())


def test_the_long_form_sets(chatty, compare, monkeypatch):
    monkeypatch.setattr(long_form, "PROMPT_TOKENS", 100)
    monkeypatch.setattr(long_form, "HANDBOOK_TOKENS", 100)
    settings = BenchConfig(["none", "lookup/prefix:0"], rounds=1, every=3, long=True)
    cached, plain = compare(chatty, settings, input=None, sampling=SamplingParams(max_tokens=5))["contenders"].values()
    assert list(cached["sets"]) == ["answers", "prompts", "handbook"] and plain["same_text"] == "12/12"
    assert cached["sets"]["handbook"]["cached_share"] > 0.5 and plain["cached_share"] is None
    with pytest.raises(InputError, match="prompts of its own"):
        compare(chatty, settings)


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
    contenders.append(f"llama.cpp/threads:1/drafts:2/confidence:0.1/model:{tmp_path}/model")
    results = compare(models.save_model(tmp_path / "model", **scaling), BenchConfig(contenders, rounds=1))["contenders"]
    assert all(results[label]["same_text"] in ("3/4", "4/4") for label in contenders)  # its cache is float16
    sampled = compare(
        str(tmp_path / "model"), BenchConfig(contenders, 1), sampling={"temperature": 5.0, "max_tokens": 9}
    )
    assert sampled["contenders"][contenders[1]]["same_text"] == "0/4"


def test_packed_contenders_are_set_beside_the_plain_model(llama, compare):
    packed = ["none/quantization:int4"] + ["llama.cpp/threads:1/quantization:Q4_0"] * bool(find_spec("llama_cpp"))
    results = compare(llama, BenchConfig(["none", *packed], rounds=1))["contenders"]
    assert all(results[label]["same_text"] != "4/4" and results[label]["speedup"] > 0 for label in packed)


def test_fewer_bits_diverge_further(llama, tmp_path):
    write_lines(tmp_path / "lines.jsonl", [{"prompt_token_ids": [1, 2, 3]}, {"prompt_token_ids": [4] * 20}])
    config = Config(model=llama, input=str(tmp_path), device="cpu", pipeline=PipelineConfig(1, transport="local"))
    found = divergences(config, [None, "int8", "fp8", "int4", "fp8-cache"], max_tokens=20)
    assert found[None][:2] == (0, 1) and found[None][2] == found[None][3] > 1 and found["fp8-cache"][0] > 0
    assert 0 < found["int8"][0] < found["fp8"][0] < found["int4"][0] and found["int4"][1] < 1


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


def test_the_hosts_work_is_counted_for_the_driver_and_a_worker(llama, blurred, compare, tmp_path):
    random_head(llama, tmp_path / "head", [0, 1, 2, 3, 5])
    random_flex(llama, tmp_path / "flex")
    syncs = {"none/stages:1": 1, f"auto/width:4/head:{tmp_path}/head": 1, "minedraft/stages:1/max_batch:4/groups:2": 1}
    syncs[f"flexdraft/stages:1/head:{tmp_path}/flex"] = 2
    sampling = SamplingParams(max_tokens=21, temperature=0.8, top_p=0.9, presence_penalty=0.5, logprobs=2)
    settings, speculation = BenchConfig(list(syncs), rounds=1, host=True), SpeculationConfig(model=blurred, width=2)
    costs = list(compare(llama, settings, speculation=speculation, sampling=sampling)["host"].values())
    for ranks, most in zip(costs, syncs.values(), strict=True):
        assert most / 4 < ranks["driver"]["syncs"] < most + 0.1 and 1 <= ranks["driver"]["pytorch_calls"] <= 10
        assert all(0 < each["exposed_seconds"] < each["seconds"] for each in ranks.values())
    counts = ("pytorch_calls", "graphs", "syncs")
    assert [costs[0]["driver"][name] for name in counts] == [3, 2, 1] and "worker" not in costs[0]
    assert [costs[1]["worker"][name] for name in counts] == [1, 1, 0]


@pytest.mark.parametrize("family", ["llama", "hybrid"])
@pytest.mark.every(2)
def test_a_simulation_replays_the_real_runs_ticks(request, compare, tmp_path, capsys, family):
    model = request.getfixturevalue(family)
    random_head(model, tmp_path / "head", [0, 2, 4])
    contenders = ["none", "spd/width:1", "auto/width:3/passes:0", "auto/dedicated_head:1", "none/stages:1"]
    settings, speculation = BenchConfig(contenders, 1, 2, project=[2]), SpeculationConfig(head=str(tmp_path / "head"))
    report = compare(model, settings, speculation=speculation)
    simulated = report["projection"]["2"]
    assert list(simulated["contenders"]) == contenders[:-1] and "A simulation" in capsys.readouterr().out
    for label in contenders[:2]:  # The lookup has also learnt from the real run's warm-up.
        assert simulated["contenders"][label]["ideal_speedup"] == report["contenders"][label]["ideal_speedup"]


def test_a_simulated_device_works_on_while_its_host_goes_ahead(monkeypatch):
    monkeypatch.setattr(simulation, "time", Sleeper())
    gpu, cpu = simulation.Clock(blocking=False), simulation.Clock(blocking=True)
    monkeypatch.setattr(simulation, "SPIN_SECONDS", 0)
    gpu.add(2)
    gpu.add(3)
    assert (simulation.time.now, gpu.free_at) == (0, 5)
    cpu.add(7)
    gpu.add(1)
    assert (simulation.time.now, gpu.free_at) == (7, 8)


class Sleeper:
    """A clock that moves only while somebody sleeps, so that the host's work takes no time."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now = max(self.now + seconds, math.nextafter(self.now, math.inf))

    perf_counter = thread_time = monotonic


def test_simulated_stages_and_drafters_take_their_given_time(llama, compare, monkeypatch):
    monkeypatch.setattr(simulation, "time", Sleeper())
    monkeypatch.setattr(driver, "time", simulation.time)
    monkeypatch.setattr(simulation, "SPIN_SECONDS", 0)
    monkeypatch.setattr(simulation.os, "sched_yield", lambda: simulation.time.sleep(0))
    contenders = ["none", f"draft/model:{llama}/width:5"]
    settings = BenchConfig(contenders, 1, project=[3], stage_ms=2, draft_ms=1)
    report = compare(llama, settings)
    results = report["projection"]["3"]["contenders"].values()
    speeds = [each["decode_tokens_per_second"] for each in results]
    # A token takes three stages. A round of five tokens takes four passes of the draft model too.
    assert speeds == pytest.approx([1 / 0.006, 5 / 0.010]) and "contenders" not in report
    assert [each["speedup"] for each in results] == pytest.approx([1, 3])

    settings = BenchConfig(["none"], 1, project=[2], like="llama-70b", cards=8, links=["nvlink", "network"])
    fast, slow = compare(llama, settings)["projection"]["2"]["contenders"].values()
    # Each card reads a quarter of 139 GB at 3 TB/s. A layer adds 25 µs, and four gathers of 8.4 µs and a little.
    assert (
        1 / fast["decode_tokens_per_second"] == pytest.approx(0.0116 + 80 * 59e-6, rel=0.02) and slow["speedup"] < 0.9
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (BenchConfig(stage_ms=1), "Name the stage counts"),
        (BenchConfig(project=[2], draft_ms=1), "needs bench.stage_ms"),
        (BenchConfig(project=[2], stage_ms=float("nan")), "milliseconds"),
        (BenchConfig(project=[3], like="llama-70b", cards=8, links=["pcie"]), "must divide the cards"),
        (BenchConfig(["none/tensor_parallel:2"], host=True), "one rank for each stage"),
        (BenchConfig(project=[9]), "5 layers"),
        (BenchConfig(host=True, project=[2]), "cannot be combined"),
        (BenchConfig(["none", "transformers"], host=True), "transformers cannot be simulated"),
        (BenchConfig(["none", "lookup/stages:1"], project=[2], stage_ms=1), "lookup/stages:1 cannot be simulated"),
    ],
)
def test_a_simulation_that_makes_no_sense_is_refused(llama, settings, message):
    with pytest.raises(InputError, match=message):
        bench(Config(task="bench", model=llama, bench=settings))


def test_the_share_of_tokens_in_loops():
    assert share_in_loops([list(range(20)) * 2, list(range(40))]) == 0.25
