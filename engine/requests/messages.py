"""Checks chat messages, and brings them into the form that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from spd.stages.errors import InputError, near_miss

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def as_messages(given: str | list[Any]) -> list[dict[str, Any]]:
    """Returns copies, in which content given as a list of text parts is one string. Text is one user's message."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages = []
    for number, message in enumerate(given, 1):
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise InputError(f'Message {number} must be an object such as {{"role": "user", "content": "Hi"}}.')
        if role not in ROLES and (meant := near_miss(role, ROLES)):
            raise InputError(f"Message {number} has the role {role!r}. Did you mean {meant!r}?")
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if content is None and message.get("tool_calls"):
            content = ""
        if not isinstance(content, str):
            raise InputError(f'Message {number} needs "content" that is text. Images and audio are not supported.')
        messages.append(message | {"content": content})
        if isinstance(calls := message.get("tool_calls"), list):
            messages[-1]["tool_calls"] = list(map(_tool_call, calls))
    return messages


def _tool_call(call: Any) -> Any:
    """OpenAI's clients send a call's arguments as JSON text, and chat templates expect a mapping."""
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        return call | {"function": _tool_call(call["function"])}
    if isinstance(call, dict) and isinstance(call.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            return call | {"arguments": json.loads(call["arguments"] or "{}")}
    return call
