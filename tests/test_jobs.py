"""Job files, run in this process: their forms, their bad lines, and resuming."""

import json
import logging
import os
import shutil
import tracemalloc
from pathlib import Path

import pyarrow.json
import pytest

from spd import InputError, SamplingParams
from spd.configs.schema import Config, PipelineConfig, SpeculationConfig
from spd.engine.core.totals import Totals, summary
from spd.engine.jobs import json_values
from spd.engine.jobs.output import Output, OutputError
from spd.engine.protocols import records
from spd.engine.tasks.generate import generate
from spd.stages import progress
from tests import models
from tests.processes import read_lines, write_lines

LINES = [{"id": "a", "prompt": "Hé, ${HOME} ???\u2028\x85"}, {"id": 7, "prompt": "Two", "topic": {"tags": ["x"]}}]


@pytest.fixture
def job(chatty, tmp_path):
    """Runs a job on in.jsonl, and returns its exit code and its output by id."""

    def run(content=None, **settings):
        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        if isinstance(content, bytes):
            source.write_bytes(content)
        elif content is not None:
            write_lines(source, content)
        defaults = {
            "model": chatty, "input": str(source), "output": str(output), "device": "cpu", "threads": 1,
            "sampling": SamplingParams(max_tokens=6), "speculation": SpeculationConfig("none"),
        }  # fmt: skip
        code = generate(Config(**defaults | settings))
        return code, {line.get("custom_id", line["id"]): line for line in read_lines(output)}

    run.output, run.model = tmp_path / "out.jsonl", chatty
    return run


def test_every_form_of_line(job, chatty, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    lines = [
        {"id": "text", "prompt": "Hi", "source": "mine", "text": "kept"},
        {"id": "chat", "messages": chat, "max_tokens": 3.0},
        {"id": "ids", "prompt_token_ids": [1, 2, 3], "logprobs": 2},
        {"question_id": 81, "category": "writing", "turns": ["Hi", "ignored"]},
        {"prompt": "Hi", "n": 3, "temperature": 1, "seed": 1},
    ]
    code, out = job(lines, report=str(tmp_path / "new/report.json"), pipeline=PipelineConfig(2, transport="local"))
    assert code == 0 and set(out) == {"text", "chat", "ids", 81, 5}
    assert out["text"]["token_ids"] == out[81]["token_ids"] and out["chat"]["token_ids"] == out[81]["token_ids"][:3]
    assert (out["text"]["source"], out["text"]["input_text"], out[81]["category"]) == ("mine", "kept", "writing")
    assert models.is_greedy(chatty, [1, 2, 3], out["ids"]["token_ids"])
    assert (
        out["ids"]["usage"] == {"prompt_tokens": 3, "completion_tokens": 6, "cached_tokens": 0}
        and out["ids"]["finish_reason"] == "length"
    )
    assert [entry["top"][0]["token_id"] for entry in out["ids"]["logprobs"]] == out["ids"]["token_ids"]
    assert len({choice["text"] for choice in out[5]["choices"]}) == 3 and out[5]["choices"][0]["text"] == out[5]["text"]
    report = json.loads((tmp_path / "new/report.json").read_text())
    assert (report["requests"], report["failed"], report["completion_tokens"], report["lossless"]) == (5, 0, 39, True)
    assert report["ticks"] == sum(line["stats"]["ticks"] for line in out.values())
    assert report["ideal_speedup"] == 2 * 39 / report["ticks"] and report["decode_tokens_per_second"] > 0


def test_openai_batch_lines(job):
    def line(name, url, **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m", **body}}

    chat = [{"role": "user", "content": "Hi"}]
    code, out = job(
        [
            line("chat", "/v1/chat/completions", messages=chat, max_completion_tokens=4, logprobs=True, top_logprobs=2),
            line("text", "/v1/completions", prompt="Once", max_tokens=2, n=2, logprobs=1),
            line("tools", "/v1/chat/completions", messages=chat, tools=[{"type": "function"}]),
            line("vectors", "/v1/embeddings", input="Hi"),
            {"id": "plain", "messages": chat, "max_tokens": 4},
        ]
    )
    assert code == 3 and out["chat"]["error"] is None and out["chat"]["response"]["status_code"] == 200
    answer, completion = (out[name]["response"]["body"] for name in ("chat", "text"))
    assert (answer["object"], answer["choices"][0]["message"]["content"]) == ("chat.completion", out["plain"]["text"])
    assert [len(entry["top_logprobs"]) for entry in answer["choices"][0]["logprobs"]["content"]] == [2] * 4
    assert completion["usage"] == {
        "prompt_tokens": 5,
        "completion_tokens": 4,
        "total_tokens": 9,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert [choice["index"] for choice in completion["choices"]] == [0, 1]
    for name, cause in [("tools", "Tool 1 must be"), ("vectors", "/v1/embeddings")]:
        assert out[name]["response"]["status_code"] == 400 and cause in out[name]["error"]["message"]
    before = job.output.read_bytes()
    assert job()[0] == 3 and job.output.read_bytes() == before


FIRST, SECOND = (json.dumps(line, ensure_ascii=False) for line in LINES)
SAVED_AS = {
    "bom, crlf, blank lines, no last newline": f"\ufeff{FIRST}\r\n\r\n  \r\n{SECOND}".encode(),
    "powershell": f"{FIRST}\r\n{SECOND}\r\n".encode("utf-16"),
    "utf-16 without a mark": f"{FIRST}\n{SECOND}\n".encode("utf-16-be"),
    "joined files": f"\ufeff{FIRST}\n\ufeff{SECOND}\n".encode(),
    "cr": f"{FIRST}\r{SECOND}\r".encode(),
    "array": json.dumps(LINES).encode(),
    "indented array": json.dumps(LINES, indent=2).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(line, indent=2) for line in LINES).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_ordinary_files_read_like_clean_ones(job, monkeypatch, form):
    monkeypatch.setattr(json_values, "PIECE", 5)
    clean = job(LINES)
    job.output.unlink()
    assert job(SAVED_AS[form]) == clean and clean[0] == 0
    assert clean[1][7]["topic"] == {"tags": ["x"]}


BAD = {
    '{"prompt": "cut': "not valid JSON",
    "[]": "must be an object",
    '{"prompt": ""}': "empty",
    json.dumps({"prompt": "x" * 2000}): "no room in the context",
    '{"prompt": "a", "temperature": NaN}': "temperature must be",
    '{"id": "first", "prompt": "again"}': "already used on line 1",
    '{"prompt": "\\ud83d"}': "lone surrogate",
    '{"prompt": "a", "temprature": 1}': "Did you mean 'temperature'",
    '{"prompt": "a", "max_new_tokens": 1}': "Did you mean 'max_tokens'",
    '{"promt": "a"}': "Did you mean 'prompt'",
    '{"prompt": "a", "max_tokens": true}': "max_tokens must be",
    '{"prompt": "a", "messages": []}': "exactly one of",
    '{"prompt": 5}': "must be a string",
    '{"prompt_token_ids": [258]}': "from 0 to 257",
    '{"messages": [{"role": "user"}]}': 'needs "content"',
    '{"id": [1], "prompt": "a"}': "id must be",
    '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}": "nested deeper",
    "[" * 4000: "nested deeper",
    json.dumps({"prompt": "x" * 9000}): "longer than the limit",
}


def test_each_bad_line_fails_alone(job, monkeypatch):
    monkeypatch.setattr(records, "MOST_CHARACTERS", 5000)
    text = "\n".join(['{"id": "first", "prompt": "a"}', *BAD, '{"id": "last", "prompt": "b", "prompt_id": NaN}'])
    code, _ = job(text.encode() + b'\n{"prompt": "caf\xe9"}')
    written = read_lines(job.output)
    errors = {line["line"]: line["error"] for line in written if "error" in line}
    assert code == 3 and sorted(line["id"] for line in written if "text" in line) == ["first", "last"]
    assert "UTF-8" in errors.pop(len(BAD) + 3) and len(errors) == len(BAD)
    for number, cause in enumerate(BAD.values(), 2):
        assert cause in errors[number]
    before = job.output.read_bytes()
    assert job()[0] == 3 and job.output.read_bytes() == before


def test_a_mended_line_replaces_its_error(job):
    _, before = job([LINES[0], {"id": 7, "prompt": "Two", "top_p": 7}])
    code, after = job(LINES)
    assert code == 0 and after["a"] == before["a"] and "text" in after[7] and len(read_lines(job.output)) == 2


@pytest.mark.parametrize(
    "tear", [lambda last: last[:25], lambda last: last[:3], lambda last: last[:-1], lambda last: b"\0" * 9]
)
def test_a_rerun_resumes_by_id_and_repairs_a_torn_line(job, tear):
    lines = [{"id": index, "prompt": "Same", "max_tokens": 40 if index == 0 else 3} for index in range(5)]
    sampling = SamplingParams(temperature=1.0, seed=42, ignore_eos=True)
    _, whole = job(lines, sampling=sampling)
    *kept, last = job.output.read_bytes().splitlines(keepends=True)
    assert json.loads(last)["id"] == 0
    job.output.write_bytes(b"".join(kept) + tear(last))
    _, resumed = job(lines[::-1], sampling=sampling, pipeline=PipelineConfig(3, transport="local"))
    assert job.output.read_bytes().startswith(b"".join(kept)) and len(read_lines(job.output)) == 5
    assert resumed[0]["token_ids"] == whole[0]["token_ids"]


def test_a_changed_job_is_refused_and_a_moved_model_is_not(job, chatty, tmp_path):
    job(LINES)
    before, other = job.output.read_bytes(), shutil.copytree(chatty, tmp_path / "other")
    assert job(model=str(other))[0] == 0
    models.save_model(other, seed=1, vocab_size=258, num_hidden_layers=3, eos_token_id=models.EOS)
    changes = [
        (LINES, {"model": str(other)}, "model"),
        (LINES, {"dtype": "bfloat16"}, "dtype"),
        (LINES, {"sampling": SamplingParams(max_tokens=5)}, "sampling settings .max_tokens"),
        (LINES, {"system_prompt": "Be brief"}, "chat settings"),
        ([{"id": "new", "prompt": "x"}, LINES[0], LINES[1] | {"prompt": "Three"}], {}, "id 7 .* prompt"),
    ]
    for lines, settings, cause in changes:
        with pytest.raises(InputError, match=f"{cause}.* choose another output"):
            job(lines, **settings)
        assert job.output.read_bytes() == before


def test_outputs_that_would_be_damaged_are_refused(job, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", LINES)
    os.link(source, tmp_path / "link.jsonl")
    for settings in ({"output": str(source)}, {"output": str(tmp_path / "link.jsonl")}, {"report": str(job.output)}):
        with pytest.raises(InputError, match="the same file"):
            job(**settings)
    for precious in (b"my notes", b'{"id": "a", "text": "from elsewhere"}\n'):
        job.output.write_bytes(precious)
        with pytest.raises(InputError, match="not a result that spd wrote"):
            job()
        assert job.output.read_bytes() == precious
    with Output(job.output), pytest.raises(InputError, match="Another job"):
        job()
    assert read_lines(source) == LINES


def test_a_full_disk_leaves_whole_lines(job, monkeypatch):
    write, room = os.write, [340]

    def write_until_full(descriptor, data):
        if room[0] == 0:
            raise OSError(28, os.strerror(28))
        count = write(descriptor, data[: room[0]])
        room[0] -= count
        return count

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_until_full)
        with pytest.raises(OutputError, match="No space left"):
            job(LINES)
    assert len(read_lines(job.output)) == 1
    assert job()[0] == 0 and len(read_lines(job.output)) == 2


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(job):
    peaks = []
    for count in (50, 150, 1500):  # the first warms caches up
        job.output.unlink(missing_ok=True)
        source = write_lines(job.output.with_name("in.jsonl"), [{"prompt_token_ids": [1], "note": "x" * 9000}] * count)
        config = Config(
            model=job.model,
            input=str(source),
            output=str(job.output),
            device="cpu",
            threads=1,
            max_batch=8,
            sampling=SamplingParams(max_tokens=1),
        )
        tracemalloc.start()
        assert generate(config) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 500_000


def test_an_output_of_format_1_still_resumes(tmp_path):
    samples = Path(__file__).parent / "samples"
    output = shutil.copy(samples / "job-v1.out.jsonl", tmp_path / "out.jsonl")
    config = Config(
        model=str(samples / "model"),
        input=str(samples / "job-v1.jsonl"),
        output=str(output),
        device="cpu",
        sampling=SamplingParams(seed=3),
    )
    assert generate(config) == 3
    assert output.read_bytes().startswith((samples / "job-v1.out.jsonl").read_bytes())
    assert [line["id"] for line in read_lines(output)] == ["bad", "greedy", "sampled", "unfinished"]


def test_progress_mentions_prefill_and_the_summary_promises_no_gain_without_a_draft(job, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    with caplog.at_level(logging.INFO):
        job([{"prompt_token_ids": [1] * 50}], max_rows=20)
    assert "prefilling (30 prompt tokens left)" in caplog.text
    totals = Totals(requests=1, completion_tokens=6, first_tokens=1, ticks=5, drafted=5)
    assert summary(totals.figures(1) | {"lossless": True}, 1).endswith("acceptance 0.00, ideal speed-up 1.00")


@pytest.mark.parametrize("name", ["a.CSV", "a.jsonl.gz"])
def test_json_lines_are_not_written_under_another_formats_name(job, tmp_path, name):
    with pytest.raises(InputError, match="results are JSON Lines"):
        job(LINES, output=str(tmp_path / name))
    assert not (tmp_path / name).exists()
    job(LINES[:1])
    shutil.copy(job.output, tmp_path / name)  # as an earlier release would have begun it
    assert job(LINES, output=str(tmp_path / name))[0] == 0 and len(read_lines(tmp_path / name)) == 2


def test_a_reader_that_takes_its_columns_from_the_start_loads_the_whole_output(job):
    lines = [{"prompt_token_ids": [1], "max_tokens": 1, "note": {"text": "x" * 100_000}} for _ in range(20)]
    lines[-3:] = [lines[0] | {"note": {"late": 0.5}}, lines[0] | {"logprobs": 1}, {"prompt": ""}]
    assert job(lines, max_batch=1)[0] == 3
    table = pyarrow.json.open_json(job.output).read_all()
    assert sorted(table["id"].to_pylist()) == list(range(1, 21)) and table["error"].null_count == 19
    before = job.output.stat()
    assert job()[0] == 3 and os.path.samestat(before, job.output.stat())


def test_the_summary_counts_the_answers_that_were_cut(job, caplog):
    lines = [{"max_tokens": 2, "n": 2}, {"max_tokens": 99}, {"max_tokens": 0, "prompt_logprobs": 0}]
    with caplog.at_level(logging.INFO):
        job([{"prompt_token_ids": [1, 2], "ignore_eos": True} | line for line in lines], max_context=8)
    assert "10 tokens, 2 answers cut at max_tokens, 1 answer cut at the context's end" in caplog.text
