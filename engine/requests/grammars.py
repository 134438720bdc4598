"""Writes the grammar of a whole answer, with its reasoning and tool calls."""

import json
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from spd.engine.requests.calls import Tags
from spd.engine.requests.compiler import Compiler, refusal
from spd.engine.requests.dialects import CHANNELS, COMMENTARY, HARMONY, Calls, Layout
from spd.engine.requests.schemas import Schema, alternatives, with_required_tags
from spd.engine.requests.text import Tokenizer
from spd.engine.requests.tools import Tools

# With no choice of whitespace, a schema forces the most tokens, and a model cannot loop on blanks.
FIXED_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NOTES = {"title", "description", "default", "examples", "nullable", "$schema", "$comment", "deprecated"}
DEFINITIONS = ("$defs", "definitions")
# The keywords that can be held to between tags, for a call's arguments and for a bare string
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *NOTES}
STRING_KEYWORDS = {"type", "minLength", "maxLength", "pattern", *NOTES}
PLAIN_PATTERN = r"(?:\\[dws.+*?()\[\]{}|$^-]|\[\^|[^\\^$/\n])+"  # one with no anchor, and no rare escape


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: frozenset[int]) -> None:
        self.compiler = Compiler(tokenizer, vocabulary, eos_tokens)

    def write(self, structured: dict[str, Any], layout: Layout, tools: Tools, cache_salt: str = "") -> str:
        """Returns the grammar in llguidance's JSON. `structured` is the setting in its canonical form, or empty."""
        grammar = Writer(self.compiler.special).grammar(structured, layout, tools)
        self.compiler.compile(grammar, cache_salt)
        return grammar


class Writer:
    """Writes one grammar. Its methods return expressions in Lark, and keep the rules and parts that those name."""

    def __init__(self, special: dict[str, int]) -> None:
        self._special = special
        self._rules = ["TEXT: /(?s:.*)/", "IDENTIFIER: /[a-zA-Z0-9]{9}/", "NUMBER: /[0-9]{1,4}/"]
        self._parts: list[dict[str, Any]] = []
        self._part, self._until = cache(self._new_part), cache(self._new_until)  # Tools' parameters are often alike.

    def grammar(self, structured: dict[str, Any], layout: Layout, tools: Tools) -> str:
        reasoning, calls = layout.reasoning, layout.calls
        lead = self._literal(reasoning.answer) if reasoning else ""
        answers = [f"{lead} {self._new_part(**structured)}"] if structured and not tools.is_forced else []
        if calls:
            first = self._literal(calls.mark)
            if not (structured or tools.is_forced):
                answers.append(f"{lead} TEXT" if calls.mark or lead else r"/[^{\s](?s:.*)/")
                first = self._until(calls.mark) if calls.mark else ""
            if calls is CHANNELS and not tools.is_forced:
                first = f"({self._literal(COMMENTARY)} {self._until(HARMONY.closing)})?"
            answers.append(f"{first} {self._calls(calls, tools)}")
        thought = ""
        if reasoning:
            thought = self._until(reasoning.closing) + ("" if lead else r" /\n{0,2}/")
            if not layout.is_reasoning:
                thought = f"({self._literal(reasoning.opening)} {thought})?"
        newline = r'"\n"?' if layout.starts_line else ""
        main = "\n".join([f"start: {newline} {thought} {_either(answers)}", *self._rules])
        return json.dumps({"grammars": [{"name": "main", "lark_grammar": main}, *self._parts]})

    def _calls(self, calls: Calls, tools: Tools) -> str:
        tools.check_for_grammar()
        spellings = []
        for name, parameters in tools.parameters.items():
            slots = {"ARGUMENTS": self._part(json=json.dumps({"type": "object"} | parameters))}
            slots |= {"IDENTIFIER": "IDENTIFIER", "NUMBER": "NUMBER"}
            for spelling in calls.spellings:
                pieces = re.split(f"({'|'.join(slots)})", spelling)
                spellings.append(" ".join(slots.get(x) or self._literal(x.replace("NAME", name)) for x in pieces))
        # A model that has begun a call in tags must still be free to name any tool.
        tagged = [self._tagged(calls.tags, *each) for each in tools.parameters.items()] if calls.tags else []
        spellings += tagged if all(tagged) else []
        self._rules.append(f"call: {' | '.join(spellings)}")
        more = "" if tools.is_single or not calls.separators else f"({self._any(calls.separators)} call)*"
        return f"{self._any(calls.leads)} call {more} {self._literal(calls.closing)}"

    def _tagged(self, tags: Tags, name: str, parameters: Schema) -> str:
        """Returns "" if the schema cannot be held to in this form."""
        listed, required = parameters.get("properties", {}), parameters.get("required", [])
        is_closed = parameters.get("additionalProperties", "properties" not in parameters) is False
        is_plain = parameters.keys() <= OBJECT_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
        if not (is_closed and is_plain and all(str(key) in listed for key in required)):
            return ""
        pieces = [self._literal(tags.name.replace("NAME", name))]
        for key, schema in listed.items():
            if not re.fullmatch("[^<>\n]+", key) or not (value := self._value(schema, parameters, tags.closing)):
                return ""
            flags = {json.dumps(each["type"] == "string") for each in alternatives(schema, parameters)}
            keys = sorted({tags.key.replace("IS_STRING", flag).replace("KEY", key) for flag in flags})
            pieces.append(f"({self._any(tuple(keys))} {value}){'?' * (key not in required)}")
        return " ".join([*pieces, self._literal(tags.end)])

    def _value(self, schema: Any, root: Schema, closing: str) -> str:
        """A string is bare, and anything else is JSON, or one of Python's words."""
        options, references = alternatives(schema, root), re.findall(r'"\$ref": "([^"]*)', json.dumps(schema))
        if not options or not all(each.startswith(("#/$defs/", "#/definitions/")) for each in references):
            return ""
        values, words = [], []
        for option in options:
            if option["type"] == "null":
                words.append("None")
            elif option["type"] == "boolean":
                words += map(str, option.get("enum", (True, False)))
            elif option["type"] == "string" and "enum" in option:
                words += option["enum"]
            elif option["type"] == "string":
                if not (text := _bare_string(option)):
                    return ""
                if text == "TEXT":  # It takes the other values too.
                    return self._until(closing)
                values.append(self._until(closing, text))
        if types := sorted({each["type"] for each in options} - {"string"}):
            definitions = {key: root[key] for key in DEFINITIONS if key in root and references}
            part = self._part(json=json.dumps({"allOf": [schema, {"type": types}]} | definitions))
            values.append(f"{part} {self._literal(closing)}")
        return _either([*values, *(self._literal(word + closing) for word in words)])

    def _new_part(self, **given: Any) -> str:
        self._parts.append(_part(given) | {"name": f"part{len(self._parts)}"})
        return f"@{self._parts[-1]['name']}"

    def _pieces(self, text: str) -> list[str]:
        held = sorted((each for each in self._special if each in text), key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, held))})", text) if held else [text]))

    def _literal(self, text: str) -> str:
        special = self._special
        return " ".join(f"<[{special[each]}]>" if each in special else _quoted(each) for each in self._pieces(text))

    def _any(self, texts: tuple[str, ...]) -> str:
        written = [self._literal(text) for text in texts if text]
        return _either(written) + "?" * ("" in texts) if written else ""

    def _new_until(self, mark: str, text: str = "TEXT") -> str:
        """Matches `text`, which ends at the first `mark`, and that mark."""
        first, *rest = self._pieces(mark)
        name = f"until{len(self._rules)}"
        if first in self._special:
            first, rest = "", [first, *rest]
        if not rest:
            self._rules.append(f"{name}[lazy]: ({text}) {_quoted(first)}")
            return name
        self._rules.append(f"{name.upper()}: ({text}) {self._literal(first)}")  # No text matches a special token.
        return f"{name.upper()} {self._literal(''.join(rest))}"


def _bare_string(schema: Schema) -> str:
    """Returns a terminal, or "" for a keyword such as `format`. A pattern has to match the whole string."""
    least, most, pattern = schema.get("minLength", 0), schema.get("maxLength", ""), schema.get("pattern")
    if not schema.keys() <= STRING_KEYWORDS or not re.fullmatch(r"\d+,\d*", f"{least},{most}"):
        return ""
    length = f"/(?s:.{{{least},{most}}})/" if least or most != "" else "TEXT"
    if pattern is None:
        return length
    pattern = str(pattern).removeprefix("^").removesuffix("$")
    if not re.fullmatch(PLAIN_PATTERN, pattern):
        return ""
    pattern = pattern.replace(r"\d", "[0-9]").replace(r"\w", "[0-9A-Za-z_]")  # A schema's classes are ASCII.
    return f"{length} & /{pattern}/"


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _part(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the user's own grammar as an entry of llguidance's list."""
    from llguidance import LLMatcher, grammar_from

    try:
        if "json" in given:
            pattern = given.get("whitespace_pattern")
            options: Any = {"whitespace_pattern": pattern} if pattern else FIXED_WHITESPACE
            grammar = LLMatcher.grammar_from_json_schema(with_required_tags(given["json"]), defaults=options)
        elif "choice" in given:
            # One lexeme for all, since the lexer would not go back from a longer choice to one that starts it.
            grammar = f"start: CHOICE\nCHOICE: {' | '.join(map(_quoted, given['choice']))}"
        else:
            grammar = grammar_from("regex" if "regex" in given else "grammar", given.get("regex") or given["grammar"])
        grammar.encode()  # A lone surrogate is not text.
    except ValueError as error:
        raise refusal(str(error)) from None
    return json.loads(grammar)["grammars"][0] if grammar.startswith('{"grammars"') else {"lark_grammar": grammar}
