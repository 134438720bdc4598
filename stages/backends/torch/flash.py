"""Paged attention through flash-attn 2, with one call per layer. It takes no mask, so tails go through SDPA."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.interface import AttentionLayer, View
from spd.stages.backends.torch.attention import MaskedKeys, PagedView, SdpaCache
from spd.stages.packet import HORIZON, TABLE_START, TAIL_LENGTH, Ints, Packet

FLASH_BLOCK_SIZE = 256  # flash-attn 2 takes no smaller page


def varlen_attention() -> Callable[..., Any]:
    """Imports flash-attn 2's kernel, or raises ImportError. flash-attn 4 has the same package name, but lacks it."""
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func


class FlashCache(SdpaCache):
    def view(self, packet: Packet) -> View:
        return FlashView(self, packet)


@dataclass
class Chains:
    """The int32 inputs of one flash-attn call.

    A chain is a run of rows at consecutive positions, which attends causally to a prefix of its block table.
    """

    row_bounds: Tensor  # [chains + 1]: the cumulative number of rows
    key_bounds: Tensor  # [chains + 1]: the cumulative context length
    tables: Tensor  # [chains, blocks]
    most_rows: int

    def attend(self, cache: SdpaCache, layer: AttentionLayer, q: Tensor) -> Tensor:
        """Attends for all chains in one call. Both q and the result are [rows, heads, dim]."""
        block_size, window = cache.backend.block_size, layer.spec.window
        keys, values = (x.unflatten(0, (-1, block_size)) for x in cache.layers[layer.index])
        return varlen_attention()(
            q,
            keys,
            values,
            cu_seqlens_q=self.row_bounds,
            cu_seqlens_k=self.key_bounds,
            max_seqlen_q=self.most_rows,
            max_seqlen_k=self.tables.shape[1] * block_size,
            softmax_scale=layer.spec.score_scale * layer.spec.head_dim**-0.5,
            causal=True,
            window_size=(window - 1, 0) if window else (-1, -1),
            block_table=self.tables,
        )


class FlashView(PagedView):
    """Chains share one flash-attn call; each tree or bidirectional block is a masked SDPA call."""

    def __init__(self, cache: SdpaCache, packet: Packet) -> None:
        super().__init__(cache, packet)
        self._masked: list[tuple[slice, MaskedKeys]] = []
        chains = []
        in_chain = np.ones(packet.size, bool)
        for first, size in packet.segments[:, :2].tolist():
            own = slice(first, first + size)
            rows = packet.rows[own]
            if rows[:, TAIL_LENGTH].any() or (np.diff(rows[:, HORIZON]) != 1).any():
                self._masked.append((own, MaskedKeys.of_segment(cache, packet, rows)))
                in_chain[own] = False
            else:
                chains.append((size, rows[-1, HORIZON] + 1, rows[0, TABLE_START]))
        self._chains = self._upload(packet, *np.array(chains).T) if chains else None
        self._chain_rows = cache.backend.upload(in_chain.nonzero()[0]) if self._masked else None

    def _upload(self, packet: Packet, sizes: Ints, lengths: Ints, table_starts: Ints) -> Chains:
        backend = self.cache.backend
        # A shorter table runs on into the next one, whose blocks flash-attn does not read for this chain.
        entries = table_starts[:, None] + np.arange(ceil(lengths.max() / backend.block_size))
        tables = self.cache.tables_of(packet).take(entries, mode="clip")
        arrays = (np.cumsum([0, *sizes]), np.cumsum([0, *lengths]), tables)
        row_bounds, key_bounds, on_device = (backend.upload(array).int() for array in arrays)
        return Chains(row_bounds, key_bounds, on_device, int(sizes.max()))

    def _read(self, layer: AttentionLayer, q: Tensor) -> Tensor:
        if self._chains and not self._masked:
            return self._chains.attend(self.cache, layer, q)
        y = torch.empty_like(q)
        if self._chains:
            y[self._chain_rows] = self._chains.attend(self.cache, layer, q[self._chain_rows])
        for rows, keys in self._masked:
            y[rows] = keys.attend(self.cache, layer, q[None, rows])[0]
        return y
