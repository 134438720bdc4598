"""The transports between processes: Gloo on CPUs, and NCCL with Gloo beside it on GPUs."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spd.comm.store import Placement, Store
from spd.comm.transport import Collectives, PeerLost, RankFailure, Transfers, Transport

# A message's first send has this fixed size. It holds the length and the first bytes; any rest is a second send.
FRAME_BYTES = 4096
TENSOR, FRAME, REST = range(3)  # Gloo tags. Transfers with the same tag arrive in order.
# A Gloo wait that expires closes its connection for good, so deadlines are left to the Watchdog.
FOREVER = timedelta(days=365)


def _wait(peer: int, work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise PeerLost(peer) from error


class GlooTransport(Transport):
    """Sends messages and tensors over a private Gloo group, so the program's default process group is left alone."""

    name = "Gloo"

    def __init__(self, store: Store, place: Placement) -> None:
        prefixed = dist.PrefixStore("gloo", store.torch_store)
        gloo: Any = dist.ProcessGroupGloo
        self._group: Any
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=store.address)], FOREVER
            self._group = gloo(prefixed, place.rank, place.size, options)
        else:
            self._group = gloo(prefixed, place.rank, place.size, FOREVER)
        self._posted: deque[tuple[int, Any]] = deque()
        self._expected: dict[int, tuple[bytearray, Any]] = {}

    def _start(self, operation: Any, peer: int, data: Tensor | bytearray, tag: int) -> Any:
        tensor = data if isinstance(data, Tensor) else torch.frombuffer(data, dtype=torch.uint8)
        try:
            return operation([tensor], peer, tag)
        except RuntimeError as error:
            raise PeerLost(peer) from error

    def post(self, peer: int, message: bytes) -> None:
        data = bytearray(len(message).to_bytes(4, "little") + message).ljust(FRAME_BYTES)
        for tag, part in ((FRAME, data[:FRAME_BYTES]), (REST, data[FRAME_BYTES:])):
            if part:
                self._posted.append((peer, self._start(self._group.send, peer, part, tag)))
        # A Gloo send cannot be polled for completion. So we wait only for sends that are older than any packet still in
        # the pipeline, which have already been received.
        while len(self._posted) > 4 * self._group.size() + 16:
            _wait(*self._posted.popleft())

    def _expect(self, peer: int) -> None:
        frame = bytearray(FRAME_BYTES)
        self._expected[peer] = frame, self._start(self._group.recv, peer, frame, FRAME)

    def take(self, peer: int) -> bytes:
        if peer not in self._expected:
            self._expect(peer)
        frame, work = self._expected.pop(peer)
        _wait(peer, work)
        end = 4 + int.from_bytes(frame[:4], "little")
        rest = bytearray(max(0, end - FRAME_BYTES))
        if rest:
            _wait(peer, self._start(self._group.recv, peer, rest, REST))
        # Posting the next receive now saves that message a round trip. An empty message is the peer's last one.
        if end > 4:
            self._expect(peer)
        return bytes((frame + rest)[4:end])

    def exchange(self, sends: Transfers = (), receives: Transfers = ()) -> None:
        works = [(peer, self._start(self._group.recv, peer, x, TENSOR)) for peer, x in receives]
        works += [(peer, self._start(self._group.send, peer, x, TENSOR)) for peer, x in sends]
        for peer, work in works:
            _wait(peer, work)

    def add_up(self, tensor: Tensor) -> None:
        """Sums the tensor over all ranks, in place (an all-reduce)."""
        self._group.allreduce([tensor]).wait()

    def close(self, failed: bool = False) -> None:
        while self._posted and not failed:
            _wait(*self._posted.popleft())
        self._posted.clear()
        self._expected.clear()
        self._group = None


@dataclass
class NcclCollectives(Collectives):
    """They have a communicator of their own, and may be part of a graph."""

    group: Any

    def gather(self, x: Tensor) -> Sequence[Tensor]:
        parts = x.new_empty(len(self.ranks), *x.shape)
        dist.all_gather_into_tensor(parts, x[None], self.group)
        return [parts[sorted(self.ranks).index(rank)] for rank in self.ranks]

    def add_up(self, x: Tensor) -> Tensor:
        dist.all_reduce(x := x.contiguous(), group=self.group)
        return x


class NcclTransport(GlooTransport):
    """Sends tensors over one NCCL communicator, created at start-up, and messages over Gloo.

    Each exchange is one batch of sends and receives. The host never blocks on them: `wait` only orders the device's
    stream.
    """

    name = "NCCL"

    def __init__(self, store: Store, place: Placement, device: torch.device) -> None:
        super().__init__(store, place)
        if store.port is not None:  # spd started these ranks itself, so they are all on one host
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(device)  # Each thread has its own, and NCCL would otherwise take memory on card 0.
        self._store, self._device, self._shards = store, device, list[Any]()
        self._tensors: Any
        if not dist.is_initialized():
            prefixed = dist.PrefixStore("nccl", store.torch_store)
            dist.init_process_group(
                "nccl", store=prefixed, rank=place.rank, world_size=place.size, timeout=FOREVER, device_id=device
            )
            self._tensors = dist.group.WORLD
        elif store.port is None:  # under torchrun, the user's script already has a group over these ranks
            self._tensors = dist.new_group(backend="nccl", timeout=FOREVER, device_id=device)
        else:
            raise RuntimeError("This process already has a process group. Close the other LLM first.")
        # All ranks must take part in a group's first call.
        dist.all_reduce(torch.zeros(1, device=device), group=self._tensors)

    def exchange(self, sends: Transfers = (), receives: Transfers = ()) -> None:
        self.check()
        batch = [dist.P2POp(dist.irecv, x, peer, self._tensors) for peer, x in receives]
        batch += [dist.P2POp(dist.isend, x, peer, self._tensors) for peer, x in sends]
        for work in dist.batch_isend_irecv(batch) if batch else ():
            work.wait()

    def among(self, groups: Sequence[Sequence[int]], rank: int) -> Collectives:
        own = super().among(groups, rank)
        torch.cuda.set_device(self._device)
        for ranks in groups:
            group = dist.new_group(sorted(ranks), FOREVER, "nccl", device_id=self._device)
            if rank in ranks:
                self._shards.append(group)
                own = NcclCollectives(self, ranks, rank, group)
        # A communicator's first call must not be recorded.
        own.add_up(own.gather(torch.zeros(1, device=self._device))[0]).item()
        return own

    def check(self, thorough: bool = False) -> None:
        # Every rank posts a failure to the store before it aborts.
        if self._tensors is None or (thorough and self._store.get("failure")):
            raise RankFailure("another rank has failed")

    def add_up(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self._tensors)

    def abort(self) -> None:
        """Aborts the communicator, to unblock a host that waits for a lost transfer. Any thread may call this."""
        tensors, self._tensors = self._tensors, None
        if tensors is not None:
            for group in (*self._shards, tensors):
                dist.distributed_c10d._abort_process_group(group)

    def close(self, failed: bool = False) -> None:
        super().close(failed)
        if failed:
            self.abort()
        elif self._tensors is not None:
            for group in (*self._shards, self._tensors):
                dist.destroy_process_group(group)
