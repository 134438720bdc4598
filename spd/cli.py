"""The command line, which runs a task from Hydra overrides and turns the outcome into an exit code."""

import logging
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import spd
from spd.configs.schema import Config
from spd.overrides import CommandLine, UsageError, unescaped
from spd.speculation.registry import METHODS
from spd.stages import logs

log = logging.getLogger("spd")

FAILED, BAD_INPUT = 1, 2
SHOWING = {"--help", "-h", "--hydra-help", "--cfg", "-c", "--info", "-i"}  # Hydra prints something, and runs no task.


def register_configs() -> None:
    """Gives Hydra the typed schema, and a `speculation=NAME` group for each method."""
    store = ConfigStore.instance()
    store.store("schema", Config)
    for method in METHODS:
        store.store(method, {"method": method}, group="speculation")


def main() -> None:
    log.addHandler(logs.to_stderr())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Every rank reads the same command line, so one on each node is enough to show help or a mistake in it.
    speaks = os.getenv("LOCAL_RANK", "0") == "0"
    if not sys.argv[1:] or {"--version", *SHOWING} & {argument.partition("=")[0] for argument in sys.argv[1:]}:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the reader leaves, as `head` does, end without a word.
    if "--version" in sys.argv[1:]:
        if speaks:
            print(f"spd {spd.__version__}")
        return
    try:
        line = CommandLine.parse(sys.argv[1:] or ["--help"])
    except UsageError as error:
        if speaks:
            log.error("%s", error)
        sys.exit(BAD_INPUT if speaks else 0)
    if not speaks and SHOWING & set(line.arguments):
        return
    codes: list[int] = []

    @hydra.main("pkg://spd.configs", "config", version_base="1.3")
    def run_once(raw: DictConfig) -> None:
        codes.append(_run(raw, line))

    register_configs()
    # Hydra always writes a file for a sweep, so it gets a scratch folder
    with tempfile.TemporaryDirectory() as scratch:
        sweep_folder = [f"hydra.sweep.dir='{scratch}'"] if line.multirun else []
        sys.argv[1:] = line.arguments + sweep_folder
        run_once()
    sys.exit(max(codes, default=0))


def _run(raw: DictConfig, line: CommandLine) -> int:
    """Runs one task and returns its exit code. After an error it exits the process, since no other run can follow."""
    from spd.comm.transport import RankFailure
    from spd.engine.jobs.output import OutputError
    from spd.engine.runtime.group import Interrupted
    from spd.engine.tasks.run import run_task
    from spd.stages.errors import GenerationError, InputError

    def interrupt(number: int, _: object) -> None:
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_IGN)  # shut-down is quick, and a second signal must not interrupt it
        raise Interrupted(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    failure: BaseException
    try:
        code = run_task(_config(raw, line))
        sys.stdout.flush()
        return code
    except (InputError, OmegaConfBaseException) as error:
        code, message, failure = BAD_INPUT, str(error), error
    except Interrupted as error:
        advice = " Finished work is saved: run the same command to go on." if raw.output else ""
        code, message, failure = 128 + error.signal_number, f"Stopped by {error}.{advice}", error
    except BrokenPipeError as error:
        code, message, failure = 128 + signal.SIGPIPE, "", error
    except (RankFailure, OutputError, GenerationError) as error:
        code, message, failure = FAILED, str(error), error
        if isinstance(error, RankFailure) and error.__cause__:
            traceback.print_exception(error.__cause__)
    if message and not getattr(failure, "quiet", False):
        log.error("%s", message)
    sys.stderr.flush()
    os._exit(code)  # tearing down a broken process group can hang


def _config(raw: DictConfig, line: CommandLine) -> Config:
    config = OmegaConf.to_object(raw)
    assert isinstance(config, Config)
    for key, value in line.literals.items():
        group, _, name = key.rpartition(".")
        setattr(getattr(config, group) if group else config, name, value)
    stops = config.sampling.stop
    if stops is not None:
        config.sampling.stop = [unescaped(str(stop)) for stop in (stops if isinstance(stops, list) else [stops])]
    for key in ("input", "prompt_file", "output", "report", "trace"):
        if path := getattr(config, key):
            setattr(config, key, str(Path(path).expanduser()))
    for key in ("output", "report", "trace") if line.multirun else ():
        swept = any(argument.startswith(f"{key}=") and "," in argument for argument in line.arguments)
        if getattr(config, key) and not swept and not OmegaConf.is_interpolation(raw, key):
            path = Path(getattr(config, key))  # each run of a sweep gets its own file
            setattr(config, key, str(path.with_stem(f"{path.stem}.{HydraConfig.get().job.num}")))
    return config
