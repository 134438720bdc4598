"""Which layers each stage runs."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import accumulate, pairwise

from spd.stages.errors import InputError


def check_split(layers: list[int], stages: int, num_layers: int, joined: Collection[int] = ()) -> None:
    if len(layers) != stages:
        raise InputError(
            f"pipeline.layers={layers} describes {len(layers)} stages, but the pipeline has {stages}. "
            "Give one count per stage."
        )
    if min(layers) < 1 or sum(layers) != num_layers:
        raise InputError(
            f"pipeline.layers={layers} must give each stage at least one layer and sum to the model's "
            f"{num_layers} layers; it sums to {sum(layers)}."
        )
    if cut := next((own.start for own in layer_ranges(layers) if own.start in joined), None):
        starts = [layer for layer in range(num_layers) if layer not in joined]
        raise InputError(
            f"pipeline.layers={layers} begins a stage with layer {cut}, which reads the positions that an earlier "
            f"layer has chosen. Begin each stage with one of the layers {starts}, or leave pipeline.layers out."
        )


def balanced_split(
    costs: list[int],
    extras: Sequence[float],
    least_last: int = 1,
    paces: Sequence[float] | None = None,
    joined: Collection[int] = (),
) -> list[int]:
    """Returns the number of layers for each stage that minimises the load of the slowest stage.

    Layer i costs `costs[i] * paces[s]` on stage s, which also has `extras[s]` of other work. The last stage gets at
    least `least_last` layers, and the others at least one. No stage begins with one of the `joined` layers.
    """
    stages = len(extras)
    pace = paces or [1] * stages
    before = [0, *accumulate(costs)]  # before[i] is the total cost of the layers before layer i
    starts = [layer for layer in range(len(costs) - least_last + 1) if layer not in joined]
    if stages > len(starts):
        parts = "groups of layers that share an indexer" if joined else "layers"
        raise InputError(
            f"{stages} stages are more than the model's {len(starts)} {parts}. Use at most {len(starts)} stages."
        )

    @cache
    def best(stage: int, first: int) -> tuple[list[float], list[int]]:
        """Returns (loads, layer counts) for the best split of the layers from `first` over the stages from `stage`.

        The loads are sorted largest first, so comparing two lists compares their slowest stages first.
        """
        if stage == stages - 1:
            return [(before[-1] - before[first]) * pace[stage] + extras[stage]], [len(costs) - first]
        options = []
        for end in starts[starts.index(first) + 1 : len(starts) - (stages - stage - 2)]:
            loads, split = best(stage + 1, end)
            load = (before[end] - before[first]) * pace[stage] + extras[stage]
            options.append((sorted([load, *loads], reverse=True), [end - first, *split]))
        return min(options)

    return best(0, 0)[1]


def layer_ranges(split: list[int]) -> list[range]:
    return [range(first, end) for first, end in pairwise([0, *accumulate(split)])]
