"""The CPU backend: weights and caches in the model's dtype, activations and sums in float32."""

import mmap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from math import ceil, prod

import torch
from torch import Tensor

from spd.stages.backends import native
from spd.stages.backends.interface import AttentionLayer, Cache, Linear, Norm, RecurrentCache
from spd.stages.backends.native.arguments import PANEL, SAME_SIZE, STORAGE, address
from spd.stages.backends.native.cache import NativeCache
from spd.stages.backends.native.delta import NativeRule
from spd.stages.backends.native.sampler import NativeSampler
from spd.stages.backends.sampler import SamplerKernels
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.torch.delta import TorchRecurrentCache
from spd.stages.errors import InputError
from spd.stages.mixers import DeltaSpec
from spd.stages.packet import CacheSize
from spd.stages.spec import Gate
from spd.stages.weights.packed import Packed, Packing, Weight

ARENA_BYTES = 256 << 20


def huge_pages(size: int) -> Tensor:
    """Returns `size` zero bytes, in huge pages where the system has them, since those are faster to stream through."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has MADV_HUGEPAGE.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class NativeBackend(TorchBackend):
    """Runs linear maps, attention, the recurrence and sampling in C++. Routing, records and streams run in PyTorch."""

    def __init__(self, dtype: torch.dtype, avx2: bool = True) -> None:
        if native.MISSING:
            raise InputError(f"On this node {native.MISSING}. Or run with kernels=torch.")
        super().__init__(torch.device("cpu"), dtype)
        self.avx2 = avx2 and bool(native.kernels.HAS_AVX2)
        self.avx512 = self.avx2 and bool(native.kernels.HAS_AVX512)
        self.name = f"native kernels ({'AVX-512' if self.avx512 else 'AVX2' if self.avx2 else 'portable'})"
        self.activation_dtype = torch.float32
        self._arena = torch.empty(0, dtype=torch.uint8)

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
        # The last dimension and the dtype of each of W's parts: its weights, or those of `Packed.parts`.
        layout = [(inputs, self.dtype)]
        if packing:
            groups = ceil(inputs / packing.group)
            layout = [(inputs * packing.code.bits // 32, torch.int32), (groups, packing.scale_dtype)]
            layout += [(groups, torch.uint8)] * packing.has_zeros + [(1, torch.float32)] * packing.has_factors
        parts = [self._allocate(dtype, ceil(outputs / PANEL), width, PANEL) for width, dtype in layout]
        start = 0
        for piece in pieces:
            sources = (
                [piece.codes.contiguous().view(torch.int32), *piece.parts[1:]] if isinstance(piece, Packed) else [piece]
            )
            for panels, rows in zip(parts, sources, strict=True):
                _fill_panels(panels, rows, start)
            start += len(piece)
        return NativeLinear(self, parts, packing, (outputs, inputs), norm, None if bias is None else bias.float(), gate)

    def cache(self, layers: Sequence[AttentionLayer], blocks: int) -> Cache:
        return NativeCache(self, self.avx2, layers, blocks)

    def recurrent_cache(self, spec: DeltaSpec, layers: int, size: CacheSize) -> RecurrentCache:
        return TorchRecurrentCache(self, spec, layers, size, NativeRule(self.avx2))

    @cached_property
    def sampler(self) -> SamplerKernels:
        return NativeSampler()

    def _allocate(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Takes room from the current arena of huge pages, in which matrices lie end to end."""
        size = prod(shape) * dtype.itemsize
        padded = ceil(size / 64) * 64
        if padded > len(self._arena):
            self._arena = huge_pages(max(padded, ARENA_BYTES))
        taken, self._arena = self._arena[:size], self._arena[padded:]
        return taken.view(dtype).view(shape)


def _fill_panels(panels: Tensor, rows: Tensor, start: int) -> None:
    """Copies `rows`, [count, width], into `panels`, [panels, width, PANEL], from row `start` on."""
    while len(rows):
        panel, lane = divmod(start, PANEL)
        whole = 0 if lane else len(rows) // PANEL
        count = whole * PANEL or min(PANEL - lane, len(rows))
        target = panels[panel : panel + max(whole, 1), :, lane : lane + min(count, PANEL)]
        target.copy_(rows[:count].reshape(len(target), -1, rows.shape[1]).transpose(1, 2))
        rows, start = rows[count:], start + count


class NativeLinear(Linear):
    def __init__(
        self,
        backend: NativeBackend,
        parts: list[Tensor],
        packing: Packing | None,
        shape: tuple[int, int],
        norm: Norm | None,
        bias: Tensor | None,
        gate: Gate,
    ) -> None:
        # `fixed` holds raw addresses, so these references keep the tensors alive.
        self._parts, self.norm, self._bias = parts, norm, bias
        self._bits = [part.view(SAME_SIZE[part.element_size()]).numpy() for part in parts]
        self._packing, (outputs, self.inputs) = packing, shape
        self._width = outputs // 2 if gate else outputs
        self._rebuild = partial(NativeLinear, backend, parts, packing, shape, bias=bias, gate=gate)
        weight, scales, last = [*(part.data_ptr() for part in parts), 0, 0][:3]
        self.fixed = (
            backend.avx2,
            backend.avx512,
            weight,
            address(norm.weight, self.inputs) if norm else 0,
            0 if bias is None else address(bias, outputs),
            norm.eps if norm else 0.0,
            packing.code if packing else STORAGE[backend.dtype],
            self.inputs,
            outputs,
            gate,
            scales,
            *((0, last) if packing and packing.has_factors else (last, 0)),
            *((STORAGE[packing.scale_dtype], packing.group) if packing else (0, 0)),
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        y = x.new_empty((rows, self._width))
        added = 0 if residual is None else address(residual, self._width)
        threads = torch.get_num_threads()
        native.kernels.linear(self.fixed, address(x, self.inputs), added, y.data_ptr(), rows, threads)
        return y

    def rows(self, indices: Tensor) -> Tensor:
        panels, lanes = divmod(indices.numpy(), PANEL)  # NumPy indexes a few rows several times faster
        pairs = zip(self._bits, self._parts, strict=True)
        weight, *rest = (torch.from_numpy(bits[panels, :, lanes]).view(part.dtype) for bits, part in pairs)
        if self._packing is None:
            return weight.float()
        return self._packing.of(weight.contiguous().view(torch.uint8), *rest).unpacked(torch.float32)

    def with_norm(self, norm: Norm) -> Linear:
        return self._rebuild(norm=norm)

    def overwrite(self, weight: Tensor) -> None:
        (panels,) = self._parts
        _fill_panels(panels, weight, 0)
