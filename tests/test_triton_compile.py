"""Every Triton kernel, in every tile that the tuner may choose, compiles well for cards that are not here."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from spd.engine.bench.gpu.shapes import SHAPES
from spd.stages.backends.interface import AttentionLayer, DeltaLayer, Norm
from spd.stages.backends.sampler import Settings
from spd.stages.backends.triton import attention, experts, linear, norm, recurrence, sampling, tiles, writes
from spd.stages.backends.triton.backend import TritonBackend
from spd.stages.families import describe_model
from spd.stages.packet import CacheSize, PacketBuilder
from tests.compiler import SHARED_MEMORY, AbsentCard, report

DTYPE = torch.bfloat16
SPECS = {name: describe_model(shape) for name, shape in SHAPES.items()}
DENSE = [SPECS["llama-8b"], SPECS["llama-70b"]]
PHI_3 = replace(DENSE[0], head_dim=96, kv_heads=32, rotary_frequencies=[1.0] * 48)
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


def every_tile(card, share=1.0):
    return {tile for each in tiles.candidates(DTYPE, card.shared_memory, share).values() for tile in each}


def launch_everything(card, rows):
    backend = TritonBackend(card, DTYPE, checked=False)
    for spec in DENSE:
        hidden, inner, qkv = spec.hidden_size, spec.intermediate_size, (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        maps = [(qkv, hidden, False), (hidden, hidden, False), (2 * inner, hidden, True), (hidden, inner, False)]
        for outputs, inputs, gated in [*maps, (spec.vocab_size, hidden, False)]:
            each = backend.linear([], outputs, inputs, gated=gated)
            for each.tiling in ({1: tile} for tile in every_tile(card)):
                each(empty(rows, inputs), empty(rows, outputs // (1 + gated)) if rows > 1 else None)
        backend.norm(empty(hidden), 1e-5)(empty(rows, hidden))

    for spec in [*DENSE, SPECS["qwen3.5-4b"], PHI_3]:
        cache, gain = backend.cache(spec, 2, 4 + rows), backend.norm(empty(spec.head_dim), 1e-5, spec.norm_offset)
        layer = AttentionLayer(1, rows - 1, *[gain if spec.qk_norm else None] * 2)
        cache.view(packet(rows)).attend(layer, empty(rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim))
        cache.move(np.ones((rows, 2), np.int32))

    spec = SPECS["qwen3-30b-a3b"]
    routed = backend.experts(spec, [])
    for routed.tiling in ({1: tile} for tile in every_tile(card, 2 * spec.active_experts / spec.experts)):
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
