"""Reads requests and writes results in the format of OpenAI's Batch API."""

import codecs
import time
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from spd.engine.jobs.lines import Line, read_prompt
from spd.engine.requests import params
from spd.engine.requests.request import Choice, Result
from spd.engine.requests.text import Tokenizer
from spd.speculation.sampling import digest
from spd.stages.errors import InputError, near_miss

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODY_KEYS = ("messages", "prompt", "max_completion_tokens", "top_logprobs", "chat_template_kwargs", *params.RULES)
LABELS = ("model", "user", "metadata", "store", "service_tier")  # accepted and ignored: they do not affect the text
NO_OPS = {"response_format": {"type": "text"}, "best_of": 1, "tool_choice": "none"}


def is_batch_line(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and ("body" in value or "url" in value)
        and not value.keys() & {"prompt", "messages", "turns", "prompt_token_ids"}
    )


@dataclass
class BatchLine(Line):
    url: str = CHAT

    def read(self, value: dict[str, Any]) -> None:
        self.read_id(value, "custom_id")
        own = ("custom_id", "method", "url", "body", "id", "response", "error", "fingerprint")
        self.metadata = {key: each for key, each in value.items() if key not in own}
        body = value.get("body")
        if not isinstance(body, dict):
            raise InputError("A batch line needs a body that is an object.")
        self.url = value.get("url", CHAT if "messages" in body else COMPLETIONS)
        if self.url not in (CHAT, COMPLETIONS) or value.get("method", "POST") != "POST":
            raise InputError(
                f"{value.get('method', 'POST')} {self.url} is not supported. POST to {CHAT} or {COMPLETIONS}."
            )
        key, other = ("messages", "prompt") if self.url == CHAT else ("prompt", "messages")
        for name, each in body.items():
            if name == other or (name not in (*BODY_KEYS, *LABELS) and each and NO_OPS.get(name) != each):
                meant = None if name == other else near_miss(name, BODY_KEYS)
                advice = f"Did you mean {meant!r}?" if meant else "Remove it."
                raise InputError(f"body.{name} is not supported for {self.url}. {advice}")
        as_ids = key == "prompt" and isinstance(body.get(key), list)
        self.prompt = read_prompt("prompt_token_ids" if as_ids else key, body.get(key))

        settings = {name: body[name] for name in params.RULES if name in body}
        if body.get("max_completion_tokens") is not None:
            settings["max_tokens"] = body["max_completion_tokens"]
        if isinstance(settings.get("logprobs"), bool):
            settings["logprobs"] = (body.get("top_logprobs") or 0) if settings["logprobs"] else None
        if body.get("top_logprobs") and body.get("logprobs") is not True:
            raise InputError('top_logprobs needs "logprobs": true.')
        self.settings = params.checked(settings)
        if self.url == COMPLETIONS:
            self.style = replace(self.style, chat=False, system_prompt=None, chat_template_kwargs={})
        elif body.get("chat_template_kwargs") is not None:
            self.style = replace(self.style, chat_template_kwargs=body["chat_template_kwargs"])

    @property
    def _name(self) -> str:
        return f"{digest(self.key) % 2**64:016x}"

    def _envelope(self, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> dict[str, Any]:
        response = {"status_code": status, "request_id": f"req_{self._name}", "body": body}
        return {
            "id": f"batch_req_{self._name}",
            "custom_id": self.id,
            "response": response,
            "error": error,
        } | self.metadata

    def answer(self, result: Result, model: str, tokenizer: Tokenizer | None) -> dict[str, Any]:
        chat = self.url == CHAT
        choices = [
            {"index": index}
            | (
                {"message": {"role": "assistant", "content": choice.text, "refusal": None}}
                if chat
                else {"text": choice.text}
            )
            | {"logprobs": _logprobs(choice, chat, tokenizer), "finish_reason": choice.finish_reason}
            for index, choice in enumerate(result.choices)
        ]
        body = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{self._name}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "choices": choices,
            "usage": result.usage | {"total_tokens": sum(result.usage.values())},
        }
        return self._envelope(200, body, None)

    def refusal(self) -> dict[str, Any]:
        """Returns the error line. Clients check either the status code or the top-level error, so both are set."""
        message = f"line {self.line}: {self.error}"
        body = {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}
        return self._envelope(400, body, {"code": "invalid_request", "message": message}) | {"line": self.line}


def _logprobs(choice: Choice, chat: bool, tokenizer: Tokenizer | None) -> dict[str, Any] | None:
    if choice.logprobs is None:
        return None

    def raw(entry: dict[str, Any]) -> bytes | None:
        return tokenizer.token_bytes(entry["token_id"]) if tokenizer else None

    def text(entry: dict[str, Any]) -> str:
        if (data := raw(entry)) is None:
            return f"token_id:{entry['token_id']}"
        try:
            return data.decode()
        except UnicodeDecodeError:  # OpenAI spells part of a character so
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def spelt(entry: dict[str, Any]) -> dict[str, Any]:
        data = raw(entry)
        return {"token": text(entry), "logprob": entry["logprob"], "bytes": None if data is None else list(data)}

    def by_text(entries: list[dict[str, Any]]) -> dict[str, float]:
        logprobs: dict[str, float] = {}
        for entry in entries:  # Two tokens may have the same text.
            logprobs[f"token_id:{entry['token_id']}" if text(entry) in logprobs else text(entry)] = entry["logprob"]
        return logprobs

    if chat:
        content = [spelt(entry) | {"top_logprobs": list(map(spelt, entry["top"]))} for entry in choice.logprobs]
        return {"content": content, "refusal": None}
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    lengths = [len(decoder.decode(raw(entry) or b"")) for entry in choice.logprobs]
    return {
        "tokens": list(map(text, choice.logprobs)),
        "token_logprobs": [entry["logprob"] for entry in choice.logprobs],
        "top_logprobs": [by_text(entry["top"]) for entry in choice.logprobs],
        "text_offset": list(accumulate(lengths, initial=0))[:-1],
    }
