"""From a dataset to a dataset: prompt templates, shards, Parquet output and `limit`."""

import datetime
import gzip
import json
import logging
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from spd import InputError, SamplingParams
from spd.configs.schema import Config, SpeculationConfig
from spd.engine.core.engine import Engine
from spd.engine.jobs import table_output
from spd.engine.runtime.pipeline import Pipeline
from spd.engine.tasks.run import run_task
from tests.processes import read_lines, write_lines

ROWS = [{"question": f"Why {{{{ 7 * {n} }}}}?", "n": n, "text": "=1+1"} for n in range(6)]
TEMPLATE = "Q{{ n }}: {{ question }}"
PROMPTS = [f"Q{row['n']}: {row['question']}" for row in ROWS]
SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def job(chatty, tmp_path):
    """Returns the exit code and the output's rows."""

    def run(source, output="out.parquet", sampling=(), **settings):
        sampling = SamplingParams(**{"max_tokens": 6, "temperature": 1.0, "seed": 1} | dict(sampling))
        own = {"model": chatty, "device": "cpu", "threads": 1, "speculation": SpeculationConfig("none")}
        path = tmp_path / output
        code = run_task(Config(**own | settings, input=str(source), output=str(path), sampling=sampling))
        return code, read_lines(path) if path.suffix == ".jsonl" else parquet.read_table(path).to_pylist()

    return run


@pytest.fixture
def table(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.delattr(Pipeline, "load")


def answers(rows):
    return [(row["id"], row["token_ids"]) for row in rows]


def test_a_table_with_a_template_becomes_a_table(job, table, tmp_path):
    _, plain = job(write_lines(tmp_path / "plain.jsonl", [{"prompt": each} for each in PROMPTS]), "plain-out.jsonl")
    code, rows = job(table, prompt_template=TEMPLATE)
    assert code == 0 and answers(rows) == sorted(answers(plain)) and [row["prompt"] for row in rows] == PROMPTS
    frame = pd.read_parquet(tmp_path / "out.parquet")
    assert list(frame.columns[:6]) == ["id", "question", "n", "input_text", "prompt", "text"]
    assert list(frame["input_text"]) == ["=1+1"] * 6 and list(frame["content"]) == list(frame["text"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "My data\n\nThe Question;Hint\nWhy?;\n;\nHow?;so\n"),
        ("a.txt", "the_question\thint\nWhy?\t\nHow?\tso\n"),
        ("a.jsonl", '{"The Question": "Why?"}\n{"The Question": "How?", "hint": "so", "url": "x"}\n'),
    ],
)
@pytest.mark.parametrize("column", ["the_question", "row['The Question']"])
def test_a_template_finds_its_columns_as_people_spell_them(job, tmp_path, name, content, column):
    (tmp_path / name).write_text(content)
    (tmp_path / "t.jinja").write_text(f"{{{{ {column} }}}}{{% if hint %}} ({{{{ hint }}}}){{% endif %}}\n", "utf-16")
    _, rows = job(tmp_path / name, prompt_template_file=str(tmp_path / "t.jinja"))
    assert [row["prompt"] for row in rows] == ["Why?", "How? (so)"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ qestion }}", "column 'qestion'.*Did you mean 'question'"),
        ("{{ n }}{% if n > 99 %}{{ row['rare'] }}{% endif %}", "column 'rare'"),
        ("{question}", "uses no column"),
        ("{{ n ", "Line 1 .* not Jinja"),
        ("{{ n | nonsense }}", "not Jinja"),
        ("{{ question.__class__.__mro__ }}", "No row .* unsafe"),
    ],
)
def test_a_bad_template_is_refused_before_loading(job, table, unloaded, template, message):
    with pytest.raises(InputError, match=message):
        job(table, prompt_template=template)


def test_every_row_has_one_schema_and_keeps_its_place_and_types(job, tmp_path, monkeypatch):
    monkeypatch.setattr(table_output, "GROUP_ROWS", 2)
    columns = {
        "id": ["a", "b", "c", "a", "e"],
        "prompt": ["one", None, "three", "four", "five"],
        "max_tokens": pa.array([9, 1, 5, 1, 1], pa.int8()),
        "day": [datetime.date(2020, 1, day) for day in range(1, 6)],
        "raw": [b"\xff"] * 5,
    }
    parquet.write_table(pa.table(columns), source := tmp_path / "in.parquet")
    settings = {"prompt_template": "{{ prompt }}!", "setting_fields": ["max_tokens"]}
    code, rows = job(source, sampling={"n": 2, "logprobs": 1, "ignore_eos": True}, **settings)
    assert code == 3 and [row["id"] for row in rows] == columns["id"]
    assert [len(row["logprobs"] or ()) for row in rows] == [9, 0, 5, 0, 1] and len(rows[0]["choices"]) == 2
    assert "null" in rows[1]["error"] and "already used" in rows[3]["error"] and rows[0]["error"] is None
    written = parquet.read_table(tmp_path / "out.parquet")
    assert written.select(["max_tokens", "day", "raw"]) == pa.table(columns).select(["max_tokens", "day", "raw"])
    assert (rows[0]["input_prompt"], rows[0]["prompt"]) == ("one", "one!")


def test_columns_that_fit_no_one_type_become_text(job, tmp_path, monkeypatch):
    monkeypatch.setattr(table_output, "GROUP_ROWS", 1)
    lines = [
        {"id": 1, "prompt": "a", "mixed": 1, "wide": 2**60 + 1, "empty": {}, "tags": {"x": 1}, "content": "mine"},
        {"id": "b", "messages": [{"role": "user", "content": "b"}], "mixed": [1], "wide": 0.5, "tags": {"y": "z"}},
        {"id": 3, "prompt": "c", "odd": "\ud800"},
    ]
    _, (first, second, third) = job(write_lines(tmp_path / "in.jsonl", lines))
    assert [first[name] for name in ("id", "mixed", "wide", "empty")] == ["1", "1", str(2**60 + 1), "{}"]
    assert (second["mixed"], second["tags"], second["messages"]) == ("[1]", {"x": None, "y": "z"}, lines[1]["messages"])
    assert (first["content"], first["output_content"], third["odd"]) == ("mine", first["text"], "\\ud800")


def test_a_stopped_job_and_a_limit_lead_to_the_same_rows(job, table, tmp_path, monkeypatch):
    _, whole = job(table, "whole.parquet", prompt_template=TEMPLATE)
    assert answers(job(table, prompt_template=TEMPLATE, limit=2)[1]) == answers(whole[:2])
    step, ticks = Engine.step, iter(range(9))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "step", lambda engine: step(engine) if next(ticks, None) is not None else stop())
        job(table, prompt_template=TEMPLATE, max_batch=1, checkpoint_seconds=0)
    saved = (unfinished := tmp_path / "out.parquet.journal.unfinished").read_bytes()
    assert answers(job(table, prompt_template=TEMPLATE, limit=1)[1]) == answers(whole[:3])
    assert unfinished.read_bytes() == saved
    assert answers(job(table, prompt_template=TEMPLATE)[1]) == answers(whole) and not unfinished.exists()


def stop():
    raise KeyboardInterrupt


def test_answers_to_rows_that_are_gone_stay_in_the_table(job, tmp_path):
    job(write_lines(tmp_path / "in.jsonl", [{"id": "old", "prompt": "a"}]))
    _, rows = job(write_lines(tmp_path / "in.jsonl", [{"id": "new", "prompt": "b"}]))
    assert [(row["id"], row["prompt"], bool(row["token_ids"])) for row in rows] == [("new", "b", 1), ("old", None, 1)]


def test_a_table_that_could_not_be_made_again_is_left_alone(job, table, tmp_path):
    job(table, prompt_field="question", setting_fields=[])
    output = tmp_path / "out.parquet"
    shutil.copy(output, tmp_path / "copy.parquet")
    pd.read_parquet(output).assign(label=1).to_parquet(output)
    parquet.write_table(parquet.read_table(tmp_path / "copy.parquet").slice(1), tmp_path / "cut.parquet")
    for name, message in [("out", "edited since"), ("cut", "edited since"), ("copy", "without .*journal")]:
        before = (path := tmp_path / f"{name}.parquet").read_bytes()
        with pytest.raises(InputError, match=message):
            job(table, path.name, prompt_field="question", setting_fields=[])
        assert path.read_bytes() == before


def test_a_job_that_began_as_json_lines_under_a_tables_name_goes_on_so(job, tmp_path, chatty):
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    job(source, "out.jsonl", limit=1)
    (tmp_path / "out.jsonl").rename(tmp_path / "out.parquet")
    with pytest.raises(pa.ArrowInvalid):
        job(source)
    assert len(read_lines(tmp_path / "out.parquet")) == 2


def test_a_table_of_format_1_still_resumes(job, tmp_path):
    for name in ("table-v1.parquet", "table-v1.parquet.journal"):
        shutil.copy(SAMPLES / name, tmp_path)
    before = parquet.read_table(SAMPLES / "table-v1.parquet").to_pylist()
    source = write_lines(tmp_path / "in.jsonl", ROWS[:3])
    _, rows = job(source, "table-v1.parquet", model=str(SAMPLES / "cospec-v1/target"), prompt_template=TEMPLATE)
    assert rows[:2] == before and len(rows) == 3


@pytest.mark.parametrize("pattern", ["hub", "hub/data/*.parquet", "hub/**/train-*"])
def test_shards_are_one_table(job, table, tmp_path, pattern):
    (data := tmp_path / "hub/data").mkdir(parents=True)
    for name in ("README.md", "dataset_info.json", ".gitattributes"):
        (data.parent / name).write_text("{}")
    for number, rows in [(1, slice(2)), (2, slice(0)), (3, slice(2, 3)), (10, slice(3, 6))]:
        parquet.write_table(pa.Table.from_pylist(ROWS)[rows], data / f"train-{number}.parquet")
    _, whole = job(table, "whole.parquet", prompt_template=TEMPLATE)
    _, rows = job(tmp_path / pattern, prompt_template=TEMPLATE)
    assert answers(rows) == answers(whole) and [row["n"] for row in rows] == list(range(6))


def test_an_error_names_its_shard(job, tmp_path, caplog):
    (folder := tmp_path / "data").mkdir()
    write_lines(folder / "a.jsonl", [{"prompt": "a"}])
    (folder / "b.jsonl").touch()
    (folder / "c.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "b"}\n' + json.dumps({"prompt": 3}).encode()))
    with caplog.at_level(logging.WARNING):
        code, lines = job(folder, "out.jsonl")
    (failed,) = (line for line in lines if "error" in line)
    assert (code, failed["id"], failed["line"]) == (3, 3, 2) and "c.jsonl.gz" in failed["error"]
    assert "line 2 of" in caplog.text


@pytest.mark.parametrize(
    ("names", "pattern", "output", "message"),
    [
        (["train-0.jsonl", "test-0.jsonl"], "", "out.jsonl", r"several splits.*train-\*\.jsonl"),
        (["a.jsonl", "a.csv"], "", "out.jsonl", "several formats"),
        (["a.jsonl"], "", "data/out.jsonl", "would be read as a part"),
        (["a.jsonl"], "*.jsonl", "data/out.jsonl", "would be read as a part"),
        (["a.jsonl"], "*.parquet", "out.jsonl", "has no Parquet"),
    ],
)
def test_shards_that_are_ambiguous_are_refused(job, tmp_path, unloaded, names, pattern, output, message):
    (folder := tmp_path / "data").mkdir()
    for name in names:
        write_lines(folder / name, [{"prompt": "a"}])
    with pytest.raises(InputError, match=message):
        job(folder / pattern, output)
