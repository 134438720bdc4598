"""Measures the engine's overhead per tick, and projects the speed-up on more devices than are available."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from spd.configs.schema import SamplingParams
from spd.engine.bench.random_model import llama_config, llama_shapes
from spd.engine.llm import LLM
from spd.speculation.drafter import Drafter
from spd.speculation.method import DriverContext, Method
from spd.speculation.tree import Guess, Node, Tree
from spd.stages.partition import balanced_split, layer_ranges
from spd.stages.spec import ModelSpec

TICKS, TRIES = 500, 5


class Zeros(Drafter):
    """A drafter that always guesses token 0, which is always right for a model whose weights are all zero."""

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        return [Guess(0, 1.0)]


class FullPipeline(Method):
    def drafter(self, context: DriverContext) -> Drafter:
        return Zeros()


def tick_cost(stages: int, device: str) -> dict[str, float]:
    """Returns the wall-clock seconds and the driver's CPU seconds per tick, on a model that costs almost nothing.

    Each stage is one layer of hidden size 16, and the speculation width is 1. The driver's CPU time is the overhead
    that remains when each rank has a core of its own.
    """
    config, costs = llama_config(16, 16, stages, 1, 1, 16), []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(
            {name: torch.zeros(shape) for name, shape in llama_shapes(config).items()}, f"{folder}/model.safetensors"
        )
        with LLM(folder, stages, speculation=FullPipeline("full"), device=device, threads=1, max_batch=1) as llm:
            for _ in range(TRIES):
                wall, own, before = time.perf_counter(), time.thread_time(), llm.pipeline.driver.ticks
                llm.generate([[0]], SamplingParams(max_tokens=TICKS))
                ticks = llm.pipeline.driver.ticks - before
                costs.append(((time.perf_counter() - wall) / ticks, (time.thread_time() - own) / ticks))
    return dict(zip(("wall_seconds", "driver_seconds"), sorted(costs)[TRIES // 2], strict=True))


def project(
    spec: ModelSpec, stages: int, acceptance: float, pass_seconds: float, head_parameters: int, overhead: float
) -> dict[str, Any]:
    """Projects the speed-up of SPD at width 1 over plain decoding, both with one device per stage.

    Time is assumed to be proportional to the weights read. `pass_seconds` is the time for one token to pass through the
    whole model, and `overhead` is the engine's own seconds per tick.
    """
    costs, last = spec.layer_costs, spec.embedding_parameters
    extras = [0] * (stages - 1) + [last + head_parameters]
    split = layer_ranges(balanced_split(costs, extras))
    slowest = max(sum(costs[layers.start : layers.stop]) + extra for layers, extra in zip(split, extras, strict=True))
    tick = pass_seconds * slowest / (sum(costs) + last) + overhead
    ticks_per_token = 1 + (stages - 1) * (1 - acceptance)
    return {
        "ideal_speedup": stages / ticks_per_token,
        "projected_speedup": (pass_seconds + stages * overhead) / (tick * ticks_per_token),
    }
