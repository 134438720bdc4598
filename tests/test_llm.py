"""The Python interface: what it takes for a prompt, and calls that overlap or are interrupted."""

import gc
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from spd import InputError, SamplingParams
from spd.engine.runtime.pipeline import GC_THRESHOLD
from tests.drafters import local

SETTINGS = SamplingParams(max_tokens=20, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(chatty):
    with local(chatty, 2, "lookup", width=2) as llm:
        yield llm


def texts(results):
    return [result.text for result in results]


@pytest.mark.parametrize(("callers", "inside"), [(700, GC_THRESHOLD), (0, 0), (10**6, 10**6)])
def test_the_garbage_collector_runs_less_often_only_while_a_pipeline_is_open(chatty, callers, inside):
    original = gc.get_threshold()
    gc.set_threshold(callers)
    try:
        with local(chatty, 1, "none"):
            assert gc.get_threshold() == (inside, *original[1:])
        assert gc.get_threshold() == (callers, *original[1:])
    finally:
        gc.set_threshold(*original)


def test_every_way_to_write_one_prompt(llm):
    expected, ids = texts(llm.generate("hi", SETTINGS)), llm.pipeline.maker.tokenizer.encode("user: hi\nassistant:")
    for prompt in ({"role": "user", "content": "hi"}, {"prompt": "hi"}, [{"prompt_token_ids": ids}], np.array([ids])):
        assert texts(llm.generate(prompt, {"max_tokens": 20, "ignore_eos": True})) == expected


@pytest.mark.parametrize(
    ("prompts", "sampling", "message"),
    [
        (None, None, "must be text"),
        (b"hi", None, "must be text"),
        ([b"hi"], None, "must be text"),
        ({"a", "b"}, None, "in order"),
        ({"promt": "hi"}, None, "must be an object such as"),
        ("hi", {"temprature": 1}, "Did you mean 'temperature'"),
        ("hi", [{"temprature": 1}], "Did you mean 'temperature'"),
        ("hi", 0.7, "must be a SamplingParams"),
    ],
)
def test_what_is_no_prompt_or_no_setting_is_refused(llm, prompts, sampling, message):
    with pytest.raises(InputError, match=message):
        llm.generate(prompts, sampling)


def test_a_stream_outlives_the_calls_in_its_loop(llm):
    one, other = texts(llm.generate(["a", "b"], SETTINGS))
    pieces = []
    for piece in llm.stream("a", SETTINGS):
        pieces.append(piece)
        assert llm.report()["requests"] > 0
        if len(pieces) == 2:
            assert texts(llm.generate("b", SETTINGS)) == [other]
    assert "".join(pieces) == one and len(pieces) > 2


def test_threads_share_the_batch(llm, monkeypatch):
    prompts, together, sizes = list("abcd"), Barrier(4), []
    expected, driver = texts(llm.generate(prompts, SETTINGS)), llm.pipeline.driver
    step_until, tick = llm._shared._step_until, driver.tick
    monkeypatch.setattr(llm._shared, "_step_until", lambda done: (together.wait(), step_until(done)))
    monkeypatch.setattr(driver, "tick", lambda: sizes.append(len(driver.scheduler.running)) or tick())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, SETTINGS)[0].text, prompts)) == expected
    assert max(sizes) == 4


def test_ctrl_c_in_the_middle_of_a_tick_leaves_the_engine_usable(llm, monkeypatch):
    expected, driver = texts(llm.generate("a", SETTINGS)), llm.pipeline.driver
    verify, before = driver._verify, signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(driver, "_verify", lambda *arguments: signal.raise_signal(signal.SIGINT) or verify(*arguments))
        llm.generate(["b", "c"], SETTINGS)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert texts(llm.generate("a", SETTINGS)) == expected
    assert not driver.scheduler.running and not driver.has_packets_in_flight
