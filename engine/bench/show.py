"""A benchmark's results as a table and as a plot."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from spd.engine.bench.contenders import READS

COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "decode tokens/s": ("decode_tokens_per_second", "{:.1f}".format),
    "spread": ("spread", "{:.0%}".format),
    "speed-up": ("speedup", "{:.2f}".format),
    "(95%)": ("speedup_interval", "{0[0]:.2f}-{0[1]:.2f}".format),
    "ideal": ("ideal_speedup", "{:.2f}".format),
    "total tokens/s": ("total_tokens_per_second", "{:.1f}".format),
    "total speed-up": ("total_speedup", "{:.2f}".format),
    "(95%) ": ("total_speedup_interval", "{0[0]:.2f}-{0[1]:.2f}".format),
    "cached": ("cached_share", "{:.0%}".format),
    "first token s": ("first_token_seconds", "{:.2f}".format),
    "acceptance": ("acceptance", "{:.3f}".format),
    "tokens/pass": ("tokens_per_pass", "{:.2f}".format),
    "bandwidth": ("bandwidth_share", "{:.0%}".format),
    "peak GB": ("peak_memory_gb", "{:.2f}".format),
    "kept": ("mismatches_kept", "{:.0%}".format),
    "accuracy": ("accuracy", "{:.1%}".format),
    "95% interval": ("accuracy_interval", lambda ends: f"{ends[0]:.1%}-{ends[1]:.1%}"),
    "same text": ("same_text", str),
}


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def table(results: dict[str, Any]) -> str:
    """Formats the results as a table, leaving out the columns that no contender has a value for."""
    lines = []
    for label, result in results.items():
        lines.append((label if result["lossless"] else f"{label} (lossy)", result))
        lines += [(f"  {name}", each) for name, each in result["sets"].items() if len(result["sets"]) > 1]
    shown = {title: column for title, column in COLUMNS.items() if any(x.get(column[0]) is not None for _, x in lines)}
    rows = [[name, *("" if x.get(key) is None else form(x[key]) for key, form in shown.values())] for name, x in lines]
    return aligned([["contender", *shown], *rows])


def plot(results: dict[str, Any], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.35 * len(results)), layout="constrained")
    axes = figure.subplots()
    for place, (label, result) in enumerate(results.items()):
        colour = "tab:blue" if label.split("/")[0] in READS else "tab:gray"
        axes.barh(place, result["decode_tokens_per_second"] or 0, color=colour)
        axes.plot(result["rounds"], [place] * len(result["rounds"]), "k|")
    axes.set_yticks(range(len(results)), list(results))
    axes.set(xlabel="decode tokens/s (marks: single rounds)", title=title)
    axes.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
