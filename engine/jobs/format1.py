"""Recognises fingerprints of version 1, which hashed `max_tokens` too, and only samples of a model's files."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from spd.engine.jobs.fingerprint import fits_prompt, joined, lacks_details, prompt_part, settings_part, short_hash
from spd.engine.protocols.lines import Line
from spd.engine.requests import params
from spd.engine.runtime.pipeline import Pipeline
from spd.stages.loading.source import Source

VERSION = "1"
SAMPLES, SAMPLE_BYTES = 512, 4096
MOST_TRIED = 1 << 16  # the largest earlier `max_tokens` that is found; trying them all takes seconds
# The first release ignored these.
LATER_SETTINGS = (
    "skip_special_tokens", "include_stop_str_in_output", "truncate_prompt_tokens", "prompt_logprobs",
    "thinking_token_budget", "repetition_detection", *params.CONSTRAINTS,
)  # fmt: skip

Reading = tuple[Line, dict[str, Any]]  # a line, and its resolved settings


class Match(NamedTuple):
    mark: str
    max_tokens: int | None
    was_misread: bool


class Format1:
    def __init__(self, pipeline: Pipeline, sampling: dict[str, Any]) -> None:
        self._pipeline, self._sampling, self._lossy = pipeline, sampling, pipeline.method.lossy
        self._found: dict[int | None, None] = {}  # earlier values of `max_tokens`, the latest last
        self._may_search = True

    @cached_property
    def model(self) -> str:
        plan, config, tokenizer = self._pipeline.plan, self._pipeline.config, self._pipeline.maker.tokenizer
        model = _sampled_hash(plan.source, plan.dtype)
        adapter = plan.source.adapter and _sampled_hash(plan.source.adapter_source, plan.dtype, "adapter_*")
        if any(changes := [adapter, plan.quantization, plan.spec.long_rotary, *["fp8 cache"] * plan.spec.fp8_cache]):
            model = short_hash([model, changes])
        if (config.tokenizer or config.chat_template) and tokenizer:
            model = short_hash([model, tokenizer.hf.get_vocab(), tokenizer.hf.chat_template])
        return model

    def mark(self, line: Line, settings: dict[str, Any]) -> str:
        return joined(VERSION, self.model, settings_part(settings, self._lossy), prompt_part(line))

    def of_result(self, earlier: str, line: Line, settings: dict[str, Any]) -> Match | None:
        """Returns how an earlier release came to write this fingerprint for the line, if it can have."""
        readings = self._readings(line, settings, lacks_details(earlier))
        if self.model not in earlier or not any(prompt_part(each).hashed in earlier for each, _ in readings):
            return None
        return self.find(readings, lambda mark: earlier in (mark, mark.rpartition("-")[0]))

    def find(self, readings: list[Reading], fits: Callable[[str], bool]) -> Match | None:
        """Tries the readings with their own `max_tokens`, and then with the lower ones that it may have had."""
        prompts = [prompt_part(line) for line, _ in readings]
        for limit in self._limits(readings[0][1]):
            for number, ((_, settings), prompt) in enumerate(zip(readings, prompts, strict=True)):
                own = settings_part(settings | {"max_tokens": limit}, self._lossy)
                if fits(mark := joined(VERSION, self.model, own, prompt)):
                    self._found[limit] = self._found.pop(limit, None)
                    return Match(mark, limit, was_misread=number > 0)
        self._may_search = False  # Something else has changed, and probably on every line.
        return None

    def _limits(self, settings: dict[str, Any]) -> Iterable[int | None]:
        now = settings["max_tokens"]
        if fits_prompt(settings):
            return [now]
        lower = range(min(MOST_TRIED + 1, now or self._pipeline.maker.context) if self._may_search else 0)
        return chain([now], reversed(self._found), [None], lower)

    def _readings(self, line: Line, settings: dict[str, Any], by_first_release: bool) -> list[Reading]:
        """Returns the line as we read it, and then as earlier releases misread it."""
        readings, given = [(line, settings)], self._sampling | line.settings
        if given.keys() & {"top_k", "top_p", "min_p"} and "temperature" not in self._pipeline.maker.defaults | given:
            readings.append((line, settings | {"temperature": 1.0}))  # even if those filters were off
        if by_first_release:
            turns = None if line.has_unapplied_field else line.later_turns
            first = replace(line, style=line.first_release_style or line.style, later_turns=turns)
            readings += [(first, {k: v for k, v in own.items() if k not in LATER_SETTINGS}) for _, own in readings]
        return readings


def _sampled_hash(source: Source, dtype: str, *more: str) -> str:
    if not source.is_local:
        return short_hash([source.name, source.revision, dtype])
    content, folder = sha256(), Path(source.name)
    for pattern in ("config.json", "tokenizer*", "chat_template.jinja", "model*.safetensors", *more):
        for path in sorted(filter(Path.is_file, folder.glob(pattern))):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                    file.seek(offset)
                    content.update(file.read(SAMPLE_BYTES))
    return short_hash([content.hexdigest(), dtype])
