"""The server's answers in JSON, and its errors in OpenAI's shape."""

import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from spd.comm.transport import RankFailure
from spd.engine.jobs.openai import error_body
from spd.stages.errors import InputError

KINDS = {401: "authentication_error", 429: "rate_limit_error"}
CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "queue_full"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, HEADERS.get(status), "application/json")


def described(error: Exception) -> tuple[dict[str, Any], int]:
    """Returns an error's body and status."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, InputError | RankFailure):
        status, message = 400 if isinstance(error, InputError) else 503, str(error)
    else:
        status, message = 500, f"The server failed with {type(error).__name__}. Its log has the details."
    kind = KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    return error_body(message, kind, CODES.get(status)), status
