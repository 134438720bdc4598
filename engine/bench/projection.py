"""`bench.project`: simulates more devices than there are, with real ranks and the real driver.

The stages take a set time without using a core, and the drafts and verdicts are replayed from a real run.
"""

from typing import Any

from spd.configs.schema import BenchConfig
from spd.engine.bench.show import aligned
from spd.engine.bench.tape import Tape
from spd.engine.runtime.timing import time_host
from spd.speculation.policy.timings import MEASURED_ROWS, Timings


def given_timings(settings: BenchConfig, stages: int, dedicated_head: bool) -> Timings:
    """Returns the settings' times, which are the same for any number of rows. The LM head is part of the last stage."""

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


def project(tapes: dict[str, Tape], rounds: int) -> dict[str, Any]:
    """Returns the figures of one stage count. Each contender's are those of its median round.

    Speed-ups are against the first contender that is `none`, or else against the first one.
    """
    runs = [{label: simulate(tape, tape.timings) for label, tape in tapes.items()} for _ in range(rounds)]
    results = {}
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
