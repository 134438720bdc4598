"""What layers need from a device: linear maps, attention over a paged KV cache, experts and recurrent state."""

import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from spd.stages.backends.sampler import SamplerKernels
from spd.stages.backends.streams import StreamKernels
from spd.stages.backends.transfers import Downloads, uploaded
from spd.stages.errors import InputError
from spd.stages.mixers import AttentionSpec
from spd.stages.packet import CacheSize, Ints, Packet
from spd.stages.parts import StreamSpec
from spd.stages.shards import ALONE
from spd.stages.spec import CLAMP_LIMIT, CLAMP_SLOPE, SILU_LIMIT, Gate, ModelSpec
from spd.stages.weights.matrix import Matrix
from spd.stages.weights.packed import Packing, Weight

if TYPE_CHECKING:
    from spd.stages.backends.records import Records, RecordView

BLOCK_SIZE = 16  # Slots per KV cache block. The native kernels need this to equal their panel width, kPanel.

# A Recorder records a function's device work once, and returns a function that replays it. Every replay writes to the
# same output tensor.
Recorder = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
Shapes = dict[str, tuple[int, ...]]  # the shapes of integer arrays, by name


@dataclass
class Norm:
    weight: Tensor  # [size], or [groups, size] for an x of [rows, groups, size]
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight.dim() > 1:
            return (torch.rms_norm(x.to(self.weight.dtype), x.shape[-1:], None, self.eps) * self.weight).to(x.dtype)
        return torch.rms_norm(x.to(self.weight.dtype), x.shape[-1:], self.weight, self.eps).to(x.dtype)


def gated(gate_and_up: Tensor, kind: Gate) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    if kind == Gate.CLAMPED:
        gate = gate.clamp(max=CLAMP_LIMIT)
        return gate * (CLAMP_SLOPE * gate).sigmoid() * (up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + 1)
    if kind == Gate.LIMITED:
        gate, up = gate.clamp(max=SILU_LIMIT), up.clamp(-SILU_LIMIT, SILU_LIMIT)
    return (F.gelu(gate, approximate="tanh") if kind == Gate.GELU else F.silu(gate)) * up


class Linear(ABC):
    """Computes residual + gate(norm(x) W^T + bias), where the norm, bias, gate and residual are optional.

    In a gated map the rows of W are [gate; up], and `Gate` says how their outputs are joined.
    """

    norm: Norm | None

    @abstractmethod
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def rows(self, indices: Tensor) -> Tensor:
        """Returns the given rows of W in the activation dtype, which is an embedding lookup."""

    def with_norm(self, norm: Norm) -> "Linear":
        """Returns this map with another norm in front. The two share W."""
        other = copy(self)
        other.norm = norm
        return other

    def overwrite(self, weight: Tensor) -> None:
        """Gives an unpacked W new values in place, so that the graphs that read it stay valid."""
        raise NotImplementedError


@dataclass
class HeadByHead:
    maps: list[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.stack([each(own) for each, own in zip(self.maps, x.transpose(0, 1).contiguous(), strict=True)], 1)


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    """An attention layer's spec and small weights. Layers with the same `index` share their keys and values."""

    index: int
    spec: AttentionSpec
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    sinks: Tensor | None = None  # [heads], in float32 or wider
    cache_scales: Tensor | None = None  # float32 [2]. An FP8 cache holds the keys and values divided by these.


class Chosen(NamedTuple):
    """The positions that the rows of sparse attention read."""

    slots: Tensor  # int32 [rows, most], in the order of their positions
    counts: Tensor  # int32 [rows]: how many of each row's are defined


class View:
    """A packet's metadata, prepared once and shared by all the layers that use one cache."""

    chosen: Chosen  # Sparse layers keep their indexer's latest result here.

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Applies RoPE, writes k and v to the KV cache, and attends.

        [rows, qkv_width] -> [rows, heads x value_dim]
        """
        raise NotImplementedError

    def attend_chosen(self, layer: AttentionLayer, qkv: Tensor, chosen: Chosen) -> Tensor:
        """As `attend`, over the chosen slots alone."""
        raise NotImplementedError

    def of(self, records: "Records") -> "RecordView":
        raise NotImplementedError

    def move(self) -> None:
        """Applies the packet's KV cache moves. Only a cache that sets `views_move` needs this."""
        raise NotImplementedError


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
    """The packets that one graph can run, and their layout in its int32 input buffer.

    The buffer holds zeros while the graph is recorded.
    """

    rows: int
    words: int  # the length of the input buffer, in int32 words

    @abstractmethod
    def holds(self, packet: Packet) -> bool: ...

    @abstractmethod
    def write(self, packet: Packet, words: Ints) -> int:
        """Writes the packet into the host's copy of the input. Returns how many leading words must be uploaded."""

    @abstractmethod
    def view(self, words: Tensor) -> View:
        """Returns a View that reads the device's copy of the input. It is called while the graph is recorded."""


class Cache(ABC):
    """The KV cache of some layers, addressed by slot.

    It may keep block tables from packet to packet, in one flat array that the sender lays out (see `SentTables`).
    """

    kept: Ints = np.zeros(0, np.int32)
    views_move = False  # whether `View.move` exists, which makes the moves part of a graph
    is_windowed = False  # whether it is the sliding-window layers' own cache, which has a limit of its own

    @abstractmethod
    def view(self, packet: Packet) -> View: ...

    @abstractmethod
    def move(self, moves: Ints) -> None: ...

    def keep_tables(self, entries: int) -> None:
        """Makes room for the kept tables. Call it before any graph is recorded."""
        self.kept = np.zeros(entries, np.int32)

    def prepare(self, packet: Packet) -> None:
        """Applies a packet's edits and moves. If the cache sets `views_move`, then `View.move` does the same."""
        if packet.edit_count:
            self.kept[packet.edited] = packet.tables
        if packet.move_count:
            self.move(packet.moves)

    def buckets(self, size: CacheSize) -> list[Bucket]:
        """Returns the buckets to record, smallest first. A cache with none runs eagerly."""
        return []

    def allocate(self) -> None:
        """Reallocates the cache after the backend's `block_limit` changes. Only those in `Backend.caches` need it."""
        raise NotImplementedError

    def fuse(self, layers: Sequence[DenseLayer]) -> Fused | None:
        """Returns one function that runs all these layers with the same results, or None if the backend has none."""
        return None


class ExpertWeights(NamedTuple):
    """One expert's two linear maps."""

    gate_up: list[Matrix]  # Their rows together are [gate; up].
    down: Matrix
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class RoutedExperts(ABC):
    fits_graphs = True  # False if the host reads the router's result
    shards = ALONE  # It was built from the experts of this shard's span.
    scales: Tensor | None = None  # [experts], in float32 or wider: a further factor on each one's output

    @abstractmethod
    def __call__(self, x: Tensor, router_logits: Tensor, given: Tensor | None = None) -> Tensor:
        """Returns the weighted sum of each row's top experts: [rows, hidden], [rows, experts] -> [rows, hidden].

        With `given`, float32 [rows, active], these are the experts, and the logits only weigh them.
        """


class DeltaLayer(NamedTuple):
    """A gated delta net layer's index in the recurrent cache, and its small weights, in float32 or wider."""

    number: int
    convolution: Tensor  # [channels, kernel]
    # [value heads]. The log of a decay is rate x softplus(a + step_bias), or floor x sigmoid(-rate (a + step_bias)).
    rate: Tensor
    step_bias: Tensor  # [value heads x decays]
    norm: Norm  # applied to each head's output


Recur = Callable[[DeltaLayer, Tensor], Tensor]  # `RecurrentCache.mix`, with one packet's inputs


class RecurrentCache(ABC):
    """The states of a stage's gated delta net layers. `stages/layers/delta.py` explains how they are rolled back."""

    fits_graphs = True  # False if the work that `mix` queues depends on the packet

    @abstractmethod
    def allocate(self, is_asleep: bool = False) -> None:
        """Makes all states anew. Asleep, it has one."""

    def shapes(self, rows: int) -> Shapes:
        """Returns the shapes to which the arrays from `advance` are padded in a graph of this many rows."""
        return {}

    @abstractmethod
    def advance(self, packet: Packet) -> dict[str, Ints]:
        """Marks the packet as run, and returns the arrays that `mix` reads. Call it exactly once per packet."""

    @abstractmethod
    def copy(self, source: int, target: int) -> None:
        """Makes state `target` a copy of state `source`, with its ring, in every layer."""

    @abstractmethod
    def move(self, moves: Ints) -> None:
        """Copies rows from spare slots into the rings. `moves` is [3, moves]: the slots, states and positions."""

    @abstractmethod
    def mix(self, layer: DeltaLayer, projected: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """Applies the convolution, the recurrence, the norm and the output gate.

        `projected` is [rows, (q k v, b, a, gate)], and the result is [rows, value heads x value dim].
        """


class Computation(Protocol):
    """Something that has graphs, such as a stage, a drafter's head or a sampler."""

    def record(self) -> None:
        """Records the computation's graphs."""

    def forget(self) -> None:
        """Drops the recorded graphs."""

    def rehearse(self) -> None:
        """Runs the largest possible packets, so that peak memory can be measured. They use only block 0."""


class Backend(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype  # of weights and caches
    activation_dtype: torch.dtype
    block_size: int
    recorder: Recorder | None = None
    block_limit = sys.maxsize  # an upper limit on the blocks of each KV cache, whatever size it was created with
    window_block_limit = sys.maxsize  # the same for a cache that `is_windowed`

    def __init__(self) -> None:
        self.downloads = Downloads()
        self.caches: WeakSet[Cache] = WeakSet()  # the KV caches that `resize` reallocates
        self.computations: WeakSet[Computation] = WeakSet()
        self.recurrent_caches: WeakSet[RecurrentCache] = WeakSet()
        self._held: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # the matrices, by their `id`
        self._on_host: dict[int, Tensor] = {}  # their values while the backend sleeps
        self._limits_awake: tuple[int, int] | None = None

    @abstractmethod
    def linear(
        self,
        pieces: Iterable[Weight],
        outputs: int,
        inputs: int,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gate: Gate = Gate.NONE,
        packing: Packing | None = None,
        all_outputs: int = 0,
    ) -> Linear:
        """Builds a linear map. `pieces` are consecutive slices of the rows of W, which is [outputs, inputs].

        With `packing`, the pieces are packed so, and stay packed. A shard's map sums as one with `all_outputs` would.
        """

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Builds a linear map for each head. With W as [heads, outputs, inputs], it takes [rows, heads, inputs]."""
        return HeadByHead([self.linear([own], *own.shape) for own in weight])

    def streams(self, spec: StreamSpec, hidden_size: int) -> StreamKernels:
        return StreamKernels(spec)

    @abstractmethod
    def cache(self, layers: Sequence[AttentionLayer], blocks: int) -> Cache:
        """The layers must have one `cache_format`."""

    @abstractmethod
    def records(
        self, layers: Sequence["Records"], blocks: int, spare_blocks: int, kin: Sequence["Records"] = ()
    ) -> Cache:
        """`kin` is all the records that one packet may read together with these."""

    @abstractmethod
    def experts(
        self, spec: ModelSpec, weights: Sequence[ExpertWeights], score_bias: Tensor | None = None
    ) -> RoutedExperts:
        """`score_bias`, [experts], comes with `spec.sigmoid_routing`."""

    @abstractmethod
    def recurrent_cache(self, spec: Any, layers: int, size: CacheSize) -> RecurrentCache:
        """`spec` is a recurrent `Mixer`, which all of the layers have."""

    @property
    @abstractmethod
    def sampler(self) -> SamplerKernels: ...

    def resize(self, blocks: int, window_blocks: int = 0) -> None:
        """Reallocates every KV cache, empty, with at most `blocks` blocks, or `window_blocks` if it `is_windowed`.

        The graphs hold the old caches' addresses, so they are recorded again.
        """
        self.block_limit, self.window_block_limit = blocks, window_blocks
        computations = list(self.computations)
        for each in computations:
            each.forget()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        for cache in list(self.caches):
            cache.allocate()
        for each in computations:
            each.record()

    def sleep(self) -> None:
        """Frees a card: the matrices go to the host, and the caches and graphs are dropped."""
        if self.device.type != "cuda":
            return
        self._limits_awake = self._limits_awake or (self.block_limit, self.window_block_limit)
        self.block_limit = self.window_block_limit = 1
        for each in list(self.computations):
            each.forget()
        for cache in list(self.caches):
            cache.allocate()
        for states in list(self.recurrent_caches):
            states.allocate(is_asleep=True)
        for key, matrix in list(self._held.items()):
            if key not in self._on_host:
                self._on_host[key] = matrix.cpu()
                matrix.set_()  # type: ignore[call-overload]
        torch.cuda.empty_cache()

    def wake_up(self) -> None:
        """If the card has no room, `sleep` undoes it."""
        if self._limits_awake:
            for key, matrix in list(self._held.items()):
                if key in self._on_host:
                    matrix.set_(self._on_host[key].to(self.device))  # type: ignore[call-overload]
                    del self._on_host[key]
            for states in list(self.recurrent_caches):
                states.allocate()
            self.resize(*self._limits_awake)
            self._limits_awake = None
            self._on_host.clear()

    def held(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Returns zeros for a part of a matrix. `sleep` takes its memory away, so nothing may keep a view of it."""
        matrix = self.zeros(*shape, dtype=dtype)
        self._held[id(matrix)] = matrix
        self._on_host.pop(id(matrix), None)  # One that has been freed may have had this id.
        return matrix

    def held_values(self, weight: Tensor) -> Tensor:
        """Returns the tensor that has a weight's values now."""
        return self._on_host.get(id(weight), weight) if id(weight) in self._held else weight

    @property
    def precise_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def norm(self, weight: Tensor, eps: float, offset: float = 0.0) -> Norm:
        # In 16 bits, 1 + w would lose most of a small w.
        dtype = self.precise_dtype if offset else self.activation_dtype
        return Norm(weight.to(self.device, dtype) + offset, eps)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Returns zeros on the device. On a CPU, each page takes up memory only once it is first written."""
        if self.device.type != "cpu" or prod(shape) == 0:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        size = prod(shape) * dtype.itemsize
        try:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise InputError(
                f"There is no memory for a buffer of {size / 1e9:.1f} GB. Lower max_batch, max_rows, max_context, "
                "speculation.width or cache.memory_fraction."
            ) from error
        return torch.frombuffer(pages, dtype=dtype).view(shape)

    def weight(self, packing: Packing | None, *shape: int) -> Weight:
        """Returns an empty matrix, or a stack of them."""
        return packing.allocate(self.held, *shape) if packing else self.held(*shape, dtype=self.dtype)

    def upload(self, values: Ints | Sequence[int]) -> Tensor:
        """Copies the values to the device as int64, without synchronising."""
        return uploaded(torch.from_numpy(np.array(values, dtype=np.int64)), self.device)
