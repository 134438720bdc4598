"""Compares kernels with the PyTorch backend on random inputs of a model's own shapes, and with themselves.

Each check raises KernelFault, or whatever Triton raises. It also compiles and loads every kernel that it covers.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.interface import BLOCK_SIZE, AttentionLayer, Cache, DeltaLayer, Norm, RecurrentCache
from spd.stages.backends.sampler import SamplingRow
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.torch.delta import TorchRecurrentCache
from spd.stages.backends.triton.cache import Geometry, TritonCache
from spd.stages.backends.triton.card import Card
from spd.stages.backends.triton.delta import TritonRecurrentCache
from spd.stages.backends.triton.norm import TritonNorm
from spd.stages.backends.triton.sampler import TritonSampler
from spd.stages.packet import CacheSize, PacketBuilder
from spd.stages.spec import ModelSpec

TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 4e-3}  # of a row's length; allows for TF32
CHUNK = 256  # rows that the reference attends for at once
VOCABULARY = 20_011


class KernelFault(Exception):
    pass


def require_close(ours: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Row by row, so that one wrong row is not lost among many. Tiny rows are held to a typical one's length."""
    ours, expected = ours.float(), expected.float()
    lengths = expected.norm(dim=-1)
    error = float(((ours - expected).norm(dim=-1) / lengths.clamp(min=lengths.mean())).max())
    if not error < TOLERANCE[dtype]:
        raise KernelFault(f"it differs from PyTorch by {error:.2%}")


def require_same(ours: Tensor, expected: Tensor, where: str) -> None:
    if not torch.equal(ours, expected):
        raise KernelFault(f"a row gets other bits {where}")


class Checks:
    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        self.card, self.dtype = card, dtype
        self.reference = TorchBackend(card.device, dtype)  # it also allocates, so the engine's limits do not apply
        self._generator = torch.Generator(card.device)

    def random(self, *shape: int, seed: int, scale: float = 1.0) -> Tensor:
        generator = self._generator.manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=self.dtype, device=self.card.device).mul_(scale)

    def norm(self, size: int, gain_dtype: torch.dtype) -> None:
        x, gain = self.random(37, size, seed=0), (1 + self.random(size, seed=1, scale=0.2)).to(gain_dtype)
        ours = TritonNorm(gain, 1e-5, self.card)
        require_close(ours(x), Norm(gain, 1e-5)(x), self.dtype)
        require_same(ours(x[-1:]), ours(x)[-1:], "alone than in a batch")

    def attention(self, spec: ModelSpec) -> None:
        """The context is so long that a part gets a second span. Its last rows lie on both sides of a span's end."""
        geometry = Geometry.of(spec, self.dtype, self.card)
        length, last = geometry.parts * geometry.span + 4, 9
        first, blocks = length - last, ceil(length / BLOCK_SIZE)
        table = (2 + np.random.default_rng(0).permutation(blocks)).tolist()
        homes = [table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in range(length)]
        spares = list(range(BLOCK_SIZE, BLOCK_SIZE + last))
        qkv = self.random(length, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, seed=0)
        gains = 1 - spec.norm_offset + self.random(2, spec.head_dim, seed=1, scale=0.2)
        q_norm, k_norm = (self.reference.norm(g, spec.eps, spec.norm_offset) if spec.qk_norm else None for g in gains)

        def run(cache: Cache, positions: range, window: int = 0, tails: int = 0, two_way: bool = False) -> Tensor:
            """The last `tails` rows lie in spare slots."""
            builder = PacketBuilder()
            builder.begin_segment(table, 0, 0)
            for position in positions[: len(positions) - tails]:
                builder.add_row(0, position, homes[position])
            if two_way:
                builder.add_block([0] * tails, positions[-tails], spares[:tails])
            for depth in range(0 if two_way else tails):
                builder.add_row(0, positions[depth - tails], spares[depth], spares[: depth + 1])
            layer = AttentionLayer(0, window, q_norm, k_norm)
            return cache.view(builder.build()).attend(layer, qkv[positions.start : positions.stop])

        ours = TritonCache(self.reference, self.card, spec, 1, 2 + blocks)
        theirs = self.reference.cache(spec, 1, 2 + blocks)
        for start in range(0, first, CHUNK):
            chunk = range(start, min(first, start + CHUNK))
            require_close(run(ours, chunk), run(theirs, chunk), self.dtype)
        rows = range(first, length)
        for window, two_way in ((geometry.span + 3, False), (0, True), (0, False)):
            in_tree = run(ours, rows, window, last - 1, two_way)
            require_close(in_tree, run(theirs, rows, window, last - 1, two_way), self.dtype)
        # The first move is overwritten by a later one.
        ours.move(np.array([(spares[0], homes[-2]), *zip(spares, homes[first + 1 : -1], strict=False)]))
        require_same(run(ours, rows[-1:]), in_tree[-1:], "after its tail has moved home")
        require_same(run(ours, rows), in_tree, "in a tree than in a chunk")
        require_same(torch.cat([run(ours, range(row, row + 1)) for row in rows]), in_tree, "alone than in a chunk")

    def delta_net(self, spec: ModelSpec, length: int = 70) -> None:
        heads, size = spec.delta_value_heads, CacheSize(1, 3, 6, length, 1, 0)
        projected = self.random(length, spec.delta_channels + heads * (2 + spec.delta_value_dim), seed=0)
        filters = self.random(spec.delta_channels, spec.delta_kernel, seed=1, scale=0.5).float()
        rate, bias = -self.random(heads, seed=2).float().sub(2).exp(), self.random(heads, seed=3).float()
        layer = DeltaLayer(0, filters, rate, bias, Norm(self.random(spec.delta_value_dim, seed=4).float(), spec.eps))

        def run(cache: RecurrentCache, segments: Sequence[tuple[int, int, int, Tensor]]) -> Tensor:
            """A segment is its state, its first position, how many positions are committed, and its rows."""
            builder = PacketBuilder()
            for state, start, committed, rows in segments:
                builder.begin_segment([0], state, committed)
                for position in range(start, start + len(rows)):
                    builder.add_row(0, position, 0)
            inputs = {name: self.reference.upload(x) for name, x in cache.advance(builder.build()).items()}
            return cache.mix(layer, torch.cat([rows for *_, rows in segments]), inputs)

        ours = TritonRecurrentCache(self.reference, self.card, spec, 1, size)
        theirs, at_once = TorchRecurrentCache(self.reference, spec, 1, size), [(1, 0, length, projected)]
        theirs.fused = None  # which would take long to compile
        whole, cut = run(ours, at_once), length - 5
        require_close(whole, run(theirs, at_once), self.dtype)
        run(ours, [(2, 0, cut, projected[:cut])])
        # Two right drafts and two wrong ones, and then the correction, which replays the right ones.
        drafted = run(ours, [(1, 0, 3, projected[:3]), (2, cut, cut, projected[[cut, cut + 1, 0, 1]])])
        corrected = run(ours, [(2, cut + 2, cut + 1, projected[cut + 2 : -1])])
        alone = run(ours, [(2, length - 1, length, projected[-1:])])
        require_same(torch.cat([drafted[3:5], corrected, alone]), whole[cut:], "after a replay than in a chunk")

    def sampler(self, vocabulary: int = VOCABULARY) -> None:
        """The inputs are fixed and have no near-ties, so the tokens must be equal."""
        kinds = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 0.8, 0), (1, 0, 0.9, 0), (4, 0, 0.3, 0), (2, 5, 1, 0.1)]
        rows = [SamplingRow(*kind, key=(-1) ** key * key << 58) for key, kind in enumerate(kinds)]
        drawn = np.random.default_rng(0).normal(0, 3, (len(rows), vocabulary))
        logits = torch.from_numpy(drawn).to(self.card.device, self.dtype)
        ours, theirs = TritonSampler(self.card), self.reference.sampler
        tokens = self.reference.upload(range(vocabulary))
        edits = np.array([[0, 2, 2], [5, 6, 7], [1.3, 1.3, 1.0], [0.5, 0.0, 2.0]])
        scores, (best, total) = ours.perturbed(ours.filtered(logits, rows), rows, tokens), ours.likeliest(logits, 5)
        expected_scores = theirs.perturbed(theirs.filtered(logits, rows), rows, tokens)
        expected_best, expected_total = theirs.likeliest(logits, 5)
        agreements = {
            "penalties": torch.equal(ours.penalise(logits, edits), theirs.penalise(logits, edits)),
            "tokens": torch.equal(ours.choose(logits, rows), theirs.choose(logits, rows)),
            "scores": torch.allclose(scores.double(), expected_scores, rtol=0, atol=1e-3),
            "best tokens": torch.equal(logits.gather(1, best), logits.gather(1, expected_best)),
            "logprobs": torch.allclose(total, expected_total, rtol=0, atol=1e-4),
        }
        if wrong := [name for name, agrees in agreements.items() if not agrees]:
            raise KernelFault(f"its {' and '.join(wrong)} differ from PyTorch's")
