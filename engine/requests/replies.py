"""Reads an answer's reasoning, text and tool calls: by the tokenizer's own response template, or by a dialect."""

from typing import Any

from spd.engine.requests.calls import Function, call_id, function
from spd.engine.requests.dialects import Layout
from spd.engine.requests.messages import REASONING_FIELDS
from spd.engine.requests.parser import Parser, Reply
from spd.engine.requests.schemas import TYPES, Schema, alternatives, properties


class ReplyReader:
    def __init__(self, form: dict[str, Any], key: int) -> None:
        """`form` has the tools' `parameters`, and a `layout` or a `template` and `prefix`. `key` seeds the ids."""
        self._key, self._calls = key, 0
        self._parser = (
            Parser(Layout(*form["layout"]), form["parameters"]) if "layout" in form else TemplateParser(**form)
        )

    def read(self, text: str, finish_reason: str | None = None) -> Reply:
        """Returns what the next piece of text adds. Its calls are in OpenAI's form."""
        reply = self._parser.read(text, finish_reason)
        reply.tool_calls = list(map(self._numbered, reply.tool_calls))
        return reply

    def _numbered(self, call: Function) -> dict[str, Any]:
        self._calls += 1
        return {"id": call_id(self._key, self._calls), "type": "function", "function": call}


class TemplateParser:
    """Runs transformers' parser. After a malformed call it starts again, and takes calls for text."""

    def __init__(self, template: dict[str, Any], prefix: str, parameters: dict[str, Schema]) -> None:
        self._template, self._prefix = template, prefix
        self._tools = [{"name": name, "parameters": _plain_types(each)} for name, each in parameters.items()]
        self._text = ""
        self._given = {"content": 0, "reasoning": 0}  # how many characters of each have been returned
        self._start(template)

    def read(self, text: str, finish_reason: str | None) -> Reply:
        self._text += text
        try:
            calls = self._parse(text, finish_reason)
        except (ValueError, KeyError, TypeError, RecursionError):
            fields = {name: each for name, each in self._template["fields"].items() if name != "tool_calls"}
            self._start(self._template | {"fields": {name: each | {"optional": True} for name, each in fields.items()}})
            calls = self._parse(self._text, finish_reason)
        new = {name: whole[self._given[name] :] for name, whole in self._parts.items()}
        self._given = {name: len(whole) for name, whole in self._parts.items()}
        return Reply(**new, tool_calls=calls)

    def _start(self, template: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser = ResponseParser(template, self._prefix, tools=self._tools)
        self._parts = {"content": "", "reasoning": ""}
        self._open_call: str | None = None  # the text so far of the call that the parser is in
        opened = [event["field"] for event in self._parser.initial_events if event["type"] == "region_open"]
        self._trims = any(name in REASONING_FIELDS for name in opened)  # whether a part starts at its first word

    def _parse(self, text: str, finish_reason: str | None) -> list[Function]:
        calls = self._take(self._parser.feed(text))
        if finish_reason not in (None, "stop") and self._open_call is not None:
            self._parts["content"] += self._text[self._text.rfind(self._open_call) :] if self._open_call else ""
            return calls
        return calls + self._take(self._parser.finalize()[1]) if finish_reason else calls

    def _take(self, events: list[dict[str, Any]]) -> list[Function]:
        calls: list[Function] = []
        for event in events:
            kind, name = event["type"], "reasoning" if event["field"] in REASONING_FIELDS else event["field"]
            self._trims |= name != "content"
            if kind == "region_chunk" and name in self._parts:
                self._parts[name] += event["text"].lstrip() if self._trims and not self._parts[name] else event["text"]
            elif kind == "region_close" and name == "tool_calls":
                calls += map(function, event["value"] if isinstance(event["value"], list) else [event["value"]])
                self._open_call = None
            elif name == "tool_calls":
                self._open_call = (self._open_call or "") + event.get("text", "")
        return calls


def _plain_types(parameters: Schema) -> Schema:
    """transformers casts an argument by its `type`, and follows no reference."""
    options = {name: alternatives(each, parameters) for name, each in properties(parameters).items()}
    types = {name: [option["type"] for option in each] for name, each in options.items()}
    return {"properties": {name: {"type": each} for name, each in types.items() if set(each) < set(TYPES.values())}}
