"""What the engine knows about a model's architecture."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from math import ceil
from typing import Any

from spd.stages.mixers import AttentionSpec, DeltaSpec, Mixer, NgramSpec
from spd.stages.parts import Part, StreamSpec
from spd.stages.shards import Shards

CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702
SILU_LIMIT = 10.0


class Gate(IntEnum):
    """How an MLP joins its gate and up outputs. The values are those of `Gate` in the native kernels."""

    NONE = 0
    SILU = 1  # silu(gate) x up
    GELU = 2  # the same with GELU's tanh form
    CLAMPED = 3  # gate x sigmoid(CLAMP_SLOPE x gate) x (up + 1), with gate and |up| at most CLAMP_LIMIT
    LIMITED = 4  # silu(gate) x up, with gate and |up| at most SILU_LIMIT


@dataclass
class ModelSpec:
    """A model's architecture. It holds only plain values, so that the driver can send it to other ranks as JSON.

    A family describes the usual attention, sliding windows and delta nets by the fields below, and any other layer's
    mixer in `own_mixers`. The engine reads them through `mixers`, which has each layer's.
    """

    family: str
    dtype: str  # the dtype in which the checkpoint is stored
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    context: int
    tied: bool
    rotary_frequencies: list[float]  # float32 values, one per rotated pair
    rotary_scale: float

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    joint_qk_norm: bool = False  # whether one norm spans all heads' queries, and one all keys
    gated_attention: bool = False
    norm_offset: float = 0.0  # a norm's scale is its stored weight plus this

    window: int = 0
    window_layers: list[int] = field(default_factory=list)

    expert_layers: list[int] = field(default_factory=list)
    experts: int = 0
    active_experts: int = 0
    expert_size: int = 0
    shared_expert_size: int = 0
    normalise_experts: bool = True

    # the layers that have a gated delta net in place of attention
    delta_layers: list[int] = field(default_factory=list)
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_dim: int = 0
    delta_value_dim: int = 0
    delta_kernel: int = 0
    delta_by_head: bool = False  # whether the checkpoint has in_proj_qkvz and in_proj_ba, whose rows go by key head

    own_mixers: dict[int, Mixer] = field(default_factory=dict)  # by layer
    streams: StreamSpec | None = None  # if the layers pass on several hidden states
    ngrams: dict[int, NgramSpec] = field(default_factory=dict)  # by layer

    fp8_cache: bool = False  # from `cache.dtype`. Only the model's own layers have it, and no drafter's.

    gate: Gate = Gate.SILU
    fused_projections: bool = False  # whether the checkpoint has qkv_proj and gate_up_proj
    output_norms: bool = False  # whether each branch's output is normalised before it joins the residual stream
    layer_scales: bool = False  # whether a stored number multiplies each layer's output
    embedding_scale: float = 1.0
    logit_cap: float = 0.0  # If it is set, the logits become cap x tanh(logit / cap).
    query_scale: float = 1.0  # a further factor on attention scores; it needs `qk_norm`
    query_growth: float = 0.0  # see `AttentionSpec`
    growth_period: int = 1
    sinks: bool = False  # whether each head's softmax has one more logit, which has no value
    window_frequencies: list[float] = field(default_factory=list)  # if the window layers have a RoPE of their own
    window_rotary_scale: float = 1.0
    long_rotary: bool = False  # whether `rotary_frequencies` have LongRoPE's long factors

    # With sigmoid routing, a stored bias helps to choose, and only the best groups of experts may be chosen from.
    sigmoid_routing: bool = False
    softplus_scores: bool = False  # whether the root of a softplus takes the sigmoid's place
    hashed_layers: list[int] = field(default_factory=list)  # the layers in which a table gives each token's experts
    expert_groups: int = 1
    active_groups: int = 1
    expert_scale: float = 1.0
    shared_expert_gated: bool = True
    experts_beside_mlp: bool = (
        False  # whether the shared expert is the layer's MLP, and both parts have norms (Gemma 4)
    )
    expert_bias: bool = False  # on the router and on both maps of each expert
    interleaved_experts: bool = False  # whether gate and up outputs alternate in the checkpoint

    quantised: str | None = None  # the checkpoint's own method
    # Bits per packed weight, scales included, or 0 for a plain one. Each layer has [mixer, MLP, shared expert].
    layer_bits: list[list[float]] = field(default_factory=list)
    lm_head_bits: float = 0

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "ModelSpec":
        own, ngrams = ({int(i): Part.from_json(x) for i, x in raw[name].items()} for name in ("own_mixers", "ngrams"))
        streams = Part.from_json(raw["streams"])
        return replace(cls(**raw), gate=Gate(raw["gate"]), own_mixers=own, streams=streams, ngrams=ngrams)

    @property
    def width(self) -> int:
        """The size of what a layer passes on for a row: its hidden state, or all of its streams."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @cached_property
    def attention(self) -> AttentionSpec:
        """The model's usual full attention, on which a drafter's own layers are modelled too."""
        return AttentionSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rope=(tuple(self.rotary_frequencies), self.rotary_scale),
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
            qk_norm=self.qk_norm,
            joint_qk_norm=self.joint_qk_norm,
            gated=self.gated_attention,
            query_scale=self.query_scale,
            query_growth=(self.query_growth, self.growth_period),
            sinks=self.sinks,
        )

    @cached_property
    def mixers(self) -> list[Mixer]:
        windowed = replace(self.attention, window=self.window)
        if self.window and self.window_frequencies:
            windowed = replace(windowed, rope=(tuple(self.window_frequencies), self.window_rotary_scale))
        delta = DeltaSpec(
            key_heads=self.delta_key_heads,
            value_heads=self.delta_value_heads,
            key_dim=self.delta_key_dim,
            value_dim=self.delta_value_dim,
            kernel=self.delta_kernel,
        )
        others = dict.fromkeys(self.window_layers, windowed) | dict.fromkeys(self.delta_layers, delta) | self.own_mixers
        mixers = [others.get(layer, self.attention) for layer in range(self.num_layers)]
        return [each.with_fp8(True) if self.fp8_cache and not each.is_recurrent else each for each in mixers]

    @property
    def most_shards(self) -> int:
        """Each needs a head of every layer, and an expert."""
        return min(self.experts or self.heads, *(each.most_shards for each in self.mixers_in(range(self.num_layers))))

    def share(self, shards: Shards) -> "ModelSpec":
        """Returns a model whose layers and tables are as large as a shard's part of this one's."""
        if shards.count == 1:
            return self
        names = "vocab_size", "intermediate_size", "shared_expert_size", "experts", "active_experts"
        sizes: dict[str, Any] = {name: ceil(getattr(self, name) / shards.count) for name in names}
        ngrams = {i: replace(each, table_rows=each.table_rows // shards.count) for i, each in self.ngrams.items()}
        return replace(self, **sizes, own_mixers=dict(enumerate(x.share(shards) for x in self.mixers)), ngrams=ngrams)

    def mixers_in(self, layers: Iterable[int]) -> list[Mixer]:
        """Returns all that has a cache in these layers, which includes their n-grams."""
        return [each for layer in layers for each in (self.mixers[layer], self.ngrams.get(layer)) if each]

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether some layer keeps a state for each request, so that a cached prefix needs a saved copy of it."""
        return any(mixer.is_recurrent for mixer in self.mixers)

    @property
    def has_plain_attention(self) -> bool:
        """Whether every layer has an attention that the trainers of drafters can model."""
        return not self.streams and all(isinstance(mixer, AttentionSpec) and mixer.is_plain for mixer in self.mixers)

    @property
    def joined_layers(self) -> set[int]:
        """The layers with which no stage can begin."""
        return {layer for layer, mixer in enumerate(self.mixers) if mixer.needs_previous}

    @property
    def widest_window(self) -> int:
        return max(mixer.reach for mixer in self.mixers_in(range(self.num_layers)))

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def parameters(self) -> int:
        return sum(map(self.layer_parameters, range(self.num_layers))) + (2 - self.tied) * self.embedding_parameters

    @property
    def layer_costs(self) -> list[int]:
        """What one token reads in each layer, in parameters. A packed one counts by its share of 16 bits."""
        return [self.layer_bytes(layer, 2, active=True) // 2 for layer in range(self.num_layers)]

    @property
    def lm_head_cost(self) -> int:
        return self.lm_head_bytes(2) // 2

    def layer_parameters(self, layer: int, *, active: bool = False) -> int:
        """Counts the parameters in a layer's matrices. With `active`, it counts only those that one token reads."""
        return sum(self._parts(layer, active))

    def layer_bytes(self, layer: int, itemsize: int, *, active: bool = False) -> int:
        """As `layer_parameters`, in bytes. A plain parameter has `itemsize` of them."""
        bits = [*self.layer_bits[layer], 0] if self.layer_bits else [0] * 4
        parts = zip(self._parts(layer, active), bits, strict=True)
        return int(sum(count * (each / 8 or itemsize) for count, each in parts))

    def lm_head_bytes(self, itemsize: int) -> int:
        return int(self.embedding_parameters * (self.lm_head_bits / 8 or itemsize))

    def table_bytes(self, itemsize: int, embedding: bool = True, lm_head: bool = True) -> int:
        """The memory of the embedding and the LM head, on a rank that needs these of them."""
        if self.tied:
            return (embedding or lm_head) * self.lm_head_bytes(itemsize)
        return embedding * self.embedding_parameters * itemsize + lm_head * self.lm_head_bytes(itemsize)

    def host_bytes(self, layers: Iterable[int], itemsize: int) -> int:
        """The most that these layers' n-gram tables take. They stay in host memory."""
        return itemsize * sum(self.ngrams[layer].table_parameters for layer in layers if layer in self.ngrams)

    def _parts(self, layer: int, active: bool) -> list[int]:
        """The parameters of a layer's mixer, its MLP or routed experts, its shared expert, and what is never packed."""
        if layer in self.expert_layers:
            experts = self.active_experts if active else self.experts
            widths = [3 * experts * self.expert_size, 3 * self.shared_expert_size, self.experts]
        else:
            widths = [3 * self.intermediate_size, 0, 0]
        mixer, (mlp, shared, router) = self.mixers[layer], (width * self.hidden_size for width in widths)
        others = [each.parameters(self.hidden_size) for each in (self.streams, self.ngrams.get(layer)) if each]
        plain = mixer.plain_parameters
        return [mixer.parameters(self.hidden_size) - plain, mlp, shared, router + plain + sum(others)]
