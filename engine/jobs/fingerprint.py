"""Fingerprints, which tie an output line to the model, settings and prompt that produced it.

A fingerprint is "<version>-<model>-<settings>-<prompt>-<details>", or "<version>-<all>" on an error line. It is stored
with users' results, so what goes into a version never changes. The details only serve to name a setting that has
changed: they have a short hash of each one's name and of its value. The first release wrote none.
"""

import json
import re
from dataclasses import asdict
from hashlib import sha256
from typing import Any, NamedTuple

from spd.engine.protocols.lines import STYLE_KEYS, Line
from spd.engine.requests import params

VERSIONS = ("1", "2")
VERSION = VERSIONS[-1]
TRY_AGAIN = f"{VERSION}-again"  # marks a request that failed while it ran; it matches no line, so a rerun replaces it
PARTS = (
    "model, dtype, cache.dtype, quantization, adapter, tokenizer or chat template",
    "sampling settings or use of cospec",
    "prompt or chat settings",
)
ERROR_FIELDS = ("line", "id", "prompt", "settings", "style", "metadata", "error", "url")


class Part(NamedTuple):
    hashed: str
    details: dict[str, str]  # by the setting's name


def short_hash(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def settings_part(settings: dict[str, Any], lossy: dict[str, Any]) -> Part:
    """Settings at their built-in values are left out, so that adding a setting changes no fingerprint.

    `lossy` holds the method's settings that affect the text, and is empty for a lossless method.
    """
    given = {name: value for name, value in settings.items() if value != params.RULES[name][0]} | lossy
    return Part(short_hash(given), _details(given))


def prompt_part(line: Line) -> Part:
    style = {name: value for name, value in asdict(line.style).items() if value not in ("auto", None, {})}
    style |= line.options
    prompt = line.prompts if line.more_prompts else line.prompt
    return Part(short_hash([prompt, style]), _details(style | {"prompt": prompt}))


def joined(version: str, model: str, settings: Part, prompt: Part) -> str:
    details = "".join(entry for _, entry in sorted((settings.details | prompt.details).items()))
    return "-".join([version, model, settings.hashed, prompt.hashed, details])


def of_result(model: str, settings: dict[str, Any], line: Line, lossy: dict[str, Any]) -> str:
    """`max_tokens` is left out where it only says where the text ends, which the result itself shows."""
    if not fits_prompt(settings):
        settings = settings | {"max_tokens": None}
    return joined(VERSION, model, settings_part(settings, lossy), prompt_part(line))


def fits_prompt(settings: dict[str, Any]) -> bool:
    """Whether the prompt is truncated to what `max_tokens` and the context leave, and so changes with them."""
    return bool(settings["truncate_prompt_tokens"] == -1)


def of_error(version: str, job: Any, line: Line) -> str:
    """Returns the fingerprint of an error line. It changes with anything that could fix the error."""
    fields = {name: value for name, value in asdict(line).items() if name in ERROR_FIELDS}
    return f"{version}-{short_hash([job, fields, *filter(None, [line.more_prompts, line.options])])}"


def lacks_details(earlier: str) -> bool:
    """Whether the first release wrote this result's fingerprint."""
    return earlier.count("-") == len(PARTS)


def changes(earlier: str, now: str) -> list[str]:
    """Names what differs between two results' fingerprints of one version, as closely as the earlier one allows."""
    (_, *before), (_, *after) = earlier.split("-"), now.split("-")
    parts = [name for name, old, new in zip(PARTS, before, after, strict=False) if old != new]
    if not parts or lacks_details(earlier):
        return parts
    old, new = (set(re.findall(".{6}", each[len(PARTS)])) for each in (before, after))
    tags = {entry[:3] for entry in old ^ new}
    names = [name for name in ("prompt", "all_turns", "echo", *STYLE_KEYS, *params.RULES) if _tag(name) in tags]
    return [f"{name} ({', '.join(names)})" if names and name == parts[-1] != PARTS[0] else name for name in parts]


def _details(named: dict[str, Any]) -> dict[str, str]:
    return {name: _tag(name) + short_hash(value)[:3] for name, value in named.items()}


def _tag(name: str) -> str:
    return short_hash(name)[:3]
