"""Turns the rounds' outcomes into each contender's figures."""

from collections.abc import Callable
from statistics import median
from typing import Any

from spd.engine.bench.contenders import Contender
from spd.engine.bench.intervals import Work, ratio_interval, wilson_interval
from spd.engine.bench.outcome import Outcome
from spd.engine.core.totals import Totals

LOOP_LENGTH = 16
# Each ratio to the reference: the speed that it compares, and a turn's part in that speed.
RATIOS: dict[str, tuple[str, Callable[[Outcome], Work]]] = {
    "speedup": (
        "decode_tokens_per_second",
        lambda turn: (turn.totals.completion_tokens - turn.totals.first_tokens, turn.totals.decode_seconds),
    ),
    "total_speedup": ("total_tokens_per_second", lambda turn: (turn.totals.completion_tokens, turn.seconds)),
}

Rounds = list[dict[str, list[Outcome]]]  # by round, by set, and then by turn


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


def all_turns(rounds: Rounds) -> list[Outcome]:
    return [outcome for sets in rounds for turns in sets.values() for outcome in turns]


def outputs(rounds: Rounds) -> list[list[int]]:
    return [output for outcome in all_turns(rounds) for output in outcome.outputs]


def compare(
    contenders: list[Contender], rounds: dict[str, Rounds], bandwidth: dict[int, float], repeated: bool
) -> dict[str, Any]:
    """Returns each contender's figures. `bandwidth` is keyed by thread count.

    If every round `repeated` the same prompts, the figures are medians over the rounds. If the rounds divided the
    prompts between them, their outcomes are pooled.
    """
    reference = next((each for each in contenders if each.method == "none" and each.lossless), contenders[0])
    plain, results = rounds[reference.label], dict[str, Any]()
    names = dict.fromkeys(name for sets in plain for name in sets)

    def against_plain(own: Rounds, theirs: Rounds) -> dict[str, Any]:
        figures, base = _summary(own, bandwidth, repeated), _summary(theirs, bandwidth, repeated)
        for name, (speed, work) in RATIOS.items():
            figures[name] = ratio = figures[speed] / base[speed] if figures[speed] and base[speed] else None
            sides = [list(map(work, all_turns(each))) for each in (own, theirs)]
            figures[f"{name}_interval"] = ratio and ratio_interval(ratio, *sides)
        return figures

    for contender in contenders:
        own = rounds[contender.label]
        same = [a == b for a, b in zip(outputs(own), outputs(plain), strict=True)]
        results[contender.label] = against_plain(own, plain) | {
            "lossless": contender.lossless,
            "same_text": f"{sum(same)}/{len(same)}",
            "sets": {name: against_plain(_only(name, own), _only(name, plain)) for name in names},
        }
    return results


def _only(name: str, rounds: Rounds) -> Rounds:
    return [{name: sets[name]} for sets in rounds if name in sets]


def _summary(rounds: Rounds, bandwidth: dict[int, float], repeated: bool) -> dict[str, Any]:
    everything = all_turns(rounds)
    by_round = [_figures(all_turns([sets]), bandwidth) for sets in rounds]
    values = {name: [each[name] for each in by_round if each[name] is not None] for name in by_round[0]}
    figures = _figures(everything, bandwidth)
    if repeated:
        figures = {name: median(each) if each else None for name, each in values.items()}
    speeds = values["decode_tokens_per_second"]
    right = [each for outcome in all_turns(rounds[:1] if repeated else rounds) for each in outcome.right]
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
        "peak_memory_gb": max(each.peak_memory for each in outcomes) / 1e9 or None,
        "cached_share": totals.cached_tokens / totals.prompt_tokens if totals.cached_tokens else None,
        "bandwidth_share": reading / bandwidth[first.threads] if reading else None,
        "mismatches_kept": totals.kept_mismatches / mismatches if totals.kept_mismatches else None,
    }
