"""Three ranks use the stand-in's NCCL rightly and wrongly, and write what came of each case."""

import json
import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from tests.standin import nccl

nccl.STALL_SECONDS = 0.3
nccl.Communicator._serve_peers = lambda _: None  # Each rank syncs, and so meets a fault on its own thread.
store, rank, _ = next(dist.rendezvous("env://"))


def ones(size=4):
    return torch.ones(size, device="cuda")


def exchange(sends=(), receives=(), waits=True):
    """Returns the last tensor received."""
    batch = [dist.P2POp(dist.isend, x, peer) for peer, x in sends]
    batch += [dist.P2POp(dist.irecv, x, peer) for peer, x in receives]
    (work,) = dist.batch_isend_irecv(batch) if batch else [None]
    if work and waits:
        work.wait()
    return receives[-1][1] if receives else None


def ring():
    return exchange([((rank + 1) % 3, ones() * rank)], [((rank - 1) % 3, ones())])


def reuse(waits):
    if rank == 0:
        exchange([(1, x := ones())], waits=waits)
        x.fill_(7)
    return exchange(receives=[(0, ones())]) if rank == 1 else None


def taps(count):
    """Stage 0 sends on its hidden states and `count` taps. The driver, rank 2, awaits those and stage 1's output."""
    if rank == 0:
        exchange([(2, ones())] * count)
        return exchange([(1, ones())])
    if rank == 1:
        return exchange([(2, exchange(receives=[(0, ones())]))])
    return exchange(receives=[*((0, ones()) for _ in range(count)), (1, ones())])


def send_first():
    if rank < 2:
        exchange([(1 - rank, ones())])
        exchange(receives=[(1 - rank, ones())])


def collective(waits):
    exchange([((rank + 1) % 3, ones())], [((rank - 1) % 3, ones())], waits)
    dist.all_reduce(total := ones())
    return total


CASES = {
    "a ring in one group": ring,
    "a buffer reused after the wait": lambda: reuse(waits=True),
    "a buffer reused before the wait": lambda: reuse(waits=False),
    "one transfer for each peer": lambda: taps(1),
    "two transfers for a peer": lambda: taps(2),
    "both send first": send_first,
    "sizes that differ": lambda: exchange(*[([(1, ones(4))], []), ([], [(0, ones(3))]), ()][rank]),
    "a host tensor": lambda: exchange([((rank + 1) % 3, torch.ones(4))]),
    "a collective after a transfer": lambda: collective(waits=True),
    "a collective beside a transfer": lambda: collective(waits=False),
    "two ranks on a card": None,
}


def abort_after_a_fault(case, group):
    while group is dist.group.WORLD and not case.check(["fault"]):
        threading.Event().wait(0.02)
    group.end(aborts=True)


outcomes = {}
for name, work in CASES.items():
    case = dist.PrefixStore(name, store.clone())
    torch.cuda.current_stream(int(os.environ["LOCAL_RANK"])).unwaited = 0
    try:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if work else 0)
        dist.init_process_group("nccl", store=case, rank=rank, world_size=3)
        exchange(*([(peer, ones()) for peer in range(3) if peer != rank] for _ in range(2)))  # every connection
        threading.Thread(target=abort_after_a_fault, args=(case, dist.group.WORLD), daemon=True).start()
        result = work()
        torch.cuda.synchronize()
        outcomes[name] = None if result is None else result[0].item()
    except RuntimeError as error:
        outcomes[name] = str(error)
        case.set("fault", "")
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(outcomes))
