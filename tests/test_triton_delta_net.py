"""The Triton gated delta net: right, and the same for a row whatever shares its packet."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from spd.engine.bench.shapes import SHAPES
from spd.speculation.sampling.sampler import Sampler
from spd.speculation.tree import SpareSlots, Tree, path_tokens
from spd.stages.backends.interface import DeltaLayer, Norm
from spd.stages.backends.replay import SpareOwners
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.triton.checks.base import Checks
from spd.stages.backends.triton.checks.delta_net import check_delta_net, random_layer, run_packet
from spd.stages.backends.triton.kernels.delta import TritonRecurrentCache
from spd.stages.block_table import BlockTable
from spd.stages.families import describe_model
from spd.stages.mixers import CHUNK
from spd.stages.packet import CacheSize, PacketBuilder
from tests.kernels import BF16, DELTA, FP16, FP32, backends

QWEN = describe_model(SHAPES["qwen3.5-4b"]).mixers[0]
QWEN_HEADS = replace(QWEN, key_heads=1, value_heads=2)


def sized(lookahead):
    return CacheSize(blocks=1, states=4, lookahead=lookahead, context=1024, graph_rows=1, spare_blocks=0)


def setting(card, dtype, length, lookahead=8, spec=DELTA):
    """Returns a cache, a layer and its rows."""
    cache = backends(card, dtype)[0].recurrent_cache(spec, 1, sized(lookahead))
    return cache, *random_layer(Checks(card, dtype), spec, length)


@pytest.mark.parametrize(("dtype", "spec"), [(BF16, DELTA), (FP16, DELTA), (FP32, DELTA), (BF16, QWEN)])
def test_the_start_up_check_passes(card, dtype, spec):
    """It covers chunks, drafts and replay."""
    assert check_delta_net(Checks(card, dtype), spec) is None


@pytest.mark.parametrize(("dtype", "tolerance"), [(BF16, 2e-2), (FP32, 1e-5)])
@pytest.mark.parametrize("kind", ["random", "one token repeated", "fast decay, then slow"])
def test_a_long_prefill_is_accurate(card, dtype, tolerance, kind):
    cache, layer, rows = setting(card, dtype, 300, spec=QWEN_HEADS)
    b, a = rows[:, QWEN_HEADS.channels :][:, :4].split(2, 1)
    if kind == "one token repeated":  # With beta and the decay near 1, this is the worst case for the solve.
        rows[:] = rows[0].clone()
        b.fill_(6), a.fill_(-12)
    elif kind != "random":
        a.fill_(-6)[3::CHUNK] = 3000
    wide = DeltaLayer(0, *(x.double() for x in layer[1:4]), Norm(layer.norm.weight.double(), layer.norm.eps))
    reference = backends(card, dtype)[1].recurrent_cache(QWEN_HEADS, 1, sized(8))
    expected = run_packet(reference, wide, (1, 0, 300, rows.double()))
    errors = (run_packet(cache, layer, (1, 0, 300, rows)) - expected).norm(dim=1) / expected.norm(dim=1)
    errors[3::CHUNK] = 0  # After a whole decay, y is a multiple of one q . k, whose rounding the norm may magnify.
    assert errors.max() < tolerance


@pytest.mark.parametrize("lookahead", [1, 2, CHUNK + 1, CHUNK + 2, 40])
def test_a_row_has_the_same_bits_after_any_chunks_drafts_and_copies(card, lookahead):
    cache, layer, rows = setting(card, BF16, 400, lookahead)
    run, draw = partial(run_packet, cache, layer), random.Random(lookahead)
    whole = run((1, 0, 400, rows))
    state, start, committed = 2, 0, 0
    while start < 300:
        settled, room = min(committed, start), min(committed, start) + lookahead - start
        if room and draw.random() < 0.7:  # drafts, of which the first are right
            count = draw.choice([room, draw.randint(1, room)])
            right = draw.choice([count, draw.randint(1, count)])
            committed = draw.choice([settled, draw.randint(settled, start + 1)])
        else:
            count = right = draw.choice([1, draw.randint(1, 50)])
            committed = start + count
        wrong = rows[: count - right] * draw.choice([1, 1e30, torch.inf])
        other = draw.randint(1, 20)
        y = run((1, 0, other, rows[:other]), (state, start, committed, torch.cat([rows[start : start + right], wrong])))
        assert torch.equal(y[other : other + right], whole[start : start + right])
        start += right
        if draw.random() < 0.2:
            cache.copy(state, 5 - state)
            state = 5 - state


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("part", ["k", "v", "b", "a"])
def test_a_nan_spoils_its_own_row_and_the_later_ones_only(card, dtype, part):
    cache, layer, rows = setting(card, dtype, 40)
    clean, gates = run_packet(cache, layer, (1, 0, 40, rows)), DELTA.channels
    keys = DELTA.key_heads * DELTA.key_dim
    rows[21, {"k": keys, "v": 2 * keys, "b": gates, "a": gates + DELTA.value_heads}[part]] = torch.nan
    spoilt = run_packet(cache, layer, (1, 0, 40, rows))
    assert torch.equal(spoilt[:21], clean[:21]) and spoilt[21:, 0].isnan().all()
    assert torch.equal(run_packet(cache, layer, (1, 0, 20, rows[:20])), clean[:20])  # the state's next owner


@pytest.mark.parametrize("lookahead", [1, 7, 40])
def test_a_graph_holds_the_chunks_of_any_packet(card, lookahead):
    """A stage may have skipped all the earlier rows of an aborted sequence."""
    for start in range(500, 500 + CHUNK):
        builder = PacketBuilder()
        for state in range(4):
            builder.begin_segment([0], state, 1000)
            builder.add_row(0, start, 0)
            builder.add_row(0, start + 1, 0)
        cache, *_ = setting(card, BF16, 1, lookahead)
        arrays = cache.advance(builder.build())
        assert all(len(arrays[name]) <= shape[0] for name, shape in cache.shapes(8).items())


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_planners_formula_counts_all_that_a_request_takes(card, dtype):
    backend, allocated = TorchBackend(torch.device("meta"), dtype), []
    backend.zeros = lambda *shape, dtype: allocated.append(torch.empty(shape, dtype=dtype)) or allocated[-1]
    TritonRecurrentCache(backend, card, QWEN, 1, replace(sized(10), branch_slots=32))
    planned = 4 * QWEN.request_bytes(dtype.itemsize, 10) + 32 * QWEN.branch_bytes(dtype.itemsize)
    assert 0.98 * planned < sum(each.nbytes for each in allocated) <= planned  # A CPU's spare slots are float32.


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_a_row_of_a_random_tree_gets_what_its_path_gets_as_a_chain(card, kernels):
    """The trees grow in flight. A draft's token is the index of its projected row."""
    size, draw = replace(sized(12), spare_blocks=4, branch_slots=80), random.Random(0)
    dtype, backend = (BF16, backends(card, BF16)[0]) if kernels == "triton" else (FP32, backends(card, FP32)[1])
    cache, owners = backend.recurrent_cache(DELTA, 1, size), SpareOwners(80)
    layer, rows = random_layer(Checks(card, dtype), DELTA, 50)
    rows, spares, moved = rows.to(backend.dtype), SpareSlots(range(16, 80)), 0
    tree = Tree([0], Sampler(), BlockTable(16, 1, [0] * 9), spares)
    while len(tree.tokens) < 40:
        builder, nodes = PacketBuilder(), [] if tree.root.row else [tree.root]
        for _ in range(4):
            parent, token = draw.choice(list(tree.nodes())), draw.randrange(50)
            if token not in parent.children and parent.position < tree.root.position + 6:
                nodes.append(tree.add(parent, token))
        builder.begin_segment([0], 1, len(tree.tokens))
        for node in (nodes := sorted(nodes, key=lambda node: node.spare > 0)):
            builder.add_row(node.token, node.position, tree.slot(node), tree.tail(node))
            node.row = 1
        while spares.moves:
            builder.add_move(*spares.moves.pop())
        if (packet := builder.build()).move_count:
            cache.move(owners.moves(packet))
            moved += packet.move_count
        owners.note(packet)
        arrays = {name: torch.tensor(x, device=rows.device) for name, x in cache.advance(packet).items()}
        y = cache.mix(layer, rows[[node.token for node in nodes]], arrays)
        path = tree.tokens + path_tokens(nodes[-1])
        expected = run_packet(cache, layer, (2, 0, len(path), rows[path]))[-1]
        assert torch.equal(y[-1], expected) if kernels == "triton" else torch.allclose(y[-1], expected, atol=1e-4)
        for _ in range(draw.randrange(3)):
            if tree.root.row:
                tree.commit(draw.choice([*tree.root.children] * 9 + [49]))
    assert moved > 5
