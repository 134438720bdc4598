"""`task=generate`: one prompt to stdout, or a job file to an output file."""

import logging
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from spd.configs.schema import Config
from spd.engine.core.totals import summary
from spd.engine.jobs.columns import Columns
from spd.engine.jobs.job import Job, read_shard
from spd.engine.jobs.output import Output, OutputChanged
from spd.engine.jobs.paths import check_paths, lines_path, save_report
from spd.engine.jobs.reader import JobFile
from spd.engine.jobs.shards import open_input
from spd.engine.requests import params
from spd.engine.requests.prompts import Style
from spd.engine.requests.text import read_text
from spd.engine.runtime.advice import LEAST_DRAFTS, advice
from spd.engine.runtime.pipeline import Pipeline
from spd.engine.runtime.report import make_report
from spd.stages.errors import InputError

log = logging.getLogger(__name__)

SOME_LINES_FAILED = 3
LEAST_ACCEPTANCE = 0.3


def generate(config: Config) -> int:
    """Returns the exit code. Under torchrun every rank calls this, but only the driver reads and writes job files."""
    with Pipeline(config, disposable=True) as pipeline, ExitStack() as files:
        if not pipeline.is_driver:
            pipeline.load()
            return 0
        check_paths(config)
        sampling = params.checked(config.sampling)
        style = Style(config.chat, config.system_prompt, config.chat_template_kwargs)
        prompt = _prompt(config)
        _check_job_settings(config)
        written = [Path(path) for path in (config.output, config.report, config.trace) if path]
        file = files.enter_context(open_input(config.input, Columns.of(config), written)) if config.input else None
        output = files.enter_context(_output(Path(config.output))) if config.output else None
        log_sampling(pipeline, sampling)
        pipeline.maker.shaper.check(sampling)
        if output is None:
            _stream(pipeline, prompt, sampling, style)
            pipeline.unload()
            conclude(config, pipeline, sampling)
            return 0

        lines = file or files.enter_context(JobFile.of_prompt(prompt))
        job = Job(pipeline, lines, output, sampling, style)
        pipeline.load()
        try:
            while True:
                with suppress(OutputChanged):
                    job.run(echo=file is None)
                    break
                log.warning("%s was changed while the job ran. The job resumes from what it holds now.", output.path)
                output.reopen()
                job = Job(pipeline, lines, output, sampling, style)
            pipeline.unload()
        finally:
            conclude(config, pipeline, sampling)
        if lines.was_edited:
            log.warning("%s was edited while the job ran. Run again to answer the lines that it has now.", lines.path)
        if failed := pipeline.totals.failed:
            log.error("Failed lines: %d. Each has its error in %s: mend them, and run again.", failed, config.output)
        return SOME_LINES_FAILED if failed else 0


def conclude(config: Config, pipeline: Pipeline, sampling: dict[str, Any]) -> None:
    report = make_report(pipeline, sampling)
    log.info("%s", summary(report, pipeline.totals.first_tokens))
    if pipeline.method.needs.models and report["drafted"] >= LEAST_DRAFTS and report["acceptance"] < LEAST_ACCEPTANCE:
        log.warning("So few drafts pass that the draft model probably costs time. Try speculation=lookup.")
    elif pipeline.gain and (remedy := advice(report, pipeline.method, pipeline.gain.running)):
        log.info("%s", remedy)
    if pipeline.breakdown:
        report["microseconds_per_tick"] = pipeline.breakdown
    save_report(config, report)


def _output(path: Path) -> Output:
    if (lines := lines_path(path)) != path:
        from spd.engine.jobs.table_output import require_own

        require_own(path, lines)
    return Output(lines)


def _prompt(config: Config) -> str:
    given = [name for name in ("prompt", "prompt_file", "input") if getattr(config, name) is not None]
    if len(given) != 1:
        raise InputError(
            f"Give one of prompt=, prompt_file= or input=; you gave {' and '.join(given) or 'none'}. "
            "For example: spd prompt='Tell me a story'. --help shows more."
        )
    if config.input is not None and not config.output:
        raise InputError("input= needs output=, the file to write the results to.")
    return read_text(Path(config.prompt_file)) if config.prompt_file else config.prompt or ""


def _check_job_settings(config: Config) -> None:
    read_shard(config.shard)
    if not config.checkpoint_seconds >= 0:
        raise InputError(f"checkpoint_seconds must be a number from 0 up, not {config.checkpoint_seconds}.")
    if config.checkpoint_seconds != Config.checkpoint_seconds and not config.output:
        raise InputError("checkpoint_seconds needs output=, beside which unfinished answers are saved.")
    if config.limit is not None and config.limit < 1:
        raise InputError(f"limit must be a number of lines from 1 up, not {config.limit}.")
    for name in ("all_turns", "shard", "limit"):
        if getattr(config, name) and not config.input:
            raise InputError(f"{name} applies to the lines of input=, and there is none. Leave it out, or add one.")


def log_sampling(pipeline: Pipeline, sampling: dict[str, Any]) -> None:
    settings = params.resolve(pipeline.maker.defaults, sampling)
    shown = {name: value for name, value in settings.items() if name == "temperature" or value != params.RULES[name][0]}
    text = ", ".join(f"{name}={value!r:.200}" for name, value in shown.items())
    log.info("Sampling: %s%s", text, "" if settings["temperature"] else " (greedy)")


def _stream(pipeline: Pipeline, prompt: str, sampling: dict[str, Any], style: Style) -> None:
    settings = pipeline.maker.settings(1, sampling, {})
    if not params.is_one_text(settings):
        raise InputError("Stdout takes one text. For sampling.n, logprobs or prompt_logprobs, add output=<file>.")
    pipeline.maker.make(1, prompt, settings, style)  # refuses a bad prompt before the weights load
    pipeline.load()
    with closing(pipeline.engine.stream(pipeline.maker.make(1, prompt, settings, style))) as pieces:
        for piece in pieces:
            sys.stdout.write(piece)
            sys.stdout.flush()
    print(flush=True)
