"""The entry point of a worker process that the driver has spawned."""

import logging
import os
import signal
import sys
import traceback

from spd.comm.store import Placement, Store
from spd.comm.transport import RankFailure
from spd.configs.schema import Config
from spd.engine.runtime.group import RankGroup
from spd.engine.runtime.pipeline import Pipeline
from spd.engine.runtime.processes import ProcessLauncher
from spd.stages import logs
from spd.stages.errors import InputError


def serve(port: int, size: int, timeout: float, rank: int) -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C also reaches the driver, which then ends this process
    logging.basicConfig(handlers=[logs.to_stderr()])
    try:
        group = RankGroup(Store.join(port), Placement(rank, size, rank, size), timeout, disposable=True)
        with Pipeline(Config(), launcher=ProcessLauncher(group)).load() as pipeline:
            for _ in pipeline.serve():
                pass
    except (RankFailure, InputError) as error:
        if error.__cause__ and isinstance(error, RankFailure):
            traceback.print_exception(error.__cause__)
        if not getattr(error, "quiet", False):
            logging.error("%s", error)
        return 1
    return 0


def main() -> None:
    port, size, timeout, rank = sys.argv[1:]
    code = serve(int(port), int(size), float(timeout), int(rank))
    sys.stderr.flush()
    os._exit(code)  # tearing down a broken process group can hang
