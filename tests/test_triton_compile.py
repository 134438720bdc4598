"""Every Triton kernel, in every tile that the tuner may choose, compiles well for cards that are not here."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from spd.engine.bench.gpu.shapes import SHAPES
from spd.stages.backends.interface import AttentionLayer, DeltaLayer, ExpertWeights, Norm
from spd.stages.backends.sampler import Settings
from spd.stages.backends.triton import attention, experts, linear, norm, recurrence, sampling, tiles, writes
from spd.stages.backends.triton.backend import TritonBackend
from spd.stages.families import describe_model
from spd.stages.loading.quantising import PACKINGS
from spd.stages.matrix import Matrix
from spd.stages.packed import Code, Packing
from spd.stages.packet import CacheSize, PacketBuilder
from spd.stages.spec import Gate
from tests.compiler import SHARED_MEMORY, AbsentCard, report

DTYPE, NONE = torch.bfloat16, Gate.NONE
SPECS = {name: describe_model(shape) for name, shape in SHAPES.items()}
DENSE = [SPECS["llama-8b"], SPECS["llama-70b"]]
PHI_3 = replace(DENSE[0], head_dim=96, kv_heads=32, rotary_frequencies=[1.0] * 48)
GPT_OSS = describe_model({"model_type": "gpt_oss"})  # transformers' defaults are the 120B's.
GLM = describe_model({"model_type": "glm4_moe", "n_group": 4, "topk_group": 2})
AWQ, BLOCK_FP8 = Packing(Code.INT4, 128, torch.float16, has_zeros=True), Packing(Code.FP8, 128, torch.float32)
PACKED = [(PACKINGS["int8"], Gate.GELU), (PACKINGS["int4"], NONE), (AWQ, Gate.SILU), (BLOCK_FP8, NONE)]
EXPERTS = [(SPECS["qwen3-30b-a3b"], None), (GPT_OSS, Packing(Code.FP4, 32, DTYPE)), (GLM, BLOCK_FP8)]
# A kernel's last argument is EARLY, and so is one helper's.
KERNELS = {
    name
    for module in (attention, experts, linear, norm, recurrence, sampling, writes)
    for name, value in vars(module).items()
    if getattr(value, "arg_names", [])[-1:] == ["EARLY"] and name != "await_inputs"
}


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device="meta")


def packet(rows):
    builder = PacketBuilder()
    builder.begin_segment([1], 1, rows)
    for position in range(rows):
        builder.add_row(0, position, 16)
    return builder.build()


def every_tile(card, share=1.0, packing=None):
    return {tile for each in tiles.candidates(DTYPE, card.shared_memory, share, packing).values() for tile in each}


def launch_everything(card, rows):
    backend = TritonBackend(card, DTYPE, checked=False)
    for spec in DENSE:
        hidden, inner, qkv = spec.hidden_size, spec.intermediate_size, (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        maps = [(qkv, hidden, NONE), (hidden, hidden, NONE), (2 * inner, hidden, Gate.SILU), (hidden, inner, NONE)]
        for outputs, inputs, gate in [*maps, (spec.vocab_size, hidden, NONE)]:
            each = backend.linear([], outputs, inputs, gate=gate)
            for each.tiling in ({1: tile} for tile in every_tile(card)):
                each(empty(rows, inputs), empty(rows, outputs // (1 + bool(gate))) if rows > 1 else None)
        backend.norm(empty(hidden), 1e-5)(empty(rows, hidden))

    for packing, gate in PACKED:
        each = backend.linear([], 4096, 4096, gate=gate, packing=packing)
        for each.tiling in ({1: tile} for tile in every_tile(card, packing=packing)):
            each(empty(rows, 4096))

    for spec in [*DENSE, SPECS["qwen3.5-4b"], PHI_3, GPT_OSS]:
        cache, gain = backend.cache(spec, 2, 4 + rows), backend.norm(empty(spec.head_dim), 1e-5, spec.norm_offset)
        sinks = empty(spec.heads, dtype=torch.float32)
        layer = AttentionLayer(1, rows - 1, *[gain if spec.qk_norm else None] * 2, sinks if spec.sinks else None)
        cache.view(packet(rows)).attend(layer, empty(rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim))
        cache.move(np.ones((rows, 2), np.int32))

    for spec, packing in EXPERTS:
        matrix, score_bias = Matrix(0, 0, list, packing), empty(spec.experts, dtype=torch.float32)
        routed = backend.experts(spec, [ExpertWeights([matrix], matrix)], score_bias if spec.sigmoid_routing else None)
        for routed.tiling in ({1: tile} for tile in every_tile(card, 2 * spec.active_experts / spec.experts, packing)):
            routed(empty(rows, spec.hidden_size), empty(rows, spec.experts))

    spec = SPECS["qwen3.5-4b"]
    states, heads = backend.recurrent_cache(spec, 1, CacheSize(1, 2, rows, rows, 1, 0)), spec.delta_value_heads
    shapes = [(spec.delta_channels, spec.delta_kernel), (heads,), (heads,), (spec.delta_value_dim,)]
    *weights, gain = (empty(*shape, dtype=torch.float32) for shape in shapes)
    inputs = {name: backend.upload(values) for name, values in states.advance(packet(rows)).items()}
    projected = empty(rows, spec.delta_channels + heads * (2 + spec.delta_value_dim))
    states.mix(DeltaLayer(0, *weights, Norm(gain, 1e-5)), projected, inputs)

    sampler, logits, settings = (
        backend.sampler,
        empty(rows, 128_256 + rows),
        Settings(empty(rows, 7, dtype=torch.int64), None),
    )
    sampler.choose(sampler.penalise(logits, empty(1 + rows, 4, dtype=torch.float64)), settings)
    sampler.perturbed(sampler.filtered(logits, settings), settings, empty(logits.shape[1], dtype=torch.int64))
    sampler.likeliest(logits, rows)


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_fits_the_card(capability):
    card = AbsentCard(capability)
    launch_everything(card, rows=1)
    reports = list(map(report, card.compiled.values()))
    assert {each.name for each in reports} == KERNELS
    assert [each for each in reports if each.shared_memory > card.shared_memory] == []
    # The cos and sin of CUDA's own library keep a table in local memory, for angles beyond 100,000.
    assert [each for each in reports if each.spills_in_loops and each.name != "rotations"] == []
    products = [each for each in reports if each.name in ("linear", "expert_linear", "attend")]
    assert all(each.tensor_cores and each.asynchronous_copies for each in products)

    # So what start-up has compiled is all that a job needs: no row count, window or cache size has code of its own.
    for rows in (7, 512):
        launch_everything(card, rows)
    assert len(card.compiled) == len(reports)
