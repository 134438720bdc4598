"""Latent and sparse attention, large heads and the FP8 cache, on each backend's kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from spd.stages.backends.interface import AttentionLayer, Chosen
from spd.stages.backends.native.backend import NativeBackend
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.triton.checks.attention import check_attention
from spd.stages.backends.triton.checks.base import Checks
from spd.stages.backends.triton.checks.head_linear import check_head_linear
from spd.stages.backends.triton.kernels import cache as triton_cache
from spd.stages.mixers import AttentionSpec
from spd.stages.packet import PacketBuilder
from tests.interpreter import Interpreter
from tests.kernels import BF16, FP16, FP32, UncheckedBackend

ROPE = (0.5, 0.1, 0.02, 0.004), 1.0
LATENT = AttentionSpec(heads=20, kv_heads=1, head_dim=48, latent=40, rope=ROPE, score_scale=1.3)
SPECS = {
    "latent": LATENT,
    "latent in FP8": replace(LATENT, fp8=True),
    "latent without RoPE": replace(LATENT, head_dim=40, rope=((), 1.0)),
    "FP8": AttentionSpec(heads=4, kv_heads=2, head_dim=24, rope=ROPE, fp8=True),
    "large heads": AttentionSpec(heads=2, kv_heads=1, head_dim=512, rope=ROPE, query_growth=(0.5, 16)),
}
LENGTH, TABLE, TAIL = 70, [5, 2, 6, 3, 4], [19, 16, 17]
HOMES = [TABLE[position // 16] * 16 + position % 16 for position in range(LENGTH)]
REFERENCE = TorchBackend(torch.device("cpu"), torch.float64)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Short inputs then reach every path."""
    for name, value in {"SPAN": 32, "PARTS": (2,)}.items():
        monkeypatch.setattr(triton_cache, name, value)


@pytest.fixture(params=["native", "portable", "torch", "triton", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    if request.param in ("triton", "gpu"):
        from spd.stages.backends.triton.kernels.card import Gpu

        return UncheckedBackend(Gpu(torch.device("cuda")) if request.param == "gpu" else Interpreter(), FP32)
    return (
        TorchBackend(torch.device("cpu"), FP32)
        if request.param == "torch"
        else NativeBackend(FP32, request.param == "native")
    )


def packet(positions, tail=()):
    """The last rows lie in the slots of `tail`."""
    builder = PacketBuilder()
    builder.begin_segment(TABLE, 1, 0)
    for depth, position in enumerate(positions, len(tail) - len(positions)):
        builder.add_row(0, position, tail[depth] if depth >= 0 else HOMES[position], tail[: max(0, depth + 1)])
    return builder.build()


def inputs(width, seed=0):
    return torch.randn(LENGTH, width, generator=torch.Generator().manual_seed(seed))


def on(backend, x):
    return x.to(backend.device, backend.activation_dtype, copy=True)


def attended(backend, spec, qkv, *packets):
    scales = torch.tensor([0.25, 0.25 if spec.latent else 0.0625], device=backend.device) if spec.fp8 else None
    layer = AttentionLayer(0, spec, cache_scales=scales)
    cache = backend.cache([layer], 7)
    return [cache.view(each).attend(layer, on(backend, qkv[-each.size :])).cpu() for each in packets]


@pytest.mark.parametrize("name", SPECS)
def test_a_row_is_right_and_the_same_in_a_chunk_in_a_tree_and_alone(backend, name):
    spec, qkv = SPECS[name], inputs(SPECS[name].qkv_width)
    packets = packet(range(LENGTH)), packet(range(LENGTH - 5, LENGTH), TAIL), packet([LENGTH - 1])
    chunk, tree, alone = attended(backend, spec, qkv, *packets)
    torch.testing.assert_close(chunk.double(), attended(REFERENCE, spec, qkv, packets[0])[0], atol=1e-4, rtol=0)
    tolerance = 1e-5 * (type(backend) is TorchBackend)
    torch.testing.assert_close(torch.cat([tree, alone]), torch.cat([chunk[-5:], chunk[-1:]]), atol=tolerance, rtol=0)


def test_an_fp8_cache_rounds_as_pytorch_does(backend):
    """A row at position 0 returns its own value. These are all codes, the numbers between them, and larger ones."""
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    sizes = torch.cat([codes, (codes[1:] + codes[:-1]) / 2, torch.tensor([470.0, 1e6, 1e-9])])
    for values in (sizes, -sizes):
        spec = AttentionSpec(heads=1, kv_heads=1, head_dim=256, rope=ROPE, fp8=True)
        (result,) = attended(backend, spec, torch.cat([torch.zeros(512), values / 16])[None], packet([0]))
        assert torch.equal(result[0] * 16, values.clamp(-448, 448).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("name", ["latent", "latent in FP8", "FP8"])
@pytest.mark.parametrize("number", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_spoils_only_the_rows_that_see_it(backend, name, number):
    spec, qkv = SPECS[name], inputs(SPECS[name].qkv_width)[:9]
    (clean,) = attended(backend, spec, qkv, packet(range(9)))
    qkv[4, -1] = number
    (ours,) = attended(backend, spec, qkv, packet(range(9)))
    assert torch.equal(ours[:4], clean[:4]) and ours[4:].isnan().any(1).all()


@pytest.mark.parametrize("name", ["latent", "latent without RoPE", "FP8"])
def test_chosen_slots_are_read_as_if_nothing_else_were_there(backend, name):
    """The slots are a row's first positions, whose number does not follow from its own."""
    spec, qkv = SPECS[name], inputs(SPECS[name].qkv_width)
    counts = torch.tensor([1 + position * 7 % (position + 1) // 2 + position // 3 for position in range(LENGTH)])

    def run(backend, rows, spoiled=0):
        layer, slots = AttentionLayer(0, spec), torch.tensor(HOMES).repeat(LENGTH, 1)
        chosen = Chosen(*(x[:rows].to(backend.device, torch.int32) for x in (slots, counts)))
        x = qkv[:rows].index_fill(0, torch.tensor([spoiled]), torch.inf) if spoiled else qkv[:rows]
        return backend.cache([layer], 7).view(packet(range(rows))).attend_chosen(layer, on(backend, x), chosen).cpu()

    ours = run(backend, LENGTH)
    torch.testing.assert_close(ours.double(), run(REFERENCE, LENGTH), atol=1e-4, rtol=0)
    torch.testing.assert_close(run(backend, 9), ours[:9], atol=1e-5 * (type(backend) is TorchBackend), rtol=0)
    assert torch.equal(run(backend, LENGTH, 20).isnan().any(1), (counts > 20) | (torch.arange(LENGTH) == 20))


@pytest.mark.parametrize("name", ["latent", "FP8"])
def test_a_move_takes_an_entry_home(backend, name):
    spec, qkv = SPECS[name], inputs(SPECS[name].qkv_width)
    layer = AttentionLayer(0, spec)
    cache = backend.cache([layer], 7)
    in_tree = cache.view(packet(range(4), TAIL)).attend(layer, on(backend, qkv[:4]))
    cache.move(np.array([*zip(TAIL, HOMES[1:], strict=False)]))
    torch.testing.assert_close(cache.view(packet([3])).attend(layer, on(backend, qkv[3:4])), in_tree[3:])


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_start_up_checks_pass(card, dtype):
    checks, scales = Checks(card, dtype), torch.ones(2, device=card.device)
    check_attention(checks, AttentionLayer(0, replace(LATENT, heads=4, fp8=dtype == BF16), cache_scales=scales))
    check_head_linear(checks, 3, 72, 40)
    assert card not in triton_cache.WIDE_ONLY
