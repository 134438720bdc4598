"""Tells an answer's reasoning, text and tool calls apart, with transformers' parser, as its text comes."""

import json
from dataclasses import dataclass, field
from typing import Any

from spd.speculation.sampling import digest

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # the names that response templates give it


@dataclass
class Reply:
    """A whole reply, or a piece of one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form


class ReplyReader:
    """A call that is malformed or cut short is no call. The parser then starts again, and takes calls for text."""

    def __init__(self, form: dict[str, Any], key: int) -> None:
        """`form` has the parser's arguments, `response_template`, `prefix` and `tools`. `key` seeds the calls' ids."""
        self._form, self._key = form, key
        self._text = ""
        self._calls = 0
        self._given = {"content": 0, "reasoning": 0}  # how many characters of each have been returned
        self._start(form["response_template"])

    def read(self, text: str, finish_reason: str | None = None) -> Reply:
        """Returns what the next piece of text adds."""
        self._text += text
        try:
            calls = self._parse(text, finish_reason)
        except (ValueError, KeyError, TypeError, RecursionError):
            template = self._form["response_template"]
            fields = {name: each for name, each in template["fields"].items() if name != "tool_calls"}
            self._start(template | {"fields": {name: each | {"optional": True} for name, each in fields.items()}})
            calls = self._parse(self._text, finish_reason)
        new = {name: whole[self._given[name] :] for name, whole in self._parts.items()}
        self._given = {name: len(whole) for name, whole in self._parts.items()}
        return Reply(**new, tool_calls=list(map(self._numbered, calls)))

    def _start(self, template: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser = ResponseParser(**self._form | {"response_template": template})
        self._parts = {"content": "", "reasoning": ""}
        # The region that the parser is in, and whether the text follows one. It then starts at its first word.
        opened = [event["field"] for event in self._parser.initial_events if event["type"] == "region_open"]
        self._region, self._follows_region = "", any(name in REASONING_FIELDS for name in opened)

    def _parse(self, text: str, finish_reason: str | None) -> list[dict[str, Any]]:
        calls = self._take(self._parser.feed(text))
        if finish_reason == "length" and self._region == "tool_calls":
            raise ValueError("The call was cut short.")
        return calls + self._take(self._parser.finalize()[1]) if finish_reason else calls

    def _take(self, events: list[dict[str, Any]]) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        for event in events:
            kind, name = event["type"], "reasoning" if event["field"] in REASONING_FIELDS else event["field"]
            self._region = "" if kind == "region_close" else name
            self._follows_region |= name != "content"
            if kind == "region_chunk" and name in self._parts:
                is_start = self._follows_region and not self._parts[name]
                self._parts[name] += event["text"].lstrip() if is_start else event["text"]
            elif kind == "region_close" and name == "tool_calls":
                calls += map(_function, event["value"] if isinstance(event["value"], list) else [event["value"]])
        return calls

    def _numbered(self, function: dict[str, Any]) -> dict[str, Any]:
        self._calls += 1
        name = f"{digest(self._key, self._calls) % 16**9:09x}"  # Mistral's template takes only ids of nine characters.
        return {"id": name, "type": "function", "function": function}


def _function(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function["name"], str):
        raise ValueError("The call has no name.")
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": function["name"], "arguments": text}
