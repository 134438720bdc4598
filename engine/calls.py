"""Reads the arguments of `LLM`'s and `AsyncLLM`'s calls, and gathers their results."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from spd.configs.schema import SamplingParams
from spd.engine.requests import params
from spd.engine.requests.prompts import Order, Prompt, RequestMaker, Style
from spd.engine.requests.request import Request, Result
from spd.stages.errors import GenerationError, InputError

Prompts = Prompt | Iterable[Prompt]
Sampling = SamplingParams | Sequence[SamplingParams] | None


def batch_orders(maker: RequestMaker, prompts: Prompts, sampling: Any, style: Style) -> list[Order]:
    batch = _as_batch(prompts)
    is_list = isinstance(sampling, Sequence) and not isinstance(sampling, str | bytes)
    own = [_checked(each) for each in sampling] if is_list else [{}] * len(batch)
    shared = {} if is_list else _checked(sampling)
    if len(own) != len(batch):
        raise InputError(f"Give one SamplingParams, or a list of one for each of the {len(batch)} prompts.")
    orders = []
    for number, (prompt, settings) in enumerate(zip(batch, own, strict=True), 1):
        try:
            orders.append(maker.order(number, _as_prompt(prompt), maker.settings(number, shared, settings), style))
        except InputError as error:
            raise InputError(f"Prompt {number}: {error}") from None
    return orders


def stream_order(maker: RequestMaker, prompt: Prompt, sampling: SamplingParams | None, style: Style) -> Order:
    settings = maker.settings(1, _checked(sampling), {})
    if not params.is_one_text(settings) or maker.tokenizer is None:
        raise InputError(
            "A stream is one text: n, logprobs, prompt_logprobs and models without a tokenizer need generate()."
        )
    return maker.order(1, _as_prompt(prompt), settings, style)


def errors_of(requests: Iterable[Request]) -> list[str]:
    return [f"Prompt {request.id}: {request.error}" for request in requests if request.error]


def unless_failed(results: list[Result], errors: list[str]) -> list[Result]:
    if errors:
        error = GenerationError(f"{len(errors)} of {len(results)} prompts failed. {errors[0]}")
        error.results = results
        raise error
    return results


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | bytearray | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    if isinstance(prompts, Set) or hasattr(prompts, "columns"):
        raise InputError(f"A {type(prompts).__name__} does not list its prompts in order. Give a list.")
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    is_one = batch and (isinstance(batch[0], int) or (isinstance(batch[0], Mapping) and not _wrapped(batch[0])))
    return [batch] if is_one else batch


def _wrapped(value: Mapping[str, Any]) -> bool:
    """Whether a mapping holds a whole prompt, as vLLM's do, and is not one message of a chat."""
    return len(value) == 1 and next(iter(value)) in ("prompt", "prompt_token_ids", "messages")


def _as_prompt(prompt: Any) -> Any:
    if isinstance(prompt, Mapping):
        return next(iter(prompt.values())) if _wrapped(prompt) else [dict(prompt)]
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def _checked(sampling: Any) -> dict[str, Any]:
    if not isinstance(sampling, SamplingParams | dict | None):
        raise InputError(f"Sampling settings must be a SamplingParams or a dict, not {sampling!r:.80}.")
    return params.checked(sampling or {})
