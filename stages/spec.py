"""What the engine knows about a model's architecture."""

from dataclasses import dataclass, field


@dataclass
class ModelSpec:
    """A model's architecture. It holds only plain values, so that the driver can send it to other ranks as JSON."""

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

    @property
    def delta_channels(self) -> int:
        """The width of a gated delta net layer's q, k and v together."""
        return 2 * self.delta_key_heads * self.delta_key_dim + self.delta_value_heads * self.delta_value_dim

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def layer_costs(self) -> list[int]:
        """The number of parameters that one token reads in each layer."""
        return [self.layer_parameters(layer, active=True) for layer in range(self.num_layers)]

    def window_of(self, layer: int) -> int:
        return self.window if layer in self.window_layers else 0

    def layer_parameters(self, layer: int, *, active: bool = False) -> int:
        """Counts the parameters in a layer's matrices. With `active`, it counts only those that one token reads."""
        if layer in self.delta_layers:
            mixer = self.delta_channels + 2 * self.delta_value_heads * (self.delta_value_dim + 1)
        else:
            mixer = ((2 + self.gated_attention) * self.heads + 2 * self.kv_heads) * self.head_dim
        if layer in self.expert_layers:
            experts = self.active_experts if active else self.experts
            mlp = 3 * (experts * self.expert_size + self.shared_expert_size) + self.experts
        else:
            mlp = 3 * self.intermediate_size
        return (mixer + mlp) * self.hidden_size
