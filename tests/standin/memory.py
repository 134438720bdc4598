"""The cards and their allocator. A device tensor is a CPU tensor whose storage has a `block`."""

import os
import threading
import weakref
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil
import torch

ALIGNMENT = 512
cards = []


class CudaFault(RuntimeError):
    """The program has done something that a card refuses, or gets wrong."""


class _Local(threading.local):
    index = 0  # the thread's current card


_local = _Local()


@dataclass(eq=False)
class Pool:
    """Memory that the allocator keeps after it is freed: the card's own cache, or that of some graphs."""

    used: int = 0
    reserved: int = 0
    graphs: weakref.WeakSet | None = None


@dataclass(eq=False)
class Block:
    card: "Card"
    pool: Pool
    size: int
    # The same bytes under another storage. Queued work holds this one, so that a block is freed when the program drops
    # it, as in PyTorch. It is None for the result of an operation that ran at once.
    backing: torch.UntypedStorage | None = field(repr=False)
    is_freed: bool = False


class Card:
    def __init__(self, index, total, folder):
        self.index, self.total, self.folder = index, total, folder
        self.device = torch.device("cuda", index)
        self.cache = Pool()
        self._pools = {self.cache}
        self._lock = threading.RLock()
        self._published = np.memmap(folder / f"card{index}-{os.getpid()}", np.int64, "w+", shape=1)
        self.reset_peaks()

    @property
    def allocated(self):
        return sum(pool.used for pool in self._pools)

    @property
    def reserved(self):
        return sum(pool.reserved for pool in self._pools)

    @property
    def free(self):
        """What no living process has reserved."""
        files = [path for path in self.folder.glob(f"card{self.index}-*") if psutil.pid_exists(_owner(path))]
        return self.total - sum(int.from_bytes(path.read_bytes(), "little") for path in files)

    def reset_peaks(self):
        self.most_allocated, self.most_reserved = self.allocated, self.reserved

    def empty_cache(self):
        with self._lock:
            for pool in self._pools:
                pool.reserved = pool.reserved if pool.graphs else pool.used
            self._published[0] = self.reserved

    def claim(self, storage, backing=None, pool=None):
        """Counts the storage as this card's memory for as long as it lives."""
        block = Block(self, pool or self.cache, -(-storage.nbytes() // ALIGNMENT) * ALIGNMENT, backing)
        with self._lock:
            pool = block.pool
            self._pools.add(pool)
            if pool.used + block.size > pool.reserved:
                self._reserve(pool, block.size)
            pool.used += block.size
            self.most_allocated = max(self.most_allocated, self.allocated)
        storage.block = block
        weakref.finalize(storage, self._release, block).atexit = False
        return block

    def _reserve(self, pool, size):
        if pool.used + size - pool.reserved > self.free:
            self.empty_cache()
            if pool.used + size - pool.reserved > (free := self.free):
                raise torch.OutOfMemoryError(f"CUDA out of memory: {size} bytes on {self.device}, with {free} free")
        pool.reserved = pool.used + size
        self._published[0] = self.reserved
        self.most_reserved = max(self.most_reserved, self.reserved)

    def _release(self, block):
        with self._lock:
            block.pool.used -= block.size
            block.is_freed = True


def _owner(path):
    return int(path.name.partition("-")[2])


def card_at(device=None):
    """Takes what torch.cuda's functions take. Without an index, that is the thread's current card."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if (index := _local.index if index is None else index) >= len(cards):
        raise CudaFault(f"invalid device ordinal {index}")
    return cards[index]


def block_of(tensor):
    return getattr(tensor.untyped_storage(), "block", None)


def card_of(tensor):
    return (block := block_of(tensor)) and block.card


def allocate(like, card, pool):
    """Returns a device tensor with the shape, strides and dtype of `like`."""
    backing = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu").untyped_storage()
    card.claim(storage := backing[:], backing, pool)
    return over(storage, like, 0)


def over(storage, like, offset):
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage, offset, like.shape, like.stride())


def pointer(tensor):
    """Returns what queued work knows of a device tensor: its memory, without keeping that allocated."""
    backing = block_of(tensor).backing
    return over(tensor.untyped_storage() if backing is None else backing, tensor, tensor.storage_offset())


def spoil(storage):
    """All bits set are NaN as a float, and -1 as an integer."""
    storage.fill_(255)


def patches():
    def properties(device=None):
        sizes = {"total_memory": card_at(device).total, "shared_memory_per_block_optin": 232_448}
        return SimpleNamespace(name="Stand-in H100", major=9, minor=0, multi_processor_count=2, **sizes)

    def of_card(name):
        return lambda device=None: getattr(card_at(device), name)

    def exchange(index):
        before, _local.index = _local.index, card_at(index).index
        return before

    _local.index = 0
    yield patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        device_count=lambda: len(cards),
        can_device_access_peer=lambda *_: False,
        current_device=lambda: _local.index,
        set_device=exchange,
        _exchange_device=exchange,
        _maybe_exchange_device=exchange,
        get_device_properties=properties,
        get_device_name=lambda device=None: properties(device).name,
        get_device_capability=lambda device=None: (9, 0),
        empty_cache=lambda: [card.empty_cache() for card in cards] and None,
        mem_get_info=lambda device=None: (card_at(device).free, card_at(device).total),
        memory_allocated=of_card("allocated"),
        memory_reserved=of_card("reserved"),
        max_memory_allocated=of_card("most_allocated"),
        max_memory_reserved=of_card("most_reserved"),
        reset_peak_memory_stats=lambda device=None: card_at(device).reset_peaks(),
    )
