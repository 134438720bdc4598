"""The driver's side: steps the engine, takes commands between two ticks, and sends back the new tokens."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypedDict

from spd.engine.requests.prompts import Order
from spd.engine.requests.request import Request
from spd.engine.runtime.pipeline import Pipeline

STREAM_SECONDS = 0.02  # Streams get their tokens at most this often, so that short ticks do not each pay for a message.
IDLE_SECONDS = 0.1  # how often an idle pipeline is checked for a failed rank


class Update(TypedDict):
    key: int
    # For each sequence that has news: its index, its new tokens, their logprobs, and its counts.
    sequences: list[tuple[int, list[int], list[dict[str, Any]], tuple[int, ...]]]
    ending: dict[str, Any] | None  # the fields of a finished request that its tokens do not tell


@dataclass
class Followed:
    key: int
    streams: bool
    sent: list[int]  # how many of each sequence's tokens


class Relay:
    def __init__(self, pipeline: Pipeline, send: Callable[[dict[str, Any]], None]) -> None:
        self._pipeline, self._engine, self._send = pipeline, pipeline.engine, send
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._followed: dict[Request, Followed] = {}
        self._requests: dict[int, Request] = {}
        self._is_stopped = False

    def receive(self, command: dict[str, Any]) -> None:
        """Builds a command's requests on the calling thread, which must not be the one that runs the ticks."""
        try:
            for key, order in command.get("add", ()):
                request = self._pipeline.maker.build(Order(*order))
                followed = Followed(key, command["streams"], [0] * len(request.sequences))
                self._inbox.put(partial(self._add, request, followed))
            for key in command.get("abort", ()):
                self._inbox.put(partial(self._abort, key))
        except Exception as error:  # The client has built the same request, so this is no fault of its input.
            self._inbox.put(partial(_raise, error))

    def stop(self) -> None:
        self._is_stopped = True

    def run(self) -> None:
        engine, due = self._engine, 0.0
        engine.enter()
        while not self._is_stopped:
            if not engine.has_unfinished:
                engine.drain()
                self._report([])
                self._await_command()
            while not self._inbox.empty():
                self._inbox.get()()
            if engine.has_unfinished:
                finished = engine.step()
                if (now := time.monotonic()) >= due:
                    due = now + STREAM_SECONDS
                    streams = [
                        each for each, followed in self._followed.items() if followed.streams and each.unfinished
                    ]
                    self._report(finished + streams)
                elif finished:
                    self._report(finished)
        engine.drain()

    def _await_command(self) -> None:
        while not self._is_stopped:
            self._pipeline.check()
            with suppress(Empty):
                return self._inbox.get(timeout=IDLE_SECONDS)()
        return None

    def _add(self, request: Request, followed: Followed) -> None:
        self._followed[request], self._requests[followed.key] = followed, request
        self._engine.add(request)

    def _abort(self, key: int) -> None:
        if request := self._requests.get(key):
            self._engine.abort(request)
            self._forget(request)

    def _forget(self, request: Request) -> None:
        del self._requests[self._followed.pop(request).key]
        request.sequences.clear()  # They refer to each other, which only a full garbage collection would free.

    def _report(self, requests: list[Request]) -> None:
        updates = [update for update in map(self._update, requests) if update["sequences"] or update["ending"]]
        self._send({"updates": updates, "counts": vars(self._pipeline.totals) | self._engine.load})

    def _update(self, request: Request) -> Update:
        followed, start = self._followed[request], len(request.prompt)
        update = Update(key=followed.key, sequences=[], ending=None)
        for index, (sequence, sent) in enumerate(zip(request.sequences, followed.sent, strict=True)):
            if sequence.generated > sent:
                logprobs = (sequence.logprobs or [])[sent:]
                update["sequences"].append(
                    (index, sequence.tokens[start + sent :], logprobs, sequence.progress().counts)
                )
                followed.sent[index] = sequence.generated
        if not request.unfinished:
            names = ("error", "is_overconstrained", "prompt_logprobs", "cached_tokens", "lossless")
            update["ending"] = {name: getattr(request, name) for name in names}
            self._forget(request)
        return update


def _raise(error: Exception) -> None:
    raise error
