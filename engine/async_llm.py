"""The Python interface for asyncio."""

import asyncio
import atexit
import threading
from collections.abc import AsyncGenerator
from typing import Any, Self

from spd.comm.store import torchrun_place
from spd.configs.schema import SamplingParams
from spd.engine import calls
from spd.engine.llm import LLM
from spd.engine.requests.prompts import Prompt, Style
from spd.engine.requests.request import Result
from spd.engine.serving.client import Client
from spd.engine.serving.relay import Relay
from spd.stages.errors import GenerationError, InputError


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
        self._client = Client(lambda command: self._relay.receive(command))
        self._relay: Relay = Relay(self._llm.pipeline, self._client.receive)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self._is_closed = False
        atexit.register(self._stop)  # It runs before the LLM's own, which must find the engine at rest.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._stop)
        self.close()

    def close(self) -> None:
        """Calls that are still open raise RankFailure."""
        self._stop()
        atexit.unregister(self._stop)
        self._llm.close()

    async def generate(
        self,
        prompts: calls.Prompts,
        sampling: calls.Sampling = None,
        *,
        chat: bool | str = "auto",
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[Result]:
        """Returns what `LLM.generate` does. Cancelling it aborts its requests."""
        self._require_open()
        style = Style(chat, system_prompt, chat_template_kwargs or {})
        orders = await asyncio.to_thread(calls.batch_orders, self._maker, prompts, sampling, style)
        requests = await asyncio.to_thread(lambda: list(map(self._maker.build, orders)))
        with self._client.call(orders, requests, streams=False) as call:
            await call.finish()
        return calls.unless_failed([request.result() for request in requests], calls.errors_of(requests))

    async def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        *,
        chat: bool | str = "auto",
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> AsyncGenerator[str, None]:
        """Yields the text that `generate` would return, in pieces. Cancelling, closing or dropping it aborts it."""
        self._require_open()
        style = Style(chat, system_prompt, chat_template_kwargs or {})
        order = await asyncio.to_thread(calls.stream_order, self._maker, prompt, sampling, style)
        request = self._maker.build(order)
        text = request.sequences[0].stream
        with self._client.call([order], [request], streams=True) as call:
            async for _ in call.changes():
                if request.error:
                    raise GenerationError(request.error)
                if text and (piece := text.take()):
                    yield piece

    def report(self) -> dict[str, Any]:
        return self._llm.report()

    def _require_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("This AsyncLLM is closed. Make a new one.")

    def _run(self) -> None:
        try:
            self._relay.run()
        except Exception as error:
            self._client.fail(str(error))
        finally:
            self._client.fail("The AsyncLLM was closed before this call had finished.")

    def _stop(self) -> None:
        self._is_closed = True
        self._relay.stop()
        self._thread.join()
