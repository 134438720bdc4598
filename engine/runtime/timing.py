"""Times a rank's work once all ranks have loaded. All do so at once, so that they slow each other as in a job."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from statistics import median

import torch

from spd.engine.core.driver import Driver
from spd.engine.core.worker import Worker
from spd.engine.planning.topology import value_message
from spd.speculation.drafter import Drafter
from spd.speculation.policy.growth import Growth
from spd.speculation.policy.timings import MEASURED_ROWS, Curve
from spd.speculation.sampling.sampler import Sampler
from spd.speculation.tree import Guess, Node, SpareSlots, Tree
from spd.stages.backends.interface import BLOCK_SIZE, Backend
from spd.stages.block_table import BlockTable
from spd.stages.packet import PacketBuilder

ROUNDS = 5
# After each number of rounds, no further one starts once a curve has taken this long. A median needs three.
ENOUGH_SECONDS = (inf, 3.0, 6.0, 0.3, 0.3, 0.0)
IN_STEP = (inf, inf, inf, 0.0)


@torch.inference_mode()
def time_rank(loop: Worker | Driver, most_rows: int) -> dict[str, Curve]:
    """Returns the curves of `Timings` that this rank can measure. The packets belong to no sequence."""
    measure = partial(_curve, loop.target.backend, most_rows)
    in_step = loop.target.shards.is_live  # Shards must then make the same calls, however long those take.
    curves = {"stage": measure(loop.stage.runner.idle, IN_STEP if in_step else ENOUGH_SECONDS)} if loop.stage else {}
    if isinstance(loop, Worker) and loop.is_follower and in_step:
        next(loop.serve())
    if isinstance(loop, Driver):
        levels = loop.final if loop.final.numel() else loop.target.activations(1, 1).zero_()
        curves["lm_head"] = measure(partial(loop.chooser.idle, levels))
        for follower in loop.topology.followers if in_step else ():
            loop.transport.post(follower, value_message(None))
        curves["draft_pass"] = measure(loop.policy.drafter.idle_pass)
    return curves


def _curve(
    backend: Backend, most_rows: int, work: Callable[[int], object], enough: Sequence[float] = ENOUGH_SECONDS
) -> Curve:
    def seconds(rows: int) -> float:
        start = time.perf_counter()
        work(rows)
        backend.downloads.wait(backend.device)
        return time.perf_counter() - start

    seconds(1)  # The first call may allocate memory, or read pages for the first time.
    counts = [min(rows, most_rows) for rows in MEASURED_ROWS]
    rounds, start = list[list[float]](), time.perf_counter()
    while time.perf_counter() - start < enough[len(rounds)]:
        rounds.append([seconds(rows) for rows in counts])
    return [median(times) for times in zip(*rounds, strict=True)]


class Halving(Drafter):
    def guesses(self, tree: Tree, node: Node) -> list[Guess]:
        return [Guess(token, 0.5 ** (token + 1)) for token in range(8)]


def time_host(rows: int = 16) -> float:
    """Returns the host's seconds for each draft that it chooses and adds to a packet."""
    growth = Growth(Halving(), rows + 1, siblings=True)
    times = []
    for _ in range(ROUNDS):
        tree = Tree([0], Sampler(), BlockTable(BLOCK_SIZE, 1, [0] * rows), SpareSlots(range(1, rows + 1)))
        tree.decoding, tree.last_position = True, rows
        start, builder = time.perf_counter(), PacketBuilder()
        builder.begin_segment(tree.table.blocks, tree.table.state, 1)
        for _, node in growth.choose([tree], range(1, rows + 1), None):
            builder.add_row(node.token, node.position, tree.slot(node), tree.tail(node))
        builder.build()
        times.append(time.perf_counter() - start)
    return median(times) / rows
