"""Linear maps that are made of others. A quantised checkpoint may have packed one map's matrices in different ways."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spd.stages.backends.interface import Backend, Linear, Norm, gated
from spd.stages.backends.precision import widened
from spd.stages.shards import Shards
from spd.stages.spec import Gate
from spd.stages.weights.matrix import Matrix, joined


def linear_of(
    backend: Backend,
    matrices: Sequence[Matrix],
    norm: Norm | None = None,
    bias: Tensor | None = None,
    gate: Gate = Gate.NONE,
) -> Linear:
    """Returns the map whose W has the rows of all `matrices`. It is a single kernel wherever they allow that."""
    if (whole := joined(matrices)) is None:
        biases = [None] * len(matrices) if bias is None else bias.split([each.outputs for each in matrices])
        parts = [linear_of(backend, [each], None, own) for each, own in zip(matrices, biases, strict=True)]
        return JoinedLinear(parts, norm, gate)
    sizes, order = (whole.outputs, whole.inputs), whole.order
    own_norm = norm if order is None else None
    stored: dict[str, Any] = {"packing": whole.packing, "all_outputs": round(whole.outputs / whole.share)}
    linear = backend.linear(whole.pieces(), *sizes, norm=own_norm, bias=bias, gate=gate, **stored)
    return linear if order is None else ReorderedLinear(linear, norm, order.to(backend.device))


class SpreadLinear(Linear):
    """A map of which `inner` gives this shard's outputs. With `input_widths`, the shards' inputs are gathered first."""

    def __init__(self, inner: Linear, shards: Shards, outputs: int, input_widths: Sequence[int] = ()) -> None:
        self._inner, self._shards, self._own, self._input_widths = inner, shards, shards.span(outputs), input_widths
        self._widths = [len(each.span(outputs)) for each in shards.all]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self._shards.gather(x, self._input_widths) if self._input_widths else x
        own = None if residual is None else residual.narrow(1, self._own.start, len(self._own)).contiguous()
        return self._shards.gather(self._inner(x, own), self._widths)

    def rows(self, indices: Tensor) -> Tensor:
        nearest = indices.clamp(self._own.start, self._own.stop - 1)
        return self._shards.add_up(self._inner.rows(nearest - self._own.start).where((nearest == indices)[:, None], 0))


@dataclass
class ReorderedLinear(Linear):
    """Gathers the inputs into the order of the matrix's columns first."""

    inner: Linear
    norm: Norm | None
    order: Tensor

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.inner((self.norm(x) if self.norm else x).index_select(1, self.order), residual)

    def rows(self, indices: Tensor) -> Tensor:
        rows = self.inner.rows(indices)
        return torch.empty_like(rows).index_copy_(-1, self.order, rows)


@dataclass
class CappedLinear(Linear):
    """Turns each output y into cap x tanh(y / cap)."""

    inner: Linear
    cap: float

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.inner(x, residual)
        return widened(y).div_(self.cap).tanh_().mul_(self.cap).to(y.dtype)

    def rows(self, indices: Tensor) -> Tensor:
        return self.inner.rows(indices)

    def with_norm(self, norm: Norm) -> Linear:
        return CappedLinear(self.inner.with_norm(norm), self.cap)


@dataclass
class JoinedLinear(Linear):
    parts: list[Linear]
    norm: Norm | None
    gate: Gate

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.norm(x) if self.norm else x
        y = torch.cat([part(x) for part in self.parts], 1)
        if self.gate:
            y = gated(widened(y), self.gate).to(x.dtype)
        return y if residual is None else y.add_(residual)

    def rows(self, indices: Tensor) -> Tensor:
        raise NotImplementedError("an embedding or an LM head is a single matrix")
