"""Start-up checks of the Triton kernels, on random inputs of the model's own shapes.

A kernel must be close to the PyTorch backend, and must give a row the same bits however it is batched. A failed check
raises KernelFault, or whatever Triton raises. Each check also compiles and loads every kernel that it covers.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.interface import BLOCK_SIZE, AttentionLayer, Cache, DeltaLayer, Norm, RecurrentCache
from spd.stages.backends.sampler import SamplingRow, Settings
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.torch.delta import TorchRecurrentCache
from spd.stages.backends.triton.cache import Geometry, TritonCache
from spd.stages.backends.triton.card import Card
from spd.stages.backends.triton.delta import TritonRecurrentCache
from spd.stages.backends.triton.norm import TritonNorm
from spd.stages.backends.triton.sampler import TritonSampler
from spd.stages.packed import Code, Packing, Weight
from spd.stages.packet import CacheSize, PacketBuilder
from spd.stages.spec import ModelSpec

# The largest error allowed, relative to a row's L2 norm. The float32 value allows for TF32.
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 4e-3}
CHUNK = 256  # the rows per prefill chunk in the attention check
VOCABULARY = 20_011
TYPICAL_VALUES = {Code.INT8: 74, Code.INT4: 4.6, Code.FP8: 0.6, Code.FP4: 2.9}  # of the random codes


class KernelFault(Exception):
    pass


def require_close(ours: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Compares row by row, so that one wrong row is not averaged away.

    Each error is relative to the row's norm, or to the mean norm if that is larger.
    """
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
        # The checks also allocate through this backend, so the engine's `block_limit` does not apply to them.
        self.reference = TorchBackend(card.device, dtype)
        self._generator = torch.Generator(card.device)

    def random(self, *shape: int, seed: int, scale: float = 1.0) -> Tensor:
        generator = self._generator.manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=self.dtype, device=self.card.device).mul_(scale)

    def random_weight(self, packing: Packing | None, *shape: int, seed: int) -> Weight:
        """Returns a matrix, or a stack of them, whose outputs are about as large as its inputs."""
        scale = shape[-1] ** -0.5
        if packing is None:
            return self.random(*shape, seed=seed, scale=scale)
        weight, generator = packing.allocate(self.reference.zeros, *shape), self._generator.manual_seed(seed)
        weight.codes.random_(generator=generator)
        if packing.code == Code.FP8:
            weight.codes &= 0xBF  # This leaves out the large values, and NaN.
        weight.scales.uniform_(0.5, 1.5, generator=generator).mul_(scale / TYPICAL_VALUES[packing.code])
        if weight.zeros is not None:
            middle = 2 ** (packing.code.bits - 1)
            weight.zeros.random_(middle - 2, middle + 3, generator=generator)
        return weight

    def norm(self, size: int, gain_dtype: torch.dtype) -> None:
        x = self.random(37, size, seed=0)
        gain = (1 + self.random(size, seed=1, scale=0.2)).to(gain_dtype)
        ours = TritonNorm(gain, 1e-5, self.card)
        require_close(ours(x), Norm(gain, 1e-5)(x), self.dtype)
        require_same(ours(x[-1:]), ours(x)[-1:], "alone than in a batch")

    def attention(self, spec: ModelSpec) -> None:
        """Checks a context long enough to give a part a second span. Its last rows straddle the end of a span."""
        geometry = Geometry.of(spec, self.dtype, self.card)
        length = geometry.parts * geometry.span + 4
        last = 9  # the number of final rows, which are run as a tree, as a chunk and one at a time
        first = length - last
        blocks = ceil(length / BLOCK_SIZE)
        table = (2 + np.random.default_rng(0).permutation(blocks)).tolist()
        homes = [table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in range(length)]
        spares = list(range(BLOCK_SIZE, BLOCK_SIZE + last))
        qkv = self.random(length, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, seed=0)
        gains = 1 - spec.norm_offset + self.random(2, spec.head_dim, seed=1, scale=0.2)
        q_norm, k_norm = (self.reference.norm(g, spec.eps, spec.norm_offset) if spec.qk_norm else None for g in gains)
        sinks = self.random(spec.heads, seed=2, scale=4).float() if spec.sinks else None

        def run(cache: Cache, positions: range, window: int = 0, tails: int = 0, two_way: bool = False) -> Tensor:
            """Attends for the rows at `positions`. The last `tails` of them are stored in spare slots."""
            builder = PacketBuilder()
            builder.begin_segment(table, 0, 0)
            for position in positions[: len(positions) - tails]:
                builder.add_row(0, position, homes[position])
            if two_way:
                builder.add_block([0] * tails, positions[-tails], spares[:tails])
            for depth in range(0 if two_way else tails):
                builder.add_row(0, positions[depth - tails], spares[depth], spares[: depth + 1])
            layer = AttentionLayer(0, window, q_norm, k_norm, sinks)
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
        # The first move is wrong on purpose, to check that a later move to the same slot overwrites it.
        ours.move(np.array([(spares[0], homes[-2]), *zip(spares, homes[first + 1 : -1], strict=False)]))
        require_same(run(ours, rows[-1:]), in_tree[-1:], "after its tail has moved home")
        require_same(run(ours, rows), in_tree, "in a tree than in a chunk")
        require_same(torch.cat([run(ours, range(row, row + 1)) for row in rows]), in_tree, "alone than in a chunk")

    def delta_net(self, spec: ModelSpec, length: int = 70) -> None:
        heads = spec.delta_value_heads
        size = CacheSize(blocks=1, states=3, lookahead=6, context=length, graph_rows=1, spare_blocks=0)
        projected = self.random(length, spec.delta_channels + heads * (2 + spec.delta_value_dim), seed=0)
        filters = self.random(spec.delta_channels, spec.delta_kernel, seed=1, scale=0.5).float()
        rate = -self.random(heads, seed=2).float().sub(2).exp()
        bias = self.random(heads, seed=3).float()
        layer = DeltaLayer(0, filters, rate, bias, Norm(self.random(spec.delta_value_dim, seed=4).float(), spec.eps))

        def run(cache: RecurrentCache, segments: Sequence[tuple[int, int, int, Tensor]]) -> Tensor:
            """Runs one packet. Each segment is (state, first position, committed positions, projected rows)."""
            builder = PacketBuilder()
            for state, start, committed, rows in segments:
                builder.begin_segment([0], state, committed)
                for position in range(start, start + len(rows)):
                    builder.add_row(0, position, 0)
            inputs = {name: self.reference.upload(x) for name, x in cache.advance(builder.build()).items()}
            return cache.mix(layer, torch.cat([rows for *_, rows in segments]), inputs)

        ours = TritonRecurrentCache(self.reference, self.card, spec, 1, size)
        theirs = TorchRecurrentCache(self.reference, spec, 1, size)
        theirs.fused = None  # The fused kernel from `fla` would take a long time to compile.
        at_once = [(1, 0, length, projected)]
        whole = run(ours, at_once)
        cut = length - 5
        require_close(whole, run(theirs, at_once), self.dtype)
        run(ours, [(2, 0, cut, projected[:cut])])
        # State 2 gets two right drafts and two wrong ones. The correction that follows must replay the right ones.
        drafted = run(ours, [(1, 0, 3, projected[:3]), (2, cut, cut, projected[[cut, cut + 1, 0, 1]])])
        corrected = run(ours, [(2, cut + 2, cut + 1, projected[cut + 2 : -1])])
        alone = run(ours, [(2, length - 1, length, projected[-1:])])
        require_same(torch.cat([drafted[3:5], corrected, alone]), whole[cut:], "after a replay than in a chunk")

    def sampler(self, vocabulary: int = VOCABULARY) -> None:
        """Checks the sampler. The inputs are fixed and have no near-ties, so the tokens must equal PyTorch's."""
        kinds = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 0.8, 0), (1, 0, 0.9, 0), (4, 0, 0.3, 0), (2, 5, 1, 0.1)]
        lines = [SamplingRow(*kind, (-1) ** key * key << 58) for key, kind in enumerate(kinds)]
        rows = Settings.of(lines, self.card.device)
        drawn = np.random.default_rng(0).normal(0, 3, (len(lines), vocabulary))
        logits = torch.from_numpy(drawn).to(self.card.device, self.dtype)
        ours, theirs = TritonSampler(self.card), self.reference.sampler
        tokens = self.reference.upload(range(vocabulary))
        listed = [[3, 0, 0, 0], [0, 5, 1.3, 0.5], [2, 6, 1.3, 0], [2, 7, 1, 2], [1, 1, 9, 9]]  # the last is not in use
        edits = torch.tensor(listed, dtype=torch.float64, device=self.card.device)
        scores = ours.perturbed(ours.filtered(logits, rows), rows, tokens)
        best, total = ours.likeliest(logits, 5)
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
