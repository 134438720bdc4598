"""The Triton kernels: right, and the same for a row whatever shares its packet.

They run under the interpreter, and on a GPU where there is one. Spans, parts and lanes are made small, so that
short inputs reach every path.
"""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from spd.speculation.sampling import Sampler
from spd.speculation.tree import SpareSlots, Tree
from spd.stages.backends.interface import AttentionLayer, ExpertWeights
from spd.stages.backends.sampler import SamplingRow, Settings
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.triton import cache, sampler, tiles
from spd.stages.backends.triton.backend import TritonBackend
from spd.stages.backends.triton.card import Gpu
from spd.stages.backends.triton.checks import Checks
from spd.stages.backends.triton.interpreter import Interpreter
from spd.stages.families import describe_model
from spd.stages.matrix import Matrix
from spd.stages.packet import PacketBuilder
from spd.stages.spec import Gate
from tests import models
from tests.test_kernels import PACKED

SPEC = describe_model(models.SHAPE | models.HYBRID | models.EXPERTS | {"model_type": "qwen3_5_moe_text"})
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    monkeypatch.setattr(cache, "SPAN", 32)
    monkeypatch.setattr(cache, "PARTS", (4,))
    monkeypatch.setattr(sampler, "LANES", 256)
    torch.manual_seed(0)
    return Interpreter() if request.param == "interpreter" else Gpu(torch.device("cuda"))


def backends(card, dtype):
    return TritonBackend(card, dtype, checked=False), TorchBackend(card.device, torch.float64)


def standard_tiling(card, dtype):
    return {1: tiles.candidates(dtype, card.shared_memory)[16][0]}


def assert_near(ours, expected):
    tolerance = 4 * max(torch.finfo(ours.dtype).eps, 2e-6)
    torch.testing.assert_close(ours.double(), expected, atol=tolerance, rtol=tolerance)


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


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(("outputs", "inputs", "packing"), PACKED, ids=str)
def test_a_packed_matrix_gives_the_bits_of_its_unpacked_twin(card, outputs, inputs, packing, dtype):
    outputs, inputs = min(outputs, 66), min(inputs, 512 if dtype == BF16 else 72)
    checks, backend = Checks(card, dtype), backends(card, dtype)[0]
    weight, x = checks.random_weight(packing, outputs, inputs, seed=0), checks.random(19, inputs, seed=1)
    ours = backend.linear([weight], outputs, inputs, gate=Gate.SILU, packing=packing)
    twin = backend.linear([weight.unpacked(dtype)], outputs, inputs, gate=Gate.SILU)
    ours.tiling = twin.tiling = standard_tiling(card, dtype)
    whole = ours(x)
    assert torch.equal(whole, twin(x)) and torch.equal(ours(x[-1:]), whole[-1:]) and whole.std() > 0.1


class Text:
    """Requests whose rows each have one fixed q, k and v, so any packet of them has known results."""

    def __init__(self, backend, spec, window):
        self.backend, self.cache, self.spec = backend, backend.cache(spec, 1, 40), spec
        self.spares = SpareSlots(range(16, 64))
        gains = (torch.linspace(0.5, end, spec.head_dim).bfloat16() for end in (1.5, 1.0))
        self.layer = AttentionLayer(0, window, *(backend.norm(g, spec.eps) if spec.qk_norm else None for g in gains))
        self._blocks = random.Random(0).sample(range(4, 40), 36)

    def start(self, length):
        tree = Tree([0] * length, Sampler(), self.spares, 16, 1)
        tree.blocks = [self._blocks.pop() for _ in range(length // 16 + 2)]
        return tree

    def run(self, *segments):
        """A segment is a tree, and rows of it as (token, position, slot, tail)."""
        builder = PacketBuilder()
        for tree, rows in segments:
            builder.begin_segment(tree.blocks, 1, 0)
            for row in rows:
                builder.add_row(*row)
        packet, width = builder.build(), (self.spec.heads + 2 * self.spec.kv_heads) * self.spec.head_dim
        qkv = np.stack([np.random.default_rng(row).normal(size=width) for row in packet.rows[:, :2].tolist()])
        qkv = torch.from_numpy(qkv).bfloat16().to(self.backend.device, self.backend.dtype)
        return self.cache.view(packet).attend(self.layer, qkv)


def at_home(tree, positions, tokens=None):
    return tree, [(t, p, tree.home(p), ()) for t, p in zip(tokens or [0] * len(positions), positions, strict=True)]


def chunk_and_tree(text, length):
    """A prompt at once, and then a seeded tree behind it, in a packet with another request's prompt."""
    tree, other, choose = text.start(length), text.start(5), random.Random(length)
    nodes = [tree.root]
    for token in range(1, 9):  # a first child, and then a sibling with a child of its own
        nodes.append(tree.add(nodes[[0, 0, 2][token - 1]] if token <= 3 else choose.choice(nodes[-3:]), token))
    prompt = text.run(at_home(tree, range(length)))
    drafts = [(node.token, node.position, tree.slot(node), tree.tail(node)) for node in nodes]
    return tree, nodes, prompt, text.run(at_home(other, range(5)), (tree, drafts))[5:]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "length", "dtype"),
    [
        (2, 2, 8, 0, 158, FP16),  # the first part has two spans, and tails cross the end of one
        (6, 2, 96, 0, 62, BF16),
        (7, 1, 40, 21, 95, FP16),
        (2, 1, 256, 40, 70, BF16),
        (3, 1, 16, 1, 35, FP32),
    ],
)
def test_attention_alone_in_a_batch_in_a_chunk_and_in_a_tree(card, heads, kv_heads, dim, window, length, dtype):
    pairs = dim // 2 if window else 3
    spec = replace(SPEC, heads=heads, kv_heads=kv_heads, head_dim=dim, qk_norm=heads > 2, rotary_scale=1.1)
    spec = replace(spec, rotary_frequencies=[0.5**index for index in range(pairs)])
    ours, theirs = (Text(backend, spec, window) for backend in backends(card, dtype))
    tree, nodes, prompt, in_tree = chunk_and_tree(ours, length)
    *_, right_prompt, right_tree = chunk_and_tree(theirs, length)
    assert_near(torch.cat([prompt, in_tree]), torch.cat([right_prompt, right_tree]))

    assert torch.equal(ours.run(at_home(tree, range(length - 35, length - 2))), prompt[-35:-2])
    deepest = max(nodes, key=lambda node: len(tree.tail(node)))
    assert len(tree.tail(deepest)) > 1
    for node in [tree.root, *tree.path(deepest)]:  # now at home, and alone
        assert torch.equal(ours.run(at_home(tree, [node.position], [node.token]))[0], in_tree[nodes.index(node)])


def test_the_start_up_checks_pass(card):
    """They cover two-way blocks, moves, and the delta net's chunks, drafts and replay."""
    for dtype in (BF16, FP32):
        checks = Checks(card, dtype)
        assert checks.delta_net(SPEC, 14) is checks.norm(56, FP32) is None
    assert Checks(card, FP16).attention(replace(SPEC, sinks=True, window_frequencies=[0.3, 0.1])) is None


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_the_samplers_start_up_check_has_no_near_tie(card, dtype, monkeypatch):
    monkeypatch.setattr(sampler, "LANES", 4096)
    assert Checks(card, dtype).sampler() is None


def test_moves_keep_their_order_in_every_layer(card):
    ours, theirs = (backend.cache(SPEC, 3, 2) for backend in backends(card, FP16))
    theirs.entries.copy_(ours.entries.normal_())
    for each in (ours, theirs):
        each.move(np.array([[17, 3], [18, 4], [19, 3]]))
    assert torch.equal(ours.entries.double(), theirs.entries)
    assert torch.equal(ours.entries[:, :, 3], ours.entries[:, :, 19])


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


KINDS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.02},
    {"temperature": 9.0, "top_k": 400, "top_p": 0.9},  # more than the shortlist holds
    {"temperature": 20.0, "top_p": 0.05},
    {"temperature": 2.0, "min_p": 0.1},
    {"temperature": 1e-40, "top_p": 0.5},
    {"temperature": 1.0, "top_p": 1e-60},
]


def sampling_case(card, count, dtype):
    keys = random.Random(0)
    rows = [SamplingRow(key=keys.getrandbits(64) - 2**63, **KINDS[row % len(KINDS)]) for row in range(count)]
    logits = 3 * torch.randn(count, 603)
    logits[:, ::7] = -torch.inf
    return (
        Settings.of(rows, card.device),
        logits.to(card.device, dtype),
        *(backend.sampler for backend in backends(card, FP32)),
    )


@pytest.mark.parametrize("dtype", [BF16, FP32])  # the first is full of ties
def test_a_seed_gives_the_references_token_in_any_batch(card, dtype):
    rows, logits, ours, theirs = sampling_case(card, 30, dtype)
    tokens = ours.choose(logits, rows)
    assert torch.equal(tokens, theirs.choose(logits, rows))
    assert (tokens != logits.argmax(1)).sum() > 10
    alone = [ours.choose(logits[row, None], Settings.of([rows.rows[row]], card.device)) for row in range(5)]
    assert torch.equal(torch.cat(alone), tokens[:5])


def test_filters_noise_penalties_and_best_tokens(card):
    rows, logits, ours, theirs = sampling_case(card, 8, BF16)
    token_ids = torch.randperm(250_000, device=card.device)[:603]
    scores, expected = (k.perturbed(k.filtered(logits, rows), rows, token_ids) for k in (ours, theirs))
    torch.testing.assert_close(scores.double(), expected, atol=2e-5, rtol=0)
    lines = [[4] * 4, [0, 1, 1.3, 0.25], [0, 2, 0.7, -1], [7, 3, 1, np.inf], [7, 602, 1.3, 0], [5, 5, 2, 2]]
    edits = torch.tensor(lines, dtype=torch.float64, device=card.device)
    assert torch.equal(ours.penalise(logits, edits), theirs.penalise(logits, edits))
    assert (ours.penalise(logits, edits) != logits).nonzero().tolist() == [[0, 1], [0, 2], [7, 3]]  # 602 is at -inf

    logits[0, 3:] = -torch.inf  # fewer finite logits than are asked for
    for count in (0, 6):
        best, total = ours.likeliest(logits, count)
        assert torch.equal(best, logits.sort(descending=True, stable=True).indices[:, :count])
        torch.testing.assert_close(total, theirs.likeliest(logits, 0)[1])


def test_the_noise_is_exact_in_the_tail_where_winners_lie(card):
    ours, theirs = (backend.sampler for backend in backends(card, FP32))
    rows, tokens = Settings.of([SamplingRow(1.0, key=5)], card.device), torch.arange(2_000_000, device=card.device)
    noise = theirs.perturbed(torch.zeros(1, 1, device=card.device), rows, tokens)[0]
    extremes = torch.cat([noise.topk(50).indices, noise.topk(50, largest=False).indices])
    assert noise[extremes].max() > 13
    found = ours.perturbed(torch.zeros(1, 100, device=card.device), rows, extremes)[0]
    torch.testing.assert_close(found.double(), noise[extremes], atol=3e-6, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_the_sampler_ends_and_names_real_tokens_whatever_the_logits(card, value):
    rows, logits, ours, _ = sampling_case(card, 7, FP32)
    logits.fill_(value)
    ours.filtered(logits, rows)
    tokens = torch.cat([ours.choose(logits, rows)[:, None], ours.likeliest(logits[:, :300], 2)[0]], 1)
    assert ((tokens >= 0) & (tokens < 603)).all()
