"""Job files in every format give the clean file's requests, and every field of a request is honoured or refused."""

import bz2
import gzip
import json
import lzma
import random
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion
from openai.types.chat import completion_create_params as chat_create_params
from transformers import GenerationConfig

from spd import InputError, SamplingParams
from spd.configs.schema import Config, SpeculationConfig
from spd.engine.jobs.columns import Columns
from spd.engine.jobs.job import read_lines
from spd.engine.jobs.reader import JobFile
from spd.engine.protocols import lines, openai
from spd.engine.requests.compiler import Compiler
from spd.engine.requests.foreign_fields import UNAPPLIED
from spd.engine.requests.prompts import Style, request_maker
from spd.engine.tasks.run import run_task
from spd.speculation.methods.lookup.drafter import Lookup
from spd.stages.families import describe_model
from spd.stages.loading.source import Source
from tests import processes
from tests.test_jobs import job  # noqa: F401 - a fixture

ROWS = [
    {"id": "007", "prompt": 'Hé, "you";\nhi', "temperature": 0.5, "max_tokens": 3, "Topic": "1.50"},
    {"id": "b", "prompt": "=1+1", "temperature": None, "max_tokens": None, "Topic": "NA"},
]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CSV = 'id,prompt,temperature,max_tokens,Topic\n007,"Hé, ""you"";\nhi",0.5,3,1.50\nb,=1+1,,,NA\n'
SEMICOLONS = (
    'My prompts;;\n\nID; Prompt;Temperature;Max Tokens;Topic;\n007;"Hé, ""you"";\nhi";0,5;3;1.50;\n;;;;\nb;=1+1;;;NA'
)


def parquet(rows):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


FILES = {
    "a.csv": CSV.encode(),
    "excel.CSV": SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
    "a.tsv": CSV.replace(",", "\t").replace("Hé\t", "Hé,").encode("utf-16"),
    "spaced.csv": CSV.replace(",", ", ").replace("Hé,  ", "Hé, ").encode(),
    "padded.csv": CSV.replace(",", " ,\t").replace("Hé ,\t", "Hé,").replace("50\n", "50 \n").encode(),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.jsonl.gz": gzip.compress(JSON_LINES),
    "a.jsonl.bz2": bz2.compress(JSON_LINES),
    "a.jsonl.xz": lzma.compress(JSON_LINES),
    "a.jsonl.zst": pyarrow.compress(JSON_LINES, "zstd", asbytes=True),
    "a.parquet": parquet(ROWS),
    "json.txt": JSON_LINES,
    "hanging.json": JSON_LINES.replace(b', "temp', b',\n "temp'),
}


def read(folder, name, content, prompt_field=None, style=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with JobFile(folder / name, None, Columns(prompt_field)) as file:
        return list(read_lines(file, style or Style()))


def one_line(folder, value, **options):
    return read(folder, "a.jsonl", json.dumps(value), **options)[0]


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_requests(tmp_path, name):
    assert [(x.id, x.prompt, x.settings, x.metadata, x.error) for x in read(tmp_path, name, FILES[name])] == [
        ("007", ROWS[0]["prompt"], {"temperature": 0.5, "max_tokens": 3}, {"Topic": "1.50"}, None),
        ("b", "=1+1", {}, {"Topic": "NA"}, None),
    ]


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.txt", "One, two\n\n{three}", None),
        ("a.json", json.dumps(["One, two", "{three}"], indent=2), None),
        ("a.csv", 'Question\n"One, two"\n{three}', "question"),
        ("a.jsonl", '{"text": "One, two", "prompt": 1}\n{"text": "{three}"}', "text"),
        ("a.parquet", parquet([{"q": "One, two"}, {"q": "{three}"}]), "q"),
    ],
    ids=lambda value: str(value)[:9],
)
def test_bare_prompts_and_named_columns(tmp_path, name, content, field):
    assert [(line.prompt, line.error) for line in read(tmp_path, name, content, field)] == [
        ("One, two", None),
        ("{three}", None),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", CSV, r"end the file's name in \.csv"),
        ("a.jsonl", '{"question": "Hi"}', "prompt_field="),
        ("a.csv", "question\nHi", "prompt_field="),
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
        ("a.csv", 'prompt\nfine\n"never closed\nnext', "from line 3 on"),
        ("a.xlsx", b"PK\x03\x04\0\0", "not text"),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-9], "could not be decompressed"),
        ("a.csv", 'prompt\nfine\n"a" b', "line 3 on. Text follows a closing quote"),
        ("a.parquet", FILES["a.parquet"][:-9], "damaged Parquet"),
        ("a.txt", "\n \n", "no requests. Write one prompt"),
        ("a.csv", "id,prompt\n", "no requests. Write a row"),
        ("a.csv", "id,prompt\n1,\n2,\n", "column of .* is empty"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_is_no_job_is_refused_whole(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_an_ambiguous_row_fails_alone(tmp_path):
    found = read(tmp_path, "a.csv", "max_tokens,prompt\n1,One, two\n1.000,a\n2,b")
    assert "3 cells" in found[0].error and "max_tokens must be" in found[1].error and found[2].error is None


def test_a_fuzzed_file_gives_only_requests_and_clear_errors(tmp_path):
    choose, outcomes = random.Random(0), set()
    inserts = [
        b'"',
        b"\n",
        b",",
        b"{",
        b"[",
        b"]",
        b"\0",
        b"\xff",
        b"null",
        b"1e999",
        b'"body": ',
        b'"messages": [',
        b"\\",
    ]
    files = {name: content for name, content in FILES.items() if name != "a.parquet"}
    files["batch.jsonl"] = b'{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": [[1], "b"], "n": 2}}'
    for _ in range(1500):
        name = choose.choice(list(files))
        content = bytearray(files[name])
        for _ in range(choose.randint(1, 3)):
            start = choose.randrange(len(content))
            content[start : start + choose.choice([0, 1, 9])] = choose.choice(inserts)
        try:
            outcomes |= {type(line.error) for line in read(tmp_path, name, bytes(content))}
        except InputError:
            outcomes.add(InputError)
    assert outcomes == {type(None), str, InputError}


@pytest.mark.parametrize(
    "field",
    [
        {"bad_words_ids": [[1]]}, {"structural_tag": "a"}, {"lora_request": {"a": 1}}, {"max_length": 9},
        {"generation_config": {"top_k": 1}}, {"parameters": {"top_k": 1}}, {"add_special_tokens": False},
        {"Num-Beams": 2}, {"length_penalty": 0},
    ],
    ids=str,
)  # fmt: skip
def test_a_field_that_we_would_not_apply_fails_its_line(tmp_path, field):
    for value in ({"prompt": "a"} | field, {"body": {"prompt": "a"} | field}):
        assert f"{next(iter(field))} is not supported" in one_line(tmp_path, value).error
    assert one_line(tmp_path, {"prompt": "a", "num_beams": 1, "echo": False, "tool": "saw"}).error is None


def test_every_field_of_openai_and_transformers_has_been_considered():
    known = {*openai.BODY_KEYS, *openai.LABELS, *UNAPPLIED}
    fields = {*chat_create_params.CompletionCreateParamsBase.__annotations__}
    fields |= {*completion_create_params.CompletionCreateParamsBase.__annotations__}
    assert fields - known == {"moderation"}  # which is refused, like any unknown field of a body
    only_speed = ("assistant", "cache", "compile", "lookup", "lookbehind", "specul", "batching", "prefill", "mtp")
    no_effect = {"early_stopping", "remove_invalid_values", "return_dict_in_generate", "low_memory", "constraints"}
    no_effect |= {"pad_token_id", "bos_token_id", "decoder_start_token_id", "max_matching_ngram_size"}
    others = GenerationConfig().to_dict().keys() - known - lines.OTHER_NAMES.keys() - no_effect
    assert {name for name in others if not any(word in name for word in only_speed)} == {
        "_from_model_config",
        "transformers_version",
    }


def test_fields_whose_meaning_depends_on_the_line(tmp_path):
    assert one_line(tmp_path, {"prompt": "a", "documents": ["b"]}).metadata == {"documents": ["b"]}
    assert "token ids bypass" in one_line(tmp_path, {"prompt_token_ids": [1], "tools": [{}]}).error
    assert "do_sample is not supported" in one_line(tmp_path, {"body": {"prompt": "a", "do_sample": False}}).error
    assert "Move it into the body" in one_line(tmp_path, {"body": {"prompt": "a"}, "temperature": 1}).error


def test_nothing_that_a_line_or_the_job_gives_vanishes(tmp_path):
    value = {"prompt": "a", "text": "A", "input_text": "B", "chat_template_kwargs": {"b": 2}, "tools": [{"c": 3}]}
    line = one_line(tmp_path, value, style=Style(chat_template_kwargs={"a": 1, "b": 1}))
    assert line.metadata == {"input_input_text": "A", "input_text": "B"}
    assert line.style.chat_template_kwargs == {"a": 1, "b": 2, "tools": [{"c": 3}]}
    assert "two values" in read(tmp_path, "a.jsonl", '{"prompt": "a"}\n{"prompt": "a", "prompt": "b"}')[1].error


def test_messages_reach_the_template_or_are_refused(chatty):
    template = (
        "{% for m in messages if m.role in ('system', 'user', 'assistant') %}{{ m.role }}: {{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}|{% endfor %}"
    )
    source = Source.of_model(chatty)
    maker = request_maker(source, describe_model(source.read_json("config.json")), chat_template=template)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
    chat = [{"role": "developer", "content": "Be brief"}, call]
    assert maker.render(chat, Style(system_prompt="Unused")) == 'system: Be brief|assistant: {"a": 1}|'
    with pytest.raises(InputError, match="drops messages with the role 'human'"):
        maker.render([{"role": "human", "content": "Hi"}], Style())
    with pytest.raises(InputError, match="does not use tools"):
        maker.render("Hi", Style(chat_template_kwargs={"tools": [{"type": "function", "function": {"name": "f"}}]}))


def test_the_simple_fields_are_honoured(job):  # noqa: F811
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Oh"}]
    _, out = job(
        [
            {"prompt_token_ids": [1, 2, 3, 4], "truncate_prompt_tokens": 2},
            {"prompt_token_ids": [3, 4]},
            {"messages": chat, "continue_final_message": True},
            {"prompt": "<s>user: Hi\nassistant: Oh", "chat": False},
            {"prompt": "Hi", "add_generation_prompt": False},
            {"prompt": "<s>user: Hi\n", "chat": False},
        ]
    )
    answers = {i: (line["token_ids"], line["usage"]["prompt_tokens"]) for i, line in out.items()}
    assert all(answers[i] == answers[i + 1] for i in (1, 3, 5))


def test_openai_answers_validate_and_a_line_may_have_several_prompts(job):  # noqa: F811
    labels = {"prompt_cache_key": "k", "safety_identifier": "s", "modalities": ["text"], "top_p": 0}
    bodies = {
        "chat": {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 2} | labels,
        "both": {"prompt": ["a", "bc"], "n": 2, "temperature": 0, "logprobs": 1},
        "ids": {"prompt": [[1], [2, 3]]},
        "a": {"prompt": "a"},
        "bc": {"prompt": ["bc"]},
    }
    code, out = job([{"custom_id": name, "body": body} for name, body in bodies.items()], max_batch=1)
    chat = ChatCompletion.model_validate(out.pop("chat")["response"]["body"], strict=True)
    both, ids, a, bc = (
        Completion.model_validate(out[name]["response"]["body"], strict=True) for name in list(bodies)[1:]
    )
    assert code == 0 and len(chat.choices[0].logprobs.content) == 6 and ids.usage.prompt_tokens == 3
    assert [(x.index, x.text) for x in both.choices] == list(
        enumerate([a.choices[0].text] * 2 + [bc.choices[0].text] * 2)
    )


def test_a_refused_resume_names_the_setting(job):  # noqa: F811
    job([{"prompt": "a"}], sampling=SamplingParams(max_tokens=2, top_k=3))
    with pytest.raises(InputError, match=r"sampling settings.* \(top_k, min_p\) changed"):
        job(sampling=SamplingParams(max_tokens=2, min_p=0.1))
    with pytest.raises(InputError, match=r"\(chat_template_kwargs\) changed"):
        job([{"prompt": "a", "add_generation_prompt": False}], sampling=SamplingParams(max_tokens=2, top_k=3))


@pytest.mark.parametrize("field", [{"skip_special_tokens": False}, {"guided_choice": ["a"]}], ids=str)
def test_the_first_releases_answers_are_kept_although_it_ignored_a_field(tmp_path, caplog, field):
    samples = Path(__file__).parent / "samples"
    given = [line | field for line in processes.read_lines(samples / "job-v1.jsonl")]
    source, output = processes.write_lines(tmp_path / "in.jsonl", given), tmp_path / "out.jsonl"
    shutil.copy(samples / "job-v1.out.jsonl", output)
    config = Config(
        model=str(samples / "model"), input=str(source), output=str(output), sampling=SamplingParams(seed=3)
    )
    assert run_task(config) == 3 and "without all of their settings" in caplog.text
    assert sorted(line["id"] for line in processes.read_lines(output)) == ["bad", "greedy", "sampled", "unfinished"]


def test_a_tokenizer_a_template_and_a_system_prompt_from_elsewhere(chatty, tmp_path):
    model = Path(shutil.copytree(chatty, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "chat*")))
    (tmp_path / "system.txt").write_text("Be brief\n")
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}!{% endfor %}")
    config = Config(
        model=str(model), tokenizer=chatty, chat_template=str(tmp_path / "chat.jinja"), prompt="Hi",
        system_prompt_file=str(tmp_path / "system.txt"), output=str(tmp_path / "out"),
        sampling=SamplingParams(max_tokens=1),
    )  # fmt: skip
    assert run_task(config) == 0
    assert processes.read_lines(tmp_path / "out")[0]["usage"]["prompt_tokens"] == len("Be brief!Hi!")
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    with pytest.raises(InputError, match="chat template changed"):
        run_task(config)


def test_a_batch_lines_salt_keeps_its_prefix_its_guesses_and_its_grammar_apart(job, monkeypatch):  # noqa: F811
    compiled, compile_grammar, salts, begin = [], Compiler._compile, [], Lookup._begin
    monkeypatch.setattr(Compiler, "_compile", lambda *given: compiled.append(given) or compile_grammar(*given))
    monkeypatch.setattr(Lookup, "_begin", lambda own, tree: salts.append(tree.cache_salt) or begin(own, tree))
    body = {"prompt": "A secret " * 4, "guided_regex": "[a-z]{9}"}
    given = [{"body": body | {"cache_salt": salt}} for salt in "aba"]
    _, out = job(given, speculation=SpeculationConfig("lookup", width=2))
    cached = [out[n]["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] for n in (1, 2, 3)]
    assert cached == [0, 0, 32] and len(compiled) == len(set(salts)) == 2
