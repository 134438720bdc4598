"""Reads OpenAI's and vLLM's ways of asking for structured output, into one form.

That form is `structured_outputs` with one of KINDS, and perhaps a `whitespace_pattern`. A schema is held as JSON text,
because the order of its properties is the order in the answer, and so must count in a fingerprint.
"""

import json
from typing import Any

from spd.stages.errors import InputError

KINDS = ("json", "regex", "choice", "grammar")
GUIDED = {f"guided_{key}": key for key in (*KINDS, "whitespace_pattern")}
ALIASES = ("response_format", *GUIDED)
ANY_OBJECT = {"type": "object"}
MOST_CHARACTERS = 1_000_000


def canonical(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Returns None if no setting speaks of structured output, and {} if one asks for plain text."""
    given = {name: settings[name] for name in ("structured_outputs", *ALIASES) if settings.get(name) is not None}
    if not given:
        return None
    asked = [(GUIDED[name], value, name) for name, value in given.items() if name in GUIDED]
    if "response_format" in given:
        asked.append(("json", _response_schema(as_object("response_format", given["response_format"])), "a schema"))
    for key, value in as_object("structured_outputs", given.get("structured_outputs", {})).items():
        name = f"structured_outputs.{key}"
        if key == "json_object":
            asked.append(("json", ANY_OBJECT if value else None, name))
        elif key in GUIDED.values():
            asked.append((key, value, name))
        elif value and key != "disable_any_whitespace":  # Whitespace is fixed unless a pattern frees it.
            raise InputError(f"{name} is not supported. Use one of: {', '.join(KINDS)}, json_object.")
    asked = [each for each in asked if each[1] not in (None, "")]
    found = {key: _value(key, value, name) for key, value, name in asked}
    if len(found) < len(asked) or len(found.keys() & KINDS) > 1:
        raise InputError(f"{' and '.join(given)} ask for more than one constraint. Keep one.")
    if "whitespace_pattern" in found and "json" not in found:
        raise InputError("A whitespace pattern applies only to JSON. Remove it, or give a schema.")
    return found


def as_object(name: str, value: Any) -> dict[Any, Any]:
    """A command line or a table's cell gives an object as JSON text."""
    try:
        parsed = json.loads(value or "{}") if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}). Give an object, or its text.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{name} must be an object, not {value!r:.80}.")
    return parsed


def _response_schema(given: dict[str, Any]) -> Any:
    kind = given.get("type") if given else "text"
    if kind in ("text", "json_object"):
        return ANY_OBJECT if kind == "json_object" else None
    wrapper = given.get("json_schema", given)
    if kind != "json_schema" or not isinstance(wrapper, dict) or wrapper.get("schema") is None:
        raise InputError(
            'response_format must be {"type": "text"}, {"type": "json_object"} or '
            f'{{"type": "json_schema", "json_schema": {{"schema": ...}}}}, not {given!r:.80}.'
        )
    return wrapper["schema"]


def _value(key: str, value: Any, name: str) -> Any:
    if key == "json":
        schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value  # a pydantic model
        try:
            value = json.dumps(as_object(name, {} if schema is True else schema), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"The schema cannot be read: {error}") from None
    elif key == "choice":
        if not isinstance(value, list | tuple) or not value or not all(isinstance(each, str) for each in value):
            raise InputError(f"{name} must be a list of one or more strings, not {value!r:.80}.")
        value = list(value)
    elif not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {value!r:.80}.")
    if sum(map(len, value if key == "choice" else [value])) > MOST_CHARACTERS:
        raise InputError(f"The {key} is longer than the limit of {MOST_CHARACTERS:,} characters. Shorten it.")
    return value
