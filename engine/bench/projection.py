"""`bench.project`: simulates more devices than there are, with real ranks and the real driver.

The stages take a set time without using a core, and the drafts and verdicts are replayed from a real run.
"""

from dataclasses import replace
from typing import Any

from spd.configs.schema import BenchConfig
from spd.engine.bench.shapes import SHAPES
from spd.engine.bench.show import aligned
from spd.engine.bench.tape import Tape
from spd.engine.planning.estimates import Cards
from spd.engine.planning.links import Wiring
from spd.engine.runtime.timing import time_host
from spd.speculation.policy.timings import MEASURED_ROWS, Timings
from spd.stages.families import describe_model
from spd.stages.partition import balanced_split

H100_BYTES = 80e9


def given_timings(settings: BenchConfig, stages: int, dedicated_head: bool, links: str | None = None) -> Timings:
    """Returns the settings' times. `stage_ms` holds for any number of rows, and includes the last stage's LM head."""
    if settings.like and settings.cards and settings.links:
        spec, wiring = describe_model(SHAPES[settings.like]), links or settings.links[0]
        cards = Cards(H100_BYTES, Wiring.parse("bench.links", wiring, settings.cards))
        split = balanced_split(spec.layer_costs, [0] * (stages - 1) + [spec.lm_head_cost], 1)
        timings = cards.timings(spec, split, settings.cards // stages, (settings.draft_ms or 0) / 1e3, dedicated_head)
        return replace(timings, host_per_row=time_host())

    def flat(milliseconds: float | None) -> list[float]:
        return [(milliseconds or 0) / 1e3] * len(MEASURED_ROWS)

    return Timings([flat(settings.stage_ms)] * stages, flat(0), flat(settings.draft_ms), time_host(), dedicated_head)


def simulate(tape: Tape, timings: Timings) -> dict[str, Any]:
    with tape.replay(timings) as (pipeline, requests):
        totals, ticks, decoding = pipeline.totals, 0, 0.0
        for _ in pipeline.engine.run(requests):
            ticks += totals.decode_seconds > decoding
            decoding = totals.decode_seconds
    figures = totals.figures(len(timings.stages))
    return {name: figures[name] for name in ("decode_tokens_per_second", "ideal_speedup", "tokens_per_pass")} | {
        "tick_seconds": decoding / max(1, ticks),
    }


def project(tapes: dict[str, Tape], settings: BenchConfig) -> dict[str, Any]:
    """Returns the figures of one stage count. Each contender's are those of its median round.

    Speed-ups are against the first contender that is `none`, or else against the first one. Several wirings replay
    the same run, which has made its choices for the first of them.
    """
    cases, rounds = {label: (tape, tape.timings) for label, tape in tapes.items()}, settings.rounds
    if settings.links:
        cases = {
            f"{label} over {links}": (tape, given_timings(settings, len(own.stages), own.dedicated_head, links))
            for links in settings.links
            for label, (tape, own) in cases.items()
        }
    runs = [{label: simulate(*case) for label, case in cases.items()} for _ in range(rounds)]
    results, tapes = {}, {label: tape for label, (tape, _) in cases.items()}
    for label in tapes:
        results[label] = sorted((each[label] for each in runs), key=lambda run: run["tick_seconds"])[rounds // 2]
    plain = next((label for label, tape in tapes.items() if tape.trial.contender.method == "none"), next(iter(tapes)))
    for result in results.values():
        speeds = [each["decode_tokens_per_second"] for each in (result, results[plain])]
        result["speedup"] = speeds[0] / speeds[1] if all(speeds) else None
    return {"contenders": results}


def projection_table(projection: dict[int, dict[str, Any]]) -> str:
    rows = [["contender", "stages", "decode tokens/s", "µs a tick", "speed-up", "ideal"]]
    for stages, results in projection.items():
        for label, result in results["contenders"].items():
            values = result["decode_tokens_per_second"], result["tick_seconds"] * 1e6
            ratios = result["speedup"], result["ideal_speedup"]
            rows.append([label, str(stages), *(f"{x or 0:.0f}" for x in values), *(f"{x or 0:.2f}" for x in ratios)])
    return aligned(rows)
