"""Builds a stage's parts from the Triton kernels, after checking each kernel on the user's GPU.

A kernel that fails its check is replaced by PyTorch's, with a warning, and the other kernels stay in use. Both backends
use the same KV cache layout, so ranks need not agree on which kernels they replace.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from spd.stages.backends.interface import (
    AttentionLayer,
    Cache,
    ExpertWeights,
    Linear,
    Norm,
    Recorder,
    RecurrentCache,
    RoutedExperts,
)
from spd.stages.backends.records import Records
from spd.stages.backends.sampler import SamplerKernels
from spd.stages.backends.streams import StreamKernels
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.torch.linear import fill
from spd.stages.backends.triton.checks.attention import check_attention
from spd.stages.backends.triton.checks.base import summary
from spd.stages.backends.triton.checks.delta_net import check_delta_net
from spd.stages.backends.triton.checks.head_linear import check_head_linear
from spd.stages.backends.triton.checks.records import check_records
from spd.stages.backends.triton.checks.sampler import check_sampler
from spd.stages.backends.triton.checks.streams import check_streams
from spd.stages.backends.triton.kernels.cache import TritonCache
from spd.stages.backends.triton.kernels.card import Card
from spd.stages.backends.triton.kernels.delta import TritonRecurrentCache
from spd.stages.backends.triton.kernels.experts import TritonExperts
from spd.stages.backends.triton.kernels.head_linear import TritonHeadLinear
from spd.stages.backends.triton.kernels.linear import TritonLinear
from spd.stages.backends.triton.kernels.norm import TritonNorm
from spd.stages.backends.triton.kernels.panels import Panels
from spd.stages.backends.triton.kernels.records import TritonRecordCache
from spd.stages.backends.triton.kernels.sampler import TritonSampler
from spd.stages.backends.triton.kernels.streams import TritonStreams
from spd.stages.backends.triton.kernels.tiles import Tiling, is_sliced
from spd.stages.backends.triton.stacking import shared_packings, stack_experts
from spd.stages.backends.triton.tuning import Tuner
from spd.stages.mixers import DeltaSpec
from spd.stages.packet import CacheSize
from spd.stages.parts import StreamSpec
from spd.stages.spec import Gate, ModelSpec
from spd.stages.weights.packed import Packing, Weight

log = logging.getLogger(__name__)


class TritonBackend(TorchBackend):
    def __init__(self, card: Card, dtype: torch.dtype, recorder: Recorder | None = None) -> None:
        super().__init__(card.device, dtype)
        self.name = "Triton kernels and graphs" if recorder else "Triton kernels"
        self.card, self.recorder = card, recorder
        self.failed: list[str] = []  # the kernels that failed their check and were replaced by PyTorch's
        self._outcomes: dict[str, Tiling | None] = {}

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
        kind = f"{gate.name.lower()}-gated linear" if gate else "linear"
        sliced = is_sliced(all_outputs or outputs, inputs)
        name = f"{kind} kernel for {outputs} x {inputs}" + (f", {packing}" + ", sliced" * sliced if packing else "")
        tiling = self.check(name, lambda tuner: tuner.linear(name, outputs, inputs, gate, packing, sliced))
        if tiling is None:
            return super().linear(pieces, outputs, inputs, norm=norm, bias=bias, gate=gate, packing=packing)
        weight = fill(self._allocate(packing, gate, outputs, inputs), pieces)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)  # A copy is aligned to 16 bytes.
        return TritonLinear(weight, norm, bias, gate, self.dtype, self.card, tiling)

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        name = "kernel for {} heads' maps of {} x {}".format(*weight.shape)
        if self.check(name, lambda tuner: check_head_linear(tuner, *weight.shape)) is None:
            return super().head_linear(weight)
        return TritonHeadLinear(self.held(*weight.shape, dtype=self.dtype).copy_(weight), self.card)

    def norm(self, weight: Tensor, eps: float, offset: float = 0.0) -> Norm:
        plain = super().norm(weight, eps, offset)
        size, dtype = " x ".join(map(str, weight.shape)), plain.weight.dtype
        passed = self.check(f"norm kernel for {size} gains in {dtype}", lambda tuner: tuner.norm(weight.shape, dtype))
        return TritonNorm(plain.weight, eps, self.card) if passed is not None else plain

    def streams(self, spec: StreamSpec, hidden_size: int) -> StreamKernels:
        name = f"kernel for {spec.count} streams of {hidden_size}"
        if self.check(name, lambda tuner: check_streams(tuner, spec, hidden_size)) is None:
            return super().streams(spec, hidden_size)
        return TritonStreams(spec, self.card)

    def cache(self, layers: Sequence[AttentionLayer], blocks: int) -> Cache:
        if all(map(self._has_attention, layers)):
            return TritonCache(self, self.card, layers, blocks)
        return super().cache(layers, blocks)

    def records(self, layers: Sequence[Records], blocks: int, spare_blocks: int, kin: Sequence[Records] = ()) -> Cache:
        if self._has_records(kin or layers):
            return TritonRecordCache(self, self.card, layers, blocks, spare_blocks)
        return super().records(layers, blocks, spare_blocks)

    def experts(
        self, spec: ModelSpec, weights: Sequence[ExpertWeights], score_bias: Tensor | None = None
    ) -> RoutedExperts:
        name = f"experts kernel for {spec.active_experts} of {spec.experts}, {spec.expert_size} x {spec.hidden_size}"
        # Experts that differ in their packing run one by one, each on the kernel of a linear map.
        if packings := shared_packings(weights):
            name += "".join(f", {packing}" for packing in dict.fromkeys(packings) if packing)
            if (tiling := self.check(name, lambda tuner: tuner.experts(name, spec, packings))) is not None:
                stacks = stack_experts(self, spec, weights, self._allocate)
                return TritonExperts(spec, *stacks, score_bias, self.card, tiling)
        return super().experts(spec, weights, score_bias)

    def recurrent_cache(self, spec: DeltaSpec, layers: int, size: CacheSize) -> RecurrentCache:
        name = f"delta net kernel for {spec.value_heads} heads of {spec.key_dim} x {spec.value_dim}"
        if self.check(name, lambda tuner: check_delta_net(tuner, spec)) is not None:
            return TritonRecurrentCache(self, self.card, spec, layers, size)
        return super().recurrent_cache(spec, layers, size)

    @cached_property
    def sampler(self) -> SamplerKernels:
        return super().sampler if self.check("sampler kernel", check_sampler) is None else TritonSampler(self.card)

    def check(self, name: str, run: Callable[[Tuner], Tiling | None]) -> Tiling | None:
        """Runs a kernel's check, once per name. Returns its tiling, which may be empty, or None if it has failed."""
        if not self._outcomes:
            log.info("Checking the Triton kernels on %s. The first start also compiles them.", self.card.name)
            self._try_early_launch()
        if name not in self._outcomes:
            try:
                self._outcomes[name] = run(self._tuner) or {}
            except Exception as error:  # a wrong result, or any of the compiler's errors
                self._tuner.require_working_card(name, error)
                self._fall_back(name, error)
            # Without this, weights would be allocated inside the large blocks that the check left in PyTorch's
            # allocator, and those blocks could never be freed.
            torch.cuda.empty_cache()
        return self._outcomes[name]

    @cached_property
    def _tuner(self) -> Tuner:
        return Tuner(self.card, self.dtype, self.recorder)

    def _has_attention(self, layer: AttentionLayer) -> bool:
        spec = layer.spec
        name = f"attention kernel for {spec.heads} heads and {spec.kv_heads} kv heads of {spec.head_dim}"
        name += f", {2 * len(spec.rope[0])} rotated"
        if layer.q_norm:
            name += ", normalised"
        if spec.sinks:
            name += ", with sinks"
        if spec.fp8:
            name += ", in FP8" + " with scales" * (layer.cache_scales is not None)
        return self.check(name, lambda tuner: check_attention(tuner, layer)) is not None

    def _has_records(self, layers: Sequence[Records]) -> bool:
        raw = {layer.spec.raw for layer in layers}  # These are checked with what is pooled from them.

        def passes(like: Records) -> bool:
            spec = like.spec
            name = f"kernel for records of {spec.width}, one in {spec.ratio}, {2 * len(spec.rope[0])} rotated"
            name += f", read by {spec.heads} {'indexer ' * bool(spec.top)}heads" + ", in FP8" * spec.fp8
            return self.check(name, lambda tuner: check_records(tuner, like)) is not None

        return all(passes(layer) for layer in layers if layer.spec not in raw)

    def _allocate(self, packing: Packing | None, gate: Gate, *shape: int) -> Tensor | Panels:
        if packing is None:
            return self.held(*shape, dtype=self.dtype)
        return Panels.allocate(self.held, packing, self.dtype, bool(gate), *shape)

    def _try_early_launch(self) -> None:
        if self.card.can_launch_early and self.recorder:
            try:
                self.card.early = self._tuner.early_launch()
            except Exception as error:
                self._tuner.require_working_card("early launch", error)
                log.warning("Early launch of the Triton kernels failed its check (%s), so it is off.", summary(error))

    def _fall_back(self, name: str, error: Exception) -> None:
        log.warning(
            "The Triton %s failed its check (%s). PyTorch's takes its place, which is slower, may leave its stage "
            "without graphs, and lets near-ties depend on the batch.",
            name, summary(error),
        )  # fmt: skip
        if not self.failed:
            self.name += ", partly replaced by PyTorch"
        self.failed.append(name)
        self._outcomes[name] = None
