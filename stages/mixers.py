"""What mixes a layer's tokens, with its own sizes, and what it caches.

The engine asks only what `Mixer` declares. A kind's own fields are for its class in `layers/`, and for the backends.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import ceil, prod, sqrt
from typing import Any, ClassVar

CHUNK = 16  # The Triton kernels store a recurrent state only at multiples of this many positions, and replay the rest.

# RoPE's float32 frequencies, one per rotated pair, and the factor on cos and sin
Rope = tuple[tuple[float, ...], float]


@dataclass(frozen=True, kw_only=True)
class Mixer(ABC):
    is_recurrent: ClassVar[bool] = False  # whether it caches a state for each request, in place of entries for tokens
    last_map: ClassVar[str]  # the checkpoint's name for its output projection

    kind: str = field(init=False)  # its class's name, for `from_json`
    window: int = 0  # A row reads only this many of the latest positions. 0 means all of them.
    fp8: bool = False  # whether what it caches for each token is rounded to e4m3

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self).__name__)

    @staticmethod
    def from_json(raw: dict[str, Any]) -> "Mixer":
        """Undoes `asdict`, after JSON has turned tuples into lists."""
        fields = {name: _as_tuples(value) for name, value in raw.items() if name != "kind"}
        return {kind.__name__: kind for kind in Mixer.__subclasses__()}[raw["kind"]](**fields)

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
        return 0

    def request_bytes(self, itemsize: int, lookahead: int) -> int:
        """Returns the most that it caches on any backend for a request with `lookahead` uncommitted positions."""
        return 0

    def branch_bytes(self, itemsize: int) -> int:
        """Returns the most that it caches on any backend for each spare slot, besides `token_bytes`."""
        return 0


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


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
        return not (self.joint_qk_norm or self.value_norm)

    @property
    def cache_format(self) -> Hashable:
        return self.kind, self.heads, self.kv_heads, self.head_dim, self.latent, self.fp8

    @property
    def products_per_position(self) -> int:
        return self.heads * (self.head_dim + self.value_dim)

    def parameters(self, hidden_size: int) -> int:
        return ((2 + self.gated) * self.queries + (2 - self.values_from_keys) * self.keys) * hidden_size

    def token_bytes(self, itemsize: int) -> int:
        return self.planes * self.keys * (1 if self.fp8 else itemsize)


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

    top: int = 0  # A row reads only the positions that an indexer ranks among this many. 0 means all of them.
    index_heads: int = 0  # With `top` and without these, it reads what the layer before it has read.
    index_dim: int = 0
    index_interleaved: bool = False

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rope[0])

    @property
    def attention(self) -> AttentionSpec:
        """What the backend runs: one KV head, whose key is (rotary part, latent)."""
        dim = self.rotary_dim + self.latent
        return self._keys_only(self.heads, dim, self.latent, self.scale * sqrt(dim))

    @property
    def indexer(self) -> AttentionSpec | None:
        return self._keys_only(self.index_heads, self.index_dim, 0, 1.0) if self.index_heads else None

    @property
    def needs_previous(self) -> bool:
        return bool(self.top and not self.index_heads)

    @property
    def products_per_position(self) -> int:
        return self.index_heads * self.index_dim if self.top else self.attention.products_per_position

    def parameters(self, hidden_size: int) -> int:
        queries = self.heads * (self.plain_dim + self.rotary_dim) + self.index_heads * self.index_dim
        down = self.query_rank + self.latent + self.rotary_dim + self.index_dim + self.index_heads
        outer = (down + self.heads * self.value_dim) * hidden_size
        return outer + queries * (self.query_rank or hidden_size) + self.plain_parameters

    @property
    def plain_parameters(self) -> int:
        return self.heads * (self.plain_dim + self.value_dim) * self.latent

    def token_bytes(self, itemsize: int) -> int:
        return sum(each.token_bytes(itemsize) for each in (self.attention, self.indexer) if each)

    def _keys_only(self, heads: int, dim: int, latent: int, scale: float) -> AttentionSpec:
        return AttentionSpec(
            heads=heads, kv_heads=1, head_dim=dim, rope=self.rope, latent=latent, score_scale=scale, fp8=self.fp8
        )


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

    @property
    def channels(self) -> int:
        """The width of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def raw_width(self) -> int:
        """The width of a row in the ring: (q k v, b, a) before the convolution."""
        return self.channels + 2 * self.value_heads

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
