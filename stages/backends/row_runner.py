"""Runs a function of chosen rows of hidden states, such as an LM head and its sampling, through graphs where it can."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from spd.stages.backends.graphs import row_buckets
from spd.stages.backends.interface import Backend
from spd.stages.backends.sampler import LINE, SamplingRow, Settings
from spd.stages.backends.transfers import InputBuffer

Variant = TypeVar("Variant", bound=Hashable)


class RowRunner(Generic[Variant]):
    """Has a graph for each of the `variants` of `compute`, at a few row counts.

    `compute` takes the chosen rows, [rows, hidden], their settings, and the variant. The graphs read the rows from the
    last level of `source`, the [levels, rows, hidden] buffer in which their producer leaves them.
    """

    announce: Callable[[list[int]], None] | None = None  # It is told each call's rows, with a graph's padding.

    def __init__(
        self,
        backend: Backend,
        source: Tensor,
        compute: Callable[[Tensor, Settings, Variant], Tensor],
        variants: Iterable[Variant],
        most_rows: int,
    ) -> None:
        self._backend, self._source, self.compute = backend, source, compute
        self._address = source.data_ptr()
        most = min(most_rows, backend.sampler.most_graph_rows) if backend.recorder and source.numel() else 0
        counts = row_buckets(most) if most else []
        self._keys = [(rows, variant) for variant in variants for rows in counts]
        # Entry n is the row count of the graphs that serve n rows.
        self._padded = [next(rows for rows in counts if rows >= n) for n in range(most + 1)] if most else []
        # Padding rows keep the settings of earlier calls, or these. Both are valid.
        self._lines = InputBuffer(backend.zeros(most * LINE.size // 4, dtype=torch.int32))
        self._uploaded = b""
        if most:
            self._upload(LINE.pack(*SamplingRow()) * most)
        self.graphs: dict[tuple[int, Variant], Callable[[], Tensor]] = {}
        self.record()
        backend.computations.add(self)

    def graph(self, levels: Tensor, rows: int, variant: Variant) -> Callable[[], Tensor] | None:
        if rows < len(self._padded) and levels.data_ptr() == self._address:
            return self.graphs.get((self._padded[rows], variant))
        return None

    def __call__(self, levels: Tensor, lines: list[bytes], variant: Variant) -> Tensor:
        """`lines` holds a packed `SamplingRow` for each chosen row of `levels[-1]`.

        A graph's result includes the padding rows, and lasts only until the next graph of any kind runs.
        """
        packed = b"".join(lines)
        graph = self.graph(levels, len(lines), variant)
        if self.announce:
            rows = [SamplingRow(*each).hidden_row for each in LINE.iter_unpack(packed)]
            self.announce(rows + [0] * (self._padded[len(rows)] - len(rows) if graph else 0))
        if graph:
            if packed != self._uploaded:  # greedy rows are mostly the same from tick to tick
                self._upload(packed)
            return graph()
        settings = Settings.of_lines(packed, levels.device)
        return self.compute(levels[-1][settings.hidden_rows], settings, variant)

    def record(self) -> None:
        for rows, variant in sorted(self._keys, key=lambda key: -key[0]):  # The smaller graphs reuse the memory.
            self.graphs[rows, variant] = self._record(rows, variant)

    def forget(self) -> None:
        self.graphs.clear()

    def rehearse(self) -> None:
        """Does nothing, because the driver's rehearsal samples from the whole vocabulary, which needs more memory."""

    def _upload(self, packed: bytes) -> None:
        self._lines.bytes[: len(packed)] = self._uploaded = packed
        self._lines.upload(len(packed) // 4)

    def _record(self, rows: int, variant: Variant) -> Callable[[], Tensor]:
        assert self._backend.recorder
        settings = Settings(self._lines.device.view(torch.int64).view(-1, len(SamplingRow._fields))[:rows], None)
        return self._backend.recorder(lambda: self.compute(self._source[-1][settings.hidden_rows], settings, variant))
