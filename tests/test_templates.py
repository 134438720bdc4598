"""Each published chat template gives back the message that it was given, and takes the answer back as history."""

import json
import shutil

import pytest
import transformers

from spd import InputError
from spd.engine.requests.prompts import RequestMaker, Style
from spd.engine.requests.text import Tokenizer
from spd.stages.loading.source import Source
from tests import models
from tests.conftest import SHARED
from tests.scripted import answered, functions

# What each template can express of an answer: reasoning, text before a call, and how many calls
TEMPLATES = {
    "GLM-4.6": (True, True, 2),
    "GLM-5.2": (True, True, 2),  # GLM-4.7 has this form
    "glm4moe": (True, True, 2),
    "gptoss": (True, False, 1),
    "llama3_1": (False, False, 1),
    "llama3_2": (False, False, 1),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": (False, False, 2),
    "Mistral-Small-3.2-24B-Instruct-2506": (False, False, 2),
    "mistral_v3": (False, False, 2),
    "mistral_v7": (False, True, 2),
    "mistral_v13_think": (True, True, 2),
    "mistralai-Ministral-3-14B-Reasoning-2512": (True, True, 2),
    "mistralai-Mistral-Nemo-Instruct-2407": (False, False, 2),
    "Qwen3-Coder": (False, True, 2),
    "qwen2_5": (False, True, 2),
    "qwen3": (True, True, 2),
    "qwen3_instruct_2507": (False, True, 2),
    "qwen3_5_think": (True, True, 2),
    "qwen3_5_nothink": (False, True, 2),
}
WITHOUT_TOOLS = ["Phi-4-mini", "phi3", "phi3_5", "gemma3", "llama3", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"]
OTHER_FAMILIES = ("Kimi", "deepseek-ai-DeepSeek-V", "google-gemma-4")  # test_sections.py has these.
ENDS = ["</s>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<end_of_turn>", "<｜end▁of▁sentence｜>"]
SPECIAL = "<|channel|> <|message|> <|start|> <|end|> <|constrain|> <|python_tag|> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK]"
ADDED = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TRIP = {
    "properties": {
        "to": {"$ref": "#/$defs/Place"},
        "note": {"type": "string"},
        "stars": {"enum": [3, 4, 5], "default": 3},
        "code": {"type": "string", "pattern": "^\\d+$"},
        "fast": {"type": "boolean"},
        "days": {"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]},
    },
    "type": "object",
    "required": ["to"],
    "$defs": {"Place": PLACE},
}
TOOLS = [
    {"type": "function", "function": {"name": "book", "description": "Books a trip.", "parameters": TRIP}},
    {"type": "function", "function": {"name": "wait"}},
]
ARGUMENTS = {"to": {"city": "雪"}, "note": ' "a"\n  b ', "stars": 4, "code": "007", "fast": True, "days": None}
CALLS = [("book", ARGUMENTS), ("wait", {})]
QUESTION = [{"role": "user", "content": "Go"}]


@pytest.fixture(scope="module")
def maker(chatty, tmp_path_factory):
    folder = shutil.copytree(chatty, tmp_path_factory.mktemp("marks"), dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(ADDED.split())
    tokenizer.add_tokens([*SPECIAL.split(), "[/THINK]", *ENDS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ends = frozenset(tokenizer.convert_tokens_to_ids(ENDS))
    return RequestMaker(Tokenizer.load(Source(str(folder))), {}, ends, len(tokenizer), 1 << 14)


@pytest.fixture
def read(shared):
    return lambda name: (shared / f"published/templates/{name}.jinja").read_text()


def rendered(maker, template, messages, **arguments):
    return maker.render(messages, Style(chat_template_kwargs={"chat_template": template} | arguments))


def written(maker, template, message, **arguments):
    """What a model writes for this message: the template's text from the prompt's end to the end of the turn."""
    prompt = rendered(maker, template, QUESTION, **arguments)
    whole = rendered(maker, template, [*QUESTION, message], add_generation_prompt=False, **arguments)
    assert whole.startswith(prompt)
    answer = whole.removeprefix(prompt)
    return answer[: min((answer.index(end) for end in ENDS if end in answer), default=None)]


def message_with(reasoning=None, content=None, calls=()):
    listed = [
        {"id": f"toolcall_{name}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in calls
    ]
    return {"role": "assistant", "reasoning": reasoning, "content": content, "tool_calls": listed}


def test_every_published_template_is_listed(shared):
    names = {path.stem for path in SHARED.glob("published/templates/*.jinja")}
    assert {name for name in names if not name.startswith(OTHER_FAMILIES)} == {*TEMPLATES, *WITHOUT_TOOLS}


@pytest.mark.parametrize("mode", ["free", "strict", "required", "named"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_message_with_calls_comes_back(maker, read, name, mode):
    reasons, talks, count = TEMPLATES[name]
    reasoning, content = "Hm,\nso." if reasons else None, "On it." * (talks and mode in ("free", "strict"))
    calls = CALLS[: 1 if mode == "named" else count]
    tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]] if mode == "strict" else TOOLS
    text = written(maker, read(name), message_with(reasoning, content, calls), tools=tools)
    choice = {"required": "required", "named": {"type": "function", "function": {"name": "book"}}}.get(mode)
    answer = answered(maker, text, read(name), tools=tools, tool_choice=choice)
    assert (answer.reasoning, answer.content, functions(answer)) == (reasoning, content, calls)


@pytest.mark.parametrize("settings", [{}, {"guided_json": PLACE}, {"tools": TOOLS}], ids=["free", "JSON", "tools"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_message_without_calls_comes_back(maker, read, name, settings):
    reasoning, content = "Hm." if TEMPLATES[name][0] else None, '{"city": "Rome"}'
    answer = answered(maker, written(maker, read(name), message_with(reasoning, content)), read(name), **settings)
    assert (answer.reasoning, answer.content or answer.text, answer.tool_calls) == (reasoning, content, None)


@pytest.mark.parametrize("name", [name for name, (*_, count) in TEMPLATES.items() if count == 2])
def test_a_whole_call_outlasts_one_that_is_cut_short(maker, read, name):
    text = written(maker, read(name), message_with(calls=[CALLS[0], ("book", {"to": {"city": "Rome"}})]), tools=TOOLS)
    answer = answered(maker, text[: text.index("Rome") + 2], read(name), ends=False, tools=TOOLS)
    assert functions(answer) == CALLS[:1] and answer.content.endswith("Ro") and "雪" not in answer.content


@pytest.mark.parametrize("name", TEMPLATES)
def test_answers_go_back_as_history(maker, read, name):
    reasons, talks, _ = TEMPLATES[name]
    results = [{"role": "tool", "tool_call_id": f"toolcall_{each}", "content": f"Did {each}."} for each, _ in CALLS]
    calling = message_with("Ponder.", "On it." * (talks or reasons), CALLS)
    history = [*QUESTION, message_with(content="Where?"), *QUESTION, calling, *results]
    text = rendered(maker, read(name), history, tools=TOOLS)
    assert all(each in text for each in ["Where?", "雪", "Did book.", "Did wait.", calling["content"]])
    assert "&#" not in text and ("Ponder." in text) == (reasons or name == "qwen3_5_nothink")
    if reasons:
        assert rendered(maker, read(name), [*QUESTION, message_with("Cut"), *QUESTION]).count("Go") >= 2


@pytest.mark.parametrize("name", WITHOUT_TOOLS)
def test_a_template_without_tools_takes_only_a_forced_call(maker, read, name):
    thought, call = "Hm.\n</think>\n\n" * ("R1" in name), '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
    answer = answered(maker, f"{thought}{call}\n{call}", read(name), tools=TOOLS, tool_choice="required")
    assert (answer.reasoning, functions(answer)) == ("Hm." if thought else None, [CALLS[1]] * 2)
    assert call in rendered(maker, read(name), [*QUESTION, message_with(calls=CALLS[1:]), *QUESTION])
    with pytest.raises(InputError, match="does not use tools"):
        answered(maker, "Hi", read(name), tools=TOOLS)


FINAL, NEXT = "<|channel|>final<|message|>", "<|end|><|start|>assistant"
BOOK = '{"to": {"city": "Rome"}}'


@pytest.mark.parametrize("settings", [{}, {"parallel_tool_calls": False}], ids=["free", "constrained"])
@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content"),
    [
        ("gptoss", f"<|channel|>commentary to=functions.book <|constrain|>json<|message|>{BOOK}", None, ""),
        (
            "gptoss",
            f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>On it.{NEXT}"
            f" to=functions.book<|channel|>commentary <|constrain|>json<|message|>{BOOK}",
            "Hm.",
            "On it.",
        ),
        ("llama3_1", f'<|python_tag|>{{"name": "book", "parameters": {BOOK}}}', None, ""),
        ("llama3_2", f'<|python_tag|>{{"name": "book", "parameters": {BOOK}}}', None, ""),
        ("mistral_v3", f'[TOOL_CALLS] [{{"name": "book", "arguments": {BOOK}}}]', None, ""),
        ("Qwen3-Coder", f'<tool_call>\n{{"name": "book", "arguments": {BOOK}}}\n</tool_call>', None, ""),
    ],
)
def test_what_models_write_beyond_their_templates(maker, read, name, text, reasoning, content, settings):
    answer = answered(maker, text, read(name), tools=TOOLS, **settings)
    assert (answer.reasoning, answer.content, functions(answer)) == (reasoning, content, [("book", json.loads(BOOK))])


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"<|channel|>commentary<|message|>One.{NEXT}{FINAL}Two.", None, "One.\nTwo."),
        (f"<|channel|>analysis<|message|>A{NEXT}<|channel|>analysis<|message|>B{NEXT}<|channel|>fin", "A\nB", ""),
        ("<|channel|>final <|constrain|>json<|message|>{}", None, "{}"),
        ('<|channel|>commentary to=functions.book json<|message|>{"to"', None, '{"to"'),
    ],
)
def test_no_mark_of_a_channel_is_content(maker, read, text, reasoning, content):
    answer = answered(maker, text, read("gptoss"), ends=False, tools=TOOLS)
    assert (answer.reasoning, answer.content, answer.tool_calls) == (reasoning, content, None)


def test_a_later_turn_may_bring_back_the_whole_text_of_gpt_oss(maker, read):
    whole = message_with(content=f"<|channel|>analysis<|message|>Hm.{NEXT}{FINAL}Where?")
    texts = [
        rendered(maker, read("gptoss"), [*QUESTION, each, *QUESTION]) for each in (whole, message_with("Hm.", "Where?"))
    ]
    assert texts[0] == texts[1]


def test_glm_starts_a_line_also_when_it_does_not_think(maker, read):
    answer = answered(
        maker,
        f"\n{json.dumps({'city': 'Rome'})}",
        read("glm4moe"),
        QUESTION,
        {"enable_thinking": False},
        guided_json=PLACE,
    )
    assert (answer.reasoning, answer.content) == (None, '{"city": "Rome"}')


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_call_can_be_written_if_the_choice_is_none(maker, read, name):
    text = written(maker, read(name), message_with(calls=CALLS[:1]), tools=TOOLS)
    answer = answered(maker, text, read(name), tools=TOOLS, tool_choice="none")
    assert answer.tool_calls is None if "llama" in name else answer is None


def test_a_model_may_have_a_template_for_tools(maker, read, monkeypatch):
    named = {"default": models.TEMPLATE, "tool_use": read("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")}
    monkeypatch.setattr(maker.tokenizer.hf, "chat_template", named)
    assert maker.render("Go", Style()) == "<s>user: Go\nassistant:"
    answer = answered(maker, '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>', None, tools=TOOLS)
    assert functions(answer) == CALLS[1:]
