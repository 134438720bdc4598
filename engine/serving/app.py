"""The server's routes."""

import time
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

import spd
from spd.comm.transport import RankFailure
from spd.configs.schema import ServeConfig
from spd.engine.protocols.anthropic import MESSAGES
from spd.engine.protocols.openai import CHAT, COMPLETIONS
from spd.engine.protocols.responses import RESPONSES
from spd.engine.serving import tokens
from spd.engine.serving.bodies import Bodies
from spd.engine.serving.completions import Completions
from spd.engine.serving.errors import error_response, json_response
from spd.engine.serving.gate import Gate
from spd.stages.errors import InputError


def make_app(completions: Completions, config: ServeConfig) -> Gate:
    app, model = FastAPI(openapi_url=None), completions.model
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "spd"}
    card["max_model_len"] = completions.maker.context
    bodies = Bodies(model, config.max_body_bytes, completions.client.borrowing_core)

    @app.post(CHAT)
    @app.post(COMPLETIONS)
    @app.post(RESPONSES)
    @app.post(MESSAGES)
    async def complete(request: Request) -> Response:
        url, state = request.scope["route"].path, request.state
        return await completions.answer(url, bodies, state.body, state.key_index, state.held)

    @app.post(f"{MESSAGES}/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return await bodies.work_on(request.state.body, partial(tokens.count, completions))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await bodies.work_on(request.state.body, partial(tokens.tokenize, completions))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await bodies.work_on(request.state.body, partial(tokens.detokenize, completions.maker))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        bodies.require_model(name)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        if completions.client.failure:
            raise RankFailure(completions.client.failure)
        return json_response({"status": "ok"})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": spd.__version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(completions.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope["path"])

    for kind in (HTTPException, InputError, RankFailure, Exception):
        app.add_exception_handler(kind, refuse)
    return Gate(app, config)
