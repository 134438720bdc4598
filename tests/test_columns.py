"""A dataset's own columns never become settings unasked."""

import json

import pytest

from spd import InputError
from spd.engine.jobs.columns import Columns
from spd.engine.jobs.job import read_lines
from spd.engine.jobs.reader import JobFile
from spd.engine.protocols.lines import FIRST_KEYS, KNOWN_KEYS
from spd.engine.requests.prompts import Style
from spd.engine.runtime.pipeline import Pipeline
from tests.test_job_formats import one_line, parquet
from tests.test_jobs import job  # noqa: F401 - a fixture

DATA = {"temperature": "21.50", "N": "3", "stop": "[Main St", "seed": "", "system": "metric", "suffix": "Jr."}
ROW = {"id": "007", "question": "Hi", "Max Tokens": 2} | DATA
FILES = {
    "a.jsonl": json.dumps(ROW).encode(),
    "a.csv": "\n".join(",".join(map(str, row)) for row in (ROW, ROW.values())).encode(),
    "a.parquet": parquet([ROW]),
}


@pytest.mark.parametrize("name", FILES)
def test_only_the_listed_columns_are_settings(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    for listed, settings, more in [([], {}, {"Max Tokens"}), (["Max Tokens"], {"max_tokens": 2}, set())]:
        with JobFile(tmp_path / name, None, Columns("question", listed)) as file:
            (line,) = read_lines(file, Style())
        assert (line.id, line.prompt, line.settings, line.error) == ("007", "Hi", settings, None)
        assert line.metadata.items() >= DATA.items() and line.metadata.keys() - DATA.keys() == more


@pytest.mark.parametrize(
    "column", [{"temperature": 21.5}, {"n": 2}, {"system": "a"}, {"tools": "saw"}, {"suffix": "Jr."}], ids=str
)
def test_an_ambiguous_column_is_refused_before_loading(job, monkeypatch, column):  # noqa: F811
    monkeypatch.setattr(Pipeline, "load", None)
    with pytest.raises(InputError, match=rf"settings or data: '{next(iter(column))}'\. Add setting_fields=\[\]"):
        job([{"question": "a", "seed": None, "topic": "b"}, {"question": "b"} | column], prompt_field="question")
    assert not job.output.exists()


def test_data_changes_no_answer_and_no_field_of_it(job):  # noqa: F811
    _, plain = job([{"prompt": "Hi"}])
    job.output.unlink()
    data = {"temperature": 21.5, "n": 3, "logprobs": "mine", "prompt_logprobs": "mine"}
    code, out = job([{"prompt": "Hi"} | data], setting_fields=[])
    assert code == 0 and out[1] == plain[1] | {"input_" * ("log" in key) + key: each for key, each in data.items()}
    with pytest.raises(InputError, match=r"'system', which is not a setting. Call the column 'system_prompt'"):
        job(setting_fields=["system"])


def test_a_later_setting_takes_no_name_from_metadata(tmp_path):
    later = [key for key in KNOWN_KEYS if key not in FIRST_KEYS]
    names = [name for key in later for name in (f"{key}_note", f"{key}s", f"{key}2", f"my_{key}", key[:-1])]
    for value in ("text", 1, ["a"], {"a": 1}):
        line = one_line(tmp_path, {"prompt": "a"} | dict.fromkeys(names, value))
        assert line.error is None and line.metadata.keys() == set(names)
    for typo, meant in [("guided_jsno", "guided_json"), ("Response-Format", "response_format"), ("seeds", "seed")]:
        assert f"Did you mean {meant!r}" in one_line(tmp_path, {"prompt": "a", typo: 1}).error
