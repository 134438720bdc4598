"""What mixes a layer's tokens, with its own sizes, and what it caches.

The engine asks only what `Mixer` declares. A kind's own fields are for its class in `layers/`, and for the backends.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import ceil, prod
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
    def products_per_position(self) -> int:
        """The multiply-adds that a row spends on each position that it reads."""
        return 0

    @abstractmethod
    def parameters(self, hidden_size: int) -> int:
        """Counts the parameters in its matrices."""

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

    @property
    def queries(self) -> int:
        """The width of all heads' queries, and of their outputs."""
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        """The width of all heads' keys, and of their values."""
        return self.kv_heads * self.head_dim

    @property
    def cache_format(self) -> Hashable:
        return self.kind, self.heads, self.kv_heads, self.head_dim

    @property
    def products_per_position(self) -> int:
        return 2 * self.queries

    def parameters(self, hidden_size: int) -> int:
        return ((2 + self.gated) * self.queries + 2 * self.keys) * hidden_size

    def token_bytes(self, itemsize: int) -> int:
        return 2 * self.keys * itemsize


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
