"""Decides who runs when. Contenders take turns, so that a machine's slow spells fall on all of them alike."""

from collections import deque
from contextlib import ExitStack, closing

import torch

from spd.configs.schema import Config
from spd.engine.bench.contenders import Contender
from spd.engine.bench.outcome import Outcome
from spd.engine.bench.trial import Trial
from spd.engine.planning.memory import free_memory
from spd.engine.planning.plan import choose_device
from spd.stages.errors import InputError
from spd.stages.spec import ModelSpec

BYTES_PER_PARAMETER = 8  # a generous bound: weights in float32, and as much again for caches and for loading


def interleaves(config: Config, contenders: list[Contender], spec: ModelSpec) -> bool:
    """Whether all the contenders are to stay loaded together, and take turns prompt by prompt."""
    on_cpu = choose_device(config) == "cpu"
    if config.bench.interleave and not (on_cpu or config.cache.tokens):
        raise InputError("On GPUs, bench.interleave needs cache.tokens, or the first contender would take all memory.")
    if config.bench.interleave is not None:
        return config.bench.interleave
    return on_cpu and len(contenders) * spec.parameters * BYTES_PER_PARAMETER < free_memory(torch.device("cpu"))


def run_together(trials: list[Trial]) -> dict[str, dict[str, list[Outcome]]]:
    """Loads the trials, and runs each turn on all of them. Returns the outcomes by contender, and then by set."""
    outcomes: dict[str, dict[str, list[Outcome]]] = {trial.contender.label: {} for trial in trials}
    with ExitStack() as stack:
        runs = deque((trial.contender.label, stack.enter_context(closing(trial.run_apart()))) for trial in trials)
        for _, run in runs:
            next(run)  # the warm-up
        for name, _ in trials[0].turns():
            for label, run in runs:
                outcomes[label].setdefault(name, []).append(next(run))
            runs.rotate(-1)
    return outcomes
