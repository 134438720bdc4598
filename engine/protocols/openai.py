"""Reads requests and writes results in OpenAI's format, for batch files and for the server."""

import time
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from spd.engine.protocols.lines import OTHER_NAMES, TEMPLATE_KEYS, Line, read_prompt, settings_in
from spd.engine.protocols.openai_logprobs import Speller
from spd.engine.requests import params
from spd.engine.requests.foreign_fields import UNAPPLIED, is_unapplied
from spd.engine.requests.logprobs import as_entry
from spd.engine.requests.prompts import Prompt, RequestMaker
from spd.engine.requests.request import Choice, Request, Result
from spd.engine.requests.text import Tokenizer
from spd.speculation.sampling.sampler import digest
from spd.stages.errors import InputError, near_miss

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOKENS_KEY = "spd_token_ids"  # Beside an answer that was cut, each choice's tokens, from which a rerun can go on.
ENVELOPE_KEYS = ("custom_id", "method", "url", "body")
BODY_KEYS = (
    "messages", "prompt", "max_completion_tokens", "top_logprobs", "chat_template_kwargs", "echo", *params.NAMES,
    *TEMPLATE_KEYS, "return_token_ids",
)  # fmt: skip
# These are accepted and ignored, because they do not affect the answer.
LABELS = (
    "model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "prompt_cache_options", "prediction", "stream_options",
    "priority", "request_id", "cache_salt",
)  # fmt: skip


def is_batch_line(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and ("body" in value or "url" in value)
        and not value.keys() & {"prompt", "messages", "turns", "prompt_token_ids"}
    )


@dataclass
class BatchLine(Line):
    url: str = CHAT
    echo: bool = False
    lists_prompt: bool = False  # whether prompt_logprobs is asked for by name, and not only through `echo`
    returns_ids: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return {"echo": True} if self.echo else {}

    def resolve(self, maker: RequestMaker, shared: dict[str, Any]) -> dict[str, Any]:
        settings = maker.settings(self.id, shared, self.settings, self.echo)
        self.lists_prompt = settings["prompt_logprobs"] is not None
        if self.echo and settings["logprobs"] is not None:
            if settings["prompt_logprobs"] not in (None, settings["logprobs"]):
                raise InputError("With echo, logprobs covers the prompt too. Remove prompt_logprobs, or make it equal.")
            settings["prompt_logprobs"] = settings["logprobs"]
        return settings

    def read(self, value: dict[str, Any], data: dict[str, Any] | None = None) -> None:
        self.read_id(value, "custom_id")
        extra = {key: each for key, each in value.items() if key not in ENVELOPE_KEYS}
        self.keep_metadata(extra | (data or {}), ("id", "response", "error", "line", "fingerprint", TOKENS_KEY))
        if misplaced := [key for key in extra if key in BODY_KEYS or is_unapplied(key, extra[key])]:
            raise InputError(f"{misplaced[0]} has no effect beside the body. Move it into the body.")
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
            is_known = name in BODY_KEYS or name in LABELS or name in UNAPPLIED
            asks = each or (name in OTHER_NAMES and each is not None)  # such as do_sample: false
            for_chat = name in (*TEMPLATE_KEYS, "chat_template_kwargs") and each and self.url != CHAT
            is_foreign = is_unapplied(name, each) and (name, self.url) != ("echo", COMPLETIONS)
            if name == other or for_chat or is_foreign or (asks and not is_known):
                meant = None if is_known else near_miss(name, BODY_KEYS)
                advice = f"Did you mean {meant!r}?" if meant else "Remove it."
                raise InputError(f"body.{name} is not supported for {self.url}. {advice}")
        self.prompt, *self.more_prompts = (
            [read_prompt(key, body.get(key))] if self.url == CHAT else _prompts(body.get(key))
        )

        settings = settings_in(body)
        if body.get("max_completion_tokens") is not None:
            settings["max_tokens"] = body["max_completion_tokens"]
        if isinstance(settings.get("logprobs"), bool):
            settings["logprobs"] = (body.get("top_logprobs") or 0) if settings["logprobs"] else None
        if body.get("top_logprobs") and body.get("logprobs") is not True:
            raise InputError('top_logprobs needs "logprobs": true.')
        self.settings = params.checked(settings)
        self.returns_ids = flag(body, "return_token_ids")
        if self.url == COMPLETIONS:
            self.echo = flag(body, "echo")
            self.style = replace(self.style, chat=False, system_prompt=None, chat_template_kwargs={})
        else:
            self.read_style(body, ["chat_template_kwargs"])
        if not isinstance(salt := body.get("cache_salt"), str | None):
            raise InputError(f"cache_salt must be a string, not {salt!r:.80}.")
        self.cache_salt = sha256(salt.encode(errors="surrogatepass")).hexdigest() if salt else ""
        if len(self.prompts) * self.settings.get("n", 1) > params.MOST_SAMPLES:
            raise InputError(f"The request asks for more than the limit of {params.MOST_SAMPLES:,} samples. Split it.")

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

    def answer(self, turns: list[list[Request]], model: str, tokenizer: Tokenizer | None) -> dict[str, Any]:
        answer = self._envelope(200, self.head(model, self._name) | self.outcome(turns[0], tokenizer), None)
        samples = [sequence for request in turns[0] for sequence in request.sequences]
        if any(each.finish_reason == "length" for each in samples):
            answer[TOKENS_KEY] = [each.tokens[len(each.request.prompt) :] for each in samples]
        return answer

    def head(self, model: str, name: str) -> dict[str, Any]:
        """Returns the fields of an answer's body that are known from the start."""
        prefix, kind = ("chatcmpl", "chat.completion") if self.url == CHAT else ("cmpl", "text_completion")
        return {"id": f"{prefix}-{name}", "object": kind, "created": int(time.time()), "model": model}

    def echoes(self, requests: list[Request], tokenizer: Tokenizer | None) -> list[str]:
        """Returns what comes before the text of each request's choices."""
        pairs = zip(self.prompts, requests, strict=True)
        return [_prompt_text(prompt, request, tokenizer) if self.echo else "" for prompt, request in pairs]

    def outcome(self, requests: list[Request], tokenizer: Tokenizer | None) -> dict[str, Any]:
        chat, results = self.url == CHAT, [request.bare_result() for request in requests]
        choices: list[dict[str, Any]] = []
        for echoed, request, result in zip(self.echoes(requests, tokenizer), requests, results, strict=True):
            scores = request.prompt_logprobs or []
            for choice, sequence in zip(result.choices, request.sequences, strict=True):
                fields: dict[str, Any] = {"index": len(choices)}
                fields |= {"message": _message(choice)} if chat else {"text": echoed + choice.text}
                speller = Speller(tokenizer)
                if sequence.logprobs is None:
                    fields["logprobs"] = None
                elif self.echo and scores:
                    fields["logprobs"] = speller.echoed(request.prompt[0], scores, echoed, sequence.logprobs)
                else:
                    fields["logprobs"] = (speller.chat if chat else speller.completion)(sequence.logprobs)
                fields["finish_reason"] = finish_reason(choice.finish_reason, bool(choice.tool_calls))
                fields["stop_reason"] = choice.stop_reason
                if self.returns_ids:
                    fields |= {"token_ids": choice.token_ids} | ({} if chat else {"prompt_token_ids": request.prompt})
                choices.append(fields | ({"prompt_logprobs": map(as_entry, scores)} if self.lists_prompt else {}))
        return {"choices": choices, "usage": usage_of(results)} | self.prompt_ids(requests)

    def prompt_ids(self, requests: list[Request]) -> dict[str, Any]:
        """As in vLLM, a chat has them at the top, and a completion in each choice."""
        return {"prompt_token_ids": requests[0].prompt} if self.returns_ids and self.url == CHAT else {}

    def refusal(self) -> dict[str, Any]:
        """Returns the error line. Clients check either the status code or the top-level error, so both are set."""
        message = f"{self.place}: {self.error}"
        error = {"code": "invalid_request", "message": message}
        return self._envelope(400, error_body(message), error) | {"line": self.line}


def flag(body: dict[str, Any], name: str) -> bool:
    if not isinstance(body.get(name), bool | None):
        raise InputError(f"{name} must be true or false, not {body[name]!r:.80}.")
    return bool(body.get(name))


def error_body(message: str, kind: str = "invalid_request_error", code: str | None = None) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def finish_reason(own: str, has_calls: bool) -> str:
    return "tool_calls" if has_calls and own == "stop" else own


def usage_of(results: list[Result]) -> dict[str, Any]:
    usage = Result.joined(results).usage
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
        "prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]},
    }


def _message(choice: Choice) -> dict[str, Any]:
    content = choice.text if choice.content is None else choice.content or None
    parts = {"reasoning": choice.reasoning, "tool_calls": choice.tool_calls}
    return {"role": "assistant", "content": content, "refusal": None} | {k: v for k, v in parts.items() if v}


def _prompts(value: Any) -> list[Prompt]:
    """Reads a completion's `prompt`: text, token ids, or a list of either."""
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    return [
        read_prompt("prompt_token_ids" if isinstance(x, list) else "prompt", x) for x in (value if several else [value])
    ]


def _prompt_text(prompt: Prompt, request: Request, tokenizer: Tokenizer | None) -> str:
    if isinstance(prompt, str) and not request.settings["truncate_prompt_tokens"]:
        return prompt
    return tokenizer.decode(request.prompt, skip_special=False) if tokenizer else ""
