"""Turns the rounds' outcomes into each contender's figures."""

from math import sqrt
from statistics import median
from typing import Any

from spd.engine.bench.contenders import Contender
from spd.engine.bench.outcome import Outcome
from spd.engine.core.totals import Totals

LOOP_LENGTH = 16
Z_95 = 1.96

Rounds = list[dict[str, Outcome]]  # by round, and then by set


def share_in_loops(outputs: list[list[int]]) -> float:
    """Returns the share of tokens that repeat an n-gram of their own output. Such loops favour lookup drafters."""
    looping = 0
    for tokens in outputs:
        seen, inside = set(), set[int]()
        for start in range(len(tokens) - LOOP_LENGTH + 1):
            if (gram := tuple(tokens[start : start + LOOP_LENGTH])) in seen:
                inside.update(range(start, start + LOOP_LENGTH))
            seen.add(gram)
        looping += len(inside)
    return looping / sum(map(len, outputs))


def wilson_interval(right: int, count: int) -> list[float]:
    centre, half = right + Z_95**2 / 2, Z_95 * sqrt(right * (count - right) / count + Z_95**2 / 4)
    return [(centre + sign * half) / (count + Z_95**2) for sign in (-1, 1)]


def outputs(rounds: Rounds) -> list[list[int]]:
    return [output for sets in rounds for outcome in sets.values() for output in outcome.outputs]


def compare(
    contenders: list[Contender], rounds: dict[str, Rounds], bandwidth: dict[int, float], repeated: bool
) -> dict[str, Any]:
    """Returns each contender's figures. `bandwidth` is keyed by thread count.

    If every round `repeated` the same prompts, the figures are medians over the rounds. If the rounds divided the
    prompts between them, their outcomes are pooled.
    """
    reference = next((each for each in contenders if each.method == "none" and each.lossless), contenders[0])
    texts, results = outputs(rounds[reference.label]), dict[str, Any]()
    for contender in contenders:
        own = rounds[contender.label]
        same = sum(a == b for a, b in zip(outputs(own), texts, strict=True))
        names = dict.fromkeys(name for sets in own for name in sets)
        results[contender.label] = _summary([list(sets.values()) for sets in own], bandwidth, repeated) | {
            "lossless": contender.lossless,
            "same_text": f"{same}/{len(texts)}",
            "sets": {n: _summary([[sets[n]] for sets in own if n in sets], bandwidth, repeated) for n in names},
        }
    plain = results[reference.label]
    for result in results.values():
        for ours, theirs in [(result, plain), *zip(result["sets"].values(), plain["sets"].values(), strict=True)]:
            speeds = [each["decode_tokens_per_second"] for each in (ours, theirs)]
            ours["speedup"] = speeds[0] / speeds[1] if all(speeds) else None
    return results


def _summary(rounds: list[list[Outcome]], bandwidth: dict[int, float], repeated: bool) -> dict[str, Any]:
    everything = [outcome for outcomes in rounds for outcome in outcomes]
    by_round = [_figures(outcomes, bandwidth) for outcomes in rounds]
    values = {name: [each[name] for each in by_round if each[name] is not None] for name in by_round[0]}
    figures = _figures(everything, bandwidth)
    if repeated:
        figures = {name: median(each) if each else None for name, each in values.items()}
    speeds = values["decode_tokens_per_second"]
    right = [each for outcome in (rounds[0] if repeated else everything) for each in outcome.right]
    return figures | {
        "rounds": speeds,
        "spread": (max(speeds) - min(speeds)) / median(speeds) if len(speeds) > 1 else None,
        "accuracy": sum(right) / len(right) if right else None,
        "accuracy_interval": wilson_interval(sum(right), len(right)) if right else None,
    }


def _figures(outcomes: list[Outcome], bandwidth: dict[int, float]) -> dict[str, Any]:
    totals = Totals(**{name: sum(getattr(each.totals, name) for each in outcomes) for name in vars(Totals())})
    first, figures = outcomes[0], totals.figures(outcomes[0].stages)
    reading = first.bytes_per_token * (figures["decode_tokens_per_second"] or 0)
    mismatches = totals.drafted - totals.accepted + totals.kept_mismatches
    names = ("decode_tokens_per_second", "acceptance", "ideal_speedup", "tokens_per_pass")
    return {name: figures[name] for name in names} | {
        "total_tokens_per_second": totals.completion_tokens / sum(each.seconds for each in outcomes),
        "first_token_seconds": totals.prefill_seconds / totals.requests,
        "peak_memory_gb": max(each.peak_memory for each in outcomes) / 1e9,
        "bandwidth_share": reading / bandwidth[first.threads] if reading else None,
        "mismatches_kept": totals.kept_mismatches / mismatches if totals.kept_mismatches else None,
    }
