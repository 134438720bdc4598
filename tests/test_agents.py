"""The Responses and Messages APIs, with their makers' own clients, against a server on loopback."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from spd import InputError
from spd.engine.protocols.anthropic import Messages
from spd.engine.protocols.responses import Responses
from tests import models
from tests.schemas import FLAG, record
from tests.test_server import KEY, serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of /v1/completions.

TEMPLATE = (
    "{# <tool_call> #}{{ tools | length if tools }}{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {{ '<think>' if enable_thinking }}{% endif %}"
)
SCHEMA, SYSTEM = record(really=FLAG), "You are an agent that waits. " * 3
LETTERS = list(range(64, 90))  # a to z
SHORT = {"allowed_token_ids": LETTERS, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models.save_tokenizer(folder := tmp_path_factory.mktemp("agent"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    model = models.save_model(folder, vocab_size=258, num_hidden_layers=2, eos_token_id=models.EOS)
    with serve(model) as started:
        yield started.ready()
        assert "Traceback" not in started.stderr, started.stderr


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key=KEY, max_retries=0) as client:
        yield client


def test_anthropics_client_holds_a_conversation_with_a_tool(claude):
    asked = {"model": "m", "system": SYSTEM, "tools": [{"name": "wait", "input_schema": SCHEMA}]}
    asked |= {"thinking": {"type": "enabled", "budget_tokens": 6}}
    messages, answers = [{"role": "user", "content": "Wait"}], []
    for turn in range(3):
        own = {"max_tokens": 24, "extra_body": SHORT}
        own = own if turn else {"max_tokens": 200, "tool_choice": {"type": "tool", "name": "wait"}}
        with claude.messages.stream(messages=messages, **asked, **own) as stream:
            answers.append(answer := stream.get_final_message())
        whole, usage = claude.messages.create(messages=messages, **asked, **own), answer.usage
        shown = [
            [x.model_dump(include={"thinking", "text", "input"}) for x in each.content] for each in (whole, answer)
        ]
        assert shown[0] == shown[1] and answer.content[0].thinking
        counted = claude.messages.count_tokens(messages=messages, **asked).input_tokens
        assert counted == usage.input_tokens + usage.cache_read_input_tokens
        result = [{"type": "tool_result", "tool_use_id": getattr(answer.content[-1], "id", ""), "content": "Done"}]
        messages += [
            {"role": "assistant", "content": answer.content},
            {"role": "user", "content": "On" if turn else result},
        ]
    first, second, third = answers
    assert [each.stop_reason for each in answers] == ["tool_use", "max_tokens", "max_tokens"]
    assert first.content[-1].name == "wait" and first.content[-1].input.keys() == {"really"} and third.content[1].text
    for before, after in [(first, second), (second, third)]:
        assert (
            after.usage.cache_read_input_tokens > before.usage.input_tokens + before.usage.cache_read_input_tokens - 32
        )


def test_openais_client_holds_a_conversation_with_a_tool(server):
    tools = [{"type": "function", "name": "wait", "parameters": SCHEMA, "strict": False}]
    asked = {"model": "m", "instructions": SYSTEM.upper(), "tools": tools, "reasoning": {"effort": "low"}}
    items, answers = [{"role": "user", "content": "Wait"}], []
    for turn in range(3):
        own = {"tool_choice": {"type": "function", "name": "wait"}, "extra_body": {"thinking_token_budget": 6}}
        if turn:
            own = {"max_output_tokens": 30, "extra_body": own["extra_body"] | {"guided_regex": "[a-z]{5}"}}
            own["tool_choice"] = "none"
        with server.client.responses.stream(input=items, **asked, **own) as stream:
            deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
            answers.append(answer := stream.get_final_response())
        whole = Response.model_validate(server.client.responses.create(input=items, **asked, **own).to_dict())
        assert whole.output_text == answer.output_text == "".join(deltas) and answer.output[0].content[0].text
        result = {
            "type": "function_call_output",
            "call_id": getattr(answer.output[-1], "call_id", ""),
            "output": "Done",
        }
        items += [*answer.output, {"role": "user", "content": "On"} if turn else result]
    first, second, third = answers
    assert json.loads(first.output[-1].arguments).keys() == {"really"} and len(third.output_text) == 5
    assert first.usage.output_tokens_details.reasoning_tokens > 0
    for before, after in [(first, second), (second, third)]:
        assert after.usage.input_tokens_details.cached_tokens > before.usage.input_tokens - 32


def test_all_protocols_give_one_text(server, claude):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    own = {"model": "m", "extra_body": SHORT | {"seed": 5, "temperature": 1.0, "return_token_ids": True}}
    expected = server.client.chat.completions.create(messages=chat, max_tokens=30, **own)
    chunks = list(server.client.chat.completions.create(messages=chat, max_tokens=30, stream=True, **own))
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected.choices[0].token_ids
    assert chunks[0].prompt_token_ids == expected.prompt_token_ids and len(expected.choices[0].token_ids) == 30
    (raw,) = server.client.completions.create(prompt=expected.prompt_token_ids, max_tokens=30, **own).choices
    assert (raw.prompt_token_ids, raw.token_ids) == (expected.prompt_token_ids, expected.choices[0].token_ids)

    text = expected.choices[0].message.content
    del own["extra_body"]["return_token_ids"]
    events = list(server.client.responses.create(input=chat, max_output_tokens=30, stream=True, **own))
    for number, event in enumerate(events):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()).sequence_number == number
    assert (events[-1].response.output_text, events[-1].response.status) == (text, "incomplete")
    message = claude.messages.create(
        system="Be brief.", messages=chat[1:], max_tokens=30, stop_sequences=[text[20:24]], **own
    )
    assert (message.content[0].text, message.stop_sequence) == (text[: text.index(text[20:24])], text[20:24])


def test_errors_have_each_protocols_shape(server, claude):
    asked = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude.with_options(api_key="wrong").messages.create(**asked)
    assert refusal.value.body["type"] == "error" and refusal.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(**asked | {"model": "other"})
    with pytest.raises(openai.BadRequestError, match="stored state"):
        server.client.responses.create(model="m", input="Hi", previous_response_id="resp_1")
    dead_end = {"guided_regex": "ab", "bad_words": ["b"]}
    *_, last = server.client.responses.create(model="m", input="Hi", stream=True, extra_body=dead_end)
    assert last.type == "response.failed" and "allow no token" in last.response.error.message
    with pytest.raises(anthropic.APIStatusError, match="allow no token"):
        list(claude.messages.create(**asked, stream=True, extra_body=dead_end))


CALL = {"id": "c", "type": "function", "function": {"name": "ls", "arguments": {}}}
HISTORY = [
    {"role": "system", "content": "A\n\nB"},
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": "Well.", "reasoning": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "x.py"},
    {"role": "user", "content": "On"},
]


def test_the_bodies_of_coding_agents_become_one_chat():
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    answer = [{"type": "thinking", "thinking": "Hm", "signature": "s"}, text("Well.")]
    answer.append({"type": "tool_use", "id": "c", "name": "ls", "input": {}})
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("x.py")]}
    turns = [("system", "B"), ("user", "Go"), ("assistant", answer), ("user", [result, text("On")])]
    body = {
        "system": [text("x-anthropic-billing-header: cch=1f2e;"), text("A")],
        "messages": [{"role": role, "content": content} for role, content in turns],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "u"},
    }
    chat = Messages(body, "m", models.TEMPLATE).chat_body()
    assert chat["messages"] == HISTORY and "thinking_token_budget" not in chat

    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "B"}]},
        {"role": "user", "content": "Go"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Well."}]},
        {"type": "function_call", "call_id": "c", "name": "ls", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "x.py"},
        {"role": "user", "content": "On"},
    ]
    body = {"instructions": "A", "input": items, "store": False, "include": ["reasoning.encrypted_content"]}
    messages = Responses(body | {"truncation": "disabled"}, "m", models.TEMPLATE).chat_body()["messages"]
    assert json.dumps(messages, sort_keys=True).replace('"{}"', "{}") == json.dumps(HISTORY, sort_keys=True)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Messages, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image' is not supported"),
        (Messages, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "built-in tool"),
        (Messages, {"stop_sequence": ["a"]}, "Did you mean 'stop_sequences'"),
        (Messages, {"messages": "Hi"}, "list of objects"),
        (Messages, {"tool_choice": {"type": []}}, "needs a string"),
        (Responses, {"truncation": "auto"}, "truncation is not supported"),
        (Responses, {"tools": [{"type": "web_search"}]}, "only functions"),
        (Responses, {"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference' is not supported"),
        (Responses, {"n": 2}, "n is not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused(kind, fields, message):
    body = {"input": "Hi"} if kind is Responses else {"messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(InputError, match=message):
        kind(body | fields, "m", "").chat_body()
