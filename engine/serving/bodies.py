"""Parses requests' bodies and works on them in threads. Slow kinds have their own, so that they queue apart."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from spd.engine.protocols.records import MOST_NESTING, is_too_deep
from spd.engine.requests.structured import ALIASES
from spd.engine.serving.relay import QUICK_SAMPLES
from spd.stages.errors import InputError

T = TypeVar("T")

SMALL_BYTES = 1 << 16
LARGE_THREADS, SLOW_THREADS = 2, 4
MOST_WAITING = 16  # Large bodies may together have this many times `serve.max_body_bytes`.
GRAMMAR_KEYS = ("structured_outputs", "tools", "text", "output_config", "output_format", *ALIASES)


class Bodies:
    def __init__(self, model: str, max_body_bytes: int, busy: Callable[[], AbstractContextManager[None]]) -> None:
        """Slow work is done inside `busy()`."""
        self._busy = busy
        self._model, self._room = model, MOST_WAITING * max_body_bytes
        self._large, self._slow = ThreadPoolExecutor(LARGE_THREADS), ThreadPoolExecutor(SLOW_THREADS)

    async def work_on(self, data: bytearray, work: Callable[[dict[str, Any]], T]) -> T:
        """Work that is cancelled before its turn, because its client has left, is never done."""
        run, size = asyncio.get_running_loop().run_in_executor, len(data)
        if size <= SMALL_BYTES:
            body = self._parsed(data)
            if not _is_slow(body):
                return await run(None, work, body)
            with self._busy():
                return await run(self._slow, work, body)
        if size > self._room:
            raise HTTPException(429, "Too many large bodies are waiting to be read. Try later.")
        self._room -= size
        try:
            with self._busy():
                return await run(self._large, lambda: work(self._parsed(data)))
        finally:
            self._room += size
            data.clear()

    def require_model(self, name: Any) -> None:
        if name and name != self._model:
            raise HTTPException(
                404, f"The model {name!r:.80} is not served here. Ask for {self._model!r}, or set serve.name."
            )

    def _parsed(self, data: bytearray) -> dict[str, Any]:
        try:
            body = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not valid JSON ({error}). Send one JSON object.") from None
        if not isinstance(body, dict) or is_too_deep(body):
            raise InputError(f"The body must be a JSON object, nested at most {MOST_NESTING} levels deep.")
        self.require_model(body.get("model"))
        return body


def _is_slow(body: dict[str, Any]) -> bool:
    """Whether a small body may have a grammar to compile, or many samples to make. It has not been checked yet."""
    n, prompt = body.get("n"), body.get("prompt")
    prompts = sum(not isinstance(each, int) for each in prompt) if isinstance(prompt, list) else 1
    samples = max(1, prompts) * (n if isinstance(n, int | float) else 1)
    return samples > QUICK_SAMPLES or any(map(body.get, GRAMMAR_KEYS))
