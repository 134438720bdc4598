"""Chooses how many layers each stage runs."""

import logging
from itertools import accumulate

from spd.configs.schema import Config
from spd.speculation.method import Method
from spd.stages.errors import InputError
from spd.stages.partition import balanced_split, check_split, layer_ranges
from spd.stages.spec import ModelSpec

log = logging.getLogger(__name__)

FULLEST = 0.85  # A GPU whose weights take more of it than this has little room for the KV cache.


def choose_split(config: Config, spec: ModelSpec, stages: int, method: Method, itemsize: int, card: int) -> list[int]:
    """Returns the number of layers in each stage.

    The user's `pipeline.layers` comes first. Next is the split that the drafter was trained for, if it has the right
    number of stages. Otherwise the split balances the stages' work, or their memory if one would nearly fill its GPU.
    `card` is a GPU's memory in bytes, and 0 on CPUs.
    """
    split = config.pipeline.layers
    trained = method.needs.trained_split
    dedicated = config.pipeline.dedicated_head
    if split is not None:
        check_split(split, stages, spec.num_layers, spec.joined_layers)
    elif trained and len(trained) == stages and spec.joined_layers.isdisjoint(accumulate(trained)):
        split = trained
    else:
        split = _balanced(spec, stages, method, dedicated)
        if card:
            split = _within_memory(split, spec, method, dedicated, itemsize, card)
    if (shared := method.needs.shared_layers) > (0 if dedicated else split[-1]):
        raise InputError(
            f"speculation={method.name} drafts in the last {shared} layers, which must all be on the "
            "last rank. Give it that many in pipeline.layers, and leave pipeline.dedicated_head out."
        )
    if trained and list(split) != trained:
        log.warning(
            "This head was trained for %d stages of %s layers, and the pipeline has %s. The text stays exact, but "
            "the head sees depths that it never learnt, so fewer drafts may pass. pipeline.stages=%d suits it.",
            len(trained), trained, list(split), len(trained),
        )  # fmt: skip
    return list(split)


def _balanced(spec: ModelSpec, stages: int, method: Method, dedicated_head: bool) -> list[int]:
    least_last = max(1, method.needs.shared_layers)
    most_stages = spec.num_layers - least_last + 1
    if most_stages < stages <= spec.num_layers:
        raise InputError(
            f"speculation={method.name} drafts in the last {least_last} layers, which must share the last stage. "
            f"Use at most {most_stages} stages."
        )
    extras = [0] * stages  # each stage's work besides its layers, in parameters
    if dedicated_head:
        # The head drafts in parallel, but stage 0 still waits for the LM head on every tick.
        extras[0] = spec.lm_head_cost
    else:
        # With a tuned width, the head stops drafting under heavy load. Its cost is then left out, because a split that
        # made room for it would be unbalanced at those times.
        extras[-1] = spec.lm_head_cost + (0 if method.tuned else method.needs.parameters_per_tick)
    return balanced_split(spec.layer_costs, extras, least_last, joined=spec.joined_layers)


def _within_memory(
    split: list[int], spec: ModelSpec, method: Method, dedicated_head: bool, itemsize: int, card: int
) -> list[int]:
    """A token reads few of a layer's experts, but all of the LM head. So equal times can mean very unequal memory."""
    sizes, extras = [spec.layer_bytes(layer, itemsize) for layer in range(spec.num_layers)], [0] * len(split)
    extras[0] = spec.table_bytes(itemsize, lm_head=False)
    if not dedicated_head:
        drafters = sum(model.layer_bytes(i, itemsize) for model in method.needs.models for i in range(model.num_layers))
        extras[-1] += spec.lm_head_bytes(itemsize) + method.needs.stored_parameters * itemsize + drafters
    loads = (sum(sizes[own.start : own.stop]) + extra for own, extra in zip(layer_ranges(split), extras, strict=True))
    if max(loads) <= FULLEST * card:
        return split
    return balanced_split(sizes, extras, max(1, method.needs.shared_layers), joined=spec.joined_layers)
