"""The driver's side: steps the engine, takes commands between two ticks, and sends back the new tokens."""

import time
from base64 import b64encode
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypedDict

import torch

from spd.engine.requests.prompts import Order
from spd.engine.requests.request import Request
from spd.engine.runtime.pipeline import Pipeline
from spd.stages.errors import InputError

STREAM_SECONDS = 0.02  # Streams get their tokens at most this often, so that short ticks do not each pay for a message.
WHOLE_SECONDS = 1  # Other requests get theirs this often, so that a large one does not end in one long message.
QUICK_SAMPLES = 64  # A call with no more, and no grammar, is built at once.
BUILDERS = 4
IDLE_SECONDS = 0.1  # how often an idle pipeline is checked for a failed rank


class Update(TypedDict):
    key: int
    # For each sequence that has news: its index, its new tokens, their packed logprobs in Base64, and its counts.
    sequences: list[tuple[int, list[int], list[str], tuple[int, ...]]]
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
        self._builders = ThreadPoolExecutor(BUILDERS)
        self._expected: set[int] = set()  # the keys of requests that are being built, and have not been aborted
        self._is_stopped = False
        self._borrowers = 0  # the pieces of slow work that are under way beside the ticks

    def receive(self, command: dict[str, Any]) -> None:
        """Takes a command on any thread but the one that runs the ticks. A slow one does not hold up the next."""
        if orders := {key: Order(*order) for key, order in command.get("add", ())}:
            self._expected.update(orders)
            samples = sum(order.settings["n"] for order in orders.values())
            if samples > QUICK_SAMPLES or any(order.shape["grammar"] for order in orders.values()):
                self._inbox.put(partial(self._lend_core, 1))
                built = self._builders.submit(self._build, orders, command["streams"])
                built.add_done_callback(lambda _: self._inbox.put(partial(self._lend_core, -1)))
            else:
                self._build(orders, command["streams"])
        if change := command.get("borrow"):
            self._inbox.put(partial(self._lend_core, change))
        for key in command.get("abort", ()):
            self._expected.discard(key)
            self._inbox.put(partial(self._abort, key, command.get("reports", False)))

    def stop(self) -> None:
        self._is_stopped = True

    def run(self) -> None:
        engine, streams_due, all_due = self._engine, 0.0, 0.0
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
                if (now := time.monotonic()) >= all_due:
                    streams_due, all_due = now + STREAM_SECONDS, now + WHOLE_SECONDS
                    self._report([*self._followed])
                elif now >= streams_due:
                    streams_due = now + STREAM_SECONDS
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

    def _lend_core(self, change: int) -> None:
        """A CPU stage's threads wait for each other, so one that had to share its core would stall them all."""
        self._borrowers += change
        if (device := self._pipeline.device).torch.type == "cpu":
            torch.set_num_threads(max(1, device.threads - bool(self._borrowers)))

    def _build(self, orders: dict[int, Order], streams: bool) -> None:
        try:
            requests = {
                key: self._pipeline.maker.build(order) for key, order in orders.items() if key in self._expected
            }
            self._inbox.put(partial(self._add, requests, streams))
        except InputError as error:  # The client has built the same, but a limit on time may be passed only here.
            self._inbox.put(partial(self._refuse, [*orders], str(error)))
        except Exception as error:
            self._inbox.put(partial(_raise, error))

    def _add(self, requests: dict[int, Request], streams: bool) -> None:
        requests = {key: request for key, request in requests.items() if key in self._expected}
        self._expected.difference_update(requests)
        self._requests |= requests
        self._followed |= {each: Followed(key, streams, [0] * len(each.sequences)) for key, each in requests.items()}
        self._engine.add_call([*requests.values()])

    def _refuse(self, keys: list[int], reason: str) -> None:
        self._expected.difference_update(keys)
        self._post([Update(key=key, sequences=[], ending={"error": reason, "is_refused": True}) for key in keys])

    def _abort(self, key: int, reports: bool) -> None:
        """With `reports`, the caller still listens, and gets the tokens so far."""
        update = Update(key=key, sequences=[], ending={"error": None, "is_refused": False})
        if request := self._requests.get(key):
            self._engine.abort(request)
            request.unfinished = 0
            update = self._update(request)
        if reports:
            self._post([update | {"ending": (update["ending"] or {}) | {"is_aborted": True}}])

    def _forget(self, request: Request) -> None:
        del self._requests[self._followed.pop(request).key]
        request.sequences.clear()  # They refer to each other, which only a full garbage collection would free.

    def _report(self, requests: list[Request]) -> None:
        self._post([update for update in map(self._update, requests) if update["sequences"] or update["ending"]])

    def _post(self, updates: list[Update]) -> None:
        self._send({"updates": updates, "counts": vars(self._pipeline.totals) | self._engine.load})

    def _update(self, request: Request) -> Update:
        followed, start = self._followed[request], len(request.prompt)
        update = Update(key=followed.key, sequences=[], ending=None)
        for index, (sequence, sent) in enumerate(zip(request.sequences, followed.sent, strict=True)):
            if sequence.generated > sent:
                logprobs = _as_text((sequence.logprobs or [])[sent:])
                update["sequences"].append(
                    (index, sequence.tokens[start + sent :], logprobs, sequence.progress().counts)
                )
                followed.sent[index] = sequence.generated
        if not request.unfinished:
            ending = {name: getattr(request, name) for name in ("error", "is_refused", "cached_tokens", "lossless")}
            update["ending"] = ending | {"prompt_logprobs": _as_text(request.prompt_logprobs or ())}
            self._forget(request)
        return update


def _as_text(rows: Iterable[bytes]) -> list[str]:
    return [b64encode(row).decode() for row in rows]


def _raise(error: Exception) -> None:
    raise error
