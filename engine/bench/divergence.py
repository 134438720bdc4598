"""Measures how far each `quantization` and an FP8 cache move a model's next-token distribution, on its answers."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil, exp

import torch
from torch import Tensor

from spd.configs.schema import Config, SpeculationConfig
from spd.engine.bench.run import read_sets
from spd.engine.planning.plan import make_plan
from spd.engine.runtime.pipeline import Pipeline
from spd.stages.execution.choice import make_backend
from spd.stages.execution.stage import Stage
from spd.stages.loading.loader import LoadedModel
from spd.stages.loading.model import open_weights
from spd.stages.packet import CacheSize, PacketBuilder
from spd.stages.weights.quantising import PACKINGS

FP8_CACHE = "fp8-cache"
KINDS = (*PACKINGS, FP8_CACHE)


def scorer(config: Config, context: int) -> Callable[[list[int], int], Tensor]:
    """Returns a function of (tokens, count) that gives the log-probabilities before each of the last `count`."""
    plan, _ = make_plan(config, None)
    backend = make_backend(plan.kernels, torch.device(plan.device), getattr(torch, plan.dtype), graphs=False)
    target = LoadedModel(backend, plan.spec, open_weights(plan.source), plan.quantization)
    size = CacheSize(1 + ceil(context / backend.block_size), 2, 1, context, 1, 0, context)
    lm_head, stage = target.lm_head, Stage(target, range(plan.spec.num_layers), (), size)

    def score(tokens: list[int], count: int) -> Tensor:
        builder = PacketBuilder()
        builder.begin_segment(range(1, size.blocks), 1, len(tokens))
        for position, token in enumerate(tokens[:-1]):
            builder.add_row(token, position, backend.block_size + position)
        return lm_head(stage(builder.build(), None)[-1, -count:]).double().log_softmax(1)

    return score


@torch.inference_mode()
def divergences(config: Config, kinds: Sequence[str], max_tokens: int) -> dict[str, tuple[float, ...]]:
    """Returns each kind's mean KL(plain || packed) in nats, share of the same best tokens, and both perplexities."""
    sampling = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "seed": 0, "max_tokens": max_tokens}
    with Pipeline(config, disposable=True) as pipeline:
        maker, lines = pipeline.load().maker, [line for lines in read_sets(config).values() for line in lines]
        requests = [
            maker.make(number, line.prompt, maker.settings(number, sampling, {}), line.style)
            for number, line in enumerate(lines)
        ]
        for _ in pipeline.engine.run(requests):
            pass
    answers = [(each.prompt, each.result().token_ids) for each in requests]
    context = max(len(prompt + answer) for prompt, answer in answers)
    plain, *packed = (scorer(_with_kind(config, kind), context) for kind in (None, *kinds))
    sums = torch.zeros(len(kinds), 4, dtype=torch.float64)
    for prompt, answer in answers:
        right = plain(prompt + answer, len(answer))
        for total, score in zip(sums, packed, strict=True):
            ours = score(prompt + answer, len(answer))
            total[0] += (right.exp() * (right - ours)).sum().item()
            total[1] += (ours.argmax(1) == right.argmax(1)).sum().item()
            total[2:] -= torch.stack([each[range(len(answer)), answer].sum().cpu() for each in (ours, right)])
    means = (sums / sum(len(answer) for _, answer in answers)).tolist()
    return {kind: (*each[:2], *map(exp, each[2:])) for kind, each in zip(kinds, means, strict=True)}


def _with_kind(config: Config, kind: str | None) -> Config:
    if kind == FP8_CACHE:
        return replace(config, cache=replace(config.cache, dtype="fp8"))
    return replace(config, quantization=kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("input", nargs="?", help="a job file, or a folder of them (default: the built-in prompts)")
    parser.add_argument("--every", type=int, default=1, help="the stride through each file")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    config = Config(model=options.model, input=options.input, speculation=SpeculationConfig("none"))
    config.bench.every, config.cache.memory_fraction = options.every, 0.2  # The scorers need the rest.
    for kind, (divergence, same, ours, plain) in divergences(config, options.kinds, options.max_tokens).items():
        print(
            f"{kind:9} KL divergence {divergence:.4f} nats a token, the same best token {same:.1%}, "
            f"perplexity {ours:.4f} against {plain:.4f}"
        )


if __name__ == "__main__":
    main()
