"""What the agents' protocols share. Each turns its body into a chat completion's, and that one's deltas into events."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from enum import Enum
from typing import Any, NamedTuple

from spd.engine.requests import params
from spd.engine.requests.dialects import REASONINGS, sign_in
from spd.stages.errors import InputError, near_miss

Json = dict[str, Any]
Kind = Enum("Kind", "REASONING TEXT CALL")
# spd's own settings, which a client can add to any body. These protocols have no place for the others' results.
EXTENSIONS = {*params.NAMES, "chat_template_kwargs", "cache_salt", "stream"} - {"n", "logprobs", "prompt_logprobs"}


class Ending(NamedTuple):
    finish_reason: str  # as in a chat completion
    stop_reason: str | int | None
    usage: dict[str, int]


class Translation(ABC):
    """One request and its answer. The answer is a series of *blocks*: reasoning, text and calls."""

    def __init__(self, body: Json, model: str, template: str) -> None:
        self.body, self.model, self.name = body, model, uuid.uuid4().hex
        self._template = template
        self._open: Kind | None = None

    @abstractmethod
    def chat_body(self) -> Json: ...

    @abstractmethod
    def begin(self, prompt_tokens: int) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, kind: Kind, call: Json) -> Iterator[Json]:
        """`call` is in OpenAI's form, and is empty for the other kinds."""

    @abstractmethod
    def extend(self, kind: Kind, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, kind: Kind) -> Iterator[Json]: ...

    @abstractmethod
    def conclude(self, ending: Ending) -> Iterator[Json]: ...

    @abstractmethod
    def failure(self, error: Json, status: int) -> Json:
        """Returns the event that ends a stream with this error in OpenAI's form."""

    @property
    @abstractmethod
    def whole(self) -> Json:
        """The answer that the events so far add up to."""

    def add(self, delta: Json) -> Iterator[Json]:
        parts: list[tuple[Kind, str, Json]] = [(Kind.REASONING, delta.get("reasoning", ""), {})]
        parts.append((Kind.TEXT, delta.get("content", ""), {}))
        parts += [(Kind.CALL, call["function"]["arguments"], call) for call in delta.get("tool_calls", ())]
        for kind, text, call in (part for part in parts if part[1]):
            if kind is not self._open or call:
                yield from self._close()
                self._open = kind
                yield from self.open(kind, call)
            yield from self.extend(kind, text)

    def end(self, ending: Ending) -> Iterator[Json]:
        yield from self._close()
        yield from self.conclude(ending)

    def extensions(self, own: Collection[str]) -> Json:
        """Returns the fields that go to the chat completion as they are. `own` has those that the protocol reads."""
        for name, value in self.body.items():
            if name not in own and name not in EXTENSIONS and value not in (None, [], {}) and value is not False:
                meant = near_miss(name, [*own, *EXTENSIONS])
                raise InputError(f"{name} is not supported. " + (f"Did you mean {meant!r}?" if meant else "Remove it."))
        given = {name: value for name, value in self.body.items() if name in EXTENSIONS and name not in own}
        return given | {"n": 1}

    def thinking(self, is_on: bool | None, effort: Any = None, budget: Any = None) -> Json:
        """Agents ask every model for reasoning. One whose template has none keeps within any budget."""
        arguments = dict(as_object(self.body, "chat_template_kwargs"))
        if is_on is not None and "enable_thinking" in self._template:
            arguments.setdefault("enable_thinking", is_on)
        elif is_on is False:
            budget = 0
        fields: Json = {"chat_template_kwargs": arguments, "reasoning_effort": effort}
        is_budgeted = budget is not None and sign_in(self._template, REASONINGS)
        return fields | ({"thinking_token_budget": budget} if is_budgeted else {})

    def _close(self) -> Iterator[Json]:
        if self._open:
            yield from self.close(self._open)
            self._open = None


def as_object(parent: Json, name: str) -> Json:
    if not isinstance(value := parent.get(name), dict | None):
        raise InputError(f"{name} must be an object, not {value!r:.80}.")
    return value or {}


def as_objects(parent: Json, name: str) -> list[Json]:
    value = parent.get(name)
    if value is not None and not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise InputError(f"{name} must be a list of objects, not {value!r:.80}.")
    return value or []


def as_string(parent: Json, name: str) -> str:
    if not isinstance(value := parent.get(name), str):
        raise InputError(f"{parent.get('type', 'An object')!s:.40} needs a string as {name}, not {value!r:.80}.")
    return value


def text_of(parent: Json, name: str, *kinds: str) -> str:
    """Reads content that is a string, or a list of parts of these kinds."""
    if isinstance(parent.get(name), str):
        return as_string(parent, name)
    for part in (parts := as_objects(parent, name)):
        if part.get("type") not in kinds:
            raise InputError(f"Content of the type {part.get('type')!r:.40} is not supported. Send only text.")
    return "".join(as_string(part, "text") for part in parts)


def function_tool(tool: Json, parameters: str) -> Json:
    fields = {"name": as_string(tool, "name"), "description": tool.get("description")}
    fields |= {"parameters": tool.get(parameters), "strict": tool.get("strict") or None}
    return {"type": "function", "function": {name: each for name, each in fields.items() if each is not None}}


class Transcript:
    """Gathers blocks into a chat's messages."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, text: str) -> None:
        """Many templates take only one system message, at the start."""
        if role in ("system", "developer") and [each["role"] for each in self.messages] in ([], ["system"]):
            self.messages = [{"role": "system", "content": "\n\n".join([*(x["content"] for x in self.messages), text])}]
        elif role == "assistant":
            self._answer()["content"] += text
        else:
            self.messages.append({"role": role, "content": text})

    def think(self, text: str) -> None:
        if text:
            answer = self._answer()
            answer["reasoning"] = answer.get("reasoning", "") + text

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._answer().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _answer(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]
