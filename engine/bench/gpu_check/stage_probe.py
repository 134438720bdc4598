"""A model of random weights as one stage, which takes packets directly, with no scheduler."""

import time
from collections.abc import Callable
from dataclasses import replace
from math import ceil

import torch
from torch import Tensor

from spd.engine.bench.gpu_check.attempts import Skipped
from spd.engine.bench.shapes import CARD, Shape
from spd.speculation.sampling.sampler import Sampler
from spd.speculation.tree import SpareSlots, Tree
from spd.stages.backends.interface import Backend
from spd.stages.block_table import BlockTable
from spd.stages.execution.choice import make_backend, obstacle
from spd.stages.execution.stage import Stage
from spd.stages.families import describe_model
from spd.stages.loading.loader import LoadedModel
from spd.stages.loading.random_weights import RandomWeights
from spd.stages.packet import CacheSize, Packet, PacketBuilder

TREE_ROWS = 16


def require_kernels(kernels: str, shape: Shape) -> None:
    if reason := obstacle(kernels, torch.bfloat16, describe_model(shape)):
        raise Skipped(reason)


def random_target(shape: Shape, kernels: str, graphs: bool = True, quantization: str | None = None) -> LoadedModel:
    require_kernels(kernels, shape)
    backend = make_backend(kernels, CARD, torch.bfloat16, graphs)
    return LoadedModel(backend, describe_model(shape), RandomWeights(CARD), quantization)


def require_no_fallback(backend: Backend) -> None:
    """Otherwise PyTorch's results and times would pass for the Triton kernels'."""
    if failed := getattr(backend, "failed", None):
        raise AssertionError(f"these failed their start-up checks: {'; '.join(failed)}")


def queued_seconds(work: Callable[[], object], repeats: int, rounds: int) -> float:
    """Returns the time for each of `repeats` calls that are queued with no sync between them, in the best round."""
    times = []
    for count in [1, *[repeats] * rounds]:  # The first warms up.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / count)
    return min(times[1:])


class StageProbe:
    def __init__(self, target: LoadedModel, context: int) -> None:
        self.target, backend = target, target.backend
        context += TREE_ROWS
        self._size = CacheSize(2 + ceil(context / backend.block_size), 2, TREE_ROWS, context, TREE_ROWS, 1, TREE_ROWS)
        self._size = replace(self._size, branch_slots=2 * backend.block_size)
        self.stage = Stage(target, range(target.spec.num_layers), (), self._size)

    def packet(self, position: int, rows: int, children: int = 1) -> Packet:
        """Builds a tree of `rows` rows rooted at `position`, with `children` children per node. 1 gives a chain."""
        block = self.target.backend.block_size
        table = BlockTable(block, 1, list(range(2, self._size.blocks)))
        tree = Tree([0] * (position + 1), Sampler(), table, SpareSlots(self._size.spare_slots(block)))
        nodes = [tree.root]
        for index in range(1, rows):
            nodes.append(tree.add(nodes[(index - 1) // children], index % self.target.spec.vocab_size))
        builder = PacketBuilder()
        builder.begin_segment(table.blocks, table.state, position + 1)
        for node in sorted(nodes, key=lambda node: node.spare > 0):
            builder.add_row(node.token, node.position, tree.slot(node), tree.tail(node))
        return builder.build()

    def logits(self, packet: Packet) -> Tensor:
        return self.target.lm_head(self.stage(packet, None)[-1])
