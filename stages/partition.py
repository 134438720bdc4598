"""Which layers each stage runs."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from spd.stages.errors import InputError


def check_split(layers: list[int], stages: int, num_layers: int) -> None:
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


def balanced_split(
    costs: list[int], extras: Sequence[float], least_last: int = 1, paces: Sequence[float] | None = None
) -> list[int]:
    """Returns the number of layers for each stage that minimises the load of the slowest stage.

    Layer i costs `costs[i] * paces[s]` on stage s, which also has `extras[s]` of other work. The last stage gets at
    least `least_last` layers, and the others at least one.
    """
    stages = len(extras)
    pace = paces or [1] * stages
    before = [0, *accumulate(costs)]  # before[i] is the total cost of the layers before layer i
    if stages > len(costs):
        raise InputError(
            f"{stages} stages are more than the model's {len(costs)} layers. Use at most {len(costs)} stages."
        )

    @cache
    def best(stage: int, first: int) -> tuple[list[float], list[int]]:
        """Returns (loads, layer counts) for the best split of the layers from `first` over the stages from `stage`.

        The loads are sorted largest first, so comparing two lists compares their slowest stages first.
        """
        if stage == stages - 1:
            return [(before[-1] - before[first]) * pace[stage] + extras[stage]], [len(costs) - first]
        options = []
        for end in range(first + 1, len(costs) - least_last - (stages - stage - 2) + 1):
            loads, split = best(stage + 1, end)
            load = (before[end] - before[first]) * pace[stage] + extras[stage]
            options.append((sorted([load, *loads], reverse=True), [end - first, *split]))
        return min(options)

    return best(0, 0)[1]


def layer_ranges(split: list[int]) -> list[range]:
    return [range(first, end) for first, end in pairwise([0, *accumulate(split)])]
