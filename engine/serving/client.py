"""The callers' side: posts orders to a Relay, and replays the tokens that come back into copies of the requests."""

import asyncio
from base64 import b64decode
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from spd.comm.transport import RankFailure
from spd.engine.requests.prompts import Order
from spd.engine.requests.request import Request
from spd.engine.serving.relay import Update

MOST_UPDATES = 16  # replayed at a time, so that a caller who catches up does not hold up the event loop


class Call:
    """One caller's requests. Updates wait here until it reads them, so a slow caller holds nobody up."""

    def __init__(self, requests: dict[int, Request]) -> None:
        self.requests = requests
        self.loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._updates: deque[Update | RankFailure] = deque()

    def take(self, update: Update | RankFailure) -> None:
        self._updates.append(update)
        self._changed.set()

    async def changes(self) -> AsyncIterator[None]:
        """Yields whenever the requests have gained tokens, until all have finished."""
        unfinished = len(self.requests)
        while unfinished:
            await (asyncio.sleep(0) if self._updates else self._changed.wait())
            self._changed.clear()
            for _ in range(min(len(self._updates), max(MOST_UPDATES, len(self.requests)))):
                if isinstance(update := self._updates.popleft(), RankFailure):
                    raise update
                _replay(self.requests[update["key"]], update)
                unfinished -= bool(update["ending"])
            yield

    async def finish(self) -> None:
        async for _ in self.changes():
            pass


def _replay(request: Request, update: Update) -> None:
    for index, tokens, logprobs, counts in update["sequences"]:
        sequence = request.sequences[index]
        sequence.sampler.constraint = sequence.sampler.penalties = None  # The copy chooses no tokens.
        sequence.restore(tokens, list(map(b64decode, logprobs)), tuple(counts))
    if ending := update["ending"]:
        request.error, request.is_refused, request.unfinished = ending["error"], ending["is_refused"], 0
        if "lossless" in ending:  # It has run.
            request.prompt_logprobs = list(map(b64decode, ending["prompt_logprobs"])) or None
            request.sequences[0].cached, request.lossless = ending["cached_tokens"], ending["lossless"]
        for sequence in request.sequences:  # One that asks for no tokens, or has failed, has not ended by a token.
            otherwise = "abort" if ending.get("is_aborted") else "length"
            sequence.finish_reason = "error" if request.error else sequence.finish_reason or otherwise
            if sequence.stream:
                sequence.stream.close()


class Client:
    def __init__(self, post: Callable[[dict[str, Any]], None]) -> None:
        """`post` takes a command to the Relay. It may block."""
        self._post, self._poster = post, ThreadPoolExecutor(1)  # One thread keeps the commands in order.
        self._keys = count()
        self._open: dict[int, Call] = {}  # the requests that the engine has yet to finish
        self.counts: dict[str, float] = {}  # the engine's latest totals and load
        self.failure: str | None = None

    @property
    def samples(self) -> list[int]:
        """How many samples each call has in the engine, or on their way there."""
        counts: Counter[Call] = Counter()
        for key, call in self._open.copy().items():
            counts[call] += call.requests[key].settings["n"]
        return list(counts.values())

    @contextmanager
    def call(self, orders: Sequence[Order], requests: Sequence[Request], streams: bool) -> Iterator[Call]:
        """Starts the orders, from which `requests` were built. Leaving the block aborts the unfinished ones."""
        call = Call({next(self._keys): request for request in requests})
        self._open |= dict.fromkeys(call.requests, call)
        try:
            if self.failure:
                raise RankFailure(self.failure)
            self._poster.submit(self._post, {"add": list(zip(call.requests, orders, strict=True)), "streams": streams})
            yield call
        finally:
            if (left := [key for key in call.requests if self._open.pop(key, None)]) and not self.failure:
                self._poster.submit(self._post, {"abort": left})

    def abort(self, call: Call) -> None:
        """Ends the call's requests where they are."""
        self._poster.submit(self._post, {"abort": [*call.requests], "reports": True})

    @contextmanager
    def borrowing_core(self) -> Iterator[None]:
        """Tells the Relay that this process has a core's worth of work meanwhile."""
        self._poster.submit(self._post, {"borrow": 1})
        try:
            yield
        finally:
            self._poster.submit(self._post, {"borrow": -1})

    def receive(self, message: dict[str, Any]) -> None:
        """Takes a message from the Relay, on any thread."""
        self.counts = message["counts"]
        deliveries = []
        for update in message["updates"]:
            if call := (self._open.pop if update["ending"] else self._open.get)(update["key"], None):
                deliveries.append((call, update))
        _deliver(deliveries)

    def fail(self, reason: str) -> None:
        """Fails every open call, and all later ones."""
        self.failure = self.failure or reason
        _deliver([(call, RankFailure(self.failure)) for call in set(self._open.copy().values())])


def _deliver(deliveries: Sequence[tuple[Call, Update | RankFailure]]) -> None:
    """Wakes each event loop once, and not once for each call, since the threads would trade the GIL every time."""

    def hand_over(loop: asyncio.AbstractEventLoop) -> None:
        for call, update in deliveries:
            if call.loop is loop:
                call.take(update)

    for loop in {call.loop for call, _ in deliveries}:
        with suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(hand_over, loop)
