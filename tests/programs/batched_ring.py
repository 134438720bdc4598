"""Two ranks swap tensors through NcclTransport, with Gloo in NCCL's place."""

import os

import torch

from spd.comm.distributed import NcclTransport
from spd.comm.store import Placement, Store

read_end, write_end = os.pipe()
rank = int(os.fork() == 0)
if rank == 0:
    store = Store.host()
    os.write(write_end, str(store.port).encode())
else:
    store = Store.join(int(os.read(read_end, 8)))
transport = NcclTransport(store, Placement(rank, 2, rank, 2), torch.device("cpu"), backend="gloo")
mine, theirs = torch.full((100_000,), float(rank)), torch.empty(100_000)
transport.exchange([(1 - rank, mine)], [(1 - rank, theirs)])
transport.add_up(mine)
os.write(1, f"{rank}:{theirs.mean()}:{mine.mean()}\n".encode())  # in one piece: both ranks share stdout
transport.close()
if rank == 0:
    os.wait()
