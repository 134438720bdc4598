"""The links between cards, and estimates of the time that transfers and collectives take on them."""

import time
from typing import NamedTuple

import torch

from spd.stages.errors import InputError


class Link(NamedTuple):
    """NCCL has a quick protocol, which wastes half the bandwidth, and a plain one. The latencies are NCCL's figures."""

    quick_hop: float
    plain_hop: float
    bandwidth: float  # bytes a second, in one direction

    def seconds(self, hops: int, size: float) -> float:
        """A call in which `size` bytes cross the link, in `hops` steps."""
        quick = 6.6e-6 + hops * self.quick_hop + 2 * size / self.bandwidth
        return min(quick, 8.4e-6 + hops * self.plain_hop + size / self.bandwidth)

    def gather(self, ranks: int, size: float) -> float:
        """An all-gather around a ring, whose result has `size` bytes."""
        return self.seconds(ranks - 1, size * (ranks - 1) / ranks) if ranks > 1 else 0

    def add_up(self, ranks: int, size: float) -> float:
        return self.seconds(2 * (ranks - 1), 2 * size * (ranks - 1) / ranks) if ranks > 1 else 0


LINKS = {
    "nvlink": Link(0.6e-6, 3.4e-6, 450e9),  # an H100's
    "pcie": Link(1e-6, 5.7e-6, 25e9),  # 4.0 x16
    "pcie-no-peer": Link(2e-6, 11.4e-6, 12.5e9),  # two such hops, through host memory
    "network": Link(2.7e-6, 14e-6, 12.5e9),  # 100 Gbit/s
}


class Wiring(NamedTuple):
    name: str
    inside: Link
    per_node: int  # A network joins the nodes.

    @classmethod
    def parse(cls, setting: str, text: str, cards: int) -> "Wiring":
        name, _, count = text.lower().partition(":")
        if name not in LINKS or not (count or "1").isdecimal() or cards % (int(count or 1) or cards + 1):
            raise InputError(
                f"{setting} takes {', '.join(LINKS)}, and not {text!r}. For several nodes, add the cards in each, as "
                f"in nvlink:4. That number must divide the {cards} cards."
            )
        return cls(name, LINKS[name], int(count or (1 if name == "network" else cards)))

    @classmethod
    def measure(cls, per_node: int) -> "Wiring":
        """Takes the slowest link between neighbouring cards of this node."""
        pairs = [(card, card + 1) for card in range(per_node - 1)]
        if not pairs:
            return cls("network", LINKS["network"], 1)
        speed = min(_copy_speed(*pair) for pair in pairs)
        has_peers = all(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
        name = "pcie-no-peer" if not has_peers else "nvlink" if speed > 64e9 else "pcie"  # the most of PCIe 5.0 x16
        return cls(name, LINKS[name]._replace(bandwidth=speed), per_node)

    def among(self, first: int, last: int) -> Link:
        return self.inside if first // self.per_node == last // self.per_node else LINKS["network"]


def _copy_speed(source: int, target: int, size: int = 1 << 24) -> float:
    there, here = (torch.zeros(size, dtype=torch.uint8, device=f"cuda:{card}") for card in (target, source))
    times = []
    for _ in range(5):
        start = time.perf_counter()
        there.copy_(here)
        torch.cuda.synchronize(target)
        times.append(time.perf_counter() - start)
    return size / min(times)
