"""Describes the timings in words, and compares the Triton kernels' timings with their performance goals."""

from spd.engine.bench.gpu.stage_probe import TREE_ROWS
from spd.engine.bench.gpu.timing import BATCH, LONG, LONG_TREE, ONE, PREFILL, SAMPLED, TREE, Figures, Workload

BACKENDS = ("triton", "flash", "torch")


def describe(figures: Figures, workload: Workload) -> str:
    wording = {
        ONE: lambda seconds: f"{1 / seconds:.1f} tokens/s for one request",
        SAMPLED: lambda seconds: f"{1 / seconds:.1f} with top-p",
        LONG: lambda seconds: f"{1 / seconds:.1f} at position {workload.long:,}",
        BATCH: lambda seconds: f"{workload.batch / seconds:.0f} for {workload.batch} requests",
        PREFILL: lambda seconds: f"{seconds * 1e3:.0f} ms for a prompt of {workload.prefill:,}",
        TREE: lambda ratio: f"{TREE_ROWS} rows cost {ratio:.2f} times one at position {workload.short:,}",
        LONG_TREE: lambda ratio: f"{ratio:.2f} times at {workload.long:,}",
    }
    return ", ".join(wording[name](value) for name, value in figures.items())


def judge(
    figures: dict[str, Figures], workload: Workload, weight_bytes: int, bandwidth: float, same_bits: bool | None
) -> list[str]:
    """Returns one line per goal. `figures` holds one shape's timings by engine; `weight_bytes` are read per token."""
    ours = figures.get("triton", {})

    def ratio(name: str, others: list[str]) -> float | None:
        """Returns the Triton time divided by the best time among `others`, or None if either is missing."""
        theirs = [figures[other][name] for other in others if name in figures.get(other, {})]
        return ours[name] / min(theirs) if theirs and name in ours else None

    def line(goal: str, value: float | None, limit: float, least: bool = False) -> str:
        if value is None:
            return f"{'unknown':8} {goal}"
        return f"{'met' if (value >= limit if least else value <= limit) else 'missed':8} {goal}: {value:.2f}"

    share = weight_bytes / ours[ONE] / bandwidth if ONE in ours else None
    peers = [engine for engine in figures if engine not in BACKENDS]
    text = {None: "unknown", True: "met", False: "missed"}[same_bits]
    return [
        line(f"one request reads weights at 0.85 of the copy bandwidth, {bandwidth / 1e9:.0f} GB/s", share, 0.85, True),
        line(f"its time is below the best peer's ({', '.join(peers) or 'none ran'})", ratio(ONE, peers), 1),
        line(f"a tree costs at most 1.1 times one row at position {workload.short:,}", ours.get(TREE), 1.1),
        line(f"and 1.2 times at {workload.long:,}", ours.get(LONG_TREE), 1.2),
        line("a prompt takes at most 1.25 times as long as with cuBLAS", ratio(PREFILL, ["flash", "torch"]), 1.25),
        f"{text:8} none, auto and any batch give identical text in bfloat16",
    ]
