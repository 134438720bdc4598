"""The loop guard, the thinking budget and `stop_reason`, and a job's estimate of its time."""

import random
import re
from types import SimpleNamespace

import pytest
import transformers

from spd import InputError, SamplingParams
from spd.engine.jobs.forecast import Forecast
from spd.engine.requests import params
from spd.engine.requests.dialects import HARMONY
from spd.engine.requests.repetition import LoopGuard
from tests import models
from tests.drafters import local
from tests.processes import SPD, read_lines, run, write_lines
from tests.scripted import answered, request_for
from tests.test_tools import MARKS, SPECIAL, template

THINKING = {"chat_template": template("think>", "<think>")}
LOOP = {"max_pattern_size": 6, "min_count": 3}


@pytest.fixture(scope="module", params=["tokens", "text"])
def model(request, tmp_path_factory):
    """Its tokenizer has a token for each mark, or spells them out."""
    folder = tmp_path_factory.mktemp("model")
    models.save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if request.param == "tokens":
        tokenizer.add_tokens(MARKS)
        tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return models.save_model(folder, vocab_size=len(tokenizer), num_hidden_layers=3, eos_token_id=models.EOS)


@pytest.fixture(scope="module")
def plain(model):
    with local(model) as llm:
        yield llm


def test_the_guard_fires_exactly_when_the_text_ends_in_copies():
    choose = random.Random(0)
    for _ in range(300):
        least, count = choose.randint(1, 3), choose.randint(2, 4)
        sizes, tokens = range(least, least + choose.randint(1, 3)), []
        guard = LoopGuard(sizes[-1], least, count)
        for _ in range(30):
            tokens.append(choose.randrange(2))
            assert guard.push(tokens[-1]) == any(tokens[-size * count :] == tokens[-size:] * count for size in sizes)


@pytest.mark.parametrize("given", [{"max_pattern_size": 4}, LOOP | {"min_pattern_size": 7}, LOOP | {"count": 2}, 3])
def test_a_bad_guard_is_refused(given):
    with pytest.raises(InputError, match="repetition_detection"):
        params.checked({"repetition_detection": given})


def generate(llm):
    looping = {"allowed_token_ids": [5, 6], "repetition_detection": LOOP, "max_tokens": 300}
    settings = [{"thinking_token_budget": budget, "max_tokens": 30} for budget in (0, 1, 9)] + [looping]
    settings += [each | {"temperature": 1.0, "seed": 2} for each in settings]
    settings = [each | {"ignore_eos": True} for each in settings]
    return llm.generate(["Go"] * len(settings), settings, chat_template_kwargs=THINKING)


@pytest.mark.parametrize(
    ("stages", "method", "width"), [(3, "lookup", 16), (2, "auto", 4), (1, "draft", 4), (2, "minedraft", 3)]
)
@pytest.mark.every(3)
def test_the_text_is_the_same_under_any_method(model, plain, tmp_path, stages, method, width):
    expected, closing = generate(plain), plain.pipeline.maker.tokenizer.encode("</think>", templated=True)
    for result, budget in zip(expected[:3] + expected[4:7], (0, 1, 9) * 2, strict=True):
        assert result.token_ids[budget : budget + len(closing)] == closing
    assert {expected[3].finish_reason, expected[7].finish_reason} == {"repetition"}
    draft = {} if method == "lookup" else {"draft_model": models.save_blurred(model, tmp_path)}
    with local(model, stages, method, width=width, **draft) as llm:
        results = generate(llm)
    assert [(x.token_ids, x.finish_reason) for x in results] == [(x.token_ids, x.finish_reason) for x in expected]


def test_forced_tokens_cost_no_ticks(model):
    with local(model, 3, "lookup", width=16) as llm:
        closing = len(llm.pipeline.maker.tokenizer.encode("</think>", templated=True))
        sampling = [SamplingParams(max_tokens=1 + more, thinking_token_budget=1) for more in (1, 1 + closing)]
        (short,), (long,) = (llm.generate("Go", each, chat_template_kwargs=THINKING) for each in sampling)
    assert long.stats["ticks"] == short.stats["ticks"] and long.stats["accepted"] >= closing


@pytest.mark.parametrize(
    ("sign", "text", "is_allowed"),
    [
        ("think>", "\n<think>abc</think>so <think>long after", True),
        ("think>", "<think>a</think>and then a long answer", True),
        ("think>", "<think>abcd", False),
        ("think>", "I may say <think> as long as I like", True),
        ("<|channel|>analysis", f"{HARMONY.opening}abc{HARMONY.closing}{HARMONY.answer}a long answer", True),
        ("<|channel|>analysis", f"{HARMONY.opening}abc{HARMONY.closing}{HARMONY.opening}d", False),
    ],
)
def test_only_reasoning_is_held_to_the_budget(plain, sign, text, is_allowed):
    assert (answered(plain.pipeline.maker, text, template(sign), thinking_token_budget=3) is not None) == is_allowed


def test_a_budget_works_under_a_grammar(plain):
    sampling = SamplingParams(2.0, seed=0, n=8, max_tokens=60, thinking_token_budget=5, guided_choice=["yes", "no"])
    (result,) = plain.generate("Go", sampling, chat_template_kwargs=THINKING)
    assert {choice.content for choice in result.choices} <= {"yes", "no"}


def test_a_budget_needs_a_model_that_reasons(plain):
    with pytest.raises(InputError, match="needs a model that reasons"):
        plain.generate("Go", SamplingParams(thinking_token_budget=3))
    closed = template("think>", "<think>\n\n</think>\n")
    assert request_for(plain.pipeline.maker, closed, thinking_token_budget=3).rules is None


@pytest.mark.parametrize(
    ("text", "settings", "reason"),
    [
        ("ab", {}, None),
        ("a.b", {"stop": ["x", ".b", "b"]}, ".b"),
        ("a<s>", {"stop": ["<s>"]}, "<s>"),
        ("a<s>b", {"stop": ["<s>b"]}, "<s>b"),
        ("a<s>", {"stop_token_ids": [models.BOS]}, models.BOS),
    ],
)
def test_stop_reason_names_what_ended_the_answer(plain, text, settings, reason):
    maker = plain.pipeline.maker
    (sequence,) = request_for(maker, models.TEMPLATE, **settings).sequences
    sequence.restore([*maker.tokenizer.encode(text, templated=True), models.EOS], [], (0, 0, 0, 0))
    assert (sequence.choice().finish_reason, sequence.choice().stop_reason) == ("stop", reason)


def test_a_job_goes_on_under_both_and_logs_its_finish_reasons(model, tmp_path):
    lines = [{"prompt": "Go", "thinking_token_budget": 7}, {"prompt": "Go", "allowed_token_ids": [5, 6]}]
    source = write_lines(tmp_path / "in.jsonl", [line | {"chat_template_kwargs": THINKING} for line in lines])
    own = [f"model={model}", f"input={source}", "speculation=none", "sampling.ignore_eos=true"]
    own += ["sampling.repetition_detection={max_pattern_size:6,min_count:4}"]
    for name, tokens in [("whole", 40), ("parts", 3), ("parts", 9), ("parts", 40)]:
        done = run(*SPD, *own, f"output={tmp_path / name}", f"sampling.max_tokens={tokens}")
    whole, parts = (
        {x["id"]: (x["text"], x["finish_reason"]) for x in read_lines(tmp_path / n)} for n in ("whole", "parts")
    )
    assert parts == whole and whole[2][1] == "repetition" and "</think>" in whole[1][0]
    assert all(re.match(r"spd: \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] ", line) for line in done.stderr.splitlines())
    done = run(*SPD, *own, f"output={tmp_path / 'again'}", "sampling.max_tokens=40")
    assert "length=1 repetition=1" in done.stderr


def running(generated, limit=1000):
    request = SimpleNamespace(max_length=limit, settings={"ignore_eos": False}, error=None)
    request.sequences = [
        SimpleNamespace(request=request, generated=generated, tokens=[0] * generated, finish_reason=None)
    ]
    return request


def test_the_time_left_is_known_before_any_answer_ends():
    forecast, requests = Forecast(), [running(200), running(600)]
    for request in requests:
        forecast.begun([request], is_new_line=True)
    assert forecast.is_upper_bound and forecast.seconds(requests, 1, 10) == (800 + 400 + 1000) / 10
    forecast.finished(running(300))
    assert not forecast.is_upper_bound and forecast.seconds(requests, 0, 10) == (100 + 400) / 10
