"""Calls that launch every Triton kernel at real models' shapes, through the `Backend` interface."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from spd.engine.bench.shapes import SHAPES
from spd.stages.backends.interface import AttentionLayer, Backend, DeltaLayer, ExpertWeights, Norm
from spd.stages.backends.records import Records
from spd.stages.backends.sampler import SamplingRow, Settings
from spd.stages.backends.streams import Mixing, Reading
from spd.stages.backends.triton.backend import TritonBackend
from spd.stages.backends.triton.kernels import tiles
from spd.stages.backends.triton.kernels.card import Card
from spd.stages.backends.triton.kernels.tiles import Tile, Tiling
from spd.stages.families import describe_model
from spd.stages.loading.formats import NVFP4
from spd.stages.mixers import AttentionSpec, CompressedSpec, DeltaSpec, LatentSpec, Mixer, NgramSpec
from spd.stages.packet import CacheSize, Packet, PacketBuilder
from spd.stages.spec import Gate, ModelSpec
from spd.stages.weights.matrix import Matrix
from spd.stages.weights.packed import Code, Packing
from spd.stages.weights.quantising import LM_HEAD_PACKING, PACKINGS

QWEN_INDEXER: dict[str, Any] = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
}
QWEN_INDEXER |= {"indexer_compress_ratio": 4, "partial_rotary_factor": 0.25}
SPECS = {name: describe_model(shape) for name, shape in SHAPES.items()} | {
    "deepseek-v3.2": describe_model({"model_type": "deepseek_v32"}),
    "gpt-oss-120b": describe_model({"model_type": "gpt_oss"}),  # These are transformers' defaults.
    "glm-4.5-air": describe_model({"model_type": "glm4_moe", "n_group": 4, "topk_group": 2}),
    "deepseek-v4": describe_model({"model_type": "deepseek_v4"}),
    "glm-5.3-flash": describe_model({"model_type": "glm5_next_text", "index_kpool": 4}),
    "qwen4-exp": describe_model(
        {"model_type": "qwen4_exp_text", "ple_layer_ids": [2], "eos_token_id": 0} | QWEN_INDEXER
    ),
}
SPECS["phi-3"] = replace(SPECS["llama-8b"], head_dim=96, kv_heads=32, rotary_frequencies=[1.0] * 48)
FORMS: dict[str, Packing | None] = {
    "plain": None,
    **PACKINGS,
    "awq": Packing(Code.INT4, 128, torch.float16, has_zeros=True),
    "mxfp4": Packing(Code.FP4, 32, torch.bfloat16),
    "nvfp4": NVFP4,
}
EXPERTS = {"qwen3-30b-a3b": "plain", "gpt-oss-120b": "mxfp4", "glm-4.5-air": "fp8", "deepseek-v4": "mxfp4"}
SPARSE = cast(LatentSpec, SPECS["deepseek-v3.2"].mixers[0])
ATTENTION = {name: SPECS[name].attention for name in ("llama-8b", "llama-70b", "qwen3.5-4b", "phi-3", "gpt-oss-120b")}
ATTENTION["gemma-4"] = replace(ATTENTION["qwen3.5-4b"], kv_heads=2, head_dim=512, rope=((1.0,) * 256, 1.0))
ATTENTION["deepseek-v3"] = SPARSE.attention
ATTENTION["glm-5.3-flash"] = cast(LatentSpec, SPECS["glm-5.3-flash"].mixers[3]).attention
ATTENTION |= {f"{name} fp8": replace(ATTENTION[name], fp8=True) for name in ("llama-70b", "deepseek-v3")}
RECORDS = {name: SPECS[name].mixers[3] for name in ("deepseek-v3.2", "deepseek-v4", "qwen4-exp")}
RECORDS |= {"deepseek-v4 dense": SPECS["deepseek-v4"].mixers[0], "qwen4-exp n-grams": SPECS["qwen4-exp"].ngrams[1]}
RECORDS["deepseek-v4 fp8"] = RECORDS["deepseek-v4"].with_fp8(True)


class UncheckedBackend(TritonBackend):
    """An absent card can run no check. Each workload sets its own tile."""

    def check(self, name: str, run: object) -> Tiling:
        return {}


class Workload(NamedTuple):
    kind: str
    subject: str  # a form of weights, a model, or both
    dtype: torch.dtype
    tile: Tile | None
    run: Callable[[int], object]  # launches the kernels for a packet of this many rows
    plain: "Workload | None" = None  # for a packed linear map, the plain one with the same tile

    def __str__(self) -> str:
        tile = " {}x{}x{}".format(*self.tile) + " sliced" * (self.tile.slices > 1) if self.tile else ""
        return f"{self.kind} {self.subject} {str(self.dtype).removeprefix('torch.')}{tile}"


def workloads(card: Card, dtype: torch.dtype) -> Iterator[Workload]:
    """Yields a workload for each kernel, and for each tile that the tuner may choose on this card."""
    backend = UncheckedBackend(card, dtype)

    def offered(packing: Packing | None, share: float = 1.0) -> list[Tile]:
        is_dense = share == 1
        both = [tiles.candidates(dtype, card.shared_memory, share, packing, sliced) for sliced in (False, is_dense)]
        return list(dict.fromkeys(tile for buckets in both for each in buckets.values() for tile in each))

    def of_linear(kind: str, form: str, gate: Gate, tile: Tile) -> Workload:
        plain = of_linear(kind, "plain", gate, tile._replace(slices=1)) if FORMS[form] else None
        return Workload(kind, form, dtype, tile, partial(linear, backend, FORMS[form], gate, tile), plain)

    for form, packing in FORMS.items():
        yield from (of_linear("linear", form, Gate.NONE, tile) for tile in offered(packing))
    for form in ("plain", "awq"):
        yield from (of_linear("gated", form, Gate.SILU, tile) for tile in offered(FORMS[form]))
    for model, form in EXPERTS.items():
        spec, packing = SPECS[model], FORMS[form]
        for tile in offered(packing, tiles.expert_share(spec)):
            yield Workload("experts", f"{model} {form}", dtype, tile, partial(experts, backend, spec, packing, tile))
    yield Workload("embedding", "int8", dtype, None, partial(embedding, backend, SPECS["qwen3.5-4b"]))
    for model, mixer in ATTENTION.items():
        yield Workload("attention", model, dtype, None, partial(attention, backend, mixer))
    for model, keeper in RECORDS.items():
        yield Workload("records", model, dtype, None, partial(records, backend, keeper))
    for model in ("deepseek-v4", "qwen4-exp"):
        yield Workload("streams", model, dtype, None, partial(streams, backend, SPECS[model]))
    yield Workload("heads", "deepseek-v3.2", dtype, None, partial(head_maps, backend, SPARSE))
    for model in ("qwen3.5-4b", "glm-5.3-flash"):
        yield Workload("delta", model, dtype, None, partial(delta_net, backend, SPECS[model]))
    yield Workload("sampler", "llama-8b", dtype, None, partial(sampler, backend, SPECS["llama-8b"]))
    yield Workload("norm", "llama-70b", dtype, None, partial(norm, backend, SPECS["llama-70b"]))


def linear(backend: Backend, packing: Packing | None, gate: Gate, tile: Tile, rows: int) -> None:
    size = SPECS["llama-8b"].hidden_size
    layer: Any = backend.linear([], size, size, gate=gate, packing=packing)
    layer.tiling = {1: tile}
    layer(_empty(backend, rows, size), _empty(backend, rows, size // 2 if gate else size) if rows > 1 else None)


def embedding(backend: Backend, spec: ModelSpec, rows: int) -> None:
    backend.linear([], spec.vocab_size, spec.hidden_size, packing=LM_HEAD_PACKING).rows(_empty(backend, rows).long())


def experts(backend: Backend, spec: ModelSpec, packing: Packing | None, tile: Tile, rows: int) -> None:
    matrix = Matrix(0, 0, lambda: iter([]), packing)
    score_bias = _empty(backend, spec.experts).float() if spec.sigmoid_routing else None
    layer: Any = backend.experts(spec, [ExpertWeights([matrix], matrix)] * spec.experts, score_bias)
    layer.tiling = {1: tile}
    given = _empty(backend, rows, spec.active_experts).float() if spec.hashed_layers else None
    layer(_empty(backend, rows, spec.hidden_size), _empty(backend, rows, spec.experts), given)


def attention(backend: Backend, spec: AttentionSpec, rows: int) -> None:
    gain = backend.norm(_empty(backend, spec.head_dim), 1e-5, 1.0) if spec.qk_norm else None
    sinks = _empty(backend, spec.heads).float() if spec.sinks else None
    scales = _empty(backend, 2).float() if spec.fp8 else None
    layer = AttentionLayer(1, replace(spec, window=rows - 1), gain, gain, sinks, scales)
    cache = backend.cache([replace(layer, index=0), layer], 8192 + rows)
    cache.view(_packet(rows)).attend(layer, _empty(backend, rows, spec.qkv_width))
    cache.move(np.ones((rows, 2), np.int32))


def records(backend: Backend, mixer: Mixer, rows: int) -> None:
    """Launches all that a mixer does with its records."""
    norms = {each: backend.norm(_empty(backend, each.width), 1e-5) if each.heads else None for each in mixer.records}
    layers = {each: Records(each, norm) for each, norm in norms.items()}
    cache = backend.records(list(layers.values()), 8192 + rows, rows)
    view, groups = cache.view(_packet(rows)), None
    for spec, layer in reversed(layers.items()):
        own, q = view.of(layer), _empty(backend, rows, spec.heads * spec.width)
        own.write(_empty(backend, rows, spec.width))
        if spec.raw:
            view.of(layers[spec.raw]).pool(spec, _empty(backend, 1).float() if spec.weighted else None)
        if spec.top:
            groups = own.choose(own.rotate(q), _empty(backend, rows, spec.heads), 160_000 + rows)
            own.slots_of(groups)
        elif spec.heads and isinstance(mixer, CompressedSpec):
            pooled, sinks = view.of(layers[spec]) if spec.raw else None, _empty(backend, spec.heads).float()
            view.of(layers[mixer.latest]).attend(own.rotate(q, layer.norm), sinks, pooled, groups if pooled else None)
        elif isinstance(mixer, NgramSpec):
            own.recall(rows)
    cache.move(np.ones((rows, 2), np.int32))


def streams(backend: Backend, model: ModelSpec, rows: int) -> None:
    assert model.streams
    kernels, x = backend.streams(model.streams, model.hidden_size), _empty(backend, rows, model.width)
    if model.streams.rank:
        backend.norm(_empty(backend, model.streams.count, model.hidden_size), 1e-5, 1.0)(x)
        reading = Reading(kernels.read_gated(x, x), _empty(backend, rows, model.streams.count))
    else:
        reading = kernels.read_mixed(x, Mixing(x.float(), x.float(), x.float(), 1e-6))
    kernels.write(x, reading.x, reading)


def head_maps(backend: Backend, spec: LatentSpec, rows: int) -> None:
    for outputs, inputs in ((spec.latent, spec.plain_dim), (spec.value_dim, spec.latent)):
        backend.head_linear(_empty(backend, spec.heads, outputs, inputs))(_empty(backend, rows, spec.heads, inputs))


def delta_net(backend: Backend, model: ModelSpec, rows: int) -> None:
    spec = next(mixer for mixer in model.mixers if isinstance(mixer, DeltaSpec))
    states, heads = backend.recurrent_cache(spec, 1, CacheSize(1, 2, 80, rows, 1, 1, branch_slots=32)), spec.value_heads
    shapes = [(spec.channels, spec.kernel), (heads,), (heads * spec.decays,), (spec.value_dim,)]
    convolution, rate, step_bias, gain = (_empty(backend, *shape).float() for shape in shapes)
    inputs = {name: _empty(backend, *shape).long() for name, shape in states.shapes(rows).items()}
    projected = _empty(backend, rows, spec.raw_width + heads * spec.value_dim)
    states.mix(DeltaLayer(0, convolution, rate, step_bias, Norm(gain, 1e-5)), projected, inputs)


def sampler(backend: Backend, spec: ModelSpec, rows: int) -> None:
    kernels, logits = backend.sampler, _empty(backend, rows, spec.vocab_size + rows)
    settings = Settings(_empty(backend, rows, len(SamplingRow._fields)).long(), None)
    kernels.choose(kernels.penalise(logits, _empty(backend, 1 + rows, 4).double()), settings)
    kernels.perturbed(kernels.filtered(logits, settings), settings, _empty(backend, logits.shape[1]).long())
    kernels.likeliest(logits, rows)


def norm(backend: Backend, spec: ModelSpec, rows: int) -> None:
    backend.norm(_empty(backend, spec.hidden_size), 1e-5)(_empty(backend, rows, spec.hidden_size))


def _empty(backend: Backend, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=backend.dtype, device=backend.device)


def _packet(rows: int) -> Packet:
    builder = PacketBuilder()
    builder.begin_segment([1], 1, rows)
    for position in range(rows):
        builder.add_row(0, position, 16)
    return builder.build()
