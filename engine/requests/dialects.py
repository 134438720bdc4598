"""How families of models mark their reasoning and their tool calls. A model's chat template says which it uses.

Each dialect has what a grammar needs to write the marks, and a field of a response template, with which transformers'
parser reads them.
"""

import re
from typing import Any, NamedTuple


class Reasoning(NamedTuple):
    opening: str
    closing: str
    answer: str = ""  # what comes before the answer's text

    @property
    def field(self) -> dict[str, Any]:
        return {"open_pattern": rf"\A\s*{re.escape(self.opening)}", "close_pattern": rf"\s*{re.escape(self.closing)}"}


class Calls(NamedTuple):
    field: dict[str, Any]
    opening: str = ""
    # What follows the opening, with the arguments as JSON. It is empty for a dialect that spells them otherwise.
    spelling: str = ""
    separator: str | None = None  # between two calls, if a grammar may write several


def _named(opening: str, closing: str, **content: Any) -> dict[str, Any]:
    """The field of a call whose name is in its opening, and whose content is its arguments."""
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    return {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": call} | content


def _tagged(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": f"(?s){pattern}"}}


THINK = Reasoning("<think>", "</think>")
HARMONY = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
# Both tables go by a text that the chat template holds, and the first match counts.
REASONINGS = {"<|channel|>analysis": HARMONY, "think>": THINK}

HERMES = Calls(
    {"open_pattern": r"\s*<tool_call>", "close_pattern": r"\s*</tool_call>", "content": "json"},
    "<tool_call>", '\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>', "\n",
)  # fmt: skip
CALLS = {
    "<parameter=": Calls(  # Qwen3.5
        _named(
            r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>", r"</function>\s*</tool_call>",
            **_tagged(r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
        ),
        "<tool_call>",
    ),
    "<arg_key>": Calls(  # GLM-4.5
        _named(
            r"\s*<tool_call>\s*(?P<name>[^<\s]+)", "</tool_call>",
            **_tagged(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
        ),
        "<tool_call>",
    ),
    "<tool_call>": HERMES,  # Qwen2.5 and Qwen3
    "to=functions.": Calls(  # gpt-oss
        _named(
            r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+)"
            r"(?:<\|channel\|>|<\|constrain\|>|[ \w]){0,40}<\|message\|>",
            r"\Z",
        ),
        "<|channel|>commentary to=functions.", "NAME <|constrain|>json<|message|>ARGUMENTS",
    ),
    "[ARGS]": Calls(  # Mistral, from its tokenizer's version 11
        _named(r"\s*\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
        "[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", "",
    ),
    "[TOOL_CALLS]": Calls(  # earlier Mistral
        {"open_pattern": r"\s*\[TOOL_CALLS\]", "content": "json"},
        "[TOOL_CALLS]", '[{"name": "NAME", "arguments": ARGUMENTS}]',
    ),
    '"parameters": ': Calls(  # Llama 3
        _named(r'\A\s*\{\s*(?:"type": "function",\s*)?"name": "(?P<name>[^"]+)",\s*"parameters":', r"\}\s*\Z"),
        "", '{"name": "NAME", "parameters": ARGUMENTS}',
    ),
}  # fmt: skip


def reasoning_of(chat_template: str) -> Reasoning | None:
    return next((dialect for sign, dialect in REASONINGS.items() if sign in chat_template), None)


def calls_of(chat_template: str) -> Calls | None:
    return next((dialect for sign, dialect in CALLS.items() if sign in chat_template), None)


def response_template(reasoning: Reasoning | None, calls: Calls | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": {"close": reasoning.answer} if reasoning and reasoning.answer else {}}
    if reasoning:
        fields["reasoning_content"] = reasoning.field
    if calls:
        fields["tool_calls"] = calls.field | {"repeats": True}
    return {"start_anchor_pattern": r"\A", "fields": fields}
