"""What layers need from a device: linear maps, attention over a paged KV cache, experts and recurrent state."""

import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Protocol
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.sampler import SamplerKernels
from spd.stages.packet import CacheSize, Ints, Packet
from spd.stages.spec import ModelSpec

BLOCK_SIZE = 16  # slots; the native kernels keep a block as one panel

# Records a function's device work once, and returns what replays it into the same output tensor.
Recorder = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
Shapes = dict[str, tuple[int, ...]]  # of named integer arrays


@dataclass
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x.to(self.weight.dtype), x.shape[-1:], self.weight, self.eps).to(x.dtype)


class Linear(ABC):
    """residual + gate(norm(x) W^T + bias), each part optional. A gated map's outputs are [gate; up]."""

    @abstractmethod
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def rows(self, indices: Tensor) -> Tensor:
        """Rows of W as activations: an embedding lookup."""


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    """One layer's part of a cache, and how it attends."""

    index: int
    window: int  # 0: none
    q_norm: Norm | None
    k_norm: Norm | None


class View(ABC):
    """A packet, made ready once for all the layers that attend over one cache."""

    @abstractmethod
    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Rotates, stores and attends: [rows, (heads + 2 kv_heads) dim] -> [rows, heads dim]."""


class DenseLayer(NamedTuple):
    """A plain decoder layer's parts, in the order in which they run."""

    qkv: Linear
    attention: AttentionLayer
    output: Linear
    gate_up: Linear
    down: Linear
    is_output: bool


Fused = Callable[[View, Tensor], Tensor]  # [rows, hidden] -> [output layers, rows, hidden]


class Bucket(ABC):
    """The packets that one graph serves, and how they are laid out in its int32 input, which starts as zeros."""

    rows: int
    words: int  # the input's length

    @abstractmethod
    def holds(self, packet: Packet) -> bool: ...

    @abstractmethod
    def write(self, packet: Packet, words: Ints) -> int:
        """Fills the host's copy of the input. Returns how many leading words the device needs."""

    @abstractmethod
    def view(self, words: Tensor) -> View:
        """Called while the graph is recorded, with the device's copy."""


class Cache(ABC):
    """Keys and values of some layers, addressed by slot."""

    @abstractmethod
    def view(self, packet: Packet) -> View: ...

    @abstractmethod
    def move(self, moves: Ints) -> None: ...

    def buckets(self, size: CacheSize, tails_only: bool) -> list[Bucket]:
        """The graphs worth recording, cheapest first. `tails_only` promises that every packet has tails."""
        return []

    def allocate(self) -> None:
        """Follows a change of the backend's `block_limit`. Only a cache that is among its `caches` needs this."""
        raise NotImplementedError

    def fuse(self, layers: Sequence[DenseLayer]) -> Fused | None:
        """All these layers as one call with the same results, if the backend has one."""
        return None


class ExpertWeights(NamedTuple):
    """The rows of one expert's two matrices, in pieces."""

    gate_up: Iterable[Tensor]
    down: Iterable[Tensor]


class RoutedExperts(ABC):
    most_graph_rows = sys.maxsize  # with more, the host must wait for the router

    @abstractmethod
    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        """The weighted sum of each row's best experts: [rows, hidden] and [rows, experts] -> [rows, hidden]"""


class DeltaLayer(NamedTuple):
    """One gated delta net layer's part of a recurrent cache, and its small weights, in float32 or wider."""

    number: int
    convolution: Tensor  # [channels, kernel]
    rate: Tensor  # [value heads]; the log of a step's decay is rate * softplus(a + step_bias)
    step_bias: Tensor
    norm: Norm  # of a head's output


class RecurrentCache(ABC):
    """The states of a stage's gated delta net layers. `stages/layers/delta.py` explains how they are rolled back."""

    needs_eager = False  # whether the packet last given to `advance` cannot be replayed as a graph

    @abstractmethod
    def shapes(self, rows: int) -> Shapes:
        """Of the arrays that `advance` returns, padded for a graph."""

    @abstractmethod
    def advance(self, packet: Packet) -> dict[str, Ints]:
        """Called once for each packet. Returns the arrays that `mix` reads."""

    @abstractmethod
    def mix(self, layer: DeltaLayer, projected: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """Convolves, recurs, normalises and gates: [rows, (q k v, b, a, gate)] -> [rows, value heads x dim]"""


class Computation(Protocol):
    """Something that runs packets over a cache, such as a stage or a drafter's head."""

    def record(self) -> None:
        """Records its graphs."""

    def forget(self) -> None:
        """Drops them."""

    def rehearse(self) -> None:
        """Runs its largest packets, in block 0."""


class Backend(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype  # of weights and caches
    activation_dtype: torch.dtype
    block_size: int
    recorder: Recorder | None = None
    block_limit = sys.maxsize  # no cache holds more blocks, whatever it asks for

    def __init__(self) -> None:
        self.caches: WeakSet[Cache] = WeakSet()  # those that follow `block_limit`
        self.computations: WeakSet[Computation] = WeakSet()

    @abstractmethod
    def linear(
        self,
        pieces: Iterable[Tensor],
        outputs: int,
        inputs: int,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> Linear:
        """`pieces` are the rows of W, in order."""

    @abstractmethod
    def cache(self, spec: ModelSpec, layers: int, blocks: int) -> Cache: ...

    @abstractmethod
    def experts(self, spec: ModelSpec, weights: Iterable[ExpertWeights]) -> RoutedExperts: ...

    @abstractmethod
    def recurrent_cache(self, spec: ModelSpec, layers: int, size: CacheSize) -> RecurrentCache: ...

    @property
    @abstractmethod
    def sampler(self) -> SamplerKernels: ...

    def resize(self, blocks: int) -> None:
        """Empties every cache, and gives it up to so many blocks. Graphs hold addresses, so they are recorded anew."""
        self.block_limit, computations = blocks, list(self.computations)
        for each in computations:
            each.forget()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        for cache in list(self.caches):
            cache.allocate()
        for each in computations:
            each.record()

    @property
    def precise_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def norm(self, weight: Tensor, eps: float, offset: float = 0.0) -> Norm:
        dtype = self.precise_dtype if offset else self.activation_dtype  # 1 + w would round w away
        return Norm(weight.to(self.device, dtype) + offset, eps)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """On a CPU, the pages are taken from the system only when they are first written."""
        if self.device.type != "cpu" or prod(shape) == 0:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        pages = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=dtype).view(shape)

    def upload(self, values: Ints | Sequence[int]) -> Tensor:
        """As int64, without waiting for the device."""
        return torch.from_numpy(np.array(values, dtype=np.int64)).to(self.device, non_blocking=True)
