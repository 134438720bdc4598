"""`task=bench`: runs the contenders in interleaved rounds, and compares them."""

import logging
import platform
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import islice
from math import inf
from pathlib import Path
from statistics import median
from typing import Any

import torch

from spd.comm.store import torchrun_place
from spd.configs.schema import BenchConfig, Config, SpeculationConfig
from spd.engine.bench.bandwidth import read_bandwidth
from spd.engine.bench.contenders import READS, Contender, default_contenders
from spd.engine.bench.figures import LOOP_LENGTH, Rounds, all_turns, compare, outputs, share_in_loops
from spd.engine.bench.host import host_costs, host_table
from spd.engine.bench.long_form import long_form_sets
from spd.engine.bench.projection import given_timings, project, projection_table
from spd.engine.bench.rounds import interleaves, run_together
from spd.engine.bench.shapes import SHAPES
from spd.engine.bench.show import plot, table
from spd.engine.bench.tape import Tape
from spd.engine.bench.trial import Trial, maker_of
from spd.engine.core.totals import REPORT_VERSION
from spd.engine.jobs.answers import load_checker
from spd.engine.jobs.columns import Columns
from spd.engine.jobs.job import read_lines
from spd.engine.jobs.paths import check_paths, save_report
from spd.engine.jobs.reader import JobFile
from spd.engine.planning.links import Wiring
from spd.engine.planning.memory import usable_cores
from spd.engine.planning.plan import choose_device, find_model, make_plan
from spd.engine.protocols.lines import Line
from spd.engine.requests import params
from spd.engine.requests.prompts import Style
from spd.stages.errors import InputError
from spd.stages.spec import ModelSpec

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
DEFAULT_SAMPLING = {"temperature": 0.0, "max_tokens": 256, "seed": 0}
PLOT_TYPES = (".png", ".svg", ".pdf")


def bench(config: Config) -> int:
    if config.pipeline.stages is None and config.pipeline.layers is None:
        config = replace(config, pipeline=replace(config.pipeline, stages=4 if config.bench.host else 2))
    settings, device = config.bench, torch.device(choose_device(config))
    _, spec = find_model(config)
    labels = dict.fromkeys(settings.contenders or default_contenders(config, spec))
    contenders = [Contender.parse(label, spec) for label in labels]
    _check(config, contenders, spec)
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()}, {usable_cores()} cores"
    sampling = DEFAULT_SAMPLING | params.checked(config.sampling)
    report: dict[str, Any] = {
        "version": REPORT_VERSION,
        "machine": machine,
        "settings": asdict(config) | {"sampling": sampling},
    }
    if settings.host:
        report["host"] = costs = host_costs(_record(config, contenders), settings.rounds)
        print(f"The host's work, with a device and other ranks that take no time.\n{host_table(costs)}")
    elif not settings.only_simulates:
        report |= _measure(config, contenders, sampling, interleaves(config, contenders, spec))
    if settings.project:
        save_report(config, report)  # what has been measured is kept, whatever becomes of the simulation
        report["projection"] = _project(config, contenders)
    save_report(config, report)
    if settings.plot:
        plot(report["contenders"], f"{config.model} on {machine}", Path(settings.plot))
    return 0


def _measure(
    config: Config, contenders: list[Contender], sampling: dict[str, Any], interleaved: bool
) -> dict[str, Any]:
    settings, device, sets = config.bench, torch.device(choose_device(config)), read_sets(config)
    rounds: dict[str, Rounds] = {contender.label: [] for contender in contenders}
    readings: dict[int, list[float]] = {}  # memory bandwidth readings, by thread count
    by_prompt = all(each.options.get("max_batch", config.max_batch or 1) == 1 for each in contenders)
    for number in range(settings.rounds):
        share = slice(None) if settings.repeat else slice(number, None, settings.rounds)
        if not (own := {name: lines[share] for name, lines in sets.items() if lines[share]}):
            break
        trials = [Trial(config, contender, own, sampling, by_prompt) for contender in contenders]
        for group in [trials] if interleaved else [[trial] for trial in trials]:
            for label, by_set in run_together(group).items():
                rounds[label].append(by_set)
                turns = all_turns([by_set])
                if turns[0].bytes_per_token or label == contenders[0].label:
                    readings.setdefault(turns[0].threads, []).append(read_bandwidth(device, turns[0].threads))
                    torch.cuda.empty_cache()  # What this process keeps would count in the next contenders' peaks.
                speed = sum(each.totals.completion_tokens for each in turns) / sum(each.seconds for each in turns)
                log.info("round %d, %s: %.1f tokens/s", number + 1, label, speed)

    bandwidth = {threads: median(each) for threads, each in sorted(readings.items())}
    results = compare(contenders, rounds, bandwidth, settings.repeat)
    report = {
        "interleaved": interleaved,
        "bandwidth_gb_per_second": {threads: each / 1e9 for threads, each in bandwidth.items()},
        "share_in_loops": share_in_loops(outputs(rounds[contenders[0].label])),
        "contenders": results,
    }
    print(table(results))
    speeds = ", ".join(
        f"{each / 1e9:.1f} GB/s" + (f" with threads={threads}" if device.type == "cpu" else "")
        for threads, each in bandwidth.items()
    )
    print(f"\nMemory reads at {speeds}.")
    print(f"{report['share_in_loops']:.1%} of the tokens lie in a repeated {LOOP_LENGTH}-gram of their own output.")
    _warn_of_other_texts(contenders, results)
    for label, result in results.items():
        if result["ideal_speedup"] and (result["speedup"] or 0) > 1.1 * result["ideal_speedup"] and "/" not in label:
            log.warning("%s is faster than its drafts can explain, so its speed-up is probably noise.", label)
    if not interleaved:
        print("The contenders were loaded one at a time, so the intervals miss any drift in the machine's speed.")
    if settings.rounds == 1 and not (interleaved and by_prompt):
        print("One round cannot tell a speed-up from the machine's noise. bench.rounds=3 shows the spread.")
    return report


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
    if settings.long and config.input:
        raise InputError("bench.long has prompts of its own. Leave out either it or input.")
    if settings.interleave is not None and (settings.host or settings.only_simulates):
        raise InputError("bench.interleave orders measured runs, and this one only simulates. Leave it out.")
    _check_simulation(settings, contenders, spec)
    check_paths(config)
    load_checker(config.checker)
    for key, value in asdict(config.speculation).items():
        used = any(getattr(each.config(config).speculation, key) == value for each in ours)
        if value != getattr(SpeculationConfig, key) and not used:
            raise InputError(f"No contender reads speculation.{key}={value}. Leave it out, or change bench.contenders.")
    for contender in ours:
        own = contender.config(config)
        make_plan(own, None, contender.baseline)


def _check_simulation(settings: BenchConfig, contenders: list[Contender], spec: ModelSpec) -> None:
    if not all(1 <= stages <= spec.num_layers for stages in settings.project or ()):
        raise InputError(f"bench.project takes stage counts from 1 to the model's {spec.num_layers} layers.")
    if not all(0 <= (each or 0) < inf for each in (settings.stage_ms, settings.draft_ms)):
        raise InputError("bench.stage_ms and bench.draft_ms are milliseconds, from 0 up.")
    if settings.stage_ms is not None and not settings.project:
        raise InputError("bench.stage_ms is the time of a simulated stage. Name the stage counts: bench.project=[4,8].")
    if settings.draft_ms is not None and not settings.only_simulates:
        raise InputError("bench.draft_ms needs bench.stage_ms. Leave both out to simulate the times measured here.")
    if settings.host and (settings.project or settings.plot):
        raise InputError("bench.host cannot be combined with bench.project or bench.plot. Run them one at a time.")
    if settings.only_simulates and settings.plot:
        raise InputError("bench.plot draws measured speeds, and this run only simulates. Leave it out.")
    if (settings.like, settings.cards, settings.links) != (None, None, None):
        cards = settings.cards or 0
        whole = cards > 0 and settings.links and all(cards % each == 0 for each in settings.project or ())
        if not (whole and settings.project and settings.like in SHAPES and settings.stage_ms is None):
            raise InputError(
                "These go together, in place of bench.stage_ms: bench.like=llama-70b bench.cards=8 bench.links=[pcie] "
                f"bench.project=[2,4]. The stage counts must divide the cards. The shapes are {', '.join(SHAPES)}."
            )
        for links in settings.links or ():
            Wiring.parse("bench.links", links, cards)
    peers = [each.label for each in contenders if each.method not in READS]
    pinned = [each.label for each in contenders if _is_pinned(each)] if settings.project else []
    # Where speeds are also measured, the other contenders take part only in that.
    nothing_else = settings.host or settings.only_simulates or len({*peers, *pinned}) == len(contenders)
    if (settings.host or settings.project) and nothing_else and (peers or pinned):
        raise InputError(
            f"The contender {[*peers, *pinned][0]} cannot be simulated. Only spd's own can, and bench.project sets "
            "their stages. Change bench.contenders."
        )


def _is_pinned(contender: Contender) -> bool:
    return bool(contender.options.keys() & {"stages", "tensor_parallel"})


def read_sets(config: Config) -> dict[str, list[Line]]:
    """Reads the prompt sets. `input` is a job file, or a folder with one job file per set."""
    path, sets = Path(config.input or BUILT_IN), {}
    style = Style(config.chat, config.system_prompt, config.chat_template_kwargs)
    if config.bench.long:
        long_form = long_form_sets(maker_of(config), style, params.checked(config.sampling))
        return {name: lines[:: config.bench.every] for name, lines in long_form.items()}
    for each in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
        with JobFile(each, None, Columns.of(config)) as file:
            if lines := list(islice(read_lines(file, style), 0, None, config.bench.every)):
                sets[each.stem] = lines
        if bad := next((line for line in lines if line.error), None):
            raise InputError(f"{each}, line {bad.line}: {bad.error}")
        if several := next((line for line in lines if line.more_prompts or line.later_turns), None):
            raise InputError(
                f"{each}, line {several.line} has several prompts. For task=bench, give each its own line."
            )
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


def _record(config: Config, contenders: list[Contender], stages: int | None = None) -> dict[str, Tape]:
    """Runs each contender once for real. `stages` overrides the count of those that do not name their own."""
    sets, sampling, settings = read_sets(config), DEFAULT_SAMPLING | params.checked(config.sampling), config.bench
    if stages:
        config = replace(config, pipeline=replace(config.pipeline, stages=stages, layers=None))
    tapes = {}
    for contender in contenders:
        layout = contender.config(config).pipeline
        if layout.tensor_parallel > 1:
            raise InputError("bench.host and bench.project replay one rank for each stage. For more, see bench.cards.")
        given = given_timings(settings, layout.stages or len(layout.layers or ()), layout.dedicated_head)
        measured = stages and not settings.only_simulates
        tapes[contender.label] = Tape(Trial(config, contender, sets, sampling), None if measured else given)
        log.info("recorded %s", contender.label)
    return tapes


def _project(config: Config, contenders: list[Contender]) -> dict[int, Any]:
    settings = config.bench
    ours = [each for each in contenders if each.method in READS and not _is_pinned(each)]
    projection = {stages: project(_record(config, ours, stages), settings) for stages in settings.project or ()}
    times = "the times measured here" if settings.stage_ms is None else f"{settings.stage_ms} ms"
    devices = f"one device per stage, and stages that take {times}"
    devices = f"{settings.like}'s estimated times on {settings.cards} H100s" if settings.like else devices
    print(f"\nA simulation, not a measurement: {devices}.")
    print(projection_table(projection))
    return projection
