"""Answers in another protocol. A whole answer is what its stream adds up to."""

import json
from collections.abc import AsyncIterator, Iterator

from starlette.exceptions import HTTPException

from spd.comm.transport import RankFailure
from spd.engine.protocols.anthropic import MESSAGES, Messages
from spd.engine.protocols.responses import RESPONSES, Responses
from spd.engine.protocols.translation import Ending, Json, Translation
from spd.engine.requests.request import Request
from spd.engine.requests.text import Tokenizer
from spd.engine.serving.chunks import ChoiceStream
from spd.engine.serving.errors import described

TRANSLATIONS: dict[str, type[Translation]] = {MESSAGES: Messages, RESPONSES: Responses}


class TranslatedAnswer:
    def __init__(self, translation: Translation, request: Request, stream: ChoiceStream, tokenizer: Tokenizer) -> None:
        self._translation, self._request, self._stream, self._tokenizer = translation, request, stream, tokenizer
        self._reasoning = ""
        self._last: Json = {}  # the latest chunk's choice

    def whole(self) -> Json:
        """The request must have finished."""
        for _ in (*self._news(), *self._end()):
            pass
        return self._translation.whole

    async def events(self, changes: AsyncIterator[None]) -> AsyncIterator[str]:
        yield _spelt(self._translation.begin(len(self._request.prompt)))
        try:
            async for _ in changes:
                if text := _spelt(self._news()):
                    yield text
        except (HTTPException, RankFailure) as error:
            yield _spelt(iter([self._translation.failure(*described(error))]))
        else:
            yield _spelt(self._end())

    def _news(self) -> Iterator[Json]:
        if choice := self._stream.take():
            self._last, self._reasoning = choice, self._reasoning + choice["delta"].get("reasoning", "")
            yield from self._translation.add(choice["delta"])

    def _end(self) -> Iterator[Json]:
        usage = self._request.bare_result().usage
        # The parser knows text and not tokens, so the reasoning is counted as the tokenizer would spell it.
        reasoned = min(len(self._tokenizer.encode(self._reasoning, templated=True)), usage["completion_tokens"])
        ending = Ending(self._last["finish_reason"], self._last["stop_reason"], usage | {"reasoning_tokens": reasoned})
        return self._translation.end(ending)


def _spelt(events: Iterator[Json]) -> str:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
