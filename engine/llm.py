"""The Python interface."""

import atexit
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from os import PathLike
from threading import get_ident
from typing import Any, Self
from weakref import ref

from spd.comm.transport import RankFailure
from spd.configs.schema import DEFAULT_MODEL, CacheConfig, Config, PipelineConfig, SamplingParams, SpeculationConfig
from spd.engine import calls
from spd.engine.core.sharing import SharedEngine
from spd.engine.requests.prompts import Prompt, Style
from spd.engine.requests.request import Choice, Request, Result
from spd.engine.runtime.pipeline import Pipeline
from spd.engine.runtime.report import make_report
from spd.speculation.method import Method
from spd.stages.errors import GenerationError, InputError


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
                stages, None if layers is None else list(layers), dedicated_head, transport, timeout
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
            ),
            cache=CacheConfig(memory_fraction, cache_tokens, prefix),
        )
        self.pipeline = pipeline = Pipeline(config, method)
        self._shared = SharedEngine(lambda: pipeline.engine)
        self._calls: list[ref[Generator[Any, None, None]]] = []  # those that may still be open, oldest first
        self._thread = get_ident()
        pipeline.load()
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        atexit.unregister(self._close_at_exit)
        if not self.pipeline.closed:
            self._end_streams()
        with self._shared.turn:
            self.pipeline.__exit__(kind, error, traceback)

    def close(self) -> None:
        self.__exit__(None, None, None)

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
        a job file. A list gives each prompt its own, and their seeds are used as they are.
        """

        def results() -> Generator[Any, None, None]:
            requests = self._requests(prompts, sampling, Style(chat, system_prompt, chat_template_kwargs or {}))
            self._shared.complete(requests)
            yield [asdict(request.result()) for request in requests], calls.errors_of(requests)

        ((raw, errors),) = self._on_every_rank(results)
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
            requests = self._requests(prompts, sampling, Style(chat, system_prompt, chat_template_kwargs or {}))
            with closing(self._shared.as_completed(requests)) as finished:
                yield from (asdict(request.result()) for request in finished if not request.error)
            if errors := calls.errors_of(requests):
                calls.unless_failed([request.result() for request in requests], errors)

        with closing(self._on_every_rank(results)) as raw:
            yield from map(_result, raw)

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        *,
        chat: bool | str = "auto",
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> Iterator[str]:
        """Yields the text that `generate` would return, in pieces. Closing or dropping the iterator aborts it."""

        def pieces() -> Generator[str, None, None]:
            style, maker = Style(chat, system_prompt, chat_template_kwargs or {}), self.pipeline.maker
            yield from self._shared.stream(maker.build(calls.stream_order(maker, prompt, sampling, style)))

        return self._on_every_rank(pieces)

    def report(self) -> dict[str, Any]:
        """Returns the figures that `report=` would write, for everything generated so far."""

        def figures() -> Generator[Any, None, None]:
            with self._shared.turn:
                report = make_report(self.pipeline, {})
            yield report

        (report,) = self._on_every_rank(figures)
        return report

    def _requests(self, prompts: calls.Prompts, sampling: calls.Sampling, style: Style) -> list[Request]:
        maker = self.pipeline.maker
        return list(map(maker.build, calls.batch_orders(maker, prompts, sampling, style)))

    def _on_every_rank(self, produce: Callable[[], Generator[Any, None, None]]) -> Generator[Any, None, None]:
        """Runs `produce` on the driver. Under torchrun, the other ranks run their stages and yield the same values."""
        if self.pipeline.closed:
            raise RuntimeError("This LLM is closed. Make a new one.")
        if not self.pipeline.launcher.runs_script_everywhere:
            return produce()
        if get_ident() != self._thread:
            raise InputError(
                "Under torchrun, all ranks must make the same calls in the same order, so an LLM serves only the "
                "thread that made it. Pass all the prompts to one call, or run the script without torchrun."
            )
        call = self._lead(produce) if self.pipeline.is_driver else self._follow()
        self._calls = [*(each for each in self._calls if each()), ref(call)]
        return call

    def _lead(self, produce: Callable[[], Generator[Any, None, None]]) -> Generator[Any, None, None]:
        refusal = None
        try:
            with closing(produce()) as values:
                for value in values:
                    self.pipeline.share({"value": value})
                    yield value
        except (InputError, GenerationError) as error:
            refusal = isinstance(error, InputError), str(error)
            raise
        finally:
            if not self.pipeline.closed:
                self._shared.settle()  # a worker that is blocked on a send could not take the message
                self.pipeline.share({"end": refusal})

    def _follow(self) -> Generator[Any, None, None]:
        listening = True
        for message in self.pipeline.serve():
            if "end" in message:
                if message["end"]:
                    is_input, text = message["end"]
                    raise (InputError if is_input else GenerationError)(text)
                return
            try:
                if listening:
                    yield message["value"]
            except GeneratorExit:
                listening = False  # the caller has stopped reading, but this stage must run until the driver stops

    def _end_streams(self) -> None:
        for call in filter(None, [each() for each in self._calls]):
            call.close()
        if self.pipeline.is_driver:
            self._shared.settle(abort_all=True)

    def _close_at_exit(self) -> None:
        with suppress(RankFailure):
            self.close()


def _result(fields: dict[str, Any]) -> Result:
    return replace(Result(**fields), choices=[Choice(**choice) for choice in fields["choices"]])
