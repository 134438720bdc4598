"""What every HTTP request passes first: the API key, the body's limit, and a watch on whether its client has left."""

import asyncio
import secrets
from contextlib import ExitStack
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from spd.configs.schema import ServeConfig
from spd.engine.serving.errors import error_response

OPEN_PATHS = ("/health",)  # Probes have no key.


class Gate:
    """Gives the route `state.body`, `state.key_index`, and `state.held`, an ExitStack that closes with the answer."""

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            request.state.key_index = self._key_index(request)
            request.state.body = await self._read(request)
        except HTTPException as error:
            await error_response(error, scope["path"])(scope, receive, send)
            return
        except ClientDisconnect:
            return
        with ExitStack() as request.state.held:
            # After the body, the only message that can come is that the client has left.
            leaving: asyncio.Future[Any] = asyncio.ensure_future(receive())
            answering = asyncio.ensure_future(self._app(scope, asyncio.Future, send))
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                if answering.done():
                    answering.result()
            finally:
                leaving.cancel()
                answering.cancel()

    def _key_index(self, request: Request) -> int:
        """Returns which of the server's keys the request has."""
        if not self._config.api_key or request.scope["path"] in OPEN_PATHS:
            return 0
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        for each in (given if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
            matches = [secrets.compare_digest(each.encode("latin-1"), key.encode()) for key in self._config.api_key]
            if each and any(matches):
                return matches.index(True)
        raise HTTPException(401, "The API key is missing or wrong. Send it as `Authorization: Bearer <key>`.")

    async def _read(self, request: Request) -> bytearray:
        body, limit = bytearray(), self._config.max_body_bytes
        too_large = HTTPException(
            413, f"The body is past the limit of {limit:,} bytes (serve.max_body_bytes). Split it."
        )
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
        return body
