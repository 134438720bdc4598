"""Builds a stage's parts in PyTorch. The other backends replace the parts that they have kernels for."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from spd.stages.backends.interface import (
    BLOCK_SIZE,
    AttentionLayer,
    Backend,
    Cache,
    ExpertWeights,
    Linear,
    Norm,
    RecurrentCache,
    RoutedExperts,
)
from spd.stages.backends.records import Records
from spd.stages.backends.sampler import SamplerKernels
from spd.stages.backends.torch.attention import SdpaCache
from spd.stages.backends.torch.delta import TorchRecurrentCache
from spd.stages.backends.torch.experts import GroupedExperts
from spd.stages.backends.torch.flash import FLASH_BLOCK_SIZE, FlashCache
from spd.stages.backends.torch.linear import TorchLinear, fill
from spd.stages.backends.torch.records import TorchRecordCache
from spd.stages.backends.torch.sampler import TorchSampler
from spd.stages.mixers import DeltaSpec
from spd.stages.packet import CacheSize
from spd.stages.spec import Gate, ModelSpec
from spd.stages.weights.packed import Packing, Weight


class TorchBackend(Backend):
    def __init__(self, device: torch.device, dtype: torch.dtype, flash: bool = False) -> None:
        super().__init__()
        self.name = "PyTorch with flash-attn" if flash else "PyTorch with SDPA"
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self.block_size = FLASH_BLOCK_SIZE if flash else BLOCK_SIZE
        self.flash = flash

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
        weight = fill(self.weight(packing, outputs, inputs), pieces)
        return TorchLinear(weight, norm, None if bias is None else bias.to(self.device, self.dtype), gate, self.dtype)

    def cache(self, layers: Sequence[AttentionLayer], blocks: int) -> Cache:
        return (FlashCache if self.flash else SdpaCache)(self, layers, blocks)

    def records(self, layers: Sequence[Records], blocks: int, spare_blocks: int, kin: Sequence[Records] = ()) -> Cache:
        return TorchRecordCache(self, layers, blocks, spare_blocks)

    def experts(
        self, spec: ModelSpec, weights: Sequence[ExpertWeights], score_bias: Tensor | None = None
    ) -> RoutedExperts:
        return GroupedExperts.load(self, spec, weights, score_bias)

    def recurrent_cache(self, spec: DeltaSpec, layers: int, size: CacheSize) -> RecurrentCache:
        return TorchRecurrentCache(self, spec, layers, size)

    @cached_property
    def sampler(self) -> SamplerKernels:
        return TorchSampler()
