"""Answers /tokenize and /detokenize, in vLLM's form, and Anthropic's count_tokens."""

from typing import Any

from starlette.responses import Response

from spd.engine.protocols.anthropic import MESSAGES
from spd.engine.protocols.openai import CHAT
from spd.engine.requests.prompts import RequestMaker, Style
from spd.engine.requests.text import Tokenizer
from spd.engine.serving.completions import Completions
from spd.engine.serving.errors import json_response
from spd.stages.errors import InputError


def tokenize(completions: Completions, body: dict[str, Any]) -> Response:
    """Returns the tokens that a completion route would take from the same body."""
    maker, tokenizer = completions.maker, _tokenizer(completions.maker)
    spells = body.pop("return_token_strs", None)
    if "messages" in body:
        tokens = _of_chat(completions, body)
    else:
        _require_only(body, "prompt", str, "add_special_tokens")
        tokens = maker.encode(body["prompt"], Style(chat=False), may_exceed=True) if body["prompt"] else []
        if body.get("add_special_tokens") is False:
            tokens = tokenizer.encode(body["prompt"], templated=True)
    spelt = tokenizer.hf.convert_ids_to_tokens(tokens) if spells else None
    return json_response({"count": len(tokens), "max_model_len": maker.context, "tokens": tokens, "token_strs": spelt})


def count(completions: Completions, body: dict[str, Any]) -> Response:
    chat = completions.translation(MESSAGES, body).chat_body()
    return json_response({"input_tokens": len(_of_chat(completions, chat))})


def _of_chat(completions: Completions, body: dict[str, Any]) -> list[int]:
    maker, line = completions.maker, completions.read(CHAT, body)
    prompt, style, _ = maker.with_tools(line.prompt, line.style, line.resolve(maker, completions.sampling))
    return maker.encode(prompt, style, may_exceed=True)


def detokenize(maker: RequestMaker, body: dict[str, Any]) -> Response:
    _require_only(body, "tokens", list)
    if len(tokens := body["tokens"]) > (most := max(maker.context, maker.most_excess)):
        raise InputError(f"The body has {len(tokens):,} tokens, which is past the limit of {most:,}. Split them.")
    return json_response({"prompt": _tokenizer(maker).decode(maker.check_ids("tokens", tokens), skip_special=False)})


def _tokenizer(maker: RequestMaker) -> Tokenizer:
    if maker.tokenizer is None:
        raise InputError("This model has no tokenizer. Start the server with tokenizer=.")
    return maker.tokenizer


def _require_only(body: dict[str, Any], needed: str, kind: type, *optional: str) -> None:
    if not isinstance(body.get(needed), kind):
        raise InputError(f"The body needs {needed}, as a {'string' if kind is str else 'list'}.")
    if others := [name for name, value in body.items() if value and name not in ("model", needed, *optional)]:
        raise InputError(f"{others[0]} is not supported beside {needed}. Remove it.")
