"""The calls and reasoning of DeepSeek, Kimi, MiniMax and Gemma 4, whose templates write no turn as the model does."""

import json
import shutil

import pytest
import transformers

from spd.engine.requests.history import fitted
from spd.engine.requests.messages import as_messages
from spd.engine.requests.prompts import RequestMaker
from spd.engine.requests.text import Tokenizer
from spd.stages.loading.source import Source
from tests import models
from tests.scripted import answered, functions
from tests.test_templates import ARGUMENTS, CALLS, PLACE, QUESTION, TOOLS, message_with, rendered

BOOK = json.dumps(ARGUMENTS, ensure_ascii=False)
SPELT = {
    key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in ARGUMENTS.items()
}


def invoked(section, prefix=""):
    def flag(key):
        return f' string="{json.dumps(isinstance(ARGUMENTS[key], str))}"' if prefix else ""

    arguments = "".join(f'<{prefix}parameter name="{k}"{flag(k)}>{v}</{prefix}parameter>\n' for k, v in SPELT.items())
    calls = (
        f'<{prefix}invoke name="{name}">\n{x}</{prefix}invoke>\n' for name, x in (("book", arguments), ("wait", ""))
    )
    return f"<{prefix}{section}>\n{''.join(calls)}</{prefix}{section}>"


THOUGHT = "Hm.</think>"
# Each template's reasoning, and its two calls
FORMS = {
    "deepseek-ai-DeepSeek-V3.1": (
        THOUGHT,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>book<｜tool▁sep｜>{BOOK}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>wait<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek-ai-DeepSeek-V3.2": (THOUGHT, invoked("function_calls", "｜DSML｜")),
    "deepseek-ai-DeepSeek-V4": (THOUGHT, invoked("tool_calls", "｜DSML｜")),
    "MiniMax": (THOUGHT, invoked("minimax:tool_call")),
    "Kimi-K2-Thinking": (
        f"<think>{THOUGHT}",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.book:0<|tool_call_argument_begin|>{BOOK}"
        "<|tool_call_end|><|tool_call_begin|>functions.wait:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "google-gemma-4-31B-it": (
        "<|channel>thought\nHm.<channel|>",
        '<|tool_call>call:book{code:<|"|>007<|"|>,days:None,fast:true,note:<|"|> "a"\n  b <|"|>,stars:4,'
        'to:{city:<|"|>雪<|"|>}}<tool_call|><|tool_call>call:wait{}<tool_call|>',
    ),
}
GEMMA, THINKING = "google-gemma-4-31B-it", {"enable_thinking": True}
MINIMAX = "{{ tools | tojson }} <minimax:tool_call> {{ messages[0].content }} ai\n<think>\n"  # its signs alone
SPECIAL = '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> ｜DSML｜ <｜tool▁calls▁end｜> <|tool_call_begin|>'


@pytest.fixture(scope="module")
def maker(chatty, tmp_path_factory):
    folder = shutil.copytree(chatty, tmp_path_factory.mktemp("marks"), dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL.split(), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return RequestMaker(Tokenizer.load(Source(str(folder))), {}, frozenset([models.EOS]), len(tokenizer), 1 << 14)


@pytest.fixture
def read(shared):
    return lambda name: MINIMAX if name == "MiniMax" else (shared / f"published/templates/{name}.jinja").read_text()


@pytest.mark.parametrize("name", [name for name in FORMS if name.startswith(("deepseek", "google"))])
def test_the_template_writes_past_calls_in_this_form(maker, read, name):
    results = [{"role": "tool", "tool_call_id": f"toolcall_{each}", "content": f"Did {each}."} for each, _ in CALLS]
    text = rendered(maker, read(name), [*QUESTION, message_with(calls=CALLS), *results])
    assert FORMS[name][1] in text and "Did wait." in text


@pytest.mark.parametrize("settings", [{}, {"tool_choice": "required"}, {"strict": True}], ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_calls_come_back(maker, read, name, settings):
    (thought, calls), content = FORMS[name], "" if "tool_choice" in settings else "On it."
    if "V3.1" in name and content:  # Its template has no place for tools.
        settings, content = {"tool_choice": "required"}, ""
    if name == GEMMA and settings:  # A grammar asks it for JSON.
        calls = f"<|tool_call>call:book{BOOK}<tool_call|><|tool_call>call:wait{{}}<tool_call|>"
    tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": "strict" in settings}}, TOOLS[1]]
    given = {"tools": tools, "tool_choice": settings.get("tool_choice")}
    answer = answered(maker, thought + content + calls, read(name), QUESTION, THINKING, **given)
    assert (answer.reasoning, answer.content, functions(answer)) == ("Hm.", content, CALLS)


@pytest.mark.parametrize("name", [name for name in FORMS if "V3.1" not in name])
def test_a_whole_call_outlasts_one_that_is_cut_short(maker, read, name):
    text = "".join(FORMS[name])
    answer = answered(maker, text[: text.index("wait") + 2], read(name), QUESTION, THINKING, ends=False, tools=TOOLS)
    assert functions(answer) == CALLS[:1] and answer.content.endswith("wa") and "雪" not in answer.content


@pytest.mark.parametrize("name", FORMS)
def test_a_constraint_follows_the_reasoning(maker, read, name):
    answer = answered(maker, FORMS[name][0] + '{"city": "Rome"}', read(name), QUESTION, THINKING, guided_json=PLACE)
    assert (answer.reasoning, answer.content) == ("Hm.", '{"city": "Rome"}')


def test_a_schema_that_tags_cannot_hold_to_is_written_as_json(maker, read):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"minProperties": 1}}}]
    text = THOUGHT + '<minimax:tool_call>\n<invoke name="f">\n{"a": 1}\n</invoke>\n</minimax:tool_call>'
    assert functions(answered(maker, text, MINIMAX, tools=tools, tool_choice="required")) == [("f", {"a": 1})]


def test_kimi_gets_ids_that_name_their_functions(read):
    result = {"role": "tool", "tool_call_id": "toolcall_wait", "content": "Done."}
    history = fitted(as_messages([message_with(calls=CALLS), result] * 2), read("Kimi-K2-Thinking"))
    assert [call["id"] for call in history[2]["tool_calls"]] == ["functions.book:2", "functions.wait:3"]
    assert [each["tool_call_id"] for each in history[1::2]] == ["functions.wait:1", "functions.wait:3"]
