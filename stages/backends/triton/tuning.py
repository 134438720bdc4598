"""Times launch configurations that give identical bits on the user's GPU, picks the fastest, and caches it."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from hashlib import sha256
from math import ceil
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from tqdm import tqdm
from triton.runtime.cache import get_cache_manager

from spd.stages.backends.interface import Recorder
from spd.stages.backends.torch.experts import GroupedExperts, Stack
from spd.stages.backends.torch.linear import TorchLinear
from spd.stages.backends.triton.checks.base import Checks, require_close, require_same, summary
from spd.stages.backends.triton.kernels import tiles
from spd.stages.backends.triton.kernels.card import Card
from spd.stages.backends.triton.kernels.experts import TritonExperts
from spd.stages.backends.triton.kernels.linear import TritonLinear
from spd.stages.backends.triton.kernels.norm import TritonNorm
from spd.stages.backends.triton.kernels.panels import Panels, arranged
from spd.stages.backends.triton.kernels.tiles import Tile, Tiling
from spd.stages.spec import Gate, ModelSpec
from spd.stages.weights.packed import Packing

log = logging.getLogger(__name__)

CHAIN_WIDTH, CHAIN_LENGTH = 4096, 8  # the width and number of the linear maps on which early launch is tested
PROBED_ROWS = 8

Product = Callable[[Tile, slice], Tensor]  # runs a slice of the rows of a fixed input with the given tile
Probe = Callable[[Tile], list[Tensor]]  # returns what the tile's sums lose of products that should be 0


class Choices:
    """The tuning results, stored in Triton's cache under a key of the GPU, dtype, library versions and kernel sources.

    So a file is only read by the code that wrote it, and a lost or damaged one costs only the time to tune again.
    """

    def __init__(self, card: str, dtype: torch.dtype) -> None:
        sources = [path.read_text() for path in sorted(Path(__file__).parent.rglob("*.py"))]
        self._folder = get_cache_manager(_digest([card, str(dtype), torch.__version__, triton.__version__, sources]))

    def read(self, name: str) -> Any:
        with suppress(OSError, ValueError):
            if path := self._folder.get_file(f"{_digest(name)}.json"):
                return json.loads(Path(path).read_text())
        return None

    def write(self, name: str, choice: Any) -> None:
        self._folder.put(json.dumps(choice), f"{_digest(name)}.json")


def _digest(value: Any) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()


class Tuner(Checks):
    """Adds the checks of the tiled kernels (linear maps and experts), which also choose their fastest tiles."""

    def __init__(self, card: Card, dtype: torch.dtype, recorder: Recorder | None = None) -> None:
        super().__init__(card, dtype)
        self._recorder = recorder

    @cached_property
    def _choices(self) -> Choices:
        return Choices(self.card.name, self.dtype)

    def linear(
        self, name: str, outputs: int, inputs: int, gate: Gate, packing: Packing | None = None, sliced: bool = False
    ) -> Tiling:
        candidates = tiles.candidates(self.dtype, self.card.shared_memory, 1, packing, sliced)
        count = max(candidates)
        weight, bias = self.random_weight(packing, outputs, inputs, seed=0), self.random(outputs, seed=3)
        x, residual = self.random(count, inputs, seed=1), self.random(count, outputs // (1 + bool(gate)), seed=2)
        reference = TorchLinear(weight, None, bias, gate, self.dtype)
        ours = TritonLinear(arranged(weight, self.dtype, bool(gate)), None, bias, gate, self.dtype, self.card, {})
        if packing:
            some = torch.arange(outputs - 1, -1, -ceil(outputs / 37), device=x.device)
            require_close(ours.rows(some), reference.rows(some), self.dtype)
        level, cancelling = self._level(packing, gate, outputs, inputs), self.cancelling(PROBED_ROWS, inputs)

        def run(tile: Tile, rows: slice) -> Tensor:
            return replace(ours, tiling={count: tile})(x[rows], residual[rows])

        def probe(tile: Tile) -> list[Tensor]:
            return [replace(ours, weight=level, bias=None, tiling={count: tile})(cancelling)]

        return self._tile(name, candidates, run, probe, reference(x, residual))

    def experts(self, name: str, spec: ModelSpec, packings: tuple[Packing | None, Packing | None]) -> Tiling:
        candidates = tiles.candidates(
            self.dtype, self.card.shared_memory, tiles.expert_share(spec), packings[0] or packings[1]
        )
        count, size, hidden = max(candidates), spec.expert_size, spec.hidden_size
        plain, stacks, probes = [], [], []
        maps = [
            (spec.gate, 2 * size, hidden, PROBED_ROWS),
            (Gate.NONE, hidden, size, PROBED_ROWS * spec.active_experts),
        ]
        for seed, (packing, (gate, outputs, inputs, rows)) in enumerate(zip(packings, maps, strict=True)):
            weight = self.random_weight(packing, spec.experts, outputs, inputs, seed=seed)
            bias = self.random(spec.experts, outputs, seed=4 + seed) if spec.expert_bias else None
            plain.append(Stack(weight, bias))
            stacks.append(Stack(arranged(weight, self.dtype, bool(gate)), bias))
            level = self._level(packing, gate, spec.experts, outputs, inputs)
            no_bias = None if bias is None else bias.new_zeros(level.shape[:2])
            probes.append((self.cancelling(rows, inputs), Stack(level, no_bias), gate))
        score_bias = self.random(spec.experts, seed=6, scale=0.01).float() if spec.sigmoid_routing else None
        x = self.random(count, hidden, seed=2)
        # The chosen experts' router logits must have no ties, since PyTorch may break a tie either way.
        logits = (self.random(count, spec.experts, seed=3).argsort(1) * -0.25).to(self.dtype)
        ours = TritonExperts(spec, stacks[0], stacks[1], score_bias, self.card, {})

        def run(tile: Tile, rows: slice) -> Tensor:
            return replace(ours, tiling={count: tile})(x[rows], logits[rows])

        def probe(tile: Tile) -> list[Tensor]:
            tiled, (_, members, sizes) = replace(ours, tiling={count: tile}), ours.routed(logits[:PROBED_ROWS])
            return [tiled.linear(cancelling, level, members, sizes, gate) for cancelling, level, gate in probes]

        reference = GroupedExperts(spec, GroupedExperts.maps_of(spec, plain[0], plain[1], self.dtype), score_bias)
        tiling = self._tile(name, candidates, run, probe, reference(x, logits))
        if spec.hashed_layers:
            given = self.random(count, spec.experts, seed=7).argsort(1)[:, : spec.active_experts].float().contiguous()
            require_close(replace(ours, tiling=tiling)(x, logits, given), reference(x, logits, given), self.dtype)
        return tiling

    def _level(self, packing: Packing | None, gate: Gate, *shape: int) -> Tensor | Panels:
        """Returns a `level_weight` with few outputs, which runs the same compiled kernel as a matrix of this shape."""
        *stack, outputs, inputs = shape
        weight = self.level_weight(packing, *stack, min(outputs, 64 + outputs % 32), inputs)
        return arranged(weight, self.dtype, bool(gate))

    def early_launch(self) -> bool:
        """Returns whether early launch speeds up a chain of norms and linear maps. Raises if it changes the bits."""
        if (known := self._choices.read("early launch")) is not None:
            return bool(known)
        card = self.card
        x = self.random(1, CHAIN_WIDTH, seed=0)
        norm = TritonNorm(torch.ones_like(x[0]), 1e-5, card)
        tiling = {1: tiles.candidates(self.dtype, card.shared_memory)[tiles.ROW_BUCKETS[0]][0]}
        weights = [self.random(CHAIN_WIDTH, CHAIN_WIDTH, seed=i, scale=CHAIN_WIDTH**-0.5) for i in range(CHAIN_LENGTH)]

        def chain() -> Tensor:
            y = x
            for weight in weights:
                y = TritonLinear(weight, norm, None, Gate.NONE, self.dtype, card, tiling)(y, y)
            return y

        seconds, results = [], []
        try:
            for card.early in (False, True):
                replay = self._replayed(chain)
                seconds.append(card.seconds(replay))
                results.append(replay().clone())
        finally:
            card.early = False
        require_same(results[1], results[0], "with it")
        self._choices.write("early launch", seconds[1] < seconds[0])
        return seconds[1] < seconds[0]

    def _replayed(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records `work` as a graph if the engine uses graphs, since launching a small kernel outlasts running it."""
        return self._recorder(work) if self._recorder else work

    def _tile(
        self, name: str, candidates: dict[int, list[Tile]], run: Product, probe: Probe, expected: Tensor
    ) -> Tiling:
        standard = candidates[min(candidates)][0]
        right = [run(standard, slice(None)), *probe(standard)]
        require_close(right[0], expected, self.dtype)
        require_same(run(standard, slice(-1, None)), right[0][-1:], "alone than in a batch")

        @cache
        def fault(tile: Tile) -> str | None:
            try:
                results = [run(tile, slice(None)), *probe(tile)]
                return None if all(map(torch.equal, results, right)) else "it gives other bits"
            except (triton.TritonError, RuntimeError) as error:  # It does not compile for this card, or does not fit.
                self.require_working_card(name, error)
                return summary(error)

        tiling = {bucket: Tile(*tile) for bucket, tile in self._choices.read(name) or []}
        if list(tiling) != list(candidates) or any(map(fault, tiling.values())):
            log.info("Tuning the %s for this card. Later starts will skip this.", name)
            tiling, best = {}, standard
            for bucket, options in tqdm(candidates.items(), f"tuning the {name}", leave=False, disable=None):
                usable = [tile for tile in options if not fault(tile)] or [best]
                seconds = [self.card.seconds(self._replayed(partial(run, tile, slice(bucket)))) for tile in usable]
                tiling[bucket] = best = usable[seconds.index(min(seconds))]
            self._choices.write(name, list(tiling.items()))
        if lacking := [bucket for bucket, tile in tiling.items() if tile not in candidates[bucket]]:
            log.warning(
                "The Triton %s has no usable tile for %s rows (%s). A narrower one takes its place, which is slower.",
                name, ", ".join(map(str, lacking)), fault(candidates[lacking[0]][-1]),
            )  # fmt: skip
        return tiling
