"""Says, after a job, what would have made it faster."""

from typing import Any

from spd.speculation.method import Method

LEAST_DRAFTS = 50  # Fewer say nothing about the drafter.
LOW_ACCEPTANCE = 0.5
LOW_SHARE = 0.6  # of the ideal speed-up


def advice(report: dict[str, Any], method: Method, running: float) -> str | None:
    """Names the likeliest limit. `running` is the mean number of sequences that were decoding at once."""
    layout, settings = report["settings"]["pipeline"], report["settings"]["speculation"]
    if method.name == "none" or not report["measured_speedup"]:
        return None
    if running >= 2 * layout["stages"]:
        return "The requests filled the pipeline by themselves, so only more cards or quantization= would add much."
    if method.advice or report["drafted"] < LEAST_DRAFTS:
        return method.advice
    if method.name == "lookup":
        return "speculation=auto adds a head or a draft model to the lookup, if there is one."
    if method.groups and method.lossless:
        return "speculation=auto keeps drafts in flight, which is faster with so few requests."
    if not method.tuned and method.lossless and method.rule != "ratio":
        return "Without speculation.width, measured times choose the width, which may be faster."
    if report["acceptance"] < LOW_ACCEPTANCE:
        better = "a larger speculation.model" if settings["model"] else "a head trained on such text (task=train)"
        return f"Few drafts were right, so {better} would raise it."
    if report["measured_speedup"] < LOW_SHARE * report["ideal_speedup"]:
        cheaper = "speculation.draft_quantization=int4, draft_vocabulary" if settings["model"] else "fewer passes"
        apart = "" if layout["dedicated_head"] else " or a rank for the drafter (pipeline.dedicated_head)"
        return f"The drafts' own time took much of the gain, which {cheaper}{apart} may win back."
    return "More stages would raise it, since most drafts were right."
