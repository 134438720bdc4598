"""The paged KV cache as one tensor, which the PyTorch, flash-attn and Triton kernels all read.

A row's tile may hold slots that the row does not see. It gives their values a weight of 0, and 0 x inf is NaN. So every
stored value is finite: where a key or a value is not, the cache gets a key of NaN and a value of 0. A mask replaces
that key's score, so exactly the rows that see it give NaN. An infinite query becomes NaN as well, since a score of -inf
would pass for a masked one. Where the value is a part of the key, the NaN goes into the key's other part. A key with
no other part is stored as NaN. Only sparse attention has such keys, and there a row's tiles hold no other row's slots.

An FP8 cache holds e4m3 codes as bytes. A finite number that is too large for them becomes the largest code.
"""

from collections.abc import Sequence

import torch

from spd.stages.backends.interface import AttentionLayer, Backend, Cache
from spd.stages.rotary import ropes_on


class PagedCache(Cache):
    def __init__(self, backend: Backend, layers: Sequence[AttentionLayer], blocks: int) -> None:
        self.backend, self.spec = backend, layers[0].spec  # The layers' heads all have this one's sizes.
        self._indices, self._most_blocks = [layer.index for layer in layers], blocks
        self.ropes = ropes_on(backend.device, (layer.spec for layer in layers))
        self.allocate()
        backend.caches.add(self)

    def allocate(self) -> None:
        """Allocates as many blocks as the backend's `block_limit` allows. The previous contents are lost."""
        backend, spec = self.backend, self.spec
        limit = backend.window_block_limit if self.is_windowed else backend.block_limit
        slots = min(self._most_blocks, limit) * backend.block_size
        shape = len(self._indices), spec.planes, slots, spec.kv_heads, spec.head_dim
        self.entries = backend.zeros(*shape, dtype=torch.uint8 if spec.fp8 else backend.dtype)
        # By index, a layer's keys and values: [slots, kv heads, dim]
        self.layers = {
            index: (planes[0], planes[-1][..., spec.head_dim - spec.value_dim :])
            for index, planes in zip(self._indices, self.entries, strict=True)
        }
