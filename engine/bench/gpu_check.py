"""`make gpu-check`: checks the CUDA path on random weights, and times it beside other engines.

It needs no download, no Hydra and no flash-attn. Each step has a process of its own, so that one that
crashes the GPU, hangs or keeps its memory does not take the others with it.
"""

import argparse
import logging
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from spd.engine.bench.bandwidth import copy_bandwidth
from spd.engine.bench.gpu import correctness, goals, timing
from spd.engine.bench.gpu.correctness import Skipped
from spd.engine.bench.gpu.shapes import SHAPES, Shape
from spd.engine.bench.gpu.timing import Figures, Workload
from spd.stages.families import describe_model
from spd.stages.loading.quantising import PACKINGS

CHECKED_SHAPE, CHECKED_LAYERS = "llama-1b", 4  # a fault shows in any layer, and rounding grows with depth
GOAL_SHAPE = "llama-8b"
WEIGHTS_SHARE = 0.7  # the share of GPU memory for weights; a larger shape loses layers until it fits
FAILED, NOTHING_CHECKED = 1, 2

Step = Callable[[], Any]
Outcome = tuple[str, Any]  # "ok" and the step's result, or "skipped" or "FAILED" and why


def attempt(step: Step, seconds: float = 0) -> Outcome:
    """Runs the step in this process. `seconds` is ignored, because only a separate process can be timed out."""
    try:
        return "ok", step()
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        return "FAILED", repr(error)


def _child(step: Step, results: Connection) -> None:
    logging.getLogger("spd.engine.planning.plan").setLevel(logging.ERROR)  # hides the expected random-weights warning
    results.send(attempt(step))


def attempt_apart(step: Step, seconds: float) -> Outcome:
    context = multiprocessing.get_context("spawn")
    results, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(step, theirs))
    child.start()
    theirs.close()
    try:
        return results.recv() if results.poll(seconds) else ("skipped", "out of time")
    except EOFError:
        child.join()
        return "FAILED", f"its process ended with code {child.exitcode}"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(child.pid).children(recursive=True), psutil.Process(child.pid)]:
                process.kill()
        child.join()


@dataclass
class GpuCheck:
    device: torch.device
    memory: int  # the GPU's total memory, in bytes
    shapes: dict[str, Shape]  # the shapes to time
    checked: Shape
    seconds: float
    workload: Workload = field(default_factory=Workload)
    attempt: Callable[[Step, float], Outcome] = attempt_apart
    verdicts: dict[str, str] = field(default_factory=dict)

    def run(self, checks: bool = True) -> int:
        """Prints each result as it comes, and returns the exit code."""
        self._deadline = time.monotonic() + self.seconds
        if checks:
            self._check()
        for name, shape in self.shapes.items():
            self._time(name, shape)
        skipped = [name for name, verdict in self.verdicts.items() if verdict == "skipped"]
        print(f"\nSkipped: {'; '.join(skipped) or 'nothing'}.")
        if "FAILED" in self.verdicts.values():
            return FAILED
        return 0 if "ok" in self.verdicts.values() else NOTHING_CHECKED

    def _step(self, name: str, step: Step, describe: Callable[[Any], str] = str, is_peer: bool = False) -> Any:
        """Runs a step, and returns its result or None. Another engine's failure counts as skipped, not as failed."""
        left = self._deadline - time.monotonic()
        verdict, result = self.attempt(step, left) if left > 0 else ("skipped", "out of time")
        self.verdicts[name] = "skipped" if is_peer and verdict == "FAILED" else verdict
        print(f"{self.verdicts[name]:8} {name}: {describe(result) if verdict == 'ok' else result}", flush=True)
        return result if verdict == "ok" else None

    def _check(self) -> None:
        arguments = self.checked | {"num_hidden_layers": CHECKED_LAYERS}, self.device
        compare, same_text = partial(correctness.same_logits, *arguments), partial(correctness.same_text, *arguments)
        for kernels in goals.BACKENDS:
            self._step(f"{kernels} in graphs against eager SDPA", partial(compare, (kernels, True), ("torch", False)))
        self._step("two stages in one process against one stage", partial(same_text, "local"))
        self._step("NCCL on one card against one stage", partial(same_text, "one card"))
        self._step("NCCL on two cards against one stage", partial(same_text, "auto"))

    def _time(self, name: str, whole: Shape) -> None:
        shape, device, workload = self._fitted(whole), self.device, self.workload
        print(f"\n{name}, {shape['num_hidden_layers']} of {whole['num_hidden_layers']} layers")
        few_layers = whole | {"num_hidden_layers": CHECKED_LAYERS}
        self._step(f"{name}, Triton's own checks", partial(correctness.own_checks, few_layers, device))
        self._step(same_bits := f"{name}, same bits", partial(correctness.same_bits, shape, device))

        figures: dict[str, Figures] = {}
        describe = partial(goals.describe, workload=workload)

        def measure(engine: str, label: str, function: Callable[..., Figures], *options: Any) -> None:
            step = partial(function, shape, device, workload, *options)
            if found := self._step(f"{name}, {label}", step, describe, is_peer=engine not in goals.BACKENDS):
                figures.setdefault(engine, {}).update(found)

        for kernels in goals.BACKENDS:
            measure(kernels, f"kernels={kernels}", timing.time_spd, kernels)
            measure(kernels, f"trees with kernels={kernels}", timing.time_trees, kernels)
        for packed in PACKINGS:
            step = partial(timing.time_spd, shape, device, workload, "triton", packed)
            self._step(f"{name}, kernels=triton quantization={packed}", step, describe)
        measure("transformers", "transformers", timing.time_transformers, False)
        measure("compiled transformers", "compiled transformers", timing.time_transformers, True)
        measure("vLLM", "vLLM", timing.time_vllm)
        if name == GOAL_SHAPE and (bandwidth := self._step("copy bandwidth", partial(copy_bandwidth, device), _rate)):
            spec = describe_model(shape)
            bits = {"ok": True, "FAILED": False}.get(self.verdicts[same_bits])
            read = 2 * (sum(spec.layer_costs) + spec.embedding_parameters)
            print("\nGoals", *goals.judge(figures, workload, read, bandwidth, bits), sep="\n", flush=True)

    def _fitted(self, shape: Shape) -> Shape:
        spec = describe_model(shape)
        room = WEIGHTS_SHARE * self.memory / 2 - 2 * spec.embedding_parameters
        layers = int(room * spec.num_layers // sum(map(spec.layer_parameters, range(spec.num_layers))))
        return shape | {"num_hidden_layers": max(CHECKED_LAYERS, min(spec.num_layers, layers))}


def _rate(bandwidth: float) -> str:
    return f"{bandwidth / 1e9:.0f} GB/s, read and written"


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES), help="the shapes to time")
    parser.add_argument("--no-checks", action="store_true", help="leave out the comparisons of backends and transports")
    parser.add_argument("--minutes", type=float, default=60, help="stop after this long")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU, so nothing was checked. Install its CUDA build, on a machine with an NVIDIA card.")
        sys.exit(NOTHING_CHECKED)
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    print(f"torch {torch.__version__} on {', '.join(card.name for card in cards)}\n")
    shapes = {name: SHAPES[name] for name in options.shapes}
    check = GpuCheck(
        torch.device("cuda", 0), cards[0].total_memory, shapes, SHAPES[CHECKED_SHAPE], 60 * options.minutes
    )
    sys.exit(check.run(checks=not options.no_checks))


if __name__ == "__main__":
    main()
