"""The Python interface."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Self
from weakref import finalize

from spd.configs.schema import DEFAULT_MODEL, CacheConfig, Config, PipelineConfig, SamplingParams, SpeculationConfig
from spd.engine import calls
from spd.engine.requests.pieces import Piece
from spd.engine.requests.prompts import Prompt, Style
from spd.engine.requests.request import Choice, Request, Result
from spd.engine.runtime import upkeep
from spd.engine.runtime.caller import Caller
from spd.engine.runtime.pipeline import Pipeline
from spd.engine.runtime.report import make_report
from spd.speculation.method import Method
from spd.stages.errors import InputError

SLEEP_TAGS = frozenset({"weights", "kv_cache"})


class LLM:
    """A model on a pipeline of ranks. The arguments are the settings of docs/settings.md.

    In a plain script it starts its own ranks, and calls from several threads share the batch. Under torchrun, every
    rank makes the same calls and gets the same results; the last rank's prompts are the ones that count.
    """

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        stages: int | None = None,
        *,
        speculation: str | Method = "auto",
        head: str | PathLike[str] | None = None,
        width: int | None = None,
        passes: int | None = None,
        rule: str = "seeded",
        draft_model: str | PathLike[str] | None = None,
        extra: int | None = None,
        parallel_batch: int | None = None,
        confidence: float | None = None,
        calibrate: bool | None = None,
        threshold: float | None = None,
        layers: Sequence[int] | None = None,
        dedicated_head: bool = False,
        transport: str = "auto",
        timeout: float = PipelineConfig.timeout,
        revision: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        kernels: str = "auto",
        graphs: bool = True,
        threads: int | None = None,
        max_batch: int | None = None,
        max_rows: int | None = None,
        max_context: int | None = None,
        cache_tokens: int | None = None,
        memory_fraction: float | None = None,
        tokenizer: str | PathLike[str] | None = None,
        chat_template: str | PathLike[str] | None = None,
        prefix: bool = True,
        quantization: str | None = None,
        adapter: str | PathLike[str] | None = None,
        learn: str | PathLike[str] | None = None,
        learn_share: float | None = None,
        draft_quantization: str | None = None,
        draft_vocabulary: int | None = None,
        groups: int | None = None,
        cache_dtype: str = "auto",
        tensor_parallel: int = 1,
    ) -> None:
        method = (lambda _: speculation) if isinstance(speculation, Method) else None
        config = Config(
            model=str(model),
            revision=revision,
            quantization=quantization,
            adapter=None if adapter is None else str(adapter),
            tokenizer=None if tokenizer is None else str(tokenizer),
            chat_template=None if chat_template is None else str(chat_template),
            device=device,
            dtype=str(dtype).removeprefix("torch."),
            kernels=kernels,
            graphs=graphs,
            threads=threads,
            max_batch=max_batch,
            max_rows=max_rows,
            max_context=max_context,
            pipeline=PipelineConfig(
                stages, None if layers is None else list(layers), dedicated_head, transport, timeout, tensor_parallel
            ),
            speculation=SpeculationConfig(
                str(speculation),
                None if head is None else str(head),
                width,
                passes,
                rule,
                model=None if draft_model is None else str(draft_model),
                extra=extra,
                parallel_batch=parallel_batch,
                confidence=confidence,
                calibrate=calibrate,
                threshold=threshold,
                learn=None if learn is None else str(learn),
                learn_share=learn_share,
                draft_quantization=draft_quantization,
                draft_vocabulary=draft_vocabulary,
                groups=groups,
            ),
            cache=CacheConfig(memory_fraction, cache_tokens, prefix, cache_dtype),
        )
        self.pipeline = Pipeline(calls.plain(config), method).load()
        self._caller = Caller(self.pipeline)
        self._shared = self._caller.shared
        self._asleep: set[str] = set()
        finalize(self, self._caller.close_dropped).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._caller.close(error)

    def close(self) -> None:
        self._caller.close()

    def generate(
        self,
        prompts: calls.Prompts,
        sampling: calls.Sampling = None,
        *,
        chat: bool | str = "auto",
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[Result]:
        """Returns results in the order of the prompts. Each prompt is text, token ids or chat messages.

        A single SamplingParams applies to all prompts, and its seed is mixed with each prompt's number (from 1), as in
        a job file. A list gives each prompt its own, and their seeds are used as they are. A prompt that is too
        long for the context gets a result with an `error`, unless all are.
        """

        def results() -> Generator[Any, None, None]:
            style = calls.style_of(chat, system_prompt, chat_template_kwargs)
            requests, unanswered = self._requests(prompts, sampling, style)
            self._shared.complete(requests)
            yield list(map(_fields, calls.results_of(requests, unanswered))), calls.errors_of(requests)

        ((raw, errors),) = self._caller.on_every_rank(results)
        return calls.unless_failed(list(map(_result, raw)), errors)

    def as_completed(
        self,
        prompts: calls.Prompts,
        sampling: calls.Sampling = None,
        *,
        chat: bool | str = "auto",
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> Generator[Result, None, None]:
        """Yields the results of `generate` as they finish. A result's `id` is its prompt's number, from 1.

        Closing or dropping the iterator aborts the rest. If prompts fail, it raises after yielding all the others.
        """

        def results() -> Generator[Any, None, None]:
            style = calls.style_of(chat, system_prompt, chat_template_kwargs)
            requests, unanswered = self._requests(prompts, sampling, style)
            yield from map(_fields, unanswered)
            with closing(self._shared.as_completed(requests)) as finished:
                yield from (_fields(request.result()) for request in finished if not request.error)
            if errors := calls.errors_of(requests):
                calls.unless_failed(calls.results_of(requests, unanswered), errors)

        with closing(self._caller.on_every_rank(results)) as raw:
            yield from map(_result, raw)

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        *,
        chat: bool | str = "auto",
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> Iterator[Piece]:
        """Yields the text that `generate` would return, in pieces. Closing or dropping the iterator aborts it."""

        def pieces() -> Generator[Any, None, None]:
            style, maker = calls.style_of(chat, system_prompt, chat_template_kwargs), self.pipeline.maker
            request = maker.build(calls.stream_order(maker, prompt, sampling, style))
            with closing(self._shared.stream(request)) as stream:
                yield from ((str(piece), piece.token_ids, piece.logprobs) for piece in stream)

        def rebuilt(raw: Generator[Any, None, None]) -> Iterator[Piece]:
            with closing(raw):
                yield from (Piece.of(*fields) for fields in raw)

        return rebuilt(self._caller.on_every_rank(pieces))

    def get_tokenizer(self) -> Any:
        """Returns transformers' tokenizer."""
        return calls.tokenizer_of(self.pipeline.maker)

    def update_weights(self, source: upkeep.NewWeights) -> None:
        """Takes a checkpoint, or pairs of a checkpoint's tensor name and a tensor. If it fails, nothing changes."""
        with upkeep.offered(self.pipeline, source) as offer:
            self._while_idle(partial(upkeep.update_weights, self.pipeline, offer))

    def sleep(self, level: int = 1) -> None:
        """Frees the cards' memory until `wake_up`. At either of vLLM's levels, the weights wait on the host."""
        if level not in (1, 2):
            raise InputError(f"level must be 1 or 2, not {level!r:.80}.")
        self._while_idle(partial(upkeep.sleep, self.pipeline))
        self._asleep = set(SLEEP_TAGS)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """With vLLM's `tags`, it wakes once it has been given both. Weights can be updated before that."""
        if tags is not None and not set(tags) <= SLEEP_TAGS:
            raise InputError(f"tags may list weights and kv_cache, not {tags!r:.80}.")
        asleep = self._asleep - (SLEEP_TAGS if tags is None else set(tags))
        if not asleep:
            self._while_idle(partial(upkeep.wake_up, self.pipeline))
        self._asleep = asleep

    def report(self) -> dict[str, Any]:
        """Returns the figures that `report=` would write, for everything generated so far."""

        def figures() -> Generator[Any, None, None]:
            with self._shared.turn:
                report = make_report(self.pipeline, {})
            yield report

        (report,) = self._caller.on_every_rank(figures)
        return report

    def _while_idle(self, work: Callable[[], None]) -> None:
        def done() -> Generator[Any, None, None]:
            self._shared.between_ticks(work)
            yield None

        (_,) = self._caller.on_every_rank(done)

    def _requests(
        self, prompts: calls.Prompts, sampling: calls.Sampling, style: Style
    ) -> tuple[list[Request], list[Result]]:
        orders, unanswered = calls.batch_orders(self.pipeline.maker, prompts, sampling, style)
        return list(map(self.pipeline.maker.build, orders)), unanswered


def _fields(result: Result) -> dict[str, Any]:
    return vars(result) | {"choices": list(map(vars, result.choices))}


def _result(fields: dict[str, Any]) -> Result:
    return replace(Result(**fields), choices=[Choice(**choice) for choice in fields["choices"]])
