"""Answers the routes that generate. A body is read, and a whole answer written, as in a batch file.

That of another protocol is first translated into a chat completion's.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from spd.comm.transport import RankFailure
from spd.engine.protocols import json_text
from spd.engine.protocols.openai import CHAT, BatchLine, flag, usage_of
from spd.engine.protocols.translation import Translation
from spd.engine.requests.prompts import Order, RequestMaker, Style
from spd.engine.requests.request import Request
from spd.engine.serving.bodies import Bodies
from spd.engine.serving.chunks import ChoiceStream
from spd.engine.serving.client import Call, Client
from spd.engine.serving.errors import described, long_json_response
from spd.engine.serving.metrics import Metrics
from spd.engine.serving.translated import TRANSLATIONS, TranslatedAnswer
from spd.stages.errors import InputError


class Prepared(NamedTuple):
    line: BatchLine
    orders: list[Order]
    requests: list[Request]
    streams: bool
    streams_usage: bool
    translation: Translation | None


@dataclass
class Completions:
    client: Client
    metrics: Metrics
    maker: RequestMaker
    model: str
    sampling: dict[str, Any]  # the server's own settings, which a request's override
    style: Style
    most_samples: int  # in the batch and the queue together
    learns: bool  # whether the drafter is trained on the requests

    def __post_init__(self) -> None:
        self._numbers = count(1)
        self._preparing = 0

    async def answer(self, url: str, bodies: Bodies, data: bytearray, key_index: int, held: ExitStack) -> Response:
        arrival = time.monotonic()
        self._require_room(1, self._preparing)
        self._preparing += 1
        try:
            prepared = await bodies.work_on(data, partial(self._prepare, url, key_index, next(self._numbers)))
        finally:
            self._preparing -= 1
        line, orders, requests, streams, _, translation = prepared
        self._require_room(sum(len(request.sequences) for request in requests), self._preparing)
        call = held.enter_context(self.client.call(orders, requests, streams))
        held.enter_context(self._counted(requests))
        head, tokenizer, translated = line.head(self.model, uuid.uuid4().hex), self.maker.tokenizer, None
        if translation and tokenizer:
            stream = ChoiceStream(0, requests[0].sequences[0], line, "", tokenizer)
            translated = TranslatedAnswer(translation, requests[0], stream, tokenizer)
        if streams:
            changes = self._changes(call, requests, arrival)
            events = translated.events(changes) if translated else self._events(prepared, changes, head)
            return StreamingResponse(events, media_type="text/event-stream")
        await call.finish()
        _raise_failure(requests)
        self.metrics.latency.observe(time.monotonic() - arrival)
        whole = translated.whole if translated else lambda: head | line.outcome(requests, tokenizer)
        return await asyncio.to_thread(lambda: long_json_response(whole()))

    def translation(self, url: str, body: dict[str, Any]) -> Translation:
        tokenizer = self.maker.tokenizer
        return TRANSLATIONS[url](
            body, self.model, tokenizer.template(self.style.chat_template_kwargs) if tokenizer else ""
        )

    def read(self, url: str, body: dict[str, Any], number: int = 0) -> BatchLine:
        """`number` takes the place of a job line's id, with which the server's own seed is mixed."""
        line = BatchLine(number, number, style=self.style)
        line.read({"url": url, "body": body})
        if line.style.chat_template_kwargs.get("chat_template") != self.style.chat_template_kwargs.get("chat_template"):
            raise InputError("The server runs no template that a request brings. Start it with chat_template=.")
        if body.get("priority"):
            raise InputError("priority is not supported: requests share one queue. Remove it.")
        if line.cache_salt and self.learns:
            raise InputError("cache_salt cannot be honoured: under speculation.learn, all requests train one head.")
        return line

    def _require_room(self, samples: int, preparing: int = 0) -> None:
        """The largest request counts as one sample, so no request can fill the queue by itself."""
        sizes = [*self.client.samples, samples]
        if sum(sizes) - max(sizes) + 1 + preparing > self.most_samples:
            raise HTTPException(429, f"The queue is full, at {self.most_samples} samples (serve.max_queue). Try later.")

    def _prepare(self, url: str, key_index: int, number: int, body: dict[str, Any]) -> Prepared:
        if translation := self.translation(url, body) if url in TRANSLATIONS else None:
            url, body = CHAT, translation.chat_body()
        streams, options = flag(body, "stream"), body.get("stream_options") or {}
        body.pop("stream", None)
        if not isinstance(options, dict) or any(each for name, each in options.items() if name != "include_usage"):
            raise InputError('stream_options can only be {"include_usage": true}. Remove the rest.')
        line = self.read(url, body, number)
        if key_index:  # A request's own salt is a hash, and so cannot spell another key's.
            line.cache_salt = f"{key_index}:{line.cache_salt}"
        settings = line.resolve(self.maker, self.sampling)
        if streams and settings["prompt_logprobs"] is not None:
            raise InputError(
                "A stream cannot score the prompt. Turn off stream, or prompt_logprobs and echo's logprobs."
            )
        self._require_room(len(line.prompts) * settings["n"])
        orders = line.orders(self.maker, settings)
        requests = list(map(self.maker.build, orders))
        return Prepared(line, orders, requests, streams, bool(options.get("include_usage")), translation)

    @contextmanager
    def _counted(self, requests: list[Request]) -> Iterator[None]:
        try:
            yield
        finally:
            has_failed = self.client.failure or any(request.error for request in requests)
            was_left = any(request.unfinished for request in requests)
            self.metrics.requests.labels("failed" if has_failed else "aborted" if was_left else "finished").inc()

    async def _changes(self, call: Call, requests: list[Request], arrival: float) -> AsyncIterator[None]:
        is_first = True
        async for _ in call.changes():
            _raise_failure(requests)
            if is_first:
                self.metrics.first_token.observe(time.monotonic() - arrival)
                is_first = False
            yield
        self.metrics.latency.observe(time.monotonic() - arrival)

    async def _events(
        self, prepared: Prepared, changes: AsyncIterator[None], head: dict[str, Any]
    ) -> AsyncIterator[str]:
        line, requests, tokenizer = prepared.line, prepared.requests, self.maker.tokenizer
        is_chat, indices = line.url == CHAT, count()
        head = head | ({"object": "chat.completion.chunk"} if is_chat else {})
        streams = [
            ChoiceStream(next(indices), sequence, line, echoed, tokenizer)
            for request, echoed in zip(requests, line.echoes(requests, tokenizer), strict=True)
            for sequence in request.sequences
        ]
        first = line.prompt_ids(requests)
        try:
            async for _ in changes:
                if choices := [choice for stream in streams if (choice := stream.take())]:
                    yield "".join(_event(head | first | {"choices": [choice]}) for choice in choices)
                    first = {}
        except (HTTPException, RankFailure) as error:
            yield _event(described(error)[0])
        else:
            if prepared.streams_usage:
                yield _event(head | {"choices": [], "usage": usage_of([request.bare_result() for request in requests])})
        yield "data: [DONE]\n\n"


def _raise_failure(requests: list[Request]) -> None:
    for request in requests:
        if request.error:
            raise HTTPException(400 if request.is_refused else 500, request.error)


def _event(value: dict[str, Any]) -> str:
    return f"data: {''.join(json_text.pieces(value))}\n\n"
