"""Chooses how many layers each stage runs."""

import logging

from spd.configs.schema import Config
from spd.speculation.method import Method
from spd.stages.errors import InputError
from spd.stages.partition import balanced_split, check_split
from spd.stages.spec import ModelSpec

log = logging.getLogger(__name__)


def choose_split(config: Config, spec: ModelSpec, stages: int, method: Method) -> list[int]:
    """Returns the number of layers in each stage.

    The user's `pipeline.layers` comes first. Next is the split that the drafter was trained for, if it has the right
    number of stages. Otherwise the split balances the stages' work.
    """
    split = config.pipeline.layers
    trained = method.trained_split
    dedicated = config.pipeline.dedicated_head
    if split is not None:
        check_split(split, stages, spec.num_layers)
    elif trained and len(trained) == stages:
        split = trained
    else:
        split = _balanced(spec, stages, method, dedicated)
    if method.shared_layers > (0 if dedicated else split[-1]):
        raise InputError(
            f"speculation={method.name} drafts in the last {method.shared_layers} layers, which must all be on the "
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
    least_last = max(1, method.shared_layers)
    most_stages = spec.num_layers - least_last + 1
    if most_stages < stages <= spec.num_layers:
        raise InputError(
            f"speculation={method.name} drafts in the last {least_last} layers, which must share the last stage. "
            f"Use at most {most_stages} stages."
        )
    extras = [0] * stages  # each stage's work besides its layers, in parameters
    if dedicated_head:
        # The head drafts in parallel, but stage 0 still waits for the LM head on every tick.
        extras[0] = spec.embedding_parameters
    else:
        # With a tuned width, the head stops drafting under heavy load. Its cost is then left out, because a split that
        # made room for it would be unbalanced at those times.
        extras[-1] = spec.embedding_parameters + (0 if method.tuned else method.parameters_per_tick)
    return balanced_split(spec.layer_costs, extras, least_last)
