"""Writes the choices of OpenAI's streamed chunks. Together they hold what the whole answer would."""

from typing import Any

from spd.engine.protocols.openai import CHAT, BatchLine, finish_reason
from spd.engine.protocols.openai_logprobs import Speller
from spd.engine.requests.parser import Reply
from spd.engine.requests.request import Sequence
from spd.engine.requests.text import Tokenizer


class ChoiceStream:
    def __init__(
        self, index: int, sequence: Sequence, line: BatchLine, echoed: str, tokenizer: Tokenizer | None
    ) -> None:
        self._index, self._sequence, self._echoed = index, sequence, echoed
        self._is_chat, self._returns_ids = line.url == CHAT, line.returns_ids
        self._reader, self._speller = sequence.reply_reader(), Speller(tokenizer)
        self._tokens = self._calls = 0  # how many have been sent
        self._has_ended = False

    def take(self) -> dict[str, Any] | None:
        """Returns what the sequence has gained since the last call, if anything."""
        sequence, reason = self._sequence, self._sequence.finish_reason
        if self._has_ended or (sequence.generated == self._tokens and not reason):
            return None
        text = sequence.stream.take() if sequence.stream else ""
        choice: dict[str, Any] = {"index": self._index, "logprobs": None}
        if self._is_chat:
            choice["delta"] = self._delta(self._reader.read(text, reason) if self._reader else Reply(text))
        else:
            choice["text"] = text if self._tokens else self._echoed + text
        if sequence.logprobs is not None:
            spell = self._speller.chat if self._is_chat else self._speller.completion
            choice["logprobs"] = spell(sequence.logprobs[self._tokens :])
        if self._returns_ids:
            prompt = sequence.request.prompt
            choice["token_ids"] = sequence.tokens[len(prompt) + self._tokens :]
            choice |= {} if self._is_chat or self._tokens else {"prompt_token_ids": prompt}
        choice["finish_reason"] = reason and finish_reason(reason, self._calls > 0)
        if reason:
            choice["stop_reason"] = sequence.stop_reason
        self._tokens, self._has_ended = sequence.generated, bool(reason)
        return choice if any(each for name, each in choice.items() if name != "index") else None

    def _delta(self, reply: Reply) -> dict[str, Any]:
        calls = [{"index": index} | call for index, call in enumerate(reply.tool_calls, self._calls)]
        self._calls += len(calls)
        parts = {"content": reply.content, "reasoning": reply.reasoning, "tool_calls": calls}
        start = {} if self._tokens else {"role": "assistant", "content": ""}
        return start | {name: part for name, part in parts.items() if part}
