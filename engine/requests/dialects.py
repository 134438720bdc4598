"""How families of models mark their reasoning and their tool calls. A model's chat template says which it uses.

Each dialect has what a grammar needs to write the marks, and what the parser needs to read them.
"""

import re
from functools import partial
from typing import NamedTuple

from spd.engine.requests.calls import Reader, Section, Tags, read_enclosed, read_gemma, read_listed, read_named


class Reasoning(NamedTuple):
    opening: str
    closing: str
    answer: str = ""  # what comes before the answer's text


class Calls(NamedTuple):
    """A grammar writes the mark, a lead, spellings with separators between them, and the closing."""

    start: str  # a pattern for as much of a call as tells it from prose
    readers: tuple[Reader, ...]  # Those after the first are tried only once the answer has ended.
    mark: str
    spellings: tuple[str, ...]  # with a NAME, ARGUMENTS as JSON, and perhaps an IDENTIFIER or a NUMBER
    separators: tuple[str, ...] = ()  # none if an answer has room for only one call
    leads: tuple[str, ...] = ("",)
    closing: str = ""
    tags: Tags | None = None  # one more spelling
    ending: str = ""  # what shows that a call is over, before the answer is
    others: str = ""  # further special tokens that the parser has to see


THINK = Reasoning("<think>", "</think>")
HARMONY = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
COMMENTARY = "<|channel|>commentary<|message|>"  # gpt-oss's text before a call
ANALYSIS, RECIPIENT = "<|channel|>analysis", "to=functions"

# A tag in backticks is only quoted.
TOOL_CALL, JSON = r"(?<!`)<tool_call>\s*", r"(?:\[\s*)?(?P<json>\{)"
HERMES = Calls(
    TOOL_CALL + JSON, (read_enclosed,), "<tool_call>", ('\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',),
    ("\n<tool_call>",), ending="</tool_call>",
)  # fmt: skip


def _tagged(start: str, tags: Tags, gap: str = "\n") -> Calls:
    """Hermes's JSON serves too, since tags cannot express every schema."""
    return HERMES._replace(
        start=f"{TOOL_CALL}(?:{JSON}|{start})",
        readers=(tags.read, partial(tags.read, may_nest=False)),
        separators=tuple(sorted({*HERMES.separators, gap + HERMES.mark})),
        tags=tags,
    )


QWEN = _tagged(
    r"(?P<head><function=(?P<name>[^>\n]+)>)",
    Tags(
        "\n<function=NAME>\n", "<parameter=KEY>\n", "\n</parameter>\n", "</function>\n</tool_call>",
        r"<parameter=(?P<key>[^<>\n]+)>\n?", r"\s*</function>\s*</tool_call>",
    ),
)  # fmt: skip


def _glm(gap: str) -> Calls:
    tags = Tags(
        f"NAME{gap}", f"<arg_key>KEY</arg_key>{gap}<arg_value>", f"</arg_value>{gap}", "</tool_call>",
        r"<arg_key>(?P<key>[^<>\n]+)</arg_key>\s*<arg_value>", r"\s*</tool_call>",
    )  # fmt: skip
    return _tagged(r"(?P<head>(?P<name>[\w.:/-]+))\s*(?:<arg_key>|</tool_call>)", tags, gap)


CHANNELS = Calls(
    "", (), "",
    (
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
        " to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>ARGUMENTS",
    ),
)  # fmt: skip
MISTRAL = Calls(
    r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", (read_named,), "[TOOL_CALLS]",
    ("NAME[ARGS]ARGUMENTS",), ("[TOOL_CALLS]",), ending="[TOOL_CALLS]",
)  # fmt: skip


def _section(opening: str, head: str, end: str, closing: str, gap: str = "", tags: Tags | None = None) -> Calls:
    """`head` is a spelling up to its arguments. Each call ends with the gap, since the lexer cannot look past it."""
    pattern = re.escape(head).replace("NAME", r'(?P<name>[^\s"<>]+?)').replace("NUMBER", r"\d+")
    read = Section(pattern, re.escape(end), re.escape(closing), tags).read
    # The `>` is left out of the mark, since a tokenizer may join it to the newline.
    mark, lead = (opening[:-1], opening[-1] + gap) if "DSML" in opening else (opening, gap)
    return Calls(
        rf"(?:{re.escape(opening)}\s*)?(?P<head>{pattern})", (read, partial(read, may_nest=False)), mark,
        (f"{head}{gap}ARGUMENTS{gap}{end}{gap}",), ("",), (lead,), closing, tags, closing,
    )  # fmt: skip


def _invoked(section: str, prefix: str = "", flag: str = "") -> Calls:
    head, end, key = f'<{prefix}invoke name="NAME">', f"</{prefix}invoke>", f'<{prefix}parameter name="KEY"{flag}>'
    pattern = key.replace("KEY", r'(?P<key>[^"\n]+)').replace("IS_STRING", "(?P<is_string>true|false)")
    tags = Tags(f"{head}\n", key, f"</{prefix}parameter>\n", f"{end}\n", pattern, rf"\s*{end}")
    return _section(f"<{prefix}{section}>", head, end, f"</{prefix}{section}>", "\n", tags)


DSML = "｜DSML｜", ' string="IS_STRING"'
KIMI = "<|tool_calls_section_begin|>"

# Both tables go by a sign, which is a text that the chat template holds. The first match counts.
REASONINGS = {
    ANALYSIS: HARMONY,
    "<|channel>thought": Reasoning("<|channel>thought", "<channel|>"),  # Gemma 4
    "[THINK]": Reasoning("[THINK]", "[/THINK]"),
    "think>": THINK,
}
CALLS = {
    "['name'] + '<｜tool▁sep｜>'": _section(  # DeepSeek-V3.1
        "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>", "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    "dsml_token + 'function_calls>": _invoked("function_calls", *DSML),  # DeepSeek-V3.2
    "dsml_token + 'tool_calls>": _invoked("tool_calls", *DSML),  # DeepSeek-V4
    "<minimax:tool_call>": _invoked("minimax:tool_call"),
    KIMI: _section(
        KIMI, "<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>", "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    "<|tool_call>call:": Calls(  # Gemma 4
        r"<\|tool_call>call:(?P<name>[^\s{]+)(?=\{)", (read_gemma,), "<|tool_call>",
        ("call:NAMEARGUMENTS<tool_call|>",), ("<|tool_call>",), ending="<tool_call|>", others='<|"|>',
    ),
    "<parameter=": QWEN,  # Qwen3-Coder and Qwen3.5
    "</arg_key><arg_value>": _glm(""),  # GLM-4.7
    "<arg_key>": _glm("\n"),  # GLM-4.5 and 4.6
    "<tool_call>": HERMES,  # Qwen2.5, Qwen3 and Hermes
    "<|channel|>commentary": CHANNELS,  # gpt-oss
    RECIPIENT: CHANNELS,
    "[CALL_ID]": MISTRAL._replace(spellings=(*MISTRAL.spellings, "NAME[CALL_ID]IDENTIFIER[ARGS]ARGUMENTS")),
    "[ARGS]": MISTRAL,  # These two are Mistral's, from its tokenizer's version 11.
    "[TOOL_CALLS]": Calls(  # earlier Mistral
        rf"\[TOOL_CALLS\]\s*{JSON}", (read_listed,), "[TOOL_CALLS]",
        ('{"name": "NAME", "arguments": ARGUMENTS}', '{"name": "NAME", "arguments": ARGUMENTS, "id": "IDENTIFIER"}'),
        (", ",), ("[", " ["), "]",
    ),
    '"parameters": ': Calls(  # Llama 3
        r'(?:\A|<\|python_tag\|>)\s*(?P<json>\{)\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]+",\s*'
        r'"(?:parameters|arguments)":',
        (read_listed,), "", ('{"name": "NAME", "parameters": ARGUMENTS}',), leads=("", "<|python_tag|>"),
    ),
}  # fmt: skip


def sign_in(chat_template: str, table: dict[str, Reasoning] | dict[str, Calls]) -> str:
    return next((sign for sign in table if sign in chat_template), "")


class Layout(NamedTuple):
    """What one answer may hold. It has signs in the place of dialects, so that it can go to another process as JSON."""

    reasoning_sign: str = ""
    calls_sign: str = ""
    is_reasoning: bool = False  # whether the prompt ends inside the reasoning
    starts_line: bool = False  # whether the template puts a newline between the prompt and the answer, as GLM's does

    @property
    def reasoning(self) -> Reasoning | None:
        return REASONINGS.get(self.reasoning_sign)

    @property
    def calls(self) -> Calls | None:
        return CALLS.get(self.calls_sign)

    @property
    def marks(self) -> str:
        """Holds the special tokens that the parser has to see."""
        calls = self.calls
        spelt = (calls.mark, calls.closing, calls.others, *calls.spellings, *(calls.tags or ())) if calls else ()
        return " ".join((*(self.reasoning or ()), *spelt))
