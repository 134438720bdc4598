"""The Triton linear maps, norms and experts: right, and the same for a row whatever shares its packet."""

from dataclasses import replace

import pytest
import torch

from spd.stages.backends.interface import ExpertWeights
from spd.stages.backends.triton.checks.base import Checks
from spd.stages.backends.triton.kernels import tiles
from spd.stages.backends.triton.kernels.linear import TritonLinear
from spd.stages.spec import Gate
from spd.stages.weights.matrix import Matrix
from spd.stages.weights.packed import Code, Packing
from tests.kernels import BF16, FP16, FP32, SPEC, assert_near, backends, standard_tiling


@pytest.mark.parametrize(
    ("outputs", "inputs", "gate", "dtype"),
    [
        (1, 7, Gate.NONE, FP32),
        (42, 33, Gate.CLAMPED, FP32),
        (70, 300, Gate.NONE, FP16),
        (96, 512, Gate.SILU, BF16),
        (42, 33, Gate.GELU, FP32),
    ],
)
def test_linear(card, outputs, inputs, gate, dtype):
    def draw(*shape):
        return torch.randn(shape).to(card.device, dtype)

    weight, gain, bias = draw(outputs, inputs) * inputs**-0.5, draw(inputs).sigmoid(), draw(outputs)
    ours, theirs = (
        backend.linear(weight.split(19), outputs, inputs, norm=backend.norm(gain, 1e-5), bias=bias, gate=gate)
        for backend in backends(card, dtype)
    )
    ours.tiling = standard_tiling(card, dtype)
    x, residual = draw(37, inputs), draw(37, outputs // (1 + bool(gate)))
    whole = ours(x, residual)
    assert_near(whole, theirs(x.double(), residual.double()))
    assert_near(ours(x[:2]), theirs(x[:2].double()))
    assert all(torch.equal(ours(x[-rows:], residual[-rows:]), whole[-rows:]) for rows in (1, 2, 18))
    assert ours(x[:0]).shape == (0, whole.shape[1])


# (inputs, code, group, has zeros). Some rows end within a chunk or a group, and some are shorter than one.
FORMS = [
    (264, Code.INT8, 128, False),
    (296, Code.INT8, 512, True),
    (256, Code.INT4, 16, False),
    (328, Code.INT4, 64, True),
    (512, Code.FP8, 128, False),
    (96, Code.FP4, 32, False),
]


def packed_map(card, dtype, weight, gate):
    pieces = [weight[:19], weight[19:]]
    return backends(card, dtype)[0].linear(pieces, *weight.shape, gate=gate, packing=weight.packing)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(("inputs", "code", "group", "has_zeros"), FORMS)
def test_a_packed_matrix_gives_the_bits_of_its_unpacked_copy(card, inputs, code, group, has_zeros, dtype):
    checks, gate = Checks(card, dtype), Gate.SILU if has_zeros else Gate.NONE
    weight = checks.random_weight(Packing(code, group, dtype, has_zeros), 42, inputs, seed=0)
    every = torch.tensor([byte for byte in range(256) if code != Code.FP8 or byte & 127 != 127])  # but not NaN
    weight.codes.view(-1)[: len(every)] = every
    weight.scales[1::2] *= -1
    if has_zeros:
        weight.zeros[:2, 0] = torch.tensor([0, min(255, 2**code.bits)])  # GPTQ's first version adds 1 to its zeros.
    ours, unpacked = packed_map(card, dtype, weight, gate), weight.unpacked(dtype)
    indices = torch.arange(42, device=card.device).flip(0).view(6, 7)
    assert torch.equal(ours.rows(indices), unpacked[indices])

    plain, x = backends(card, dtype)[0].linear([unpacked], 42, inputs, gate=gate), checks.random(19, inputs, seed=1)
    ours.tiling, plain.tiling = standard_tiling(card, dtype, weight.packing), standard_tiling(card, dtype)
    whole = ours(x)
    assert torch.equal(whole, plain(x)) and torch.equal(ours(x[-1:]), whole[-1:]) and whole.float().std() > 0.1


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("code", list(Code), ids=lambda code: code.name)
def test_scales_of_any_size_and_precision_lose_only_their_last_bits(card, code, dtype):
    checks = Checks(card, dtype)
    weight = checks.random_weight(Packing(code, 32, FP32), 24, 128, seed=0)
    sizes = torch.logspace(-12, 11, 24, device=card.device)  # far beyond what a float16 scale could hold
    weight.scales *= sizes[:, None]
    weight.scales[:, 0] /= 100
    ours = packed_map(card, dtype, weight, Gate.NONE).weight
    assert ours.scales.isfinite().all()
    ours.factors /= sizes
    weight.scales /= sizes[:, None]
    found = TritonLinear(ours, None, None, Gate.NONE, dtype, card, {}).rows(torch.arange(24, device=card.device))
    expected = weight.unpacked(torch.float64)
    tiny = float(expected.abs().max()) * 2**-15 * (dtype == FP16)
    torch.testing.assert_close(found.double(), expected, rtol=1.5 * torch.finfo(dtype).eps, atol=tiny)


@pytest.mark.parametrize(("inputs", "sliced"), [(328, False), (1024, True), (1160, True)])
def test_every_packed_tile_sums_in_one_order(card, inputs, sliced):
    checks, packing = Checks(card, BF16), Packing(Code.INT4, 256, BF16, has_zeros=True)
    weight, x = checks.random_weight(packing, 42, inputs, seed=0), checks.random(9, inputs, seed=1)
    ours = packed_map(card, BF16, weight, Gate.NONE)
    level = packed_map(card, BF16, checks.level_weight(packing, 42, inputs), Gate.NONE)
    buckets, losses = tiles.candidates(BF16, card.shared_memory, 1, packing, sliced), []
    for tile in {tile for each in buckets.values() for tile in each}:
        ours.tiling = level.tiling = {1: tile}
        assert_near(ours(x), x.double() @ weight.unpacked(torch.float64).T)
        losses.append(level(checks.cancelling(9, inputs)))
    assert all(torch.equal(each, losses[0]) for each in losses) and 0 < losses[0].abs().max() < 1


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_norms_start_up_check_passes(card, dtype):
    assert Checks(card, dtype).norm([56], FP32) is Checks(card, dtype).norm([3, 56], FP32) is None


GROUPED = {"sigmoid_routing": True, "expert_groups": 3, "active_groups": 2, "expert_scale": 2.5}


@pytest.mark.parametrize(
    ("experts", "active", "changes", "dtype"),
    [
        (5, 2, {}, FP16),
        (3, 3, {"normalise_experts": False}, FP32),
        (9, 3, GROUPED, FP32),
        (4, 2, {"sigmoid_routing": True, "normalise_experts": False, "expert_bias": True, "gate": Gate.CLAMPED}, FP32),
    ],
)
def test_experts(card, experts, active, changes, dtype):
    spec = replace(SPEC, experts=experts, active_experts=active, **changes)
    weights = [
        ExpertWeights(
            [Matrix.of((torch.randn(48, 32) / 6).to(dtype))],
            Matrix.of((torch.randn(32, 24) / 5).to(dtype)),
            *(torch.randn(size) if spec.expert_bias else None for size in (48, 32)),
        )
        for _ in range(experts)
    ]
    score_bias = torch.randn(experts, device=card.device) / 9 if spec.sigmoid_routing else None
    ours, theirs = (backend.experts(spec, weights, score_bias) for backend in backends(card, dtype))
    ours.tiling = standard_tiling(card, dtype)
    x, logits = (torch.randn(40, width).to(card.device, dtype) for width in (32, experts))
    logits[:, 1] -= 30  # an expert that is left out wherever one can be
    whole = ours(x, logits)
    assert_near(whole, theirs(x.double(), logits.double()))
    assert all(torch.equal(ours(x[-rows:], logits[-rows:]), whole[-rows:]) for rows in (1, 19))
    logits[0] = torch.nan
    poisoned = ours(x, logits)
    assert poisoned[0].isnan().all() and torch.equal(poisoned[1:], whole[1:])


def test_packed_experts(card):
    spec, checks = replace(SPEC, experts=3, active_experts=2, expert_size=40), Checks(card, BF16)
    packing = Packing(Code.FP4, 32, BF16)

    def matrix(outputs, inputs, seed):
        weight = checks.random_weight(packing, outputs, inputs, seed=seed)
        return Matrix(outputs, inputs, lambda: iter([weight[:7], weight[7:]]), packing)

    weights = [ExpertWeights([matrix(40, 32, i), matrix(40, 32, 3 + i)], matrix(32, 40, 6 + i)) for i in range(3)]
    ours, theirs = (backend.experts(spec, weights) for backend in backends(card, BF16))
    ours.tiling = standard_tiling(card, BF16, packing)
    x, logits = checks.random(20, 32, seed=9), checks.random(20, 3, seed=10)
    assert_near(ours(x, logits), theirs(x.double(), logits.double()))
