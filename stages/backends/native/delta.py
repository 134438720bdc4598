"""The gated delta net, with the recurrence in C++. A row's result is the same in any packet."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spd.stages.backends import native


@dataclass
class NativeRule:
    """`delta_rule` in ../torch/delta.py. It may overwrite `state`."""

    avx2: bool

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, kept: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        inputs = [x.float().contiguous() for x in (q, k, v, log_decay.exp(), beta, state)]
        (batch, heads, steps, key_dim), y = q.shape, torch.empty(v.shape)
        counts = None if kept is None else kept.sum((2, 3)).int().expand(batch, heads).contiguous()
        addresses = *(x.data_ptr() for x in (*inputs, y)), 0 if counts is None else counts.data_ptr()
        sizes = batch * heads, steps, key_dim, v.shape[-1], log_decay.shape[-1]
        native.kernels.recur(self.avx2, addresses, sizes, torch.get_num_threads())
        return y, inputs[-1]
