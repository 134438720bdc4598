"""Tool calls and reasoning, in each dialect: the grammar writes them, and the parser reads them."""

import json
import random
import shutil

import jsonschema
import pytest
import transformers

from spd import InputError, SamplingParams
from spd.engine.requests import dialects, params
from spd.engine.requests.prompts import Style
from tests import models
from tests.drafters import local
from tests.processes import SPD, read_lines, run, write_lines
from tests.schemas import AGE, FLAG, WORD, record

TOOLS = [
    {"type": "function", "function": {"name": "wait", "parameters": record(city=WORD, days=AGE)}},
    {"type": "function", "function": {"name": "wait_more", "parameters": record(really=FLAG)}},
    {"type": "function", "function": {"name": "stop"}},
]
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "[TOOL_CALLS]", "[ARGS]"]
ARGUMENTS = '{"city": "7 雪", "days": 3}'
# A sign in the chat template, and an answer as such a model writes it.
ANSWERS = {
    "<tool_call>": f'Wait.\n<tool_call>\n{{"arguments": {ARGUMENTS}, "name": "wait"}}\n</tool_call>',
    "<parameter=": "Wait.\n\n<tool_call>\n<function=wait>\n<parameter=city>\n7 雪\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    "<arg_key>": "Wait.\n<tool_call>wait\n<arg_key>city</arg_key>\n<arg_value>7 雪</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    "[TOOL_CALLS]": f'Wait.[TOOL_CALLS] [{{"name": "wait", "arguments": {ARGUMENTS}}}]',
    "[ARGS]": f"Wait.[TOOL_CALLS]wait[ARGS]{ARGUMENTS}",
    '"parameters": ': f'{{"name": "wait", "parameters": {ARGUMENTS}}}',
    "to=functions. <|channel|>analysis": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{ARGUMENTS}",
}


def template(sign, ending=""):
    return f"{{# {sign} #}}{{{{ tools | length if tools }}}}{models.TEMPLATE}{ending}"


@pytest.fixture(scope="module", params=["tokens", "text"])
def llm(request, tmp_path_factory):
    """Its tokenizer has a token for each mark, or spells them out."""
    folder = tmp_path_factory.mktemp("model")
    models.save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if request.param == "tokens":
        tokenizer.add_tokens(MARKS)
        tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.save_pretrained(folder)
    model = models.save_model(folder, vocab_size=len(tokenizer), num_hidden_layers=2, eos_token_id=models.EOS)
    with local(model, 2, "lookup", width=8, dtype="float32") as engine:
        yield engine


def request_for(llm, chat_template, prompt="Go", arguments=None, **settings):
    maker, style = llm.pipeline.maker, Style(chat_template_kwargs={"chat_template": chat_template} | (arguments or {}))
    return maker.make(1, prompt, maker.settings(1, {}, params.checked(settings)), style)


def answered(llm, text, *given, ends=True, **settings):
    """The choice of a request whose model writes `text`. It also checks the grammar, and the parsing in pieces."""
    tokens = llm.pipeline.maker.tokenizer.encode(text, templated=True) + [models.EOS] * ends
    (sequence,) = request_for(llm, *given, max_tokens=len(tokens), **settings).sequences
    if constraint := sequence.sampler.constraint:
        states = (constraint.after(tokens[:index]) for index in range(len(tokens)))
        if not all(state.allows(token) for state, token in zip(states, tokens, strict=True)):
            return None
    sequence.restore(tokens, [], (0, 0, 0, 0))
    choice, reader = sequence.choice(), sequence.reply_reader()
    assert choice.text == text
    if reader:
        cuts = [0, *sorted(random.Random(0).choices(range(len(text)), k=len(text) // 2))]
        pieces = [reader.read(text[start:end]) for start, end in zip(cuts, [*cuts[1:], None], strict=True)]
        pieces.append(reader.read("", choice.finish_reason))
        assert "".join(each.content for each in pieces) == (text if choice.content is None else choice.content)
        assert "".join(each.reasoning for each in pieces) == (choice.reasoning or "")
        assert [call for each in pieces for call in each.tool_calls] == (choice.tool_calls or [])
    return choice


@pytest.mark.parametrize("sign", ANSWERS)
def test_each_dialects_calls_are_parsed(llm, sign):
    choice = answered(llm, ANSWERS[sign], template(sign), tools=TOOLS)
    assert [call["function"] for call in choice.tool_calls] == [{"name": "wait", "arguments": ARGUMENTS}]
    assert choice.content == "Wait." * ("Wait." in choice.text)
    assert choice.reasoning == ("Hm." if "Hm." in choice.text else None)
    assert len(ANSWERS) == len(dialects.CALLS)


@pytest.mark.parametrize("sign", [*ANSWERS, None])
def test_a_forced_call_fits_its_schema(llm, sign):
    arguments = {"chat_template": template(sign.split(" <")[0])} if sign else {}
    for choice, names in [("required", {"wait", "wait_more", "stop"}), ({"function": {"name": "wait"}}, {"wait"})]:
        sampling = SamplingParams(3.0, seed=0, n=8, max_tokens=900, tools=TOOLS, tool_choice=choice)
        (result,) = llm.generate("Go", sampling, chat_template_kwargs=arguments)
        calls = [call for each in result.choices for call in each.tool_calls]
        assert {each.content for each in result.choices} == {""} and len({call["id"] for call in calls}) == len(calls)
        assert {call["function"]["name"] for call in calls} <= names and (choice == "required" or len(calls) == 8)
        for call in (each["function"] for each in calls):
            tool = next(each["function"] for each in TOOLS if each["function"]["name"] == call["name"])
            jsonschema.validate(json.loads(call["arguments"]), tool.get("parameters", {"const": {}}))
        assert result.stats["accepted"] > result.usage["completion_tokens"] / 3


CALL = f'<tool_call>\n{{"name": "wait", "arguments": {ARGUMENTS}}}\n</tool_call>'
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


@pytest.mark.parametrize(
    ("settings", "allowed", "forbidden"),
    [
        ({"tool_choice": "none"}, ["Hello"], [CALL]),
        ({"tool_choice": "required"}, [CALL, f"{CALL}\n{CALL}"], ["Hello", f"Hello{CALL}"]),
        ({"parallel_tool_calls": False}, ["Hello", f"Hello\n{CALL}"], [f"{CALL}\n{CALL}"]),
        ({"tools": STRICT}, ["Hello", f"{CALL}\n{CALL}"], [CALL.replace("3", "true"), CALL.replace("wait", "go")]),
        ({"guided_json": AGE}, ["7", CALL], ["Hello"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_each_tool_choice_allows(llm, settings, allowed, forbidden):
    for text in allowed + forbidden:
        choice = answered(llm, text, template("<tool_call>"), **{"tools": TOOLS} | settings)
        assert bool(choice) == (text in allowed), text
        assert not choice or len(choice.tool_calls or ()) == text.count(CALL)


@pytest.mark.parametrize(
    ("text", "ends"), [(CALL.replace("3}", "3"), True), (CALL[:-20], False), ("<tool_call>7", True)]
)
def test_a_call_that_is_malformed_or_cut_short_stays_text(llm, text, ends):
    choice = answered(llm, f"<think>Hm.</think>So {text}", template("<tool_call> </think>"), ends=ends, tools=TOOLS)
    assert (choice.reasoning, choice.content, choice.tool_calls) == ("Hm.", f"So {text}", None)


@pytest.mark.parametrize("settings", [{}, {"guided_json": {"type": "string"}}], ids=["free", "constrained"])
@pytest.mark.parametrize(
    ("sign", "ending", "text", "reasoning"),
    [
        ("</think>", "", "<think>\nNot {JSON}.\n</think>\n\n", "Not {JSON}."),
        ("</think>", "", "", None),
        ("</think>", "<think>\n", "Hm.\n</think>\n\n", "Hm."),
        ("</think>", "<think>\n\n</think>\n\n", "", None),
        ("<|channel|>analysis", "", f"{dialects.HARMONY.opening}Hm.{''.join(dialects.HARMONY[1:])}", "Hm."),
    ],
)
def test_a_model_may_think_before_it_answers(llm, settings, sign, ending, text, reasoning):
    choice = answered(llm, text + '"a b"', template(sign, ending), **settings)
    assert (choice.reasoning, choice.content) == (reasoning, reasoning and '"a b"')


def test_thinking_is_open_only_where_the_prompt_leaves_it_open(llm):
    thought, schema = "<think>Hm.</think>7", {"guided_json": AGE}
    assert answered(llm, thought, template("</think>"), **schema)
    assert not answered(llm, thought, template("</think>", "<think></think>"), **schema)
    assert not answered(llm, thought, template(""), **schema)
    assert not answered(llm, "7", template("</think>", "<think>"), **schema)
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "<think>First,"}]
    choice = answered(llm, " hm.</think>7", template("</think>"), chat, {"continue_final_message": True}, **schema)
    assert (choice.reasoning, choice.content) == ("hm.", "7")


def test_a_tokenizers_own_response_template_comes_first(llm, monkeypatch):
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {}}
    fields["tool_calls"] = {"open": "CALL", "close": ";", "content": "json", "repeats": True}
    own = {"start_anchor": "assistant:", "fields": fields}
    monkeypatch.setattr(llm.pipeline.maker.tokenizer.hf, "response_template", own, raising=False)
    choice = answered(llm, '((Hm.)) So CALL{"name": "stop"};', template(""), tools=TOOLS)
    assert (choice.reasoning, choice.content, choice.tool_calls[0]["function"]["name"]) == ("Hm.", "So ", "stop")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "go"}}}, "names 'go'"),
        ({"tools": [{"type": "web_search"}]}, "Tool 1 must be"),
        ({"tools": TOOLS}, "does not use tools"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_bad_tools_are_refused(llm, settings, message):
    with pytest.raises(InputError, match=message):
        llm.generate("Go", settings)


def test_a_job_writes_the_parts_and_keeps_a_lines_own_fields(chatty, tmp_path):
    model = shutil.copytree(chatty, tmp_path / "model")
    (model / "chat_template.jinja").write_text(template("<tool_call> </think>"))
    asked = {"messages": [{"role": "user", "content": "Go"}], "tools": TOOLS[2:], "tool_choice": TOOLS[2]}
    lines = [asked | {"content": "mine"}, {"custom_id": "b", "body": asked}]
    job = write_lines(tmp_path / "in", lines)
    done = run(*SPD, f"model={model}", f"input={job}", f"output={tmp_path}/out", "sampling.bad_words=['<th']")
    assert done.code == 0, done.stderr
    own, batch = sorted(read_lines(tmp_path / "out"), key=lambda line: "custom_id" in line)
    assert own["text"].startswith("<tool_call>") and own["tool_calls"][0]["function"]["arguments"] == "{}"
    assert (own["content"], own["output_content"], own["finish_reason"]) == ("mine", "", "stop")
    (choice,) = batch["response"]["body"]["choices"]
    assert choice["finish_reason"] == "tool_calls" and choice["message"]["content"] is None
