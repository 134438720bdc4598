"""Fingerprints, which tie an output line to the model, settings and prompt that produced it.

A fingerprint is "<version>-<model>-<settings>-<prompt>", or "<version>-<all>" on an error line. It is
stored with users' results, so what goes into a version never changes.
"""

import json
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

from spd.engine.jobs.lines import Line
from spd.engine.requests import params
from spd.stages.loading.source import Source

VERSION = "1"
TRY_AGAIN = f"{VERSION}-again"  # marks a request that failed while it ran; it matches no line, so a rerun replaces it
PARTS = ("model or dtype", "sampling settings or use of cospec", "prompt or chat settings")
SAMPLES, SAMPLE_BYTES = 512, 4096


def _hash(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def model_hash(source: Source, dtype: str) -> str:
    """Hashes a hub model by its name and revision, and a local folder by its content, so that it can be moved.

    Large files are sampled at even intervals, and not read whole.
    """
    if not source.is_local:
        return _hash([source.name, source.revision, dtype])
    content, folder = sha256(), Path(source.name)
    for pattern in ("config.json", "tokenizer*", "chat_template.jinja", "model*.safetensors"):
        for path in sorted(filter(Path.is_file, folder.glob(pattern))):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                    file.seek(offset)
                    content.update(file.read(SAMPLE_BYTES))
    return _hash([content.hexdigest(), dtype])


def of_result(model: str, settings: dict[str, Any], line: Line, lossy: dict[str, Any]) -> str:
    """Returns the fingerprint of a successful line.

    Settings at their built-in values are left out, so that adding a setting changes no fingerprint. `lossy` holds the
    method's settings that affect the text, and is empty for a lossless method.
    """
    given = {name: value for name, value in settings.items() if value != params.RULES[name][0]}
    style = {name: value for name, value in asdict(line.style).items() if value not in ("auto", None, {})}
    return "-".join([VERSION, model, _hash(given | lossy), _hash([line.prompt, style])])


def of_error(job: Any, line: Line) -> str:
    """Returns the fingerprint of an error line. It changes with anything that could fix the error."""
    return f"{VERSION}-{_hash([job, asdict(line)])}"


def changed_parts(earlier: str, now: str) -> list[str]:
    pairs = zip(PARTS, earlier.split("-")[1:], now.split("-")[1:], strict=False)
    return [name for name, before, after in pairs if before != after]
