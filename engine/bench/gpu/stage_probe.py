"""A whole model of random weights as one stage, which takes packets directly, with no scheduler."""

import time
from math import ceil

import torch
from torch import Tensor

from spd.engine.bench.gpu.shapes import Shape
from spd.speculation.sampling import Sampler
from spd.speculation.tree import SpareSlots, Tree
from spd.stages.backends.choice import make_backend
from spd.stages.families import describe_model
from spd.stages.loading.loader import Target
from spd.stages.loading.random_weights import RandomWeights
from spd.stages.packet import CacheSize, Packet, PacketBuilder
from spd.stages.stage import Stage

TREE_ROWS = 16


class StageProbe:
    def __init__(self, shape: Shape, device: torch.device, kernels: str, graphs: bool, context: int) -> None:
        self.backend = backend = make_backend(kernels, device, torch.bfloat16, graphs)
        target = Target(backend, describe_model(shape), RandomWeights(device))
        context += TREE_ROWS
        self._size = CacheSize(2 + ceil(context / backend.block_size), 2, TREE_ROWS, context, TREE_ROWS, 1, TREE_ROWS)
        self._lm_head, self._vocab_size = target.lm_head, target.spec.vocab_size
        self._stage = Stage(target, range(target.spec.num_layers), (), self._size)

    def packet(self, position: int, rows: int, children: int = 1) -> Packet:
        """Builds a tree of `rows` rows rooted at `position`, with `children` children per node. 1 gives a chain."""
        block = self.backend.block_size
        tree = Tree([0] * (position + 1), Sampler(), SpareSlots(self._size.spare_slots(block)), block, 1)
        tree.blocks, nodes = list(range(2, self._size.blocks)), [tree.root]
        for index in range(1, rows):
            nodes.append(tree.add(nodes[(index - 1) // children], index % self._vocab_size))
        builder = PacketBuilder()
        builder.begin_segment(tree.blocks, tree.state, position + rows)
        for node in nodes:
            builder.add_row(node.token, node.position, tree.slot(node), tree.tail(node))
        return builder.build()

    def logits(self, packet: Packet) -> Tensor:
        return self._lm_head(self._stage(packet, None)[-1])

    def seconds(self, packet: Packet, ticks: int) -> float:
        """Returns the median time to run the packet. Each run ends in a device sync, as a tick does."""
        times = []
        for _ in range(1 + ticks):
            start = time.perf_counter()
            self.logits(packet)[0, 0].item()
            times.append(time.perf_counter() - start)
        return sorted(times[1:])[ticks // 2]
