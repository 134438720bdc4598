"""The engine's own cost per tick, and from it the speed-up to expect on more devices than there are here."""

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
    """Always right, on a model whose weights are all zero."""

    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        return [Guess(0, 1.0)]


class FullPipeline(Method):
    def drafter(self, context: DriverContext) -> Drafter:
        return Zeros()


def tick_cost(stages: int, device: str) -> dict[str, float]:
    """Seconds per tick, at width 1, when each stage is one layer of width 16: on the clock, and in the driver's CPU.

    The second is what remains when each rank has a core of its own.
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
    """SPD at width 1 against plain decoding, both on one device per stage. Time goes with the weights that are read.

    `pass_seconds` is one token through the whole model, and `overhead` the engine's own seconds per tick.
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
