"""The Python interface for asyncio."""

import asyncio
import atexit
import threading
from collections.abc import AsyncGenerator, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self
from weakref import finalize

from spd.comm.store import torchrun_place
from spd.configs.schema import SamplingParams
from spd.engine import calls
from spd.engine.llm import LLM
from spd.engine.requests.pieces import Piece, Pieces
from spd.engine.requests.prompts import Prompt
from spd.engine.requests.request import Result
from spd.engine.runtime.pipeline import Pipeline
from spd.engine.serving.client import Call, Client
from spd.engine.serving.relay import Relay
from spd.stages.errors import GenerationError, InputError


class Stepper:
    """The thread that steps the engine. It does not refer to its AsyncLLM, which can therefore be freed."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.client = Client(lambda command: self._relay.receive(command))
        self._relay: Relay = Relay(pipeline, self.client.receive)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self.is_stopped = False
        atexit.register(self.stop)  # It runs before the LLM's own, which must find the engine at rest.

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self.is_stopped = True
        self._relay.stop()
        self._thread.join()

    def close(self, llm: LLM) -> None:
        if threading.current_thread() is self._thread:  # The garbage collector may run here, in the middle of a tick.
            threading.Thread(target=self.close, args=(llm,)).start()
        else:
            self.stop()
            llm.close()

    def _run(self) -> None:
        try:
            self._relay.run()
        except Exception as error:
            self.client.fail(str(error))
        finally:
            self.client.fail("The AsyncLLM was closed before this call had finished.")


class Abortable:
    """A call that has an id. It may be aborted before its requests have been made."""

    def __init__(self, client: Client) -> None:
        self._client, self._is_aborted = client, False
        self._call: Call | None = None

    def start(self, call: Call) -> None:
        self._call = call
        if self._is_aborted:
            self.abort()

    def abort(self) -> None:
        self._is_aborted = True
        if self._call:
            self._client.abort(self._call)


class AsyncLLM:
    """Takes the arguments of `LLM`. A thread of its own steps the engine, and all calls share the batch."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        if (place := torchrun_place()) and place.size > 1:
            raise InputError(
                "Under torchrun, all ranks must make the same calls in the same order, which tasks do not. "
                "Run the script without torchrun, and AsyncLLM starts its own ranks. Or use task=serve."
            )
        self._llm = LLM(*arguments, **settings)
        self._maker = self._llm.pipeline.maker
        self._stepper = Stepper(self._llm.pipeline)
        self._client = self._stepper.client
        self._named: dict[Hashable, Abortable] = {}
        finalize(self, self._stepper.close, self._llm).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._stepper.stop)
        self.close()

    def close(self) -> None:
        """Calls that are still open raise RankFailure."""
        self._stepper.close(self._llm)

    async def generate(
        self,
        prompts: calls.Prompts,
        sampling: calls.Sampling = None,
        *,
        chat: bool | str = "auto",
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        request_id: Hashable = None,
    ) -> list[Result]:
        """Returns what `LLM.generate` does. Cancelling it aborts its requests."""
        self._require_open()
        style = calls.style_of(chat, system_prompt, chat_template_kwargs)
        with self._abortable(request_id) as abortable:
            orders, unanswered = await asyncio.to_thread(calls.batch_orders, self._maker, prompts, sampling, style)
            requests = await asyncio.to_thread(lambda: list(map(self._maker.build, orders)))
            with self._client.call(orders, requests, streams=False) as call:
                abortable.start(call)
                await call.finish()
        results = await asyncio.to_thread(calls.results_of, requests, unanswered)
        return calls.unless_failed(results, calls.errors_of(requests))

    async def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        *,
        chat: bool | str = "auto",
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        request_id: Hashable = None,
    ) -> AsyncGenerator[Piece, None]:
        """Yields the text that `generate` would return, in pieces. Cancelling, closing or dropping it aborts it."""
        self._require_open()
        style = calls.style_of(chat, system_prompt, chat_template_kwargs)
        with self._abortable(request_id) as abortable:
            order = await asyncio.to_thread(calls.stream_order, self._maker, prompt, sampling, style)
            request = self._maker.build(order)
            pieces = Pieces(request.sequences[0])
            with self._client.call([order], [request], streams=True) as call:
                abortable.start(call)
                async for _ in call.changes():
                    if request.error:
                        raise GenerationError(request.error)
                    if (piece := pieces.take()) is not None:
                        yield piece

    async def abort(self, request_id: Hashable | Iterable[Hashable]) -> None:
        """Ends the calls that were given these ids. They return what they have, with `finish_reason="abort"`."""
        is_one = isinstance(request_id, str | bytes | tuple) or not isinstance(request_id, Iterable)
        ids: Any = [request_id] if is_one else request_id
        for abortable in filter(None, map(self._named.get, ids)):
            abortable.abort()

    def get_tokenizer(self) -> Any:
        return self._llm.get_tokenizer()

    def report(self) -> dict[str, Any]:
        return self._llm.report()

    @contextmanager
    def _abortable(self, request_id: Hashable) -> Iterator[Abortable]:
        key = object() if request_id is None else request_id
        if key in self._named:
            raise InputError(f"The request_id {request_id!r:.80} is in use. Give each open call its own.")
        self._named[key] = Abortable(self._client)
        try:
            yield self._named[key]
        finally:
            del self._named[key]

    def _require_open(self) -> None:
        if self._stepper.is_stopped:
            raise RuntimeError("This AsyncLLM is closed. Make a new one.")
