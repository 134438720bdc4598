"""The server's HTTP process, which the driver starts. It reads bodies, tokenises, and writes answers."""

import asyncio
import gc
import json
import logging
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import uvicorn

from spd.configs.schema import ServeConfig
from spd.engine.planning.plan import Plan
from spd.engine.requests.prompts import Style, request_maker
from spd.engine.serving.app import make_app
from spd.engine.serving.client import Client
from spd.engine.serving.completions import Completions
from spd.engine.serving.metrics import Metrics
from spd.stages import logs
from spd.stages.errors import InputError, one_line

log = logging.getLogger("spd")

POLL_SECONDS = 0.05
LINGER_SECONDS = 1  # how long /health and the open requests get to say that they have failed
BACKLOG = 2048
MOST_EXCESS = 1 << 20  # as `RequestMaker.most_excess`; tokenising a byte takes 200 more
SWITCH_SECONDS = 0.0005  # An answer passes between threads many times, and each time waits so long for a busy one.


class OneLine(logging.Formatter):
    """Messages quote requests, whose text must not pass for a line of the log."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        record.message = one_line(record.message)
        return super().formatMessage(record)


def main() -> None:
    """The arguments are the descriptors of the bound socket, and of the link to the driver."""
    logging.basicConfig(handlers=[logs.to_stderr(OneLine)])
    log.setLevel(logging.INFO)
    sys.setswitchinterval(SWITCH_SECONDS)
    listener, link = socket.socket(fileno=int(sys.argv[1])), Connection(int(sys.argv[2]))
    try:
        setup = json.loads(link.recv_bytes())
        plan = Plan.from_json(setup["plan"])
        maker = request_maker(plan.source, plan.spec, setup["tokenizer"], setup["chat_template"])
        loaded = json.loads(link.recv_bytes())
    except (EOFError, OSError):  # The driver has failed to load, and says why.
        return
    config, maker.context, maker.most_excess = ServeConfig(**setup["serve"]), loaded["context"], MOST_EXCESS
    with suppress(InputError):  # Indexing the vocabulary takes a second, for which all requests would wait later.
        maker.shaper.check({"structured_outputs": {"regex": "."}})
    gc.freeze()  # A full collection would otherwise go through all of torch and transformers.
    client = Client(lambda command: link.send_bytes(json.dumps(command).encode()))
    threading.Thread(target=_listen, args=(link, client), daemon=True).start()
    most_samples, style = loaded["max_batch"] + config.max_queue, Style(**setup["style"])
    completions = Completions(
        client, Metrics(client), maker, setup["name"], setup["sampling"], style, most_samples, setup["learns"]
    )
    settings = uvicorn.Config(
        make_app(completions, config), lifespan="off", ws="none", log_config=None, access_log=False, backlog=BACKLOG
    )
    listener.listen(BACKLOG)
    host, port, *_ = listener.getsockname()
    log.info("Serving %s at http://%s:%d/v1", setup["name"], f"[{host}]" if ":" in host else host, port)
    asyncio.run(_serve(uvicorn.Server(settings), listener, client, config.drain_seconds))


def _listen(link: Connection, client: Client) -> None:
    message: dict[str, Any] = {}
    with suppress(EOFError, OSError):
        while "failure" not in (message := json.loads(link.recv_bytes())):
            client.receive(message)
    client.fail(f"The pipeline has failed: {message.get('failure', 'its last rank is gone')}. Start the server again.")


async def _serve(server: uvicorn.Server, listener: socket.socket, client: Client, drain_seconds: float) -> None:
    """On SIGTERM, uvicorn stops accepting, and waits for the open requests. This puts an end to that wait."""
    serving, drained = asyncio.create_task(server.serve([listener])), 0.0
    while not serving.done() and not client.failure:
        await asyncio.wait([serving], timeout=POLL_SECONDS)
        drained += POLL_SECONDS * server.should_exit
        if drained > drain_seconds:
            client.fail("The server was stopped before this answer was complete. Send the request again.")
    await asyncio.wait([serving], timeout=LINGER_SECONDS)
    server.should_exit = server.force_exit = True  # A client that does not read would keep it waiting.
    await serving
