"""Tensor parallelism: the ranks that share a stage are its *shards*.

A matrix is split by its outputs, and the shards gather the results. Experts and tables are dealt out, and the shards
add up results to which only one of them has contributed. So no sum is split, and every degree gives the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F


class Collectives(Protocol):
    def gather(self, x: Tensor) -> Sequence[Tensor]: ...

    def add_up(self, x: Tensor) -> Tensor: ...


class Heads(NamedTuple):
    """A shard's heads, and the groups that they belong to. A group shares a KV head."""

    groups: range
    heads: range


@dataclass(eq=False)
class Shards:
    index: int = 0
    count: int = 1
    collectives: Collectives | None = None
    # Ranks warm up and rehearse each at its own pace. Until this is set, each uses its own part in place of all.
    is_live: bool = False

    @property
    def all(self) -> list["Shards"]:
        return [Shards(index, self.count) for index in range(self.count)]

    def span(self, total: int) -> range:
        return range(total * self.index // self.count, total * (self.index + 1) // self.count)

    def heads(self, groups: int, heads: int) -> Heads:
        """With fewer groups than shards, several shards have the same group, and share out its heads."""
        size = heads // groups
        if groups >= self.count:
            own = self.span(groups)
            return Heads(own, range(own.start * size, own.stop * size))
        owners = [index * groups // self.count for index in range(self.count)]
        group = owners[self.index]
        own = Shards(self.index - owners.index(group), owners.count(group)).span(size)
        return Heads(range(group, group + 1), range(group * size + own.start, group * size + own.stop))

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Joins the first `widths` columns of the shards' x, in their order."""
        x = F.pad(x, (0, missing)) if (missing := max(widths) - x.shape[1]) else x.contiguous()
        parts = peers.gather(x) if (peers := self._peers(x)) else [x] * self.count
        return torch.cat([x if x.shape[1] == n else x[:, :n] for x, n in zip(parts, widths, strict=True)], 1)

    def add_up(self, x: Tensor) -> Tensor:
        """At each place, x must be 0 on all shards but one. It may be overwritten."""
        return peers.add_up(x) if (peers := self._peers(x)) else x

    def _peers(self, x: Tensor) -> Collectives | None:
        return self.collectives if self.is_live or (x.is_cuda and torch.cuda.is_current_stream_capturing()) else None


ALONE = Shards()


def mask_of(own: range, total: int) -> Tensor:
    return F.pad(torch.ones(len(own), dtype=torch.bool), (own.start, total - own.stop))
