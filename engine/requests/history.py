"""Fits a chat's messages to what one template expects, which is read from its source."""

import json
import re
from collections import deque
from itertools import count
from typing import Any

from spd.engine.requests.calls import call_id, function
from spd.engine.requests.dialects import ANALYSIS, HERMES, KIMI, Layout
from spd.engine.requests.messages import Message
from spd.engine.requests.parser import Parser


def fitted(messages: list[Message], template: str) -> list[Message]:
    if not re.search("['\"]developer['\"]", template):  # OpenAI's name for "system"
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    if "tool_calls[0]" in template and not re.search(r"for \w+ in \S*tool_calls", template):  # gpt-oss and Llama 3
        messages = _one_call_each(messages)
    if ANALYSIS in template:
        messages = list(map(_with_text_as_thinking, [*map(_without_channels, messages[:-1]), messages[-1]]))
    if "[THINK]" in template and "reasoning_content" not in template and re.search("['\"]thinking['\"]", template):
        messages = list(map(_with_thinking_part, messages))
    if re.search(r"length *!= *9", template):  # Mistral
        messages = list(map(_with_short_ids, messages))
    if KIMI in template:
        messages = _with_named_ids(messages)
    if "arguments is not string" in template:  # Given a mapping, Mistral's escape the call as HTML.
        messages = list(map(_with_arguments_as_text, messages))
    return messages


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Turns parallel calls and their results into a series of calls, each with its result."""
    series, rest = [], deque(messages)
    while rest:
        message = rest.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            series.append(message)
            continue
        results = [rest.popleft() for _ in calls if rest and rest[0]["role"] == "tool"]
        places = {str(call.get("id")): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), 0))
        for index, call in enumerate(calls):
            series.append(({"role": message["role"], "content": ""} if index else message) | {"tool_calls": [call]})
            series += results[index : index + 1]
    return series


def _without_channels(message: Message) -> Message:
    """An earlier answer's whole `text` has the marks of its channels, which gpt-oss's template refuses."""
    if message["role"] != "assistant" or not message["content"].startswith("<|channel|>"):
        return message
    reply = Parser(Layout(ANALYSIS), {}).read(message["content"], "stop")
    return message | {"content": reply.content, "thinking": reply.reasoning}


def _with_text_as_thinking(message: Message) -> Message:
    """Before a call, gpt-oss's template has one place for both reasoning and text, and refuses to be given both."""
    if "tool_calls" in message and message["content"] and message.get("thinking"):
        return message | {"thinking": f"{message['thinking']}\n{message['content']}", "content": ""}
    return message


def _with_thinking_part(message: Message) -> Message:
    if message["role"] != "assistant" or not (thinking := message.get("thinking")):
        return message
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": message["content"]}]
    return message | {"content": parts}


def _with_short_ids(message: Message) -> Message:
    def short(name: Any) -> str:
        return name if isinstance(name, str) and len(name) == 9 else call_id(ascii(name))

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def _with_named_ids(messages: list[Message]) -> list[Message]:
    """Kimi names a call's function only in its id, which also counts the chat's calls."""
    ids, renamed, numbers = dict[str, str](), [], count()
    for message in messages:
        if "tool_calls" in message:
            calls = [
                each | {"id": f"functions.{function(each)['name']}:{next(numbers)}"} for each in message["tool_calls"]
            ]
            ids = {str(old.get("id")): new["id"] for old, new in zip(message["tool_calls"], calls, strict=True)}
            message = message | {"tool_calls": calls}
        elif named := ids.get(str(message.get("tool_call_id"))):
            message = message | {"tool_call_id": named}
        renamed.append(message)
    return renamed


def _with_arguments_as_text(message: Message) -> Message:
    def spelt(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": function(call)}

    return message | {"tool_calls": list(map(spelt, message["tool_calls"]))} if "tool_calls" in message else message


def with_calls_as_text(message: Message) -> Message:
    """Writes them as a forced call is written for a template that has no form of its own."""
    calls = (call.get("function", call) for call in message.get("tool_calls", ()))
    spelt = (json.dumps({key: call.get(key) for key in ("name", "arguments")}, ensure_ascii=False) for call in calls)
    lines = [message["content"], *(f"{HERMES.mark}\n{each}\n{HERMES.ending}" for each in spelt)]
    return message | {"content": "\n".join(filter(None, lines))} if "tool_calls" in message else message
