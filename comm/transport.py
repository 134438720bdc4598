"""The interface through which the driver and worker loops talk to other ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

Transfers = Sequence[tuple[int, Tensor]]  # (peer, contiguous tensor)


class RankFailure(RuntimeError):
    """The pipeline has stopped. The message names the rank and the cause."""


class PeerLost(RankFailure):
    def __init__(self, peer: int) -> None:
        super().__init__(f"rank {peer} is gone: it crashed or was killed, perhaps for lack of memory")
        self.peer = peer


class Transport(ABC):
    """Carries messages and tensors between ranks, on two separate lanes.

    Messages go from host to host, and announce the sizes of the tensors that follow. Tensors obey NCCL's rules: there
    is no buffering and there are no tags, so sends and receives are matched by order alone, and their sizes and dtypes
    must be equal. An idle rank waits on the message lane, where NCCL's watchdog cannot time it out.
    """

    name: str
    waiting: AbstractContextManager[None] = nullcontext()  # It is entered while a collective blocks the host.

    @abstractmethod
    def post(self, peer: int, message: bytes) -> None:
        """Sends a message, and returns without waiting for the peer to take it."""

    @abstractmethod
    def take(self, peer: int) -> bytes:
        """Blocks until the peer's next message arrives, with no timeout, and returns it."""

    @abstractmethod
    def exchange(self, sends: Transfers = (), receives: Transfers = ()) -> None:
        """Runs the sends and receives concurrently, as one group. The rank's next group starts after all of them.

        A group has at most one send and one receive for each peer. NCCL would hold a second one back until the first
        ones of all peers have ended, which can deadlock.
        """

    def among(self, groups: Sequence[Sequence[int]], rank: int) -> "Collectives":
        """Returns the collectives of the rank's own group. All ranks must call it, with the same groups."""
        return Collectives(self, next((group for group in groups if rank in group), [rank]), rank)

    def check(self, thorough: bool = False) -> None:  # noqa: B027 - most transports raise in `exchange` itself
        """Raises RankFailure if what has been received may be garbage. Call it after a sync, before using the result.

        An aborted NCCL receive returns with its buffer unfilled. With `thorough`, this also finds a failure that only
        other ranks know of so far, and whose garbage they may have passed on. That takes a round trip.
        """

    @abstractmethod
    def close(self, failed: bool = False) -> None:
        """Releases the connections. If `failed` is set, it does not wait for any peer."""


@dataclass
class Collectives:
    """All of a group's ranks call these in the same order, and never between a transfer's start and its end.

    No other tensors travel between them, so the collectives have those connections to themselves.
    """

    transport: Transport
    ranks: Sequence[int]
    rank: int

    def gather(self, x: Tensor) -> Sequence[Tensor]:
        """Returns each rank's x, which must all have one shape."""
        parts = [x if peer == self.rank else torch.empty_like(x) for peer in self.ranks]
        receives = [(peer, part) for peer, part in zip(self.ranks, parts, strict=True) if peer != self.rank]
        with self.transport.waiting:
            self.transport.exchange([(peer, x) for peer, _ in receives], receives)
        return parts

    def add_up(self, x: Tensor) -> Tensor:
        first, *others = self.gather(x.contiguous())
        return sum(others, first)


class Rotated(Transport):
    """Renumbers the ranks of another transport: peer i here is rank (first + i) % size there."""

    def __init__(self, inner: Transport, first: int, size: int) -> None:
        self.name = inner.name
        self._inner = inner
        self._ranks = [(first + index) % size for index in range(size)]

    def post(self, peer: int, message: bytes) -> None:
        self._inner.post(self._ranks[peer], message)

    def take(self, peer: int) -> bytes:
        return self._inner.take(self._ranks[peer])

    def exchange(self, sends: Transfers = (), receives: Transfers = ()) -> None:
        self._inner.exchange(*([(self._ranks[peer], x) for peer, x in each] for each in (sends, receives)))

    def among(self, groups: Sequence[Sequence[int]], rank: int) -> Collectives:
        return self._inner.among([[self._ranks[peer] for peer in group] for group in groups], self._ranks[rank])

    def check(self, thorough: bool = False) -> None:
        self._inner.check(thorough)

    def close(self, failed: bool = False) -> None:
        self._inner.close(failed)
