"""A run's counters, from which `report=` and the closing summary are computed."""

from dataclasses import dataclass
from operator import sub
from typing import Any

from spd.engine.requests.request import Request

REPORT_VERSION = 1


@dataclass
class Totals:
    requests: int = 0  # finished or failed in this run
    failed: int = 0
    resumed: int = 0  # finished by an earlier run
    prompt_tokens: int = 0
    completion_tokens: int = 0
    ticks: int = 0
    drafted: int = 0
    accepted: int = 0
    kept_mismatches: int = 0
    passes: int = 0
    preemptions: int = 0
    # Wall-clock time during which at least one sequence awaited its first token (prefill), or was past it (decode). In
    # a batch, one tick can count towards both.
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    first_tokens: int = 0
    tokens_so_far: int = 0  # unlike `completion_tokens`, this includes unfinished requests
    prefill_tokens: int = 0  # the rows that were computed for prompts, and for the text of resumed sequences
    cached_tokens: int = 0
    resumed_tokens: int = 0  # of unfinished answers that an earlier run had saved
    cut_at_max_tokens: int = 0  # samples
    cut_at_context: int = 0
    cut_at_repetition: int = 0
    stopped: int = 0  # samples that ended at a stop token or string

    def add_tick(self, seconds: float, prefilling: bool, decoding: bool, tokens: int) -> None:
        if prefilling:
            self.prefill_seconds += seconds
        if decoding:
            self.decode_seconds += seconds
        self.tokens_so_far += tokens

    def add_request(self, request: Request) -> None:
        if request.is_counted:
            self.requests += 1
            self.failed += bool(request.error)
        if not request.error:
            self._add_tokens(request)

    def add_stopped(self, request: Request) -> None:
        """Counts what a request had been confirmed to generate when its job stopped."""
        if request.unfinished and any(each.confirmed.tokens > each.restored.tokens for each in request.sequences):
            self._add_tokens(request)

    def _add_tokens(self, request: Request) -> None:
        self.prompt_tokens += len(request.prompt)
        self.cached_tokens += request.cached_tokens
        for sequence in request.sequences:
            now, before = sequence.confirmed, sequence.restored
            ticks, drafted, accepted, kept_mismatches = map(sub, now.counts, before.counts)
            self.first_tokens += now.tokens > before.tokens
            self.completion_tokens += now.tokens - before.tokens
            self.ticks += ticks
            self.drafted += drafted
            self.accepted += accepted
            self.kept_mismatches += kept_mismatches
            self.passes += sequence.passes
            self.preemptions += sequence.preemptions
            self.stopped += sequence.finish_reason == "stop"
            self.cut_at_repetition += sequence.finish_reason == "repetition"
            if sequence.finish_reason == "length" and request.settings["max_tokens"] != 0:
                is_at_limit = sequence.generated == request.settings["max_tokens"]
                self.cut_at_max_tokens += is_at_limit
                self.cut_at_context += not is_at_limit

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    def figures(self, stages: int) -> dict[str, Any]:
        counts = {name: value for name, value in vars(self).items() if name not in ("first_tokens", "tokens_so_far")}
        decoded = self.completion_tokens - self.first_tokens
        return counts | {
            "acceptance": self.acceptance,
            "ideal_speedup": stages * self.completion_tokens / self.ticks if self.ticks else None,
            "tokens_per_pass": decoded / self.passes if self.passes else None,
            "decode_tokens_per_second": decoded / self.decode_seconds if self.decode_seconds else None,
        }


def finish_reasons(totals: dict[str, Any]) -> str:
    counts = {
        "stop": totals["stopped"],
        "length": totals["cut_at_max_tokens"] + totals["cut_at_context"],
        "repetition": totals["cut_at_repetition"],
        "error": totals["failed"],
    }
    return " ".join(f"{reason}={count}" for reason, count in counts.items() if count)


def summary(report: dict[str, Any], first_tokens: int = 0) -> str:
    parts = [f"{report['completion_tokens']} tokens"]
    if report["requests"] != 1 or report["failed"]:
        parts.insert(0, f"{report['requests']} requests ({report['failed']} failed)")
    if report["resumed_tokens"]:
        parts[-1] += f" after {report['resumed_tokens']} saved ones"
    if report["resumed"]:
        parts.insert(0, f"{report['resumed']} already done")
    limits = {"cut_at_max_tokens": "max_tokens", "cut_at_context": "the context's end", "cut_at_repetition": "a loop"}
    for key, limit in limits.items():
        if count := report[key]:
            parts.append(f"{count} answer{'s' * (count > 1)} cut at {limit}")
    if report["requests"] > 1 and (reasons := finish_reasons(report)):
        parts.append(reasons)
    if report["decode_tokens_per_second"]:
        parts.append(f"{report['decode_tokens_per_second']:.1f} tokens/s")
    if report["acceptance"] is not None:
        # A first token takes no tick. The report counts it, which would show a short answer as faster than it was.
        ideal = report["ideal_speedup"] * (1 - first_tokens / report["completion_tokens"])
        parts += [f"acceptance {report['acceptance']:.2f}", f"ideal speed-up {ideal:.2f}"]
    if gain := report.get("measured_speedup"):
        parts.append(f"{gain:.2f} times as fast as plain decoding was timed at start-up")
    if not report["lossless"]:
        parts.append(f"lossless: false ({report['kept_mismatches']} drafts kept against the model's choice)")
    return ", ".join(parts)
