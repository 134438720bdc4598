"""Reads the arguments of `LLM`'s and `AsyncLLM`'s calls, and gathers their results."""

import logging
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from spd.configs.schema import CacheConfig, Config, PipelineConfig, SamplingParams, SpeculationConfig
from spd.engine.requests import params
from spd.engine.requests.prompts import Order, Prompt, RequestMaker, Style
from spd.engine.requests.request import COUNTS, Choice, Request, Result
from spd.stages.errors import ContextError, GenerationError, InputError

log = logging.getLogger(__name__)

Prompts = Prompt | Iterable[Prompt]
Sampling = SamplingParams | Sequence[SamplingParams] | None
SETTINGS = (Config, PipelineConfig, SpeculationConfig, CacheConfig)


def plain(value: Any, depth: int = 64) -> Any:
    """Returns the value with Python's own numbers and lists in the place of NumPy's, pandas' and torch's."""
    if isinstance(value, int | type) or not depth:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(each, depth - 1) for each in value]
    if isinstance(value, dict):
        return {key: plain(each, depth - 1) for key, each in value.items()}
    return replace(value, **plain(vars(value))) if isinstance(value, SETTINGS) else value


def style_of(chat: bool | str, system_prompt: str | None, chat_template_kwargs: dict[str, Any] | None) -> Style:
    return Style(plain(chat), system_prompt, plain(chat_template_kwargs or {}))


def batch_orders(
    maker: RequestMaker, prompts: Prompts, sampling: Any, style: Style
) -> tuple[list[Order], list[Result]]:
    """Also returns the results of the prompts that are too long, which a caller cannot tell without the tokenizer."""
    batch = _as_batch(prompts)
    is_list = isinstance(sampling, Sequence) and not isinstance(sampling, str | bytes)
    own = [_checked(each) for each in sampling] if is_list else [{}] * len(batch)
    shared = {} if is_list else _checked(sampling)
    if len(own) != len(batch):
        raise InputError(f"Give one SamplingParams, or a list of one for each of the {len(batch)} prompts.")
    orders, unanswered = [], []
    for number, (prompt, given) in enumerate(zip(batch, own, strict=True), 1):
        try:
            settings = maker.settings(number, shared, given)
            orders.append(maker.order(number, _as_prompt(prompt), settings, style))
        except ContextError as error:
            unanswered.append(_unanswered(number, settings["n"], str(error)))
        except InputError as error:
            raise InputError(f"Prompt {number}: {error}") from None
    if unanswered:
        first = f"Prompt {unanswered[0].id}: {unanswered[0].error}"
        if not orders:
            raise InputError(first)
        log.warning("%d of %d prompts get a result with an error, and no text. %s", len(unanswered), len(batch), first)
    return orders, unanswered


def stream_order(maker: RequestMaker, prompt: Prompt, sampling: SamplingParams | None, style: Style) -> Order:
    settings = maker.settings(1, _checked(sampling), {})
    if not params.is_one_text(settings | {"logprobs": None}) or maker.tokenizer is None:
        raise InputError("A stream is one text: n, prompt_logprobs and models without a tokenizer need generate().")
    return maker.order(1, _as_prompt(prompt), settings, style)


def tokenizer_of(maker: RequestMaker) -> Any:
    if maker.tokenizer is None:
        raise InputError("This model has no tokenizer. Name one with tokenizer=.")
    return maker.tokenizer.hf


def results_of(requests: Iterable[Request], unanswered: list[Result]) -> list[Result]:
    return sorted([*(request.result() for request in requests), *unanswered], key=lambda result: result.id)


def errors_of(requests: Iterable[Request]) -> list[str]:
    return [f"Prompt {request.id}: {request.error}" for request in requests if request.error]


def unless_failed(results: list[Result], errors: list[str]) -> list[Result]:
    if errors:
        error = GenerationError(f"{len(errors)} of {len(results)} prompts failed. {errors[0]}")
        error.results = results
        raise error
    return results


def _unanswered(number: int, samples: int, error: str) -> Result:
    usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens"), 0)
    choices = [Choice("", [], "error") for _ in range(samples)]
    return Result(number, choices, usage, dict.fromkeys(COUNTS[:-1], 0), error=error)


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | bytearray | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    if isinstance(prompts, Set) or hasattr(prompts, "columns"):
        raise InputError(f"A {type(prompts).__name__} does not list its prompts in order. Give a list.")
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    is_one = batch and (isinstance(plain(batch[0]), int) or (isinstance(batch[0], Mapping) and not _wrapped(batch[0])))
    return [batch] if is_one else batch


def _wrapped(value: Mapping[str, Any]) -> bool:
    """Whether a mapping holds a whole prompt, as vLLM's do, and is not one message of a chat."""
    return len(value) == 1 and next(iter(value)) in ("prompt", "prompt_token_ids", "messages")


def _as_prompt(prompt: Any) -> Any:
    if isinstance(prompt, Mapping):
        prompt = next(iter(prompt.values())) if _wrapped(prompt) else [dict(prompt)]
    return plain(prompt)


def _checked(sampling: Any) -> dict[str, Any]:
    if not isinstance(sampling, SamplingParams | dict | None):
        raise InputError(f"Sampling settings must be a SamplingParams or a dict, not {sampling!r:.80}.")
    return params.checked(plain(vars(sampling) if isinstance(sampling, SamplingParams) else sampling or {}))
