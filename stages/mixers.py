"""What mixes a layer's tokens, with its own sizes, and what it caches.

The engine asks only what `Mixer` declares. A kind's own fields are for its class in `layers/`, and for the backends.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import ceil, prod, sqrt
from typing import Any, ClassVar

from spd.stages.parts import Part, RecordSpec, Rope
from spd.stages.shards import Shards

CHUNK = 16  # The Triton kernels store a recurrent state only at multiples of this many positions, and replay the rest.
LOWEST_FLOOR = -5.0  # Below it, float32 could not hold a chunk's decay.


@dataclass(frozen=True, kw_only=True)
class Mixer(Part, ABC):
    is_recurrent: ClassVar[bool] = False  # whether it caches a state for each request, in place of entries for tokens
    last_map: ClassVar[str]  # the checkpoint's name for its output projection

    window: int = 0  # A row reads only this many of the latest positions. 0 means all of them.
    fp8: bool = False  # whether what it caches for each token is rounded to e4m3

    @property
    def head_groups(self) -> tuple[int, int]:
        """How many groups of heads it has, and how many heads."""
        raise NotImplementedError

    def with_heads(self, groups: int, heads: int) -> "Mixer":
        raise NotImplementedError

    def share(self, shards: Shards) -> "Mixer":
        """Returns the mixer that has only a shard's heads."""
        return self if shards.count == 1 else self.with_heads(*map(len, shards.heads(*self.head_groups)))

    @property
    def most_shards(self) -> int:
        return self.head_groups[1]

    def with_fp8(self, fp8: bool) -> "Mixer":
        records: dict[str, Any] = {name: replace(each, fp8=fp8) for name, each in self._own_records.items()}
        return replace(self, fp8=fp8, **records)

    @property
    def records(self) -> list[RecordSpec]:
        return [each for own in self._own_records.values() for each in (own, own.raw) if each]

    @property
    def _own_records(self) -> dict[str, RecordSpec]:
        return {name: each for name, each in vars(self).items() if isinstance(each, RecordSpec)}

    @property
    def reach(self) -> int:
        """Its widest window, or 0 if all that it caches is kept for the whole context."""
        return max([self.window, *(each.window for each in self.records)])

    @property
    def cache_format(self) -> Hashable:
        """Layers whose formats are equal can share one cache."""
        return self

    @property
    def needs_previous(self) -> bool:
        """Whether it reads more of the layer before it than the hidden state, so that the two must share a stage."""
        return False

    @property
    def products_per_position(self) -> int:
        """The multiply-adds that a row spends on each position that it reads."""
        return 0

    @abstractmethod
    def parameters(self, hidden_size: int) -> int:
        """Counts the parameters in its matrices."""

    @property
    def plain_parameters(self) -> int:
        """How many of them are held in the model's dtype, however the checkpoint is packed."""
        return 0

    def token_bytes(self, itemsize: int) -> int:
        """Returns what it caches for each token, in a dtype of `itemsize` bytes."""
        return sum(each.token_bytes(itemsize) for each in self.records)

    def window_bytes(self, itemsize: int) -> int:
        """Returns the part of `token_bytes` that is needed only within its `reach`."""
        if self.window:
            return self.token_bytes(itemsize)
        return sum(each.token_bytes(itemsize) for each in self.records if each.window)

    def request_bytes(self, itemsize: int, lookahead: int) -> int:
        """Returns the most that it caches on any backend for a request with `lookahead` uncommitted positions."""
        return 0

    def branch_bytes(self, itemsize: int) -> int:
        """Returns the most that it caches on any backend for each spare slot, besides `token_bytes`."""
        return sum(each.entry_bytes(itemsize) - each.token_bytes(itemsize) for each in self.records)


def _scored(records: RecordSpec) -> int:
    """The multiply-adds for each position, if every head scores every record."""
    return records.heads * records.width // records.ratio


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Mixer):
    """Grouped-query attention, over the whole context or over a sliding window."""

    last_map = "self_attn.o_proj"

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # whether a sigmoid of a further projection multiplies the heads' outputs
    query_scale: float = 1.0  # a further factor on the scores; it needs `qk_norm`
    sinks: bool = False  # whether each head's softmax has one more logit, which has no value
    score_scale: float = 1.0  # a further factor on the scores, which the backend applies
    # (b, n): the query at position p is multiplied by 1 + b ln(1 + p // n).
    query_growth: tuple[float, int] = (0.0, 1)
    latent: int | None = None  # With a number, only keys are cached. So many of their last dimensions are the values.
    joint_qk_norm: bool = False  # whether one norm spans all heads' queries, and one all keys
    value_norm: bool = False  # whether each head's value has a norm without weights
    values_from_keys: bool = False  # whether `k_proj` gives the values too, before their norm
    indexer: RecordSpec | None = None  # With these keys, a row reads only the groups that rank best.
    whole: tuple[int, int] | None = None  # for a shard's share, the `head_groups` of the whole

    @property
    def head_groups(self) -> tuple[int, int]:
        return self.kv_heads, self.heads

    def with_heads(self, groups: int, heads: int) -> "AttentionSpec":
        return replace(self, kv_heads=groups, heads=heads, whole=self.head_groups)

    @property
    def queries(self) -> int:
        """The width of all heads' queries."""
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        """The width of all heads' keys, and of their values if they have any of their own."""
        return self.kv_heads * self.head_dim

    @property
    def planes(self) -> int:
        """The vectors that are cached for each KV head and token."""
        return 2 if self.latent is None else 1

    @property
    def value_dim(self) -> int:
        return self.head_dim if self.latent is None else self.latent

    @property
    def qkv_width(self) -> int:
        return self.queries + self.planes * self.keys

    @property
    def is_plain(self) -> bool:
        """Whether the projections go to the backend as they are."""
        return not (self.joint_qk_norm or self.value_norm or self.indexer)

    @property
    def cache_format(self) -> Hashable:
        return self.kind, self.heads, self.kv_heads, self.head_dim, self.latent, self.fp8, self.whole

    @property
    def products_per_position(self) -> int:
        return _scored(self.indexer) if self.indexer else self.heads * (self.head_dim + self.value_dim)

    def parameters(self, hidden_size: int) -> int:
        indexer = (self.indexer.heads + 1) * self.indexer.width if self.indexer else 0
        return ((2 + self.gated) * self.queries + (2 - self.values_from_keys) * self.keys + indexer) * hidden_size

    def token_bytes(self, itemsize: int) -> int:
        return self.planes * self.keys * (1 if self.fp8 else itemsize) + super().token_bytes(itemsize)


@dataclass(frozen=True, kw_only=True)
class LatentSpec(Mixer):
    """Multi-head latent attention, which may be sparse. `layers/latent.py` explains both."""

    last_map = "self_attn.o_proj"

    heads: int
    query_rank: int  # 0 if the queries come straight from the hidden state
    latent: int
    plain_dim: int  # the dimensions of a head's query that are not rotated
    value_dim: int
    rope: Rope
    scale: float  # on the scores
    interleaved: bool = True  # whether the checkpoint's RoPE pairs adjacent channels
    bias: bool = False
    eps: float = 1e-6  # of the inner norms

    indexer: RecordSpec | None = None  # With these keys, a row reads only the groups that rank best.
    shares_indexer: bool = False  # whether a row reads what it has read in the layer before
    whole: tuple[int, int] | None = None  # as in `AttentionSpec`

    @property
    def head_groups(self) -> tuple[int, int]:
        return 1, self.heads

    def with_heads(self, groups: int, heads: int) -> Mixer:
        return replace(self, heads=heads, whole=self.head_groups)

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rope[0])

    @property
    def attention(self) -> AttentionSpec:
        """What the backend runs: one KV head, whose key is (rotary part, latent)."""
        dim = self.rotary_dim + self.latent
        sizes: dict[str, Any] = {"heads": self.heads, "kv_heads": 1, "head_dim": dim, "latent": self.latent}
        return AttentionSpec(
            **sizes, rope=self.rope, score_scale=self.scale * sqrt(dim), fp8=self.fp8, whole=self.whole
        )

    @property
    def needs_previous(self) -> bool:
        return self.shares_indexer

    @property
    def products_per_position(self) -> int:
        if self.indexer:
            return _scored(self.indexer)
        return 0 if self.shares_indexer else self.attention.products_per_position

    def parameters(self, hidden_size: int) -> int:
        queries = self.heads * (self.plain_dim + self.rotary_dim)
        down = self.query_rank + self.latent + self.rotary_dim
        if keys := self.indexer:
            queries, down = queries + keys.heads * keys.width, down + (keys.raw or keys).width + keys.heads
        outer = (down + self.heads * self.value_dim) * hidden_size
        return outer + queries * (self.query_rank or hidden_size) + self.plain_parameters

    @property
    def plain_parameters(self) -> int:
        return self.heads * (self.plain_dim + self.value_dim) * self.latent

    def token_bytes(self, itemsize: int) -> int:
        return self.attention.token_bytes(itemsize) + super().token_bytes(itemsize)


@dataclass(frozen=True, kw_only=True)
class CompressedSpec(Mixer):
    """DeepSeek-V4's attention, over a window and over pooled groups. `layers/compressed.py` explains it."""

    last_map = "self_attn.o_b_proj"

    query_rank: int
    output_groups: int
    output_rank: int
    latest: RecordSpec
    pooled: RecordSpec | None = None
    indexer: RecordSpec | None = None

    @property
    def head_groups(self) -> tuple[int, int]:
        return self.output_groups, self.latest.heads

    def with_heads(self, groups: int, heads: int) -> Mixer:
        latest, pooled = replace(self.latest, heads=heads), self.pooled and replace(self.pooled, heads=heads)
        return replace(self, output_groups=groups, latest=latest, pooled=pooled)

    @property
    def most_shards(self) -> int:
        return self.output_groups

    @property
    def queries(self) -> int:
        return self.latest.heads * self.latest.width

    @property
    def products_per_position(self) -> int:
        return _scored(self.indexer) if self.indexer else 2 * _scored(self.pooled) if self.pooled else 0

    def parameters(self, hidden_size: int) -> int:
        keys, records = self.indexer, (each.raw or each for each in self._own_records.values())
        queries = self.queries + (keys.heads * keys.width if keys else 0)
        outer = self.query_rank + sum(each.width for each in records) + self.output_groups * self.output_rank
        return (outer + (keys.heads if keys else 0)) * hidden_size + queries * self.query_rank + self.plain_parameters

    @property
    def plain_parameters(self) -> int:
        return self.queries * self.output_rank


@dataclass(frozen=True, kw_only=True)
class NgramSpec(Mixer):
    """Embeddings of hashed n-grams, which join the streams in front of a layer. `layers/ngrams.py` explains them."""

    multipliers: tuple[int, ...]  # for the row's token, and for each earlier one
    sizes: tuple[int, ...]  # each hash's part of the table; those of the bigrams come first
    table_rows: int
    shards: int  # into how many tensors a checkpoint may cut the table
    width: int  # of all hashes' embeddings together
    separator: int  # the token that no n-gram reaches past
    history: RecordSpec  # the convolution's inputs
    kernel: int

    @property
    def most_shards(self) -> int:
        return len(self.sizes)

    @property
    def table_parameters(self) -> int:
        return self.table_rows * self.width // len(self.sizes)

    def parameters(self, hidden_size: int) -> int:
        return self.width * (self.history.width + hidden_size)


@dataclass(frozen=True, kw_only=True)
class DeltaSpec(Mixer):
    """A gated delta net. `layers/delta.py` explains its state and its ring."""

    is_recurrent = True
    last_map = "linear_attn.out_proj"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # the length of the convolution
    decay_floor: float = 0.0  # With a number, each key channel has its own decay, whose log stays above this.
    sigmoid_gate: bool = False  # whether the output's gate is a sigmoid, in place of a SiLU

    @property
    def head_groups(self) -> tuple[int, int]:
        return self.key_heads, self.value_heads

    def with_heads(self, groups: int, heads: int) -> Mixer:
        return replace(self, key_heads=groups, value_heads=heads)

    @property
    def decays(self) -> int:
        """How many each head has."""
        return self.key_dim if self.decay_floor else 1

    @property
    def channels(self) -> int:
        """The width of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def raw_width(self) -> int:
        """The width of a row in the ring: (q k v, b, a) before the convolution."""
        return self.channels + self.value_heads * (1 + self.decays)

    def ring_size(self, lookahead: int) -> int:
        """Returns the ring's length: the unsettled positions, plus the earlier ones that the convolution reads."""
        return lookahead + self.kernel - 1

    def step_ring_shape(self, lookahead: int) -> tuple[int, int]:
        """Returns the length and width of the Triton kernels' second ring, which has whole chunks of (k v, b, a)."""
        chunks = 1 + ceil((lookahead - 1) / CHUNK)  # The first unsettled position may be the last of its chunk.
        return chunks * CHUNK, self.raw_width - self.key_heads * self.key_dim

    def parameters(self, hidden_size: int) -> int:
        return (self.channels + 2 * self.value_heads * (self.value_dim + 1)) * hidden_size

    def request_bytes(self, itemsize: int, lookahead: int) -> int:
        state = self.value_heads * self.key_dim * self.value_dim
        ring = self.ring_size(lookahead) * self.raw_width
        # A CPU's ring may be float32 whatever the dtype.
        rings = max((ring + prod(self.step_ring_shape(lookahead))) * itemsize, ring * 4)
        return state * max(itemsize, 4) + rings

    def branch_bytes(self, itemsize: int) -> int:
        return max((self.raw_width + self.step_ring_shape(1)[1]) * itemsize, self.raw_width * 4)


@dataclass(frozen=True, kw_only=True)
class KimiDeltaSpec(DeltaSpec):
    """Kimi's delta net, whose decays and output gate come through maps of low rank."""

    last_map = "self_attn.o_proj"

    def parameters(self, hidden_size: int) -> int:
        values = self.value_heads * self.value_dim
        return (self.channels + self.value_heads + 2 * self.key_dim + values) * hidden_size + 2 * self.key_dim * values
