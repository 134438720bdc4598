"""Runs packets through CUDA graphs. The KV cache decides which graphs are recorded, and lays out their inputs."""

from collections.abc import Callable
from math import ceil, prod
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.interface import Backend, Bucket, Cache, Shapes, View
from spd.stages.packet import CacheSize, Ints, Packet, largest_packets

# A forward pass. Its dict holds the caller's integer arrays, on the device, and the hidden states under "hidden".
# Dimension -2 of its result is the packet's rows.
Compute = Callable[[View, dict[str, Tensor]], Tensor]

NEARLY_FREE_ROWS = 128  # Up to this many rows, reading the weights dominates, so padding costs little.


class CudaRecorder:
    """Captures a function as a CUDA graph, and returns a function that replays it.

    A rank's graphs share one memory pool. That is safe because they never run at once and their results are copied out.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._alive: WeakSet[Callable[[], Tensor]] = WeakSet()

    def __call__(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if not self._alive:  # A pool is freed with its last graph, and its handle cannot be reused.
            self._pool = torch.cuda.graph_pool_handle()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # This warm-up loads kernels and allocates workspaces, which is not allowed in a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            output = function()

        def replay() -> Tensor:
            graph.replay()
            return output

        self._alive.add(replay)
        return replay


def doublings(first: int, last: int) -> list[int]:
    return [last] if first >= last else [first, *doublings(2 * first, last)]


def row_buckets(most: int) -> list[int]:
    """Returns the row counts that get a graph: the powers of two below `most`, and `most` itself.

    From NEARLY_FREE_ROWS up, padding costs time, so the midpoints between the powers get a graph too.
    """
    powers = doublings(1, most)
    return sorted({*powers, *(rows * 3 // 2 for rows in powers if NEARLY_FREE_ROWS <= rows < most * 2 / 3)})


class PaddedArrays:
    """Lays out named int64 arrays of fixed shapes in one int32 buffer.

    The padding is zeros, which address block 0 and state 0. Those belong to no request.
    """

    def __init__(self, shapes: Shapes) -> None:
        self._places: dict[str, tuple[slice, tuple[int, ...]]] = {}
        self.words = 0
        for name, shape in shapes.items():
            self._places[name] = slice(self.words, self.words + 2 * prod(shape)), shape
            self.words += 4 * ceil(prod(shape) / 2)  # Each array is aligned to 16 bytes, like a new tensor.

    def write(self, arrays: dict[str, Ints], words: Ints) -> None:
        words[: self.words] = 0
        for name, values in arrays.items():
            place, shape = self._places[name]
            words[place].view(np.int64).reshape(shape)[tuple(map(slice, values.shape))] = values

    def views(self, words: Tensor) -> dict[str, Tensor]:
        return {name: words[place].view(torch.int64).view(shape) for name, (place, shape) in self._places.items()}


class Runner:
    """Runs `compute` through the cheapest graph that holds the packet, or eagerly if there is none.

    `shapes(rows)` gives the padded shapes of the caller's arrays. `arrays_of(packet)` gives the arrays that `rehearse`
    runs with; without it, they are zeros. Graphs are recorded at start-up, while no transfer is pending, because
    recording synchronises the whole device.
    """

    def __init__(
        self,
        backend: Backend,
        cache: Cache,
        size: CacheSize,
        compute: Compute,
        shapes: Callable[[int], Shapes],
        tails_only: bool = False,
        *,
        hidden_size: int = 0,  # the width of the hidden states that come with a packet; 0 if none do
        most_rows: int | None = None,  # the most rows in one call, if that exceeds the scheduler's `size.max_rows`
        most_graph_rows: int | None = None,
        arrays_of: Callable[[Packet], dict[str, Ints]] | None = None,
    ) -> None:
        self.backend, self.cache, self.compute = backend, cache, compute
        self._size, self._hidden_size = size, hidden_size
        self._shapes, self._arrays_of = shapes, arrays_of
        self._most_rows = most_rows or size.max_rows
        buckets = cache.buckets(size, tails_only) if backend.recorder else []
        self._arrays = {
            bucket: PaddedArrays(shapes(bucket.rows))
            for bucket in buckets
            if most_graph_rows is None or bucket.rows <= most_graph_rows
        }
        # All graphs read one input buffer. It holds the caller's arrays, followed by the bucket's layout of the packet.
        words = max((arrays.words + bucket.words for bucket, arrays in self._arrays.items()), default=0)
        self._host = np.zeros(words, np.int32)
        self._device = backend.zeros(words, dtype=torch.int32)
        rows = max((bucket.rows for bucket in self._arrays), default=0)
        self._hidden = backend.zeros(rows, hidden_size, dtype=backend.activation_dtype)
        self.graphs: dict[Bucket, Callable[[], Tensor]] = {}
        self.record()
        backend.computations.add(self)

    def __call__(
        self, packet: Packet, arrays: dict[str, Ints], hidden: Tensor | None = None, *, eager: bool = False
    ) -> Tensor:
        bucket = self.bucket(packet) if self.graphs and not eager else None
        if bucket:
            self._upload(bucket, packet, arrays, hidden)
            padded_output = self.graphs[bucket]()
            return padded_output[..., : packet.size, :].clone(memory_format=torch.contiguous_format)
        inputs = {name: self.backend.upload(values) for name, values in arrays.items()}
        return self.compute(self.cache.view(packet), inputs if hidden is None else inputs | {"hidden": hidden})

    def bucket(self, packet: Packet) -> Bucket | None:
        return next((bucket for bucket in self._arrays if bucket.holds(packet)), None)

    def record(self) -> None:
        for bucket in reversed(self._arrays):  # Largest first, so that the smaller graphs reuse its memory.
            self.graphs[bucket] = self._record(bucket)

    def forget(self) -> None:
        self.graphs.clear()

    def rehearse(self) -> None:
        backend = self.backend
        for packet in largest_packets(self._size, backend.block_size, self._most_rows):
            zeros: dict[str, Ints] = {name: np.zeros(x, np.int64) for name, x in self._shapes(packet.size).items()}
            hidden = backend.zeros(packet.size, self._hidden_size, dtype=backend.activation_dtype)
            self(packet, self._arrays_of(packet) if self._arrays_of else zeros, hidden, eager=True)

    def _record(self, bucket: Bucket) -> Callable[[], Tensor]:
        assert self.backend.recorder
        arrays = self._arrays[bucket]
        inputs = arrays.views(self._device.zero_()) | {"hidden": self._hidden[: bucket.rows]}
        return self.backend.recorder(lambda: self.compute(bucket.view(self._device[arrays.words :]), inputs))

    def _upload(self, bucket: Bucket, packet: Packet, arrays: dict[str, Ints], hidden: Tensor | None) -> None:
        padded = self._arrays[bucket]
        padded.write(arrays, self._host)
        end = padded.words + bucket.write(packet, self._host[padded.words :])
        # The host buffer is pageable, not pinned, so it can be overwritten as soon as this call returns.
        self._device[:end].copy_(torch.from_numpy(self._host[:end]), non_blocking=True)
        if hidden is not None:
            self._hidden[: packet.size] = hidden
            # Zeroed padding rows all choose the same experts. Stale ones would each cause other experts to be read.
            if packet.size < bucket.rows:
                self._hidden[packet.size : bucket.rows].zero_()
