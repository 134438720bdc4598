"""`task=bench`: runs the contenders in interleaved rounds, and compares them."""

import logging
import platform
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

from spd.comm.store import torchrun_place
from spd.configs.schema import Config, SpeculationConfig
from spd.engine.bench.bandwidth import read_bandwidth
from spd.engine.bench.contenders import READS, Contender, default_contenders
from spd.engine.bench.figures import LOOP_LENGTH, Rounds, compare, outputs, share_in_loops
from spd.engine.bench.projection import project, tick_cost
from spd.engine.bench.show import aligned, plot, table
from spd.engine.bench.trial import Trial
from spd.engine.core.totals import REPORT_VERSION
from spd.engine.jobs.answers import load_checker
from spd.engine.jobs.job import read_lines
from spd.engine.jobs.lines import Line
from spd.engine.jobs.paths import check_paths, save_report
from spd.engine.jobs.reader import JobFile
from spd.engine.planning.memory import usable_cores
from spd.engine.planning.plan import choose_device, make_plan
from spd.engine.requests import params
from spd.engine.requests.prompts import Style
from spd.stages.errors import InputError
from spd.stages.families import describe_model
from spd.stages.loading.source import Source
from spd.stages.spec import ModelSpec

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
DEFAULT_SAMPLING = {"temperature": 0.0, "max_tokens": 256, "seed": 0}
PAPER = "spd/width:1"  # the contender whose speed-up `bench.project` projects
PLOT_TYPES = (".png", ".svg", ".pdf")


def bench(config: Config) -> int:
    if config.pipeline.stages is None and config.pipeline.layers is None:
        config = replace(config, pipeline=replace(config.pipeline, stages=2))
    settings, device = config.bench, torch.device(choose_device(config))
    spec = describe_model(Source.of_model(config.model, config.revision).read_json("config.json"))
    labels = dict.fromkeys(settings.contenders or default_contenders(config.speculation.method, spec))
    contenders = [Contender.parse(label, spec) for label in labels]
    _check(config, contenders, spec)
    sets, sampling = _read_sets(config), DEFAULT_SAMPLING | params.checked(config.sampling)

    rounds: dict[str, Rounds] = {label: [] for label in labels}
    readings: dict[int, list[float]] = {}  # memory bandwidth readings, by thread count
    for number in range(settings.rounds):
        share = slice(None) if settings.repeat else slice(number, None, settings.rounds)
        if not (own := {name: lines[share] for name, lines in sets.items() if lines[share]}):
            break
        for contender in contenders:
            outcomes = Trial(config, contender, own, sampling).run_apart()
            rounds[contender.label].append(outcomes)
            first = next(iter(outcomes.values()))
            if first.bytes_per_token or contender is contenders[0]:
                readings.setdefault(first.threads, []).append(read_bandwidth(device, first.threads))
            tokens = sum(outcome.totals.completion_tokens for outcome in outcomes.values())
            speed = tokens / sum(outcome.seconds for outcome in outcomes.values())
            log.info("round %d, %s: %.1f tokens/s", number + 1, contender.label, speed)

    bandwidth = {threads: median(each) for threads, each in sorted(readings.items())}
    results = compare(contenders, rounds, bandwidth, settings.repeat)
    report = {
        "version": REPORT_VERSION,
        "machine": torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{platform.machine()}, {usable_cores()} cores",
        "bandwidth_gb_per_second": {threads: each / 1e9 for threads, each in bandwidth.items()},
        "share_in_loops": share_in_loops(outputs(rounds[contenders[0].label])),
        "contenders": results,
        "settings": asdict(config) | {"sampling": sampling},
    }
    print(table(results))
    speeds = ", ".join(
        f"{each / 1e9:.1f} GB/s" + (f" with threads={threads}" if device.type == "cpu" else "")
        for threads, each in bandwidth.items()
    )
    print(f"\nMemory reads at {speeds}.")
    print(f"{report['share_in_loops']:.1%} of the tokens lie in a repeated {LOOP_LENGTH}-gram of their own output.")
    _warn_of_other_texts(contenders, results)
    save_report(config, report)
    if settings.project:
        save_report(config, report | {"projection": _project(config, spec, results)})
    if settings.plot:
        plot(results, f"{config.model} on {report['machine']}", Path(settings.plot))
    return 0


def _check(config: Config, contenders: list[Contender], spec: ModelSpec) -> None:
    """Rejects bad settings before any contender runs."""
    settings, ours = config.bench, [each for each in contenders if each.method in READS]
    if (place := torchrun_place()) and place.size > 1:
        raise InputError("task=bench starts its own ranks. Run it without torchrun, with pipeline.stages=.")
    if settings.rounds < 1 or settings.every < 1:
        raise InputError("bench.rounds and bench.every must be at least 1.")
    if settings.plot and not settings.plot.endswith(PLOT_TYPES):
        raise InputError(f"bench.plot={settings.plot} must end in one of: {', '.join(PLOT_TYPES)}.")
    if settings.plot and find_spec("matplotlib") is None:
        raise InputError("bench.plot needs matplotlib. Install it with pip install '.[plot]'.")
    if settings.project and not {"none", PAPER} <= {each.label for each in ours}:
        raise InputError(f"bench.project starts from the contenders none and {PAPER}. Add them to bench.contenders.")
    if not all(2 <= stages <= spec.num_layers for stages in settings.project or ()):
        raise InputError(f"bench.project takes stage counts from 2 to the model's {spec.num_layers} layers.")
    check_paths(config)
    load_checker(config.checker)
    for key, value in asdict(config.speculation).items():
        used = any(getattr(each.config(config).speculation, key) == value for each in ours)
        if value != getattr(SpeculationConfig, key) and not used:
            raise InputError(f"No contender reads speculation.{key}={value}. Leave it out, or change bench.contenders.")
    for contender in ours:
        own = contender.config(config)
        make_plan(own, None, contender.baseline(own))


def _read_sets(config: Config) -> dict[str, list[Line]]:
    """Reads the prompt sets. `input` is a job file, or a folder with one job file per set."""
    path, sets = Path(config.input or BUILT_IN), {}
    style = Style(config.chat, config.system_prompt, config.chat_template_kwargs)
    for each in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
        with JobFile(each) as file:
            if lines := list(islice(read_lines(file, style), 0, None, config.bench.every)):
                sets[each.stem] = lines
        if bad := next((line for line in lines if line.error), None):
            raise InputError(f"{each}, line {bad.line}: {bad.error}")
    if not sets:
        raise InputError(f"input={path} holds no prompts. Give a job file, or a folder of .jsonl files.")
    return sets


def _warn_of_other_texts(contenders: list[Contender], results: dict[str, Any]) -> None:
    for contender in contenders:
        same, count = results[contender.label]["same_text"].split("/")
        if contender.lossless and contender.method in READS and same != count:
            log.warning(
                "%s gave the reference's text for only %s of %s requests. On the native or Triton kernels, under the "
                "seeded rule, that is a fault. Elsewhere near-ties may fall differently: try dtype=float32.",
                contender.label, same, count,
            )  # fmt: skip


def _project(config: Config, spec: ModelSpec, results: dict[str, Any]) -> dict[int, Any]:
    plan, method = make_plan(Contender.parse(PAPER, spec).config(config), None)
    timed, projection = len(plan.split), {}
    rows = [["stages", "empty tick µs", "driver's part", "ideal", "projected", "measured"]]
    for stages in config.bench.project or ():
        cost = tick_cost(stages if plan.device == "cpu" else min(stages, torch.cuda.device_count()), plan.device)
        overhead = cost["driver_seconds"]
        whole = 1 / results["none"]["decode_tokens_per_second"] - timed * overhead
        speedups = project(spec, stages, results[PAPER]["acceptance"], whole, method.stored_parameters, overhead)
        projection[stages] = cost | speedups
        rows.append(
            [
                str(stages),
                *(f"{seconds * 1e6:.0f}" for seconds in cost.values()),
                *(f"{each:.2f}" for each in speedups.values()),
                f"{results[PAPER]['speedup']:.2f}" if stages == timed else "",
            ]
        )
    print(f"\nA projection, not a measurement: {PAPER} against none, on one device per stage.\n{aligned(rows)}")
    return projection
