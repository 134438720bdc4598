"""The timeline holds every rank's work, and marks what was thrown away."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from spd import SamplingParams
from spd.configs.schema import Config, PipelineConfig, SpeculationConfig
from spd.engine.bench.timeline import draw
from spd.engine.tasks.generate import generate
from tests.heads import random_flex, random_head
from tests.processes import write_lines


@pytest.mark.parametrize("transport", ["local", "auto"])
def test_a_trace_of_three_ranks(chatty, tmp_path, transport):
    random_head(chatty, tmp_path, [0, 1, 3])
    config = Config(
        model=chatty,
        prompt="Hi",
        device="cpu",
        threads=1,
        pipeline=PipelineConfig(3, transport=transport),
        speculation=SpeculationConfig("spd", str(tmp_path), width=1),
        sampling=SamplingParams(max_tokens=12, ignore_eos=True),
        trace=str(tmp_path / "trace.json"),
        report=str(tmp_path / "report.json"),
    )
    assert generate(config) == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    counts = Counter((event["tid"], event["name"]) for event in events)
    assert counts[0, "stage"] == counts[1, "stage"] == counts[2, "stage"] == 12  # the prompt, and 11 tokens
    assert counts[0, "discarded"] == counts[1, "discarded"] > 10
    first, _, driver = json.loads((tmp_path / "report.json").read_text())["microseconds_per_tick"]
    assert set(first) == {"stage", "discarded", "wait"}
    assert set(driver) == {"schedule", "draft", "stage", "verify", "wait", "other"}
    draw(tmp_path / "picture.svg", [tmp_path / "trace.json"])
    assert "discarded" in (tmp_path / "picture.svg").read_text()


@pytest.mark.parametrize("method", ["draft", "minedraft", "flexdraft"])
def test_a_job_goes_on_under_another_lossless_method_and_is_traced(llama, blurred, tmp_path, method):
    random_flex(llama, tmp_path / "flex")
    own = {"head": str(tmp_path / "flex"), "width": 4} if method == "flexdraft" else {"model": blurred}
    lines = [{"id": index, "prompt_token_ids": [index]} for index in range(6)]
    sampling = SamplingParams(max_tokens=12, temperature=1.0, seed=2)
    config = Config(model=llama, device="cpu", threads=1, sampling=sampling, speculation=SpeculationConfig("none"))
    for name, count in [("plain", 6), ("mixed", 2)]:
        source = str(write_lines(tmp_path / "in.jsonl", lines[:count]))
        config = replace(config, input=source, output=str(tmp_path / name))
        assert generate(config) == 0
    write_lines(tmp_path / "in.jsonl", lines)
    config = replace(config, pipeline=PipelineConfig(2, transport="local"), trace=str(tmp_path / "trace.json"))
    assert generate(replace(config, speculation=SpeculationConfig(method, **own))) == 0
    plain, mixed = ([json.loads(line) for line in (tmp_path / x).read_text().splitlines()] for x in ("plain", "mixed"))
    assert {line["id"]: line["token_ids"] for line in mixed} == {line["id"]: line["token_ids"] for line in plain}
    assert [line["stats"]["drafted"] > 0 for line in mixed] == [False] * 2 + [True] * 4
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {(0, "stage"), (1, "draft"), (1, "verify")} <= {(event["tid"], event["name"]) for event in events}
