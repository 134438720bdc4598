"""The part of `task=doctor` that compares the ways to share n cards between stages and tensor parallelism."""

import shlex
from collections.abc import Callable
from dataclasses import asdict, replace

from spd.configs.schema import Config
from spd.engine.planning.estimates import Cards, tokens_a_second
from spd.engine.planning.plan import Plan
from spd.speculation.method import Method
from spd.stages.errors import InputError

# The settings that a plan depends on, besides the layout.
KEPT = ("model", "revision", "adapter", "dtype", "quantization", "max_batch", "max_context", "speculation", "cache")


def compare_layouts(config: Config, count: int, cards: Cards, fit: Callable[[Config], tuple[Plan, Method]]) -> None:
    """`fit` raises InputError for a layout that cannot run."""
    wiring, dedicated = cards.wiring, config.pipeline.dedicated_head
    nodes, ranks = count // wiring.per_node, count - dedicated
    links = f"{wiring.name} at {wiring.inside.bandwidth / 1e9:.0f} GB/s" + f", in {nodes} nodes" * (nodes > 1)
    print(f"\nTokens/s for one request on {count} cards over {links}. These are estimates, not measurements.")
    print(f"{'tensor_parallel':<17}{'stages':<8}{'plain':>7}{'with drafts':>13}")
    speeds = {}
    for degree in (each for each in range(1, ranks + 1) if ranks % each == 0):
        layout = replace(config.pipeline, stages=ranks // degree, layers=None, tensor_parallel=degree)
        try:
            plan, method = fit(replace(config, pipeline=layout))
        except InputError as error:
            print(f"{degree:<17}{layout.stages:<8}{str(error).splitlines()[0]}")
            continue
        timings = cards.timings(plan.spec, plan.split, degree, cards.draft_pass(method), dedicated)
        speeds[degree] = tokens_a_second(timings, method)
        print(f"{degree:<17}{layout.stages:<8}{1 / timings.crossing(1):>7.0f}{speeds[degree]:>13.0f}")
    if speeds:
        where = f"--nnodes {nodes} --node-rank $NODE --master-addr $FIRST_NODE " * (nodes > 1)
        layout_keys = [f"pipeline.tensor_parallel={max(speeds, key=speeds.__getitem__)}"]
        settings = shlex.join(_changed(config) + layout_keys + ["pipeline.dedicated_head=true"] * dedicated)
        print(f"The fastest:\n  torchrun {where}--nproc-per-node {wiring.per_node} launch.py {settings}")


def _changed(config: Config) -> list[str]:
    def flat(settings: Config) -> dict[str, object]:
        groups = {name: x if isinstance(x, dict) else {"": x} for name, x in asdict(settings).items() if name in KEPT}
        return {f"{name}.{key}".rstrip("."): x for name, group in groups.items() for key, x in group.items()}

    usual = flat(Config())
    return [f"{key.removesuffix('.method')}={value}" for key, value in flat(config).items() if value != usual[key]]
