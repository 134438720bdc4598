"""Estimates a pipeline's times from the model's sizes and the links, without running anything."""

from collections.abc import Callable
from dataclasses import dataclass

from spd.engine.planning.links import Link, Wiring
from spd.speculation.method import Method
from spd.speculation.policy.timings import MEASURED_ROWS, Curve, Timings
from spd.stages.partition import layer_ranges
from spd.stages.shards import Shards
from spd.stages.spec import ModelSpec

READS_A_SECOND = 37.5  # of a card's whole memory. That is 3 TB/s at 80 GB, and about right for other cards too.
ROWS_A_READ = 300  # the rows whose arithmetic takes as long as reading the weights
LAYER_SECONDS = 25e-6  # what a layer's kernels take in a graph, however small they are
TREE_ROWS = 16
# How often the next token is in a tree of that width. SmolLM2-1.7B's ideal speed-ups give these.
HITS_OF_WEIGHTS, HITS_OF_LOOKUP = 0.85, 0.38


@dataclass
class Cards:
    memory: float
    wiring: Wiring

    def timings(self, spec: ModelSpec, split: list[int], shards: int, draft_pass: float, dedicated: bool) -> Timings:
        """Activations and unpacked weights are taken to have 16 bits."""
        own = spec.share(Shards(0, shards))
        links = [self.wiring.among(first, first + shards - 1) for first in range(0, len(split) * shards, shards)]

        def stage(index: int, layers: range, rows: int) -> float:
            first = index * shards
            arrival = self.wiring.among(first - shards, first).seconds(1, 2 * rows * spec.width) if index else 0
            shared = sum(_collectives(spec, layer, links[index], shards, rows) for layer in layers)
            return arrival + shared + sum(self._layer(own, layer, rows) for layer in layers)

        def lm_head(rows: int) -> float:
            return self._pass(own.lm_head_bytes(2), rows) + links[-1].gather(shards, 2 * rows * spec.vocab_size)

        stages = [[stage(*each, rows) for rows in MEASURED_ROWS] for each in enumerate(layer_ranges(split))]
        return Timings(stages, _curve(lm_head), _curve(lambda _: draft_pass), dedicated_head=dedicated)

    def draft_pass(self, method: Method) -> float:
        layers = sum(self._layer(each, i, 1) for each in method.needs.models for i in range(each.num_layers))
        others = 2 * method.needs.stored_parameters + sum(each.lm_head_bytes(2) for each in method.needs.models)
        return layers + self._pass(others, 1) if others else 0

    def _layer(self, spec: ModelSpec, layer: int, rows: int) -> float:
        """Each row chooses its own experts, so more rows read more of them."""
        active, whole = spec.layer_bytes(layer, 2, active=True), spec.layer_bytes(layer, 2)
        others = (whole - active) * (1 - (1 - spec.active_experts / (spec.experts or 1)) ** (rows - 1))
        return self._pass(active, rows) + others / (READS_A_SECOND * self.memory)

    def _pass(self, size: float, rows: int) -> float:
        return LAYER_SECONDS + size * (1 + rows / ROWS_A_READ) / (READS_A_SECOND * self.memory)


def tokens_a_second(timings: Timings, method: Method) -> float:
    """For one request. A wrong guess costs a trip through the stages, and each packet of right ones a tick."""
    if method.name == "none":
        return 1 / timings.crossing(1)
    hits, stages = HITS_OF_WEIGHTS if any(timings.draft_pass) else HITS_OF_LOOKUP, len(timings.stages)

    def seconds(passes: int) -> float:
        levels = passes + 1 if stages == 1 else max(1, passes)
        return (stages - 1 + 1 / (1 - hits**levels)) * timings.tick_with_head(TREE_ROWS, passes)

    return max(1 / timings.crossing(1), 1 / (1 - hits) / min(map(seconds, range(8))))


def _collectives(spec: ModelSpec, layer: int, link: Link, shards: int, rows: int) -> float:
    has_experts, hidden = layer in spec.expert_layers, spec.hidden_size
    inner = spec.shared_expert_size if has_experts else spec.intermediate_size
    gathers = sum(link.gather(shards, 2 * rows * width) for width in (hidden, hidden, *(inner, hidden) * bool(inner)))
    return gathers + has_experts * link.add_up(shards, 2 * rows * spec.active_experts * hidden)


def _curve(seconds: Callable[[int], float]) -> Curve:
    return list(map(seconds, MEASURED_ROWS))
