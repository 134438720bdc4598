"""Paged attention through PyTorch's SDPA, which needs each request's context copied out of the KV cache.

It makes one call per segment, with shapes that vary by packet, so it runs eagerly.
"""

import threading
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from math import ceil, sqrt

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from spd.stages.backends.interface import AttentionLayer, Chosen, View
from spd.stages.backends.paged import PagedCache
from spd.stages.packet import HORIZON, POSITION, SLOT, TABLE_START, TAIL_LENGTH, TAIL_START, Ints, Packet
from spd.stages.rotary import cos_sin, rotate
from spd.stages.weights.packed import FP8_LARGEST

# PyTorch prefers cuDNN on some cards, and cuDNN spends tens of milliseconds on a plan for each new shape.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SPARSE_ROWS = 32  # In sparse attention each row has its own copy of its keys, so only this many run at once.
_CHOOSING_SDPA = threading.Lock()  # The choice is the whole process's, whose threads may be several ranks.


@contextmanager
def _without_cudnn() -> Iterator[None]:
    with _CHOOSING_SDPA, sdpa_kernel(WITHOUT_CUDNN):
        yield


class SdpaCache(PagedCache):
    def view(self, packet: Packet) -> View:
        return SegmentView(self, packet)

    def move(self, moves: Ints) -> None:
        # The moves run in order, because two of them may target the same slot and the later one must win.
        for source, target in moves.tolist():
            self.entries[:, :, target] = self.entries[:, :, source]

    def write(self, layer: AttentionLayer, plane: int, slots: Tensor, x: Tensor) -> None:
        """Stores keys in plane 0, or values in plane 1."""
        if layer.spec.fp8:
            x = x.float() if layer.cache_scales is None else x.float() / layer.cache_scales[plane]
            x = x.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)
        self.layers[layer.index][plane].index_copy_(0, slots, x)

    def read(self, layer: AttentionLayer, plane: int, slots: Tensor) -> Tensor:
        x = self.layers[layer.index][plane][slots]
        if layer.spec.fp8:
            x = x.view(torch.float8_e4m3fn).to(self.backend.precise_dtype)
            x = (x if layer.cache_scales is None else x * layer.cache_scales[plane]).to(self.backend.dtype)
        return x

    def tables_of(self, packet: Packet) -> Ints:
        """Returns the array in which the packet's rows have their TABLE_START."""
        return self.kept if packet.uses_kept_tables else packet.tables

    def home_slots(self, tables: Tensor) -> Tensor:
        """Expands block tables into the slot of each position: [..., blocks] -> [..., positions]."""
        size = self.backend.block_size
        return (tables[..., None] * size + torch.arange(size, device=tables.device)).flatten(-2)


@dataclass
class MaskedKeys:
    """The KV cache slots that a batch of rows reads, with a mask that says which row sees which slot."""

    slots: Tensor  # [batch, keys]
    visible: Tensor  # [batch, rows, keys]
    distance: Tensor  # [batch, rows, keys]: the row's horizon minus the key's position
    least_horizon: int  # No row's horizon is lower, and the keys up to here stand in the order of their positions.
    _reads: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # the slots and the mask, by window size

    @classmethod
    def of_segment(cls, cache: SdpaCache, packet: Packet, rows: Ints) -> "MaskedKeys":
        backend = cache.backend
        horizons, tail_lengths = rows[:, HORIZON], rows[:, TAIL_LENGTH]
        at_home = horizons + 1 - tail_lengths
        length = int(at_home.max())
        table_start = rows[0, TABLE_START]
        table = backend.upload(cache.tables_of(packet)[table_start : table_start + ceil(length / backend.block_size)])
        slots = cache.home_slots(table)[:length]
        key_positions = torch.arange(length, device=backend.device)
        visible = key_positions < backend.upload(at_home)[:, None]
        if tail_lengths.any():  # Each row's tail is appended as extra keys that only that row sees.
            owners = np.repeat(np.arange(len(rows)), tail_lengths)
            tails = np.arange(len(owners)) + rows[0, TAIL_START]
            tail_positions = at_home[owners] + tails - rows[owners, TAIL_START]
            slots = torch.cat([slots, backend.upload(packet.tails[tails])])
            key_positions = torch.cat([key_positions, backend.upload(tail_positions)])
            owned = backend.upload(owners) == torch.arange(len(rows), device=backend.device)[:, None]
            visible = torch.cat([visible, owned], 1)
        distance = backend.upload(horizons)[:, None] - key_positions
        return cls(slots[None], visible[None], distance[None], int(at_home.min()) - 1)

    def attend(self, cache: SdpaCache, layer: AttentionLayer, q: Tensor) -> Tensor:
        """Attends over the slots. Both q and the result are [batch, rows, heads, dim]."""
        batch, rows, heads, dim = q.shape
        group, window = heads // layer.spec.kv_heads, layer.spec.window
        if window not in self._reads:
            slots, mask = self._within(window) if window else (self.slots, self.visible)
            self._reads[window] = slots, mask[:, None].repeat(1, 1, group, 1)
        slots, mask = self._reads[window]
        keys, values = (cache.read(layer, plane, slots).transpose(1, 2) for plane in (0, 1))
        if rows > 1:
            first = 0 if window else self.least_horizon + 1  # Every row sees the keys before this one.
            q = _take_over_nans(q, keys[:, :, first:], mask[:, 0, :rows, first:])
        # The query heads that share a KV head are treated as extra rows, so the keys need not be repeated.
        q = q.transpose(1, 2).reshape(batch, -1, group * rows, dim)
        if layer.sinks is not None:  # A sink is one more key and value of zeros, whose score comes from the mask.
            keys, values = (F.pad(x, (0, 0, 0, 1)) for x in (keys, values))
            sinks = layer.sinks.to(q.dtype).view(-1, group, 1).repeat_interleave(rows, 1).expand(batch, -1, -1, -1)
            mask = torch.cat([torch.where(mask, torch.zeros_like(sinks), -torch.inf), sinks], -1)
        with _without_cudnn() if q.is_cuda else nullcontext():
            y = F.scaled_dot_product_attention(q, keys, values, mask, scale=layer.spec.score_scale / sqrt(dim))
        return y.reshape(batch, heads, rows, -1).transpose(1, 2)

    def _within(self, window: int) -> tuple[Tensor, Tensor]:
        """Returns the slots and the mask for a sliding window.

        A block before the window may be another request's by now, and even a masked NaN would make SDPA's result NaN.
        So a slot that no row sees is replaced by one that a row does see.
        """
        first = max(0, self.least_horizon + 1 - window)
        slots, mask = self.slots[:, first:], (self.visible & (self.distance < window))[..., first:]
        seen = mask.any(1)
        return slots.where(seen, slots.gather(1, seen.int().argmax(1, keepdim=True))), mask


def _take_over_nans(q: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
    """Clears the NaNs in `keys`, and returns q with NaN in the rows that see one.

    SDPA adds its mask to the scores, so a key of NaN would also spoil the rows that do not see it.
    """
    spoiled = (visible & keys.isnan().any((1, 3))[:, None]).any(2)
    keys.nan_to_num_()
    return q.masked_fill(spoiled[..., None, None], torch.nan)


class PagedView(View):
    def __init__(self, cache: SdpaCache, packet: Packet) -> None:
        self.cache = cache
        positions, self._slots = cache.backend.upload(packet.rows[:, [POSITION, SLOT]].T)
        self._positions = positions
        self._cos_sin = {rope: cos_sin(positions, *own, cache.backend.dtype) for rope, own in cache.ropes.items()}

    @abstractmethod
    def _read(self, layer: AttentionLayer, q: Tensor) -> Tensor:
        """Attends over the KV cache. q is [rows, heads, dim], and the result must be reshapeable to that."""

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        return self._read(layer, self._store(layer, qkv)).reshape(len(qkv), -1)

    def _store(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Applies the norms and RoPE, and writes to the KV cache. Returns the queries, [rows, heads, dim]."""
        spec, heads = layer.spec, layer.spec.heads
        qk, v = qkv.view(len(qkv), -1, spec.head_dim).tensor_split([heads + spec.kv_heads], 1)
        if layer.q_norm and layer.k_norm:
            qk = torch.cat([layer.q_norm(qk[:, :heads]), layer.k_norm(qk[:, heads:])], 1)
        qk = rotate(qk, *self._cos_sin[spec.rope])
        # x - x is 0 if x is finite, and otherwise NaN. See stages/backends/paged.py.
        q, k = (qk + (qk - qk)).tensor_split([heads], 1)
        if spec.latent is None:
            self.cache.write(layer, 0, self._slots, k + (v - v))
            self.cache.write(layer, 1, self._slots, v.nan_to_num(0.0, 0.0, 0.0))
        elif spec.latent == spec.head_dim:
            self.cache.write(layer, 0, self._slots, k)
        else:
            k, v = k.tensor_split([spec.head_dim - spec.latent], 2)
            self.cache.write(layer, 0, self._slots, torch.cat([k + (v - v).sum(2, True), v.nan_to_num(0.0)], 2))
        growth, period = spec.query_growth
        return q * (1 + growth * (self._positions // period).log1p()).to(q.dtype)[:, None, None] if growth else q


class SegmentView(PagedView):
    def __init__(self, cache: SdpaCache, packet: Packet) -> None:
        super().__init__(cache, packet)
        self._sizes = packet.segments[:, 1].tolist()
        self._keys = [
            MaskedKeys.of_segment(cache, packet, packet.rows[first : first + size])
            for first, size in packet.segments[:, :2].tolist()
        ]

    def _read(self, layer: AttentionLayer, q: Tensor) -> Tensor:
        parts = zip(self._keys, q[None].split(self._sizes, 1), strict=True)
        return torch.cat([keys.attend(self.cache, layer, part) for keys, part in parts], 1)

    def attend_chosen(self, layer: AttentionLayer, qkv: Tensor, chosen: Chosen) -> Tensor:
        slots, counts = chosen
        distance = counts[:, None, None] - 1 - torch.arange(slots.shape[1], device=qkv.device)
        slots = slots.where(distance[:, 0] >= 0, slots[:, :1])  # Even a masked NaN would spoil SDPA's result.
        parts = zip(*(x.split(SPARSE_ROWS) for x in (slots, distance, self._store(layer, qkv)[:, None])), strict=True)
        results = [MaskedKeys(own, apart >= 0, apart, 0).attend(self.cache, layer, q) for own, apart, q in parts]
        return torch.cat(results).flatten(1)
