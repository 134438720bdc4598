"""Checks sampling settings, and merges the built-in values, the model's defaults and the user's settings."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from spd.configs.schema import SamplingParams
from spd.engine.requests import repetition, structured, tools
from spd.engine.requests.foreign_fields import is_unapplied
from spd.stages.errors import InputError, near_miss

log = logging.getLogger(__name__)

MOST_SAMPLES = 4096
MOST_LOGPROBS = 100
MOST_STOPS, LONGEST_STOP = 1024, 4096


def _is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _number(accept: Callable[[float], bool]) -> Callable[[Any], bool]:
    return lambda x: (isinstance(x, float) or _is_int(x)) and abs(x) < 1e300 and accept(x)


def _whole(low: float, high: float = math.inf) -> Callable[[Any], bool]:
    return lambda x: _is_int(x) and low <= x <= high


def _list_of(accept: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, list | tuple) and all(map(accept, x))


def _is_stops(value: Any) -> bool:
    return _list_of(lambda x: isinstance(x, str) and 0 < len(x) <= LONGEST_STOP)(value) and len(value) <= MOST_STOPS


def _is_biases(value: dict[Any, Any]) -> bool:
    is_bias = _number(lambda x: abs(x) <= 100)
    return all(re.fullmatch("[0-9]{1,9}", str(token)) and is_bias(bias) for token, bias in value.items())


# Maps each setting to its built-in value, its check, and the check's description for error messages.
RULES: dict[str, tuple[Any, Callable[[Any], bool], str]] = {
    "temperature": (0.0, _number(lambda x: x >= 0), "a number from 0 (greedy) up"),
    "top_k": (0, _whole(-1), "a whole number; 0 or -1 turns it off"),
    "top_p": (1.0, _number(lambda x: 0 <= x <= 1), "a number from 0 to 1"),
    "min_p": (0.0, _number(lambda x: 0 <= x <= 1), "a number from 0 to 1"),
    "seed": (None, _is_int, "a whole number"),
    "max_tokens": (None, _whole(0), "a whole number from 1 up, or 0 to only score the prompt"),
    "min_tokens": (0, _whole(0), "a whole number from 0 up"),
    "ignore_eos": (False, lambda x: isinstance(x, bool), "true or false"),
    "stop": ([], _is_stops, f"a string of 1 to {LONGEST_STOP:,} characters, or a list of up to {MOST_STOPS:,} of them"),
    "stop_token_ids": ([], _list_of(_whole(0)), "a list of token ids"),
    "repetition_penalty": (1.0, _number(lambda x: 1e-6 <= x <= 1e6), "a positive number; 1 turns it off"),
    "presence_penalty": (0.0, _number(lambda x: abs(x) <= 1e6), "a number"),
    "frequency_penalty": (0.0, _number(lambda x: abs(x) <= 1e6), "a number"),
    "logprobs": (None, _whole(0, MOST_LOGPROBS), f"a whole number from 0 to {MOST_LOGPROBS}"),
    "n": (1, _whole(1, MOST_SAMPLES), f"a whole number from 1 to {MOST_SAMPLES}"),
    "truncate_prompt_tokens": (None, lambda x: _whole(-1)(x) and x != 0, "a whole number from 1 up, or -1"),
    "skip_special_tokens": (True, lambda x: isinstance(x, bool), "true or false"),
    "include_stop_str_in_output": (False, lambda x: isinstance(x, bool), "true or false"),
    "prompt_logprobs": (None, _whole(0, MOST_LOGPROBS), f"a whole number from 0 to {MOST_LOGPROBS}"),
    "structured_outputs": ({}, lambda x: True, ""),  # `structured.canonical` has checked it
    "logit_bias": ({}, _is_biases, "an object from token ids to numbers from -100 to 100"),
    "bad_words": ([], _is_stops, f"a list of up to {MOST_STOPS:,} strings that are not empty"),
    "allowed_token_ids": ([], _list_of(_whole(0)), "a list of token ids"),
    "tools": ([], lambda x: isinstance(x, list | tuple), "a list of tools"),
    "tool_choice": (
        "auto",
        tools.is_choice,
        'auto, none, required, {"type": "function", "function": {"name": ...}}, or '
        '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}',
    ),
    "parallel_tool_calls": (True, lambda x: isinstance(x, bool), "true or false"),
    "thinking_token_budget": (-1, _whole(-1), "a whole number from 0 up; -1 turns it off"),
    "repetition_detection": ({}, lambda x: True, ""),  # `repetition.canonical` has checked it
}
NAMES = (*RULES, *structured.ALIASES)
CONSTRAINTS = (
    "structured_outputs",
    "logit_bias",
    "bad_words",
    "allowed_token_ids",
    "tool_choice",
    "parallel_tool_calls",
)


def checked(settings: SamplingParams | dict[str, Any]) -> dict[str, Any]:
    """Validates the settings that are not None, and returns them in canonical form (`stop` as a list, for example)."""
    value: Any
    given, raw = {}, settings if isinstance(settings, dict) else asdict(settings)
    for name, value in (raw | {"structured_outputs": structured.canonical(raw)}).items():
        if name not in NAMES:
            meant = near_miss(str(name), NAMES)
            advice = f"Did you mean {meant!r}?" if meant else f"Use {', '.join(RULES)}."
            raise InputError(f"{name!r} is not a sampling setting. {advice}")
        if value is None or name in structured.ALIASES:
            continue
        built_in, accept, wanted = RULES[name]
        if name == "stop" and isinstance(value, str):
            value = [value]
        elif name == "logit_bias":
            value = {str(token): bias for token, bias in structured.as_object(name, value).items()}
        elif name == "repetition_detection":
            value = repetition.canonical(structured.as_object(name, value or {}))
        elif isinstance(value, float) and value.is_integer() and not isinstance(built_in, float):
            value = int(value)  # spreadsheets and data frames write 64 as 64.0
        if not accept(value):
            raise InputError(f"{name} must be {wanted}, not {value!r:.80}.")
        given[name] = type(built_in)(value) if isinstance(built_in, float | list) else value
    return given


def model_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    renamed = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
    kept = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    found = {renamed.get(k, k): v for k, v in generation_config.items() if k in kept or k in renamed}
    if generation_config.get("do_sample") is False:
        found["temperature"] = 0.0
    elif generation_config.get("do_sample") and found.get("temperature") is None:
        found["temperature"] = 1.0
    for name, value in generation_config.items():
        if (is_unapplied(name, value) or (name in CONSTRAINTS and value)) and name not in (
            "eos_token_id",
            "max_length",
            "cache_implementation",
        ):
            log.warning("generation_config.json sets %s, which spd does not apply.", name)
    try:
        return checked(found)
    except InputError as error:
        raise InputError(f"In the model's generation_config.json, {error}") from error


def resolve(model: dict[str, Any], *given: dict[str, Any]) -> dict[str, Any]:
    """Returns a value for every setting. `given` overrides the model's defaults, and its later entries win."""
    user = {name: value for source in given for name, value in source.items()}
    settings = {name: rule[0] for name, rule in RULES.items()}
    # Many clients always send the filters, at the values that turn them off.
    if user.get("top_k", 0) > 0 or user.get("top_p", 1) < 1 or user.get("min_p", 0) > 0 or user.get("n", 1) > 1:
        settings["temperature"] = 1.0  # greedy decoding would ignore what was asked for
    settings |= model | user
    settings["top_k"] = max(0, settings["top_k"])
    if settings["top_p"] == 0:  # the nucleus always has the best token
        settings["top_k"], settings["top_p"] = 1, 1.0
    if settings["max_tokens"] is not None and settings["min_tokens"] > settings["max_tokens"]:
        raise InputError(
            f"min_tokens ({settings['min_tokens']}) is above max_tokens ({settings['max_tokens']}). Lower it."
        )
    return settings


def is_one_text(settings: dict[str, Any]) -> bool:
    """Whether a stream of text can carry all that these settings ask for."""
    return settings["n"] == 1 and settings["logprobs"] is None and settings["prompt_logprobs"] is None
