"""Records, the indexer over them, and the connections between streams, in PyTorch and in Triton."""

from dataclasses import replace

import pytest
import torch

from spd.stages.backends.interface import Norm
from spd.stages.backends.records import Records
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.triton.checks.base import Checks
from spd.stages.backends.triton.checks.delta_net import check_delta_net
from spd.stages.backends.triton.checks.records import check_records
from spd.stages.backends.triton.checks.streams import check_streams
from spd.stages.backends.triton.kernels import records as kernels
from spd.stages.mixers import KimiDeltaSpec
from spd.stages.parts import RecordSpec, StreamSpec
from tests.kernels import BF16, FP16, FP32, UncheckedBackend
from tests.test_latent import HOMES, LENGTH, REFERENCE, ROPE, TAIL, inputs, on, packet

KEYS = RecordSpec(width=16, heads=3, rope=ROPE, top=7)
VALUES = RecordSpec(width=24, heads=20, rope=ROPE, rotated_from=16, interleaved=True)
SPECS = {
    "keys": KEYS,
    "keys in FP8": replace(KEYS, fp8=True, interleaved=True),
    "mean keys": replace(KEYS, ratio=4),
    "weighted keys": replace(KEYS, ratio=3, weighted=True, rope=((), 1.0)),
    "window": replace(VALUES, window=9),
    "overlapping groups": replace(VALUES, ratio=4, weighted=True, overlaps=True),
    "large groups in FP8": replace(VALUES, ratio=32, weighted=True, fp8=True),
    "history": RecordSpec(width=100, window=7),
}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Short inputs then reach every path."""
    for name, value in {"INDEX_STEP": 32, "INDEX_TILE": 16, "MOST_RANKS": 500, "PARTS": 3, "ELEMENTS": 64}.items():
        monkeypatch.setattr(kernels, name, value)


@pytest.fixture(params=["torch", "triton"])
def backend(request, card):
    return UncheckedBackend(card, FP32) if request.param == "triton" else TorchBackend(card.device, FP32)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_start_up_check_passes(card, name, dtype):
    norm = Norm(torch.ones(1, dtype=dtype), 1e-6) if name.startswith(("mean", "window", "over")) else None
    assert check_records(Checks(card, dtype), Records(replace(SPECS[name], heads=SPECS[name].heads * 2), norm)) is None


def choices(backend, spec, weights, *packets):
    """Returns the list of slots that each row of each packet reads."""
    keys, raw, results = Records(spec), Records(spec.raw or spec), []
    cache = backend.records([keys, raw], 7, 1)
    for each in packets:
        x, q, own = (on(backend, x[-each.size :]) for x in (inputs(16, 1), inputs(48, 2), weights))
        view = cache.view(each)
        view.of(raw).write(x)
        view.of(keys).write(view.of(raw).pool(spec, None) if spec.raw else x)
        slots, counts = view.of(keys).slots_of(view.of(keys).choose(view.of(keys).rotate(q), own, LENGTH))
        results.append([row[:count] for row, count in zip(slots.tolist(), counts.tolist(), strict=True)])
    return results


@pytest.mark.parametrize(("top", "ratio"), [(1, 1), (7, 1), (40, 1), (5, 4), (2, 17)])
def test_the_choice_depends_on_neither_the_batch_nor_the_tree(backend, top, ratio):
    """With three heads, an eighth of the scores are 0, so ties are common."""
    spec, whole = replace(KEYS, top=top, ratio=ratio), packet(range(LENGTH))
    chunk, tree = choices(backend, spec, inputs(3), whole, packet(range(LENGTH - 5, LENGTH), TAIL))
    at_home = dict(zip(TAIL, HOMES[-3:], strict=True))
    assert [chunk] == choices(REFERENCE, spec, inputs(3), whole)
    assert [[at_home.get(slot, slot) for slot in row] for row in tree] == chunk[-5:]


@pytest.mark.parametrize(("ratio", "expected"), [(1, HOMES[:9]), (4, HOMES[:36] + HOMES[68:])])
def test_the_earlier_group_wins_a_tie_and_the_open_one_is_always_read(backend, ratio, expected):
    (chunk,) = choices(backend, replace(KEYS, top=9, ratio=ratio), inputs(3) * 0, packet(range(LENGTH)))
    assert chunk[-1] == expected


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("number", [torch.inf, torch.nan])
def test_a_record_that_is_not_finite_spoils_only_the_rows_that_see_it(backend, fp8, number):
    records, x = Records(replace(SPECS["window"], fp8=fp8)), inputs(24)
    x[20, 3] = number
    own = backend.records([records], 7, 1).view(packet(range(LENGTH))).of(records)
    own.write(on(backend, x))
    y = own.attend(on(backend, inputs(480)), on(backend, inputs(1)[:20, 0]), None, None)
    assert y.isnan().any(1).nonzero()[:, 0].tolist() == list(range(20, 29))


def test_home_slots_share_their_entries(backend):
    layers = [Records(replace(VALUES, ratio=ratio)) for ratio in (1, 4, 128)]
    cache = backend.records(layers, 2 + 64, 1)
    assert [len(cache.entries[layer]) - 32 for layer in layers] == [1024, 256, 64]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_the_start_up_checks_of_streams_and_of_kimis_delta_net_pass(card, dtype):
    checks, sizes = Checks(card, dtype), {"key_heads": 2, "value_heads": 2, "key_dim": 24, "value_dim": 24}
    for count, rank in ((4, 0), (3, 0), (3, 8)):
        assert check_streams(checks, StreamSpec(count=count, rank=rank, iterations=20, eps=1e-6), 600) is None
    assert check_delta_net(checks, KimiDeltaSpec(**sizes, kernel=4, decay_floor=-5.0, sigmoid_gate=True)) is None
