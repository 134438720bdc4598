"""Recognises a model: one from the hub by its name and commit, and a folder by its content, so that it can be moved."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from spd.engine.jobs.files import stamp
from spd.engine.jobs.fingerprint import short_hash
from spd.engine.runtime.pipeline import Pipeline
from spd.stages.errors import InputError
from spd.stages.loading.source import Source
from spd.stages.loading.weights import weight_files

log = logging.getLogger(__name__)

MODEL_FILES = ("config.json", "hf_quant_config.json", "model.safetensors", "model.safetensors.index.json")
TOKENIZER_FILES = (
    "tokenizer*", "vocab.*", "merges.txt", "tekken.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.*", "additional_chat_templates/*",
)  # fmt: skip
LARGE_BYTES = 1 << 24  # The digest of a larger file is kept for later runs.
TIME_STEP_SECONDS = 2  # A file that is younger could change again, and keep the same times.
READERS = 8


def model_hash(pipeline: Pipeline) -> str:
    """Hashes all that decides a prompt's tokens, their logits, and which of them end an answer."""
    plan, config, maker = pipeline.plan, pipeline.config, pipeline.maker
    source = plan.source
    shards = set(weight_files(source).values()) if source.is_local else None
    changes = ["fp8 cache"] if plan.spec.fp8_cache else []  # Without any, the hash is the one that it always was.
    parts = [
        _identity(source, MODEL_FILES + TOKENIZER_FILES, shards),
        source.adapter and _identity(source.adapter_source, ("adapter_*",)),
        [plan.dtype, plan.quantization, plan.spec.long_rotary, sorted(maker.eos_tokens), *changes],
    ]
    if config.tokenizer:
        parts.append(_identity(Source(str(Path(config.tokenizer).expanduser())), TOKENIZER_FILES))
    if (config.tokenizer or config.chat_template) and maker.tokenizer:
        parts.append([maker.tokenizer.hf.get_vocab(), maker.tokenizer.hf.chat_template])
    return short_hash(parts)


def _identity(source: Source, patterns: tuple[str, ...], names: set[str] | None = None) -> Any:
    if not source.is_local:
        return [source.name, source.revision]
    folder = Path(source.name)
    paths = {path for pattern in patterns for path in folder.glob(pattern)} | {folder / name for name in names or ()}
    with ThreadPoolExecutor(READERS) as readers:
        return list(readers.map(_digest, sorted(filter(Path.is_file, paths))))


def _digest(path: Path) -> str:
    """Hashes the whole file, since a fine-tune may differ in one row. No tool can set back a file's ctime."""
    found = path.stat()
    home = os.environ.get("SPD_CACHE_DIR") or os.path.expanduser("~/.cache/spd")  # noqa: PTH111 - never raises
    kept = Path(home, "digests", sha256(repr((path, stamp(path), found.st_ctime_ns)).encode()).hexdigest())
    with suppress(OSError, ValueError):
        if len(digest := kept.read_text()) == 2 * sha256().digest_size:
            return digest
    is_kept = found.st_size > LARGE_BYTES and time.time() > found.st_ctime + TIME_STEP_SECONDS
    if is_kept:
        log.info("Reading %s once, to recognise the model when a job resumes.", path)
    try:
        with path.open("rb") as file:
            digest = file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    if is_kept:
        with suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(digest)
    return digest
