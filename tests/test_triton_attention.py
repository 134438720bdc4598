"""The Triton attention: right, and the same for a row whatever shares its packet."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from spd.speculation.sampling.sampler import Sampler
from spd.speculation.tree import SpareSlots, Tree
from spd.stages.backends.interface import AttentionLayer, Norm
from spd.stages.backends.triton.checks.attention import check_attention
from spd.stages.backends.triton.checks.base import Checks
from spd.stages.backends.triton.kernels import cache
from spd.stages.backends.triton.kernels.attention_jobs import WHOLE
from spd.stages.block_table import BlockTable
from spd.stages.packet import PacketBuilder
from tests.kernels import ATTENTION, BF16, FP16, FP32, assert_near, backends


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Short inputs then reach every path."""
    monkeypatch.setattr(cache, "SPAN", 32)
    monkeypatch.setattr(cache, "PARTS", (4,))


class Text:
    """Requests whose rows each have one fixed q, k and v, so any packet of them has known results."""

    def __init__(self, backend, spec):
        gains = (torch.linspace(0.5, end, spec.head_dim).bfloat16() for end in (1.5, 1.0))
        self.layer = AttentionLayer(0, spec, *(backend.norm(g, 1e-6) if spec.qk_norm else None for g in gains))
        self.backend, self.cache, self.spec = backend, backend.cache([self.layer], 40), spec
        self.spares = SpareSlots(range(16, 64))
        self._blocks = random.Random(0).sample(range(4, 40), 36)

    def start(self, length):
        table = BlockTable(16, 1, [self._blocks.pop() for _ in range(length // 16 + 2)])
        return Tree([0] * length, Sampler(), table, self.spares)

    def run(self, *segments):
        """A segment is a tree, and rows of it as (token, position, slot, tail)."""
        builder = PacketBuilder()
        for tree, rows in segments:
            builder.begin_segment(tree.table.blocks, 1, 0)
            for row in rows:
                builder.add_row(*row)
        packet, width = builder.build(), (self.spec.heads + 2 * self.spec.kv_heads) * self.spec.head_dim
        qkv = np.stack([np.random.default_rng(row).normal(size=width) for row in packet.rows[:, :2].tolist()])
        qkv = torch.from_numpy(qkv).bfloat16().to(self.backend.device, self.backend.dtype)
        return self.cache.view(packet).attend(self.layer, qkv)


def at_home(tree, positions, tokens=None):
    return tree, [
        (t, p, tree.table.home(p), ()) for t, p in zip(tokens or [0] * len(positions), positions, strict=True)
    ]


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
    rope = tuple(0.5**index for index in range(pairs)), 1.1
    spec = replace(ATTENTION, heads=heads, kv_heads=kv_heads, head_dim=dim, qk_norm=heads > 2, rope=rope, window=window)
    ours, theirs = (Text(backend, spec) for backend in backends(card, dtype))
    tree, nodes, prompt, in_tree = chunk_and_tree(ours, length)
    *_, right_prompt, right_tree = chunk_and_tree(theirs, length)
    assert_near(torch.cat([prompt, in_tree]), torch.cat([right_prompt, right_tree]))

    assert torch.equal(ours.run(at_home(tree, range(length - 35, length - 2))), prompt[-35:-2])
    deepest = max(nodes, key=lambda node: len(tree.tail(node)))
    assert len(tree.tail(deepest)) > 1
    for node in [tree.root, *tree.path(deepest)]:  # now at home, and alone
        assert torch.equal(ours.run(at_home(tree, [node.position], [node.token]))[0], in_tree[nodes.index(node)])


@pytest.mark.parametrize(("heads", "window"), [(1, 0), (3, 45), (8, 0)])
def test_a_packet_has_the_same_bits_whichever_of_its_rows_are_split(card, heads, window):
    text = Text(backends(card, BF16)[0], replace(ATTENTION, heads=heads, kv_heads=1, head_dim=16, window=window))
    tree, nodes, *_ = chunk_and_tree(text, 126)
    decoding, prompt = text.start(140), text.start(170)
    text.run(at_home(decoding, range(139)), at_home(prompt, range(70)))
    drafts = [(node.token, node.position, tree.slot(node), tree.tail(node)) for node in nodes]
    results = []
    for text.cache.busy_rows, text.cache.most_split_rows in [(999, 999), (0, 999), (60, 999), (999, 70), (0, 0)]:
        results.append(text.run(at_home(decoding, [139]), (tree, drafts), at_home(prompt, range(70, 170))))
    assert results[0].isfinite().all() and all(torch.equal(each, results[0]) for each in results)


def test_prefill_folds_its_parts_in_registers_and_decoding_beside_it_is_split(card):
    ours = backends(card, BF16)[0].cache([AttentionLayer(0, replace(ATTENTION, heads=4, kv_heads=1))], 1)
    ours.busy_rows, builder = 64, PacketBuilder()
    for positions in ([9000], range(1000, 1127), [20]):
        builder.begin_segment([0] * 600, 1, 0)
        for position in positions:
            builder.add_row(0, position, 0)
    assert ours.view(builder.build()).jobs.places.tolist() == [0] + [WHOLE.value] * 128


def test_the_start_up_check_passes(card):
    """It covers two-way blocks and moves."""
    norm = Norm(torch.ones(ATTENTION.head_dim), 1e-6)
    check_attention(Checks(card, FP16), AttentionLayer(3, ATTENTION, norm, norm, torch.ones(ATTENTION.heads)))
    assert card not in cache.WIDE_ONLY


def test_a_card_whose_narrow_tiles_round_differently_gets_wide_ones(card, monkeypatch, caplog):
    attend = cache.TritonView.attend

    def uneven(view, layer, qkv):
        geometry = view._cache.geometry
        return attend(view, layer, qkv) * (1.001 if len(qkv) == 1 and geometry.narrow < geometry.wide else 1)

    monkeypatch.setattr(cache.TritonView, "attend", uneven)
    check_attention(Checks(card, FP16), AttentionLayer(0, ATTENTION))
    assert cache.Geometry.of(ATTENTION, FP16, card).narrow == 64 and "other bits" in caplog.text


def test_moves_keep_their_order_in_every_layer(card):
    layers = [AttentionLayer(index, ATTENTION) for index in range(3)]
    ours, theirs = (backend.cache(layers, 2) for backend in backends(card, FP16))
    theirs.entries.copy_(ours.entries.normal_())
    for each in (ours, theirs):
        each.move(np.array([[17, 3], [18, 4], [19, 3]]))
    assert torch.equal(ours.entries.double(), theirs.entries)
    assert torch.equal(ours.entries[:, :, 3], ours.entries[:, :, 19])
