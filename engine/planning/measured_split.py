"""Finds a better layer split from the times measured after loading, and keeps it for the next load."""

import json
import logging
import os
import socket
from contextlib import suppress
from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path

import torch

from spd.configs.schema import Config
from spd.engine.planning.plan import Plan
from spd.speculation.method import Method
from spd.speculation.policy.timings import MEASURED_ROWS, Timings, at
from spd.stages.errors import InputError
from spd.stages.partition import balanced_split, check_split, layer_ranges

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LEAST_GAIN = {"cpu": 1.1, "cuda": 1.05}  # a smaller predicted gain may be noise
LEAST_LAYER = 1_000_000  # parameters; the time of smaller layers is mostly overhead, which does not move with them


def is_open(config: Config, plan: Plan, method: Method) -> bool:
    """Whether timings may choose the split. They may not where the text could depend on it."""
    trained = method.needs.trained_split and len(method.needs.trained_split) == len(plan.split)
    chosen = config.pipeline.layers is not None or trained
    exact = method.lossless and method.rule != "ratio"
    apart = len(plan.split) > 1 and plan.transport != "local"
    return apart and exact and not chosen and min(plan.spec.layer_costs) >= LEAST_LAYER


def better_split(plan: Plan, method: Method, timings: Timings) -> list[int] | None:
    """Returns the split with the shortest predicted tick, if that is clearly shorter than the present one's.

    Each rank is taken to keep its measured time per parameter, so a slower card gets fewer layers. CPU ranks
    are taken to be alike, because other programs slow one or another of them for seconds at a time.
    """
    rows, costs = method.typical_rows, plan.spec.layer_costs
    # Only the drafting that overlaps with the stages counts.
    if steps := method.needs.serial_passes:
        drafting = steps * at(timings.draft_pass, 1)
    else:
        drafting = 0.0 if method.passes else at(timings.draft_pass, rows)

    def parameters(split: list[int]) -> list[int]:
        return [sum(costs[layers.start : layers.stop]) for layers in layer_ranges(split)]

    paces = [at(curve, rows) / size for curve, size in zip(timings.stages, parameters(plan.split), strict=True)]
    if plan.device == "cpu":
        paces = [paces[-1]] * len(paces)  # the rank that has timed the LM head too
    extras = [0.0] * len(paces)
    if not plan.dedicated_head:
        extras[-1] = at(timings.lm_head, rows) + drafting
    split = balanced_split(costs, extras, max(1, method.needs.shared_layers), paces, plan.spec.joined_layers)

    def tick(split: list[int]) -> float:
        stages = [[pace * size] * len(MEASURED_ROWS) for pace, size in zip(paces, parameters(split), strict=True)]
        return replace(timings, stages=stages).tick(rows, drafting)

    gain = tick(plan.split) / tick(split)
    return split if gain >= LEAST_GAIN[plan.device] else None


class SplitCache:
    """One small file for each model, machine and method. A missing or damaged file only means the estimated split."""

    def __init__(self, config: Config, plan: Plan, method: Method) -> None:
        self._plan, self._least_last = plan, method.needs.shared_layers
        cards = torch.cuda.device_count() if plan.device == "cuda" else 0
        machine = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), cards, plan.device, plan.threads
        layout = len(plan.split), plan.shards, plan.dedicated_head, plan.dtype, plan.kernels, plan.graphs
        key = repr((FORMAT_VERSION, machine, layout, asdict(plan.spec), config.speculation, config.max_batch))
        home = os.environ.get("SPD_CACHE_DIR") or os.path.expanduser("~/.cache/spd")  # noqa: PTH111 - never raises
        self.path = Path(home) / "splits" / f"{sha256(key.encode()).hexdigest()[:32]}.json"

    def load(self) -> list[int] | None:
        with suppress(OSError, ValueError, TypeError, KeyError, InputError):
            split = [int(count) for count in json.loads(self.path.read_text())["layers"]]
            check_split(split, len(self._plan.split), self._plan.spec.num_layers, self._plan.spec.joined_layers)
            return split if split[-1] >= self._least_last else None
        return None

    def save(self, split: list[int]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps({"version": FORMAT_VERSION, "layers": split}))
        except OSError as error:
            log.warning("pipeline.layers=%s would be faster, but could not be kept for next time: %s", split, error)
        else:
            log.info("By the measured times, layers %s would be faster. The next load will use them.", split)
