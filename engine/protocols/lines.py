"""Parses one line of a job file, and builds the output line that answers it."""

import json
import logging
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

from spd.engine.protocols.records import Record
from spd.engine.requests import params, structured
from spd.engine.requests.foreign_fields import UNAPPLIED, is_unapplied
from spd.engine.requests.logprobs import as_entry
from spd.engine.requests.prompts import Order, Prompt, RequestMaker, Style
from spd.engine.requests.request import Choice, Request, Result, Sequence
from spd.engine.requests.text import Tokenizer
from spd.stages.errors import InputError, near_miss

log = logging.getLogger(__name__)

PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids", "turns")
STYLE_KEYS = ("chat", "system_prompt", "chat_template_kwargs")
# Other engines take these arguments of the chat template directly on a request.
TEMPLATE_KEYS = (
    "tools", "documents", "continue_final_message", "add_generation_prompt", "reasoning_effort", "chat_template",
)  # fmt: skip
KNOWN_KEYS = ("id", "all_turns", *PROMPT_KEYS, *STYLE_KEYS, *TEMPLATE_KEYS, *params.NAMES)
# Only these keys refuse the names that are close to theirs. A longer list would fail users' metadata.
FIRST_KEYS = (
    "id", *PROMPT_KEYS, *STYLE_KEYS, "temperature", "top_k", "top_p", "min_p", "seed", "max_tokens", "min_tokens",
    "ignore_eos", "stop", "stop_token_ids", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logprobs", "n",
)  # fmt: skip
# Other engines' names for our settings. Carrying them along as metadata would ignore a setting.
OTHER_NAMES = {
    "max_new_tokens": "max_tokens", "max_completion_tokens": "max_tokens", "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens", "stop_sequences": "stop", "stop_strings": "stop", "stops": "stop",
    "temp": "temperature", "do_sample": "temperature", "num_return_sequences": "n", "top_logprobs": "logprobs",
    "input_ids": "prompt_token_ids", "system": "system_prompt", "enable_thinking": "chat_template_kwargs",
}  # fmt: skip
OUTPUT_KEYS = ("id", "text", "token_ids", "finish_reason", "usage", "stats", "choices", "logprobs", "error",
               "line", "fingerprint", "custom_id", "prompt_logprobs")  # fmt: skip
PARSED_KEYS = ("reasoning", "tool_calls", "content", "stop_reason")
MOST_TURNS = 1024


@dataclass
class Line:
    """A job line in spd's own format. If `read` raises, the fields read so far still go into the error line."""

    line: int
    id: Any
    prompt: Prompt = ""
    settings: dict[str, Any] = field(default_factory=dict)
    style: Style = field(default_factory=Style)
    metadata: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    more_prompts: list[Prompt] = field(default_factory=list)  # those after the first, if the format allows several
    # The first release let a line's template arguments replace the job's, and ignored TEMPLATE_KEYS. This is the style
    # that it would have used, and by which its results are recognised.
    first_release_style: Style | None = None
    has_unapplied_field: bool = False  # The first release answered such a line as if it had none.
    all_turns: bool = False
    later_turns: list[str] | None = None  # the questions after the first, if the line has `turns` and all are answered
    cache_salt: str = ""
    file: str | None = None  # if the job has several

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")

    @property
    def key(self) -> str:
        """The id as a string, so that 7 and "7" count as the same id."""
        return str(self.id)

    @property
    def prompts(self) -> list[Prompt]:
        return [self.prompt, *self.more_prompts]

    @property
    def options(self) -> dict[str, Any]:
        """What decides the answer besides the prompts, the sampling settings and the style."""
        return {} if self.later_turns is None else {"all_turns": self.later_turns}

    def resolve(self, maker: RequestMaker, shared: dict[str, Any]) -> dict[str, Any]:
        """Returns every sampling setting. `shared` has the job's."""
        return maker.settings(self.id, shared, self.settings)

    def orders(self, maker: RequestMaker, settings: dict[str, Any]) -> list[Order]:
        return maker.together(
            maker.order(self.id, each, settings, self.style, cache_salt=self.cache_salt) for each in self.prompts
        )

    def read_id(self, value: dict[str, Any], *names: str) -> None:
        given = next((value[name] for name in names if value.get(name) is not None), self.id)
        if isinstance(given, float) and given.is_integer():
            given = int(given)
        if type(given) not in (str, int, float) or given != given or given in (float("inf"), float("-inf")):
            raise InputError(f"{names[0]} must be a string or a number, not {given!r:.80}.")
        self.id = given

    def read(self, value: dict[str, Any], data: dict[str, Any] | None = None) -> None:
        """`data` is metadata, whatever its keys."""
        id_keys = ["id", "question_id"] if "turns" in value else ["id"]
        self.read_id(value, *id_keys)
        extra = {key: each for key, each in value.items() if key not in KNOWN_KEYS}
        if "documents" in value and value.get("messages") is None:  # It is an argument of chats, and else metadata.
            extra["documents"], value = value["documents"], value | {"documents": None}
        self.has_unapplied_field = any(is_unapplied(plain_name(key), each) for key, each in extra.items())
        self.has_unapplied_field |= any(value.get(key) for key in (*params.CONSTRAINTS, *structured.ALIASES))
        for key in extra:
            if mistake := mistake_in(key, value):
                raise InputError(mistake)
        self.keep_metadata(extra | (data or {}), OUTPUT_KEYS)
        given = [key for key in PROMPT_KEYS if value.get(key) is not None]
        if len(given) != 1:
            found = " and ".join(given) or f"none of them, only {list(value)!r:.200}"
            raise InputError(f"A line needs exactly one of {', '.join(PROMPT_KEYS)}. This one has {found}.")
        self.prompt = read_prompt(given[0], value[given[0]])
        self._read_turns(value)
        self.settings = params.checked(settings_in(value))
        self.read_style(value, STYLE_KEYS)
        if given == ["prompt_token_ids"] and (unused := [key for key in TEMPLATE_KEYS if value.get(key)]):
            raise InputError(f"{unused[0]} goes to the chat template, which token ids bypass. Remove it, or give text.")
        first = self.prompt[0] if given == ["messages"] and self.prompt else None
        if value.get("system_prompt") and isinstance(first, dict) and first.get("role") in ("system", "developer"):
            raise InputError("The line has both a system_prompt and a system message. Keep one of them.")

    def _read_turns(self, value: dict[str, Any]) -> None:
        if (own := value.get("all_turns")) is not None:
            if not isinstance(own, bool):
                raise InputError(f"all_turns must be true or false, not {own!r:.80}.")
            self.all_turns = own
            self.has_unapplied_field |= own
        if self.all_turns and (turns := value.get("turns")) is not None:
            turns = turns if isinstance(turns, list) else [turns]
            if len(turns) > MOST_TURNS:
                raise InputError(f"The line has {len(turns):,} turns, and the limit is {MOST_TURNS:,}. Split it.")
            if bad := [number for number, turn in enumerate(turns, 1) if not isinstance(turn, str) or not turn]:
                raise InputError(f"Turn {bad[0]} must be a string that is not empty. Mend it, or remove it.")
            self.later_turns = turns[1:]
            self.keep_metadata(self.metadata, ["turn_results"])

    def read_style(self, value: dict[str, Any], keys: Iterable[str]) -> None:
        """Applies the line's `keys` to the job's style. Template arguments are merged, and the line's win."""
        own = replace(self.style, **{key: value[key] for key in keys if value.get(key) is not None})
        direct = {key: value[key] for key in TEMPLATE_KEYS if value.get(key) not in (None, [])}
        arguments = self.style.chat_template_kwargs | own.chat_template_kwargs | direct
        self.first_release_style, self.style = own, replace(own, chat_template_kwargs=arguments)

    def keep_metadata(self, extra: dict[str, Any], reserved: Container[str]) -> None:
        """Metadata is copied to the output. A key that the output uses itself gets a prefix."""
        self.metadata = {unused_key(key, extra) if key in reserved else key: each for key, each in extra.items()}

    def answer(self, turns: list[list[Request]], model: str, tokenizer: Tokenizer | None) -> dict[str, Any]:
        """`turns` has each turn's finished requests. The top level shows the first turn, with the counts of all."""
        answer = {"id": self.id} | _fields(turns[0])
        if self.later_turns is not None:
            whole = Result.joined([request.bare_result() for turn in turns for request in turn])
            answer |= {"usage": whole.usage, "stats": whole.stats} | self.turn_results(turns)
        # A line's own `reasoning` or `content` has always been copied under that name, so the answer's gives way.
        return {
            f"output_{key}" if key in PARSED_KEYS and key in self.metadata else key: each
            for key, each in answer.items()
        } | self.metadata

    def turn_results(self, turns: list[list[Request]]) -> dict[str, Any]:
        return {"turn_results": list(map(_fields, turns))}

    def refusal(self) -> dict[str, Any]:
        error = f"{self.file}: {self.error}" if self.file else self.error
        return {"id": self.id, "line": self.line, "error": error} | self.metadata


def _fields(requests: list[Request]) -> dict[str, Any]:
    """Logprobs are iterators, which make their entries as they are written."""
    result = Result.joined([request.bare_result() for request in requests])
    samples = list(zip(result.choices, (each for request in requests for each in request.sequences), strict=True))
    fields = _sample_fields(*samples[0]) | {"usage": result.usage, "stats": result.stats}
    fields |= {"choices": [_sample_fields(*sample) for sample in samples]} if len(samples) > 1 else {}
    scores = requests[0].prompt_logprobs
    return fields | ({"prompt_logprobs": map(as_entry, scores)} if scores else {})


def _sample_fields(choice: Choice, sequence: Sequence) -> dict[str, Any]:
    logprobs = None if sequence.logprobs is None else map(as_entry, sequence.logprobs)
    return {name: each for name, each in (vars(choice) | {"logprobs": logprobs}).items() if each is not None}


def settings_in(value: dict[str, Any]) -> dict[str, Any]:
    """Returns a request's sampling settings. Its tools are part of its style, and an empty list turns off the job's."""
    return {key: value[key] for key in params.NAMES if key in value and not (key == "tools" and value[key])}


def unused_key(key: str, taken: Container[str]) -> str:
    """Puts "input_" before the key, as often as it takes to get one that is not taken."""
    return unused_key(f"input_{key}", taken) if f"input_{key}" in taken else f"input_{key}"


def plain_name(key: str) -> str:
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def read_prompt(key: str, value: Any) -> Prompt:
    if key == "turns" and isinstance(value, list) and value:
        value = value[0]
    if key == "messages":
        words = "a list of messages"
        fits = isinstance(value, list) and all(isinstance(x, dict) for x in value)
    elif key == "prompt_token_ids":
        words = "a list of token ids"
        fits = isinstance(value, list) and all(isinstance(x, int) for x in value)
    else:
        words = "a string" if key == "prompt" else "a list of strings"
        fits = isinstance(value, str)
    if not fits:
        raise InputError(f"{key} must be {words}, not {json.dumps(value)[:80]}.")
    return value


def mistake_in(key: str, line: dict[str, Any]) -> str | None:
    """Says why, if a key that is no setting looks like one, and not like metadata."""
    plain, value = plain_name(key), line[key]
    if is_unapplied(plain, value):
        return (
            f"{key} is not supported. Remove it, or rename it if it is metadata. Sampling settings, such as "
            "max_tokens, stand directly on the line."
        )
    meant = None if plain in UNAPPLIED or plain == "documents" else _meant(plain)
    if meant is None or (meant in line and plain not in OTHER_NAMES):
        return None
    if plain != meant:
        # "prompt_id" beside a prompt, or a "topic" that is text, is metadata although its name is close.
        if meant in PROMPT_KEYS and line.keys() & PROMPT_KEYS:
            return None
        if meant in params.RULES and meant != "stop" and not _is_number(value):
            return None
    return f"{key!r} is not a setting. Did you mean {meant!r}? If it is metadata, rename it."


@lru_cache(1024)
def _meant(plain: str) -> str | None:
    """Returns the key that `plain` was probably meant to be."""
    if plain in KNOWN_KEYS or plain in OTHER_NAMES:
        return OTHER_NAMES.get(plain, plain)
    spelt = [known for known in KNOWN_KEYS if known not in ("tools", "documents", "all_turns")]  # "tool" is no typo
    meant = near_miss(plain, spelt)
    if meant is None or meant in FIRST_KEYS:
        return meant
    if SequenceMatcher(None, plain, meant).ratio() >= 0.9 and plain not in meant and meant not in plain:
        return meant  # a slip inside the name, as in "guided_jsno"
    log.warning("%r is metadata, and is only copied to the output. The setting is called %r.", plain, meant)
    return None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, list) and all(isinstance(x, int) for x in value))


def read_line(record: Record, line: Line) -> Line:
    """Fills in `line` from the record and returns it. A bad record sets `line.error`, and does not raise."""
    try:
        if isinstance(record.value, dict):
            line.read(record.value, record.data)
        elif not record.error:
            raise InputError(
                f'A line must be an object such as {{"prompt": "Hi"}}, not {json.dumps(record.value)[:80]}.'
            )
    except InputError as error:
        line.error = str(error)
    line.error = record.error or line.error
    return line
