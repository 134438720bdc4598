"""Fingerprints, which tie an output line to the model, settings and prompt that produced it.

A fingerprint is "<version>-<model>-<settings>-<prompt>-<details>", or "<version>-<all>" on an error line. It is stored
with users' results, so what goes into a version never changes. The details only serve to name a setting that has
changed: they have a short hash of each one's name and of its value. The first release wrote none.
"""

import json
import re
from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from spd.engine.jobs.lines import STYLE_KEYS, Line
from spd.engine.planning.plan import Plan
from spd.engine.requests import params
from spd.engine.requests.text import Tokenizer
from spd.stages.loading.source import Source

VERSION = "1"
TRY_AGAIN = f"{VERSION}-again"  # marks a request that failed while it ran; it matches no line, so a rerun replaces it
PARTS = (
    "model, dtype, quantization, adapter, tokenizer or chat template",
    "sampling settings or use of cospec",
    "prompt or chat settings",
)
LATER_SETTINGS = (
    "skip_special_tokens",
    "include_stop_str_in_output",
    "truncate_prompt_tokens",
    "prompt_logprobs",
    *params.CONSTRAINTS,
)
LATER_LINE_FIELDS = (
    "more_prompts",
    "first_release_style",
    "has_unapplied_field",
    "all_turns",
    "later_turns",
    "echo",
    "lists_prompt",
)
SAMPLES, SAMPLE_BYTES = 512, 4096


def _hash(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def model_hash(source: Source, dtype: str, *more: str) -> str:
    """Hashes a hub model by its name and revision, and a local folder by its content, so that it can be moved.

    Large files are sampled at even intervals, and not read whole. `more` has further patterns of file names.
    """
    if not source.is_local:
        return _hash([source.name, source.revision, dtype])
    content, folder = sha256(), Path(source.name)
    for pattern in ("config.json", "tokenizer*", "chat_template.jinja", "model*.safetensors", *more):
        for path in sorted(filter(Path.is_file, folder.glob(pattern))):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                    file.seek(offset)
                    content.update(file.read(SAMPLE_BYTES))
    return _hash([content.hexdigest(), dtype])


def of_plan(plan: Plan) -> str:
    """Hashes all that decides the model's logits. Without an adapter, quantization or long RoPE it is `model_hash`."""
    source, model = plan.source, model_hash(plan.source, plan.dtype)
    adapter = source.adapter and model_hash(source.adapter_source, plan.dtype, "adapter_*")
    changes = [adapter, plan.quantization, plan.spec.long_rotary]
    return _hash([model, changes]) if any(changes) else model


def with_tokenizer(model: str, tokenizer: Tokenizer) -> str:
    """Extends a model's hash by a tokenizer or a chat template that the user has put in the place of its own."""
    return _hash([model, tokenizer.hf.get_vocab(), tokenizer.hf.chat_template])


def of_result(model: str, settings: dict[str, Any], line: Line, lossy: dict[str, Any]) -> str:
    """Returns the fingerprint of a successful line.

    Settings at their built-in values are left out, so that adding a setting changes no fingerprint. `lossy` holds the
    method's settings that affect the text, and is empty for a lossless method.
    """
    given = {name: value for name, value in settings.items() if value != params.RULES[name][0]} | lossy
    style = {name: value for name, value in asdict(line.style).items() if value not in ("auto", None, {})}
    style |= line.options
    prompt = line.prompts if line.more_prompts else line.prompt
    named = given | style | {"prompt": prompt}
    details = "".join(_tag(name) + _hash(value)[:3] for name, value in sorted(named.items()))
    return "-".join([VERSION, model, _hash(given), _hash([prompt, style]), details])


def lacks_details(earlier: str) -> bool:
    """Whether the first release wrote this result's fingerprint."""
    return earlier.count("-") == len(PARTS)


def is_first_releases(earlier: str, model: str, settings: dict[str, Any], line: Line, lossy: dict[str, Any]) -> bool:
    """Whether the first release wrote `earlier` for this very line. It ignored some fields that now count."""
    known = {name: value for name, value in settings.items() if name not in LATER_SETTINGS}
    turns = None if line.has_unapplied_field else line.later_turns
    then = of_result(
        model, known, replace(line, style=line.first_release_style or line.style, later_turns=turns), lossy
    )
    return earlier == then.rpartition("-")[0]


def of_error(job: Any, line: Line) -> str:
    """Returns the fingerprint of an error line. It changes with anything that could fix the error."""
    fields = {name: value for name, value in asdict(line).items() if name not in LATER_LINE_FIELDS}
    return f"{VERSION}-{_hash([job, fields, *filter(None, [line.more_prompts, line.options])])}"


def changes(earlier: str, now: str) -> list[str]:
    """Names what differs between two results' fingerprints, as closely as the earlier one allows."""
    (_, *before), (_, *after) = earlier.split("-"), now.split("-")
    parts = [name for name, old, new in zip(PARTS, before, after, strict=False) if old != new]
    if not parts or lacks_details(earlier):
        return parts
    old, new = (set(re.findall(".{6}", each[len(PARTS)])) for each in (before, after))
    tags = {entry[:3] for entry in old ^ new}
    names = [name for name in ("prompt", "all_turns", "echo", *STYLE_KEYS, *params.RULES) if _tag(name) in tags]
    return [f"{name} ({', '.join(names)})" if names and name == parts[-1] != PARTS[0] else name for name in parts]


def _tag(name: str) -> str:
    return _hash(name)[:3]
