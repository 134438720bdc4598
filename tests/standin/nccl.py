"""NCCL between the processes of one stand-in, through files in its folder.

It keeps to the worst that NCCL may do, which is what it does with large transfers on few channels:

- Nothing is buffered. A send ends only when its receive has run, and the two are matched by order alone.
- A group runs in batches, one after the other. A second transfer to or from a peer goes into the next batch.
- Starting, and the first transfer of each connection, block the host until the peers take part.
- A peer that has gone is waited for, until an abort. That leaves garbage in the pending receives.
- A collective runs on the caller's stream, and may be in a graph unless it is its communicator's first. Beside a group
  that the stream has not waited for, it could deadlock.

A transfer runs only once a host waits for it, this rank's or a peer's. Where NCCL would hang for good or corrupt data,
this raises.
"""

import json
import os
import secrets
import threading
import time
import traceback
from collections import Counter, deque
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from tests.standin import operations, streams
from tests.standin.memory import CudaFault, card_at, card_of, pointer

POLL_SECONDS = 0.002
STALL_SECONDS = 1.0  # Ranks that wait for each other for this long, and then for as long again, are deadlocked.


class Transfer(NamedTuple):
    source: int
    target: int
    number: int  # among those from `source` to `target`
    tensor: torch.Tensor

    @property
    def name(self):
        return f"{self.source}-{self.target}-{self.number}"


def _write(path, content):
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(content)
    draft.replace(path)


class Communicator:
    def __init__(self, store, rank, size):
        self.store, self._rank, self._size, self._card = store, rank, size, card_at()
        self._has_ended, self._numbers, self._groups = False, Counter(), deque()
        self._stream, self._caller, self._collectives = streams.Stream(), None, 0
        if rank == 0:
            store.set("id", secrets.token_hex(8))
        self._folder = self._card.folder / f"nccl-{store.get('id').decode()}"  # It blocks the store's client meanwhile.
        self._inbox(rank).mkdir(parents=True)
        _write(self._folder / f"joined-{rank}", f"{os.getenv('NCCL_HOSTID')} {self._card.index}".encode())
        joined = [self._folder / f"joined-{peer}" for peer in range(size)]
        self._block_until(lambda: all(path.exists() for path in joined))
        if len({path.read_text() for path in joined}) < size:
            raise dist.DistBackendError("NCCL error: Duplicate GPU detected")
        threading.Thread(target=self._serve_peers, daemon=True).start()

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def group(self, sends, receives):
        """Queues the (peer, tensor) pairs on NCCL's stream, behind the current stream's work. Returns a Work."""
        streams.refuse_in_capture("a transfer")
        if self._has_ended:
            raise dist.DistBackendError("NCCL communicator was aborted")
        edges = [(self._rank, peer) for peer, _ in sends] + [(peer, self._rank) for peer, _ in receives]
        self._connect({edge for edge in edges if edge not in self._numbers})
        batches, seen = [], Counter()
        with torch._C.DisableTorchFunction():
            for edge, (_, tensor) in zip(edges, [*sends, *receives], strict=True):
                if card_of(tensor) is not self._card or not tensor.is_contiguous():
                    raise CudaFault("NCCL needs contiguous tensors on the rank's own card")
                batches += [[]] if seen[edge] == len(batches) else []
                batches[seen[edge]].append(Transfer(*edge, self._numbers[edge], pointer(tensor)))
                seen[edge] += 1
                self._numbers[edge] += 1
        caller = streams.current(self._card)
        self._stream.wait_stream(caller)
        self._stream.queue(partial(self._run, caller, batches))
        self._groups.append(end := self._stream.mark())
        caller.unwaited += 1

        def wait():
            caller.unwaited -= 1
            streams.current(self._card).queue(end)

        return SimpleNamespace(wait=wait)

    def collective(self, join, result, tensor):
        """Queues `result = join(every rank's tensor)`."""
        if not self._caller:
            streams.refuse_in_capture("a communicator's first collective")
            self._caller = streams.current(self._card)
        streams.current(self._card).note_collective()

        def run(result, own):
            parts = [own if peer == self._rank else torch.empty_like(own) for peer in range(self._size)]
            edges = [edge for i in range(self._size) if i != self._rank for edge in ((self._rank, i), (i, self._rank))]
            self._collectives -= 1  # Their numbers are apart from the transfers'.
            self._exchange([Transfer(*edge, self._collectives, parts[edge[0]]) for edge in edges])
            result.copy_(join(parts))

        with torch._C.DisableTorchFunction():
            operations.launch(self._card, run, (result, tensor), {})

    def end(self, aborts):
        if not aborts:
            for stream in filter(None, (self._stream, self._caller)):
                stream.mark()()
        self._has_ended = True

    def _inbox(self, rank):
        """It holds the sends that wait for the rank, and a note of each receive that does."""
        return self._folder / f"inbox-{rank}"

    def _block_until(self, condition):
        while not condition() and not self._has_ended:
            time.sleep(POLL_SECONDS)

    def _connect(self, edges):
        ends = [[self._folder / f"connected-{edge[0]}-{edge[1]}-by-{rank}" for rank in edge] for edge in edges]
        for edge, paths in zip(edges, ends, strict=True):
            paths[edge.index(self._rank)].touch()
        self._block_until(lambda: all(path.exists() for paths in ends for path in paths))

    def _serve_peers(self):
        """Stands in for the card, which works on while its host does something else."""
        try:
            while not self._has_ended:
                if self._groups and (self._groups[0].is_reached or any(self._inbox(self._rank).iterdir())):
                    self._groups.popleft()()
                else:
                    if self._caller:
                        self._caller.run(lambda _: any(self._inbox(self._rank).glob("*--*")))
                    time.sleep(POLL_SECONDS)
        except Exception:  # NCCL's watchdog, too, ends the process.
            traceback.print_exc()
            os._exit(1)

    def _run(self, caller, batches):
        caller.run_ahead()  # If the caller does not wait for the group, its later work overtakes it.
        for batch in batches:
            self._exchange(batch)

    def _exchange(self, batch):
        for each in batch:
            if each.source == self._rank:
                content = each.tensor.flatten().view(torch.uint8).numpy().tobytes()
                _write(self._inbox(each.target) / each.name, self._describe(each) + b"\n" + content)
            else:
                each.tensor.flatten().view(torch.uint8).fill_(0x3C)  # plausible numbers, as a stale buffer has
                (self._inbox(each.source) / each.name).touch()
        self._finish(batch)

    def _finish(self, pending):
        since, seen, stalled = time.monotonic(), None, self._folder / f"stalled-{self._rank}"
        while (pending := [each for each in pending if not self._try(each)]) and not self._has_ended:
            time.sleep(POLL_SECONDS)
            if time.monotonic() > since + STALL_SECONDS:
                _write(stalled, json.dumps([each[:3] for each in pending]).encode())
                if (cycle := self._cycle()) and cycle == seen:
                    raise CudaFault(f"NCCL deadlock: ranks wait for these (source, target, number): {cycle}")
                since, seen = time.monotonic(), cycle
        stalled.unlink(missing_ok=True)

    @staticmethod
    def _describe(transfer):
        return f"{transfer.tensor.numel()} x {transfer.tensor.dtype}".encode()

    def _try(self, transfer):
        """Returns whether the transfer has ended."""
        letter = self._inbox(transfer.target) / transfer.name
        if transfer.source == self._rank:
            return not letter.exists()
        if not letter.exists():
            return False
        sent, _, content = letter.read_bytes().partition(b"\n")
        if sent != (wanted := self._describe(transfer)):
            raise CudaFault(f"rank {transfer.source} sent {sent.decode()}, and {wanted.decode()} was expected")
        transfer.tensor.flatten().view(torch.uint8).numpy()[:] = memoryview(content)
        (self._inbox(transfer.source) / transfer.name).unlink()
        letter.unlink()
        return True

    def _cycle(self):
        """Returns what each stalled rank waits for, if some of them wait for each other."""
        waits = {}
        for rank in range(self._size):
            with suppress(FileNotFoundError):
                waits[rank] = json.loads((self._folder / f"stalled-{rank}").read_text())
        while free := [
            rank
            for rank, transfers in waits.items()
            if all(each in waits.get(each[0] + each[1] - rank, [each]) for each in transfers)
        ]:
            del waits[free[0]]
        return waits


class P2POp(NamedTuple):
    op: object
    tensor: torch.Tensor
    peer: int
    group: Communicator | None = None


def patches():
    groups = Counter()

    def start(backend, store=None, rank=None, world_size=None, **_):
        assert backend == "nccl", "the stand-in has only NCCL's process groups"
        if store is None:
            store, rank, world_size = next(dist.rendezvous("env://"))
        dist.GroupMember.WORLD = Communicator(store, rank, world_size)

    def new_group(ranks=None, timeout=None, backend=None, **_):
        world = dist.group.WORLD
        groups[world] += 1
        ranks, store = sorted(ranks or range(world.size())), dist.PrefixStore(str(groups[world]), world.store)
        return Communicator(store, ranks.index(world.rank()), len(ranks)) if world.rank() in ranks else None

    def end(group=None, *, aborts):
        (group := group or dist.group.WORLD).end(aborts)
        if group is dist.group.WORLD:
            dist.GroupMember.WORLD = None

    def batch(ops):
        pairs = ([(each.peer, each.tensor) for each in ops if each.op is op] for op in (dist.isend, dist.irecv))
        return [(ops[0].group or dist.group.WORLD).group(*pairs)]

    yield patch.multiple(
        dist,
        init_process_group=start,
        new_group=new_group,
        destroy_process_group=partial(end, aborts=False),
        P2POp=P2POp,
        batch_isend_irecv=batch,
        all_reduce=lambda tensor, group=None: (group or dist.group.WORLD).collective(sum, tensor, tensor),
        all_gather_into_tensor=lambda result, tensor, group: group.collective(torch.cat, result, tensor),
    )
    yield patch.object(dist.distributed_c10d, "_abort_process_group", partial(end, aborts=True))
