"""The tools that a request offers, and what its `tool_choice` asks of the answer."""

import json
import re
from dataclasses import dataclass
from typing import Any

from spd.stages.errors import InputError

CHOICES = ("auto", "none", "required")
MOST_TOOLS = 1024
NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def function_name(value: Any) -> str | None:
    """Returns the function that a tool or a `tool_choice` names, if it has OpenAI's form for that."""
    function = value.get("function", value) if isinstance(value, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


@dataclass
class Tools:
    functions: list[dict[str, Any]]  # those that the answer may call
    is_forced: bool = False  # whether it must call one
    is_single: bool = False  # whether it may call only once

    @classmethod
    def of(cls, offered: Any, settings: dict[str, Any]) -> "Tools":
        if not isinstance(offered, list | tuple) or len(offered) > MOST_TOOLS:
            raise InputError(f"tools must be a list of up to {MOST_TOOLS:,} tools, not {offered!r:.80}.")
        functions, choice = [_function(*each) for each in enumerate(offered, 1)], settings["tool_choice"]
        if choice in ("auto", "none"):
            return cls(functions if choice == "auto" else [], False, not settings["parallel_tool_calls"])
        if not functions:
            raise InputError("tool_choice asks for a call, and there are no tools. Give some, or remove it.")
        if choice == "required":
            return cls(functions, True, not settings["parallel_tool_calls"])
        if not (named := [each for each in functions if each["name"] == function_name(choice)]):
            names = [each["name"] for each in functions]
            raise InputError(f"tool_choice names {function_name(choice)!r:.80}, which is not one of {names!r:.200}.")
        return cls(named[:1], True, True)

    @property
    def needs_grammar(self) -> bool:
        is_strict = any(each.get("strict") for each in self.functions)
        return bool(self.functions) and (self.is_forced or self.is_single or is_strict)

    @property
    def schemas(self) -> dict[str, str]:
        """Each function's name, and the schema of its arguments as JSON text."""
        for each in self.functions:
            if not re.fullmatch(r"[\w.-]+", each["name"]) or not isinstance(each.get("parameters"), dict | None):
                raise InputError(
                    f"The tool {each['name']!r:.80} needs a name of letters, digits, _, . and -, and parameters that "
                    "are a JSON schema."
                )
        return {
            each["name"]: json.dumps({"type": "object"} | (each.get("parameters") or NO_PARAMETERS))
            for each in self.functions
        }

    def described(self) -> str:
        """Tells a model whose chat template has no place for tools what it can call."""
        listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in self.functions)
        return f"Answer with a call to one of these functions:\n{listed}\n\n"


def _function(number: int, tool: Any) -> dict[str, Any]:
    if callable(tool):
        from transformers.utils import get_json_schema

        tool = get_json_schema(tool)
    if function_name(tool) is None:
        raise InputError(f'Tool {number} must be such as {{"type": "function", "function": {{"name": "search"}}}}.')
    return tool.get("function", tool)
