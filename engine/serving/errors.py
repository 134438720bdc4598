"""The server's answers in JSON, and its errors in OpenAI's or Anthropic's shape."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from spd.comm.transport import RankFailure
from spd.engine.protocols import anthropic, json_text
from spd.engine.protocols.openai import error_body
from spd.stages.errors import ContextError, InputError

KINDS = {401: "authentication_error", 429: "rate_limit_error"}
CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "queue_full"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
BLOCK = 1 << 18  # characters


def json_response(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, HEADERS.get(status), "application/json")


def long_json_response(body: Any) -> Response:
    """A body of more than one block is written as fast as the client reads it, so it never exists as a whole."""
    blocks = _blocks(json_text.pieces(body))
    if len(first := next(blocks)) < BLOCK:
        return Response(first, media_type="application/json")
    return StreamingResponse(chain([first], blocks), media_type="application/json")


def _blocks(pieces: Iterator[str]) -> Iterator[str]:
    block = ""
    for piece in pieces:
        block += piece
        if len(block) >= BLOCK:
            yield block
            block = ""
    yield block


def error_response(error: Exception, path: str) -> Response:
    body, status = described(error)
    return json_response(anthropic.error_body(body, status) if path.startswith(anthropic.MESSAGES) else body, status)


def described(error: Exception) -> tuple[dict[str, Any], int]:
    """Returns an error's body and status."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, InputError | RankFailure):
        status, message = 400 if isinstance(error, InputError) else 503, str(error)
    else:
        status, message = 500, f"The server failed with {type(error).__name__}. Its log has the details."
    kind = KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "context_length_exceeded" if isinstance(error, ContextError) else CODES.get(status)
    return error_body(message, kind, code), status
