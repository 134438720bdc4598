"""The specs of the parts that several kinds of model share. They travel between ranks as JSON."""

from dataclasses import dataclass, field
from math import ceil, gcd
from typing import Any, ClassVar

# RoPE's float32 frequencies, one per rotated pair, and the factor on cos and sin
Rope = tuple[tuple[float, ...], float]
MOST_STRIDE = 16  # It divides every backend's block size.


@dataclass(frozen=True, kw_only=True)
class Part:
    kinds: ClassVar[dict[str, type]] = {}
    kind: str = field(init=False)  # its class's name, for `from_json`

    def __init_subclass__(cls) -> None:
        Part.kinds[cls.__name__] = cls

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self).__name__)

    @staticmethod
    def from_json(raw: Any) -> Any:
        """Undoes `asdict`, after JSON has turned tuples into lists."""
        if isinstance(raw, dict):
            return Part.kinds[raw["kind"]](**{name: Part.from_json(x) for name, x in raw.items() if name != "kind"})
        return tuple(map(Part.from_json, raw)) if isinstance(raw, list) else raw


@dataclass(frozen=True, kw_only=True)
class RecordSpec(Part):
    """A vector that a layer caches for each position, or for each group of them. See `backends/records.py`."""

    width: int
    window: int = 0  # A row reads only this many of the latest positions. 0 means all of them.
    fp8: bool = False

    ratio: int = 1  # the positions in a group
    weighted: bool = False  # whether a softmax of learnt logits pools a group, in place of its mean
    overlaps: bool = False  # whether the group before is pooled too, with values and logits of its own

    rope: Rope = (), 1.0  # A record is rotated by its group's first position.
    rotated_from: int = 0
    interleaved: bool = False  # whether RoPE pairs adjacent channels, in place of j with j + pairs

    heads: int = 0  # the queries with which a row reads the records
    top: int = 0  # With a number, these are an indexer's keys, and a row chooses so many groups.

    @property
    def stride(self) -> int:
        """The home slots that share one entry of the cache."""
        return gcd(self.ratio, MOST_STRIDE)

    @property
    def raw(self) -> "RecordSpec | None":
        """What each position gives to the pooling: its values, and then any logits. Each has the overlap's first."""
        if self.ratio == 1 and not self.weighted:
            return None
        groups = 1 + self.overlaps
        return RecordSpec(width=groups * (1 + self.weighted) * self.width, window=groups * self.ratio)

    def entry_bytes(self, itemsize: int) -> int:
        return self.width * (1 if self.fp8 else itemsize)

    def token_bytes(self, itemsize: int) -> int:
        return ceil(self.entry_bytes(itemsize) / self.stride)


@dataclass(frozen=True, kw_only=True)
class StreamSpec(Part):
    """Several residual streams, and the connections that join each block to them. See `loading/connections.py`."""

    count: int
    rank: int = 0  # With a number, the connections are gated. Without, they mix the streams.
    iterations: int = 0  # of Sinkhorn's method
    eps: float = 0.0
    averaged: bool = False  # whether the LM head reads the streams' mean, in place of a connection

    @property
    def weights(self) -> int:
        """How many a mixing connection computes for a row: to read each stream, to write it, and to mix each pair."""
        return self.count * (2 + self.count)

    def parameters(self, hidden_size: int) -> int:
        """Counts a layer's two connections. A float32 parameter counts twice."""
        return 2 * self.count * hidden_size * (2 * self.rank + self.count if self.rank else 2 * self.weights)
