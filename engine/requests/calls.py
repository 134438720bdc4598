"""Reads tool calls, in the forms that models write them.

A reader takes the answer's text, the match of a call's start, and the parameters of each function on offer. It yields
each call with the place where it ends, and raises ValueError at one that is malformed or not yet whole.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from regex import Match

from spd.engine.requests.schemas import Schema, alternatives, argument, properties
from spd.speculation.sampling.sampler import digest

Function = dict[str, str]  # a name, and arguments as JSON text
Found = Iterator[tuple[Function, int]]
Reader = Callable[[str, Match[str], dict[str, Schema]], Found]

DECODER = json.JSONDecoder(strict=False)  # Models write raw newlines in strings.
# The parts of Gemma 4's notation that are not JSON, and JSON's strings, in which nothing changes
GEMMA_PARTS = re.compile(
    r'<\|"\|>(?P<text>.*?)<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])\s*(?P<key>[^\s"<:,{}\[\]][^:,{}\[\]]*):|(?P<null>None)'
    r"|(?P<end><tool_call\|>)",
    re.DOTALL,
)
MOST_NESTED = 4  # how many calls deep an argument may quote others


def call_id(*parts: object) -> str:
    """Mistral's template takes only ids of nine characters."""
    return f"{digest(*parts) % 16**9:09x}"


def function(call: Any) -> Function:
    call = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("The call has no name.")
    arguments = call.get("arguments", call.get("parameters", {}))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": call["name"], "arguments": text}


def _past(pattern: str, text: str, at: int) -> int:
    if not (found := re.compile(pattern).match(text, at)):
        raise ValueError("The call is not closed.")
    return found.end()


def json_object(text: str, at: int) -> tuple[dict[str, Any], int]:
    try:
        return DECODER.raw_decode(text, _past(r"\s*(?=\{)", text, at))
    except RecursionError:
        raise ValueError("The call nests too deeply.") from None


def read_named(text: str, start: Match[str], _: dict[str, Schema]) -> Found:
    """The start has the name, and the arguments follow as JSON."""
    arguments, end = json_object(text, start.end())
    yield function({"name": start["name"], "arguments": arguments}), end


def read_gemma(text: str, start: Match[str], _: dict[str, Schema]) -> Found:
    """Keys are bare, and strings stand unescaped between marks. JSON is read too."""
    spelt, at = "", start.end()
    for part in GEMMA_PARTS.finditer(text, at):
        spelt, at = spelt + text[at : part.start()], part.end()
        if part["end"]:
            yield function({"name": start["name"], "arguments": json_object(spelt, 0)[0]}), at
            return
        if part.lastgroup in ("text", "key"):
            spelt += json.dumps(part[part.lastgroup]) + ":" * (part.lastgroup == "key")
        else:
            spelt += "null" if part["null"] else part[0]


def read_listed(text: str, start: Match[str], _: dict[str, Schema]) -> Found:
    """Objects with a name and arguments, one after the other, perhaps in brackets."""
    end = start.start("json")
    while True:
        call, end = json_object(text, end)
        end = _past(r"(\s*[,;\]])?", text, end)
        yield function(call), end


def read_enclosed(text: str, start: Match[str], parameters: dict[str, Schema]) -> Found:
    """The same, before `</tool_call>`. There is no call until that has come."""
    calls = complete(read_listed(text, start, parameters))
    for call, _ in calls:
        yield call, _past(r"\s*</tool_call>", text, calls[-1][1])


def complete(found: Found) -> list[tuple[Function, int]]:
    """Returns the calls before the first that is not whole."""
    calls: list[tuple[Function, int]] = []
    with suppress(ValueError):
        calls.extend(found)
    return calls


class Tags(NamedTuple):
    """A form in which each argument stands between tags. A grammar writes the first four fields as they are."""

    name: str  # what follows `<tool_call>`
    key: str  # what precedes a value, with its KEY and perhaps whether it IS_STRING
    closing: str  # what follows it
    end: str
    key_pattern: str
    end_pattern: str

    def read(self, text: str, start: Match[str], parameters: dict[str, Schema], may_nest: bool = True) -> Found:
        if (name := start["name"]) is None:
            yield from read_enclosed(text, start, parameters)
            return
        schema = parameters.get(name, {})
        arguments, at = self.arguments(text, start.end("head"), schema, may_nest)
        # Any word can follow the tag in prose. So a bare name needs arguments, or to be a tool that needs none.
        if self.name.startswith("NAME") and not arguments and (name not in parameters or schema.get("required")):
            raise ValueError("The tag is only mentioned.")
        yield function({"name": name, "arguments": arguments}), _past(self.end_pattern, text, at)

    def arguments(self, text: str, at: int, schema: Schema, may_nest: bool = True) -> tuple[dict[str, Any], int]:
        arguments, declared = dict[str, Any](), properties(schema)
        while key := re.compile(rf"\s*{self.key_pattern}").match(text, at):
            name = key["key"]
            stop, at = self._closing(text, key.end(), declared, {*arguments, name}, may_nest)
            value = text[key.end() : stop].removesuffix("\n" * self.closing.startswith("\n"))
            is_string = key.groupdict().get("is_string") == "true" and any(
                each["type"] == "string" for each in alternatives(declared.get(name, {}), schema)
            )
            arguments[name] = value if is_string else argument(value, name, schema)
        return arguments, at

    def _closing(self, text: str, at: int, declared: Schema, given: set[str], may_nest: bool) -> tuple[int, int]:
        """Returns the span of the tag that closes a value, which may hold such tags as text.

        A new key or the call's end follows that tag. It closes no tag that the value has opened, unless the key is
        one that the tool declares.
        """
        key, end, depth = re.compile(rf"\s*{self.key_pattern}"), re.compile(self.end_pattern), 0
        for tag in re.compile(f"{self.key_pattern}|{self.closing.strip()}").finditer(text, at):
            if tag["key"]:
                if (depth := depth + may_nest) > MOST_NESTED:
                    break
                continue
            following = key.match(text, tag.end())
            is_new = following and following["key"] not in given and (not depth or following["key"] in declared)
            if is_new or (not depth and end.match(text, tag.end())):
                return tag.span()
            depth = max(0, depth - 1)
        raise ValueError("The argument is not closed.")


class Section(NamedTuple):
    """Patterns for a form in which one pair of marks encloses all calls. Their arguments are JSON, or in `tags`."""

    head: str  # It holds the name.
    end: str
    closing: str
    tags: Tags | None = None

    def read(self, text: str, start: Match[str], parameters: dict[str, Schema], may_nest: bool = True) -> Found:
        at = start.start("head")
        while head := re.compile(rf"\s*{self.head}").match(text, at):
            if self.tags and not re.compile(r"\s*\{").match(text, head.end()):
                arguments, at = self.tags.arguments(text, head.end(), parameters.get(head["name"], {}), may_nest)
            else:
                arguments, at = json_object(text, head.end())
            at = _past(rf"\s*{self.end}(\s*{self.closing})?", text, at)
            yield function({"name": head["name"], "arguments": arguments}), at
