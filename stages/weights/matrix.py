"""A weight matrix on its way from a checkpoint to a backend. It is read only when asked, and a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spd.stages.weights.packed import Packing, Weight


@dataclass(frozen=True)
class Matrix:
    outputs: int
    inputs: int
    pieces: Callable[[], Iterator[Weight]]  # yields consecutive slices of the rows, afresh at each call
    packing: Packing | None = None
    order: Tensor | None = None  # If set, column j of the pieces multiplies input order[j].
    share: Fraction = Fraction(1)  # how much it is of the matrix that one rank alone would have

    @classmethod
    def of(cls, weight: Tensor) -> "Matrix":
        return cls(len(weight), weight.shape[1], lambda: iter([weight]))

    def changed(self, change: Callable[[Any, slice], Weight], **fields: Any) -> "Matrix":
        """Returns the matrix whose pieces are `change(piece, the piece's rows)`, with these `fields` replaced."""

        def pieces() -> Iterator[Weight]:
            start = 0
            for piece in self.pieces():
                yield change(piece, slice(start, start + len(piece)))
                start += len(piece)

        return replace(self, pieces=pieces, **fields)

    def kept(self, mask: Tensor) -> "Matrix":
        """Returns a shard's rows."""
        own, count = self.changed(lambda piece, rows: piece[mask[rows]]), int(mask.sum())
        return replace(own, outputs=count, pieces=lambda: filter(len, own.pieces()), share=Fraction(count, len(mask)))

    def alternate(self, run: int) -> "tuple[Matrix, Matrix]":
        """Deals the rows out to two matrices, `run` rows at a time."""
        second = torch.arange(self.outputs) // run % 2 == 1

        def dealt(mask: Tensor) -> Matrix:
            return self.changed(lambda piece, rows: piece[mask[rows]], outputs=self.outputs // 2)

        return dealt(~second), dealt(second)

    def taken(self, *choices: Tensor) -> "list[Matrix]":
        """Returns a matrix for each choice of rows, in its order. They share one reading, which is held in memory."""
        whole = cache(self.whole)

        def of(rows: Tensor) -> Matrix:
            return replace(self, outputs=len(rows), pieces=lambda: iter([whole()[rows]]))

        return list(map(of, choices))

    def whole(self) -> Weight:
        pieces: list[Any] = list(self.pieces())
        if self.packing is None:
            return torch.cat(pieces)
        return self.packing.of(*map(torch.cat, zip(*(piece.parts for piece in pieces), strict=True)))

    def unpacked(self) -> "Matrix":
        """Returns the matrix as plain floats, with its columns in the order of the inputs."""
        if self.packing is None:
            return self
        columns = slice(None) if self.order is None else self.order.argsort()
        return self.changed(lambda piece, _: piece.unpacked(torch.float32)[:, columns], packing=None, order=None)


def joined(matrices: Sequence[Matrix]) -> Matrix | None:
    """Returns one matrix with the rows of all, or None if they differ in their packing or in their columns' order."""
    first = matrices[0]
    for other in matrices[1:]:
        if other.packing != first.packing or (other.order is None) != (first.order is None):
            return None
        if other.order is not None and first.order is not None and not torch.equal(other.order, first.order):
            return None
    outputs = sum(each.outputs for each in matrices)
    first = replace(
        first, outputs=outputs, share=outputs / sum((each.outputs / each.share for each in matrices), Fraction())
    )
    return replace(first, pieces=lambda: (piece for each in matrices for piece in each.pieces()))
