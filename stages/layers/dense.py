"""A decoder layer's attention and MLP. Each takes the residual stream, [rows, hidden], and returns it updated."""

import torch
from torch import Tensor

from spd.stages.backends.interface import AttentionLayer, Linear, Norm, View
from spd.stages.loading.loader import Loader


class Attention:
    def __init__(self, layer: Loader, cache_index: int, window: int = 0) -> None:
        spec, load = layer.spec, layer.under("self_attn")
        norm = layer.norm("input_layernorm", spec.hidden_size)
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.gate: Linear | None = None
        if spec.gated_attention:
            self.qkv, self.gate = _split_gate(load, norm, queries, keys)
        else:
            parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
            self.qkv = load.linear(parts, spec.hidden_size, norm, spec.qkv_bias)
        self.output = load.linear({"o_proj": spec.hidden_size}, queries, bias=spec.output_bias)
        q_norm, k_norm = (load.norm(n, spec.head_dim) if spec.qk_norm else None for n in ("q_norm", "k_norm"))
        self.layer = AttentionLayer(cache_index, window, q_norm, k_norm)

    def __call__(self, x: Tensor, view: View) -> Tensor:
        y = view.attend(self.layer, self.qkv(x))
        return self.output(y if self.gate is None else y * self.gate(x).sigmoid(), x)


def _split_gate(load: Loader, norm: Norm, queries: int, keys: int) -> tuple[Linear, Linear]:
    """Returns the qkv map and the output gate's map. In the checkpoint, q_proj holds each head's query, then gate."""
    spec = load.spec

    def read(kind: str, *width: int) -> tuple[list[Tensor], Tensor]:
        both = load.tensor(f"q_proj.{kind}", 2 * queries, *width).view(spec.heads, 2, spec.head_dim, *width)
        kv = [load.tensor(f"{name}.{kind}", keys, *width) for name in ("k_proj", "v_proj")]
        return [both[:, 0].flatten(0, 1), *kv], both[:, 1].flatten(0, 1)

    qkv, gate = read("weight", spec.hidden_size)
    qkv_bias, gate_bias = read("bias") if spec.qkv_bias else (None, None)
    bias = torch.cat(qkv_bias) if qkv_bias else None
    return (
        load.backend.linear(qkv, queries + 2 * keys, spec.hidden_size, norm=norm, bias=bias),
        load.backend.linear([gate], queries, spec.hidden_size, norm=norm, bias=gate_bias),
    )


class Mlp:
    def __init__(self, gate_up: Linear, down: Linear) -> None:
        self.gate_up, self.down = gate_up, down

    @classmethod
    def load(cls, load: Loader, size: int, norm: Norm | None = None) -> "Mlp":
        hidden, bias = load.spec.hidden_size, load.spec.mlp_bias
        gate_up = load.linear({"gate_proj": size, "up_proj": size}, hidden, norm, bias, gated=True)
        return cls(gate_up, load.linear({"down_proj": hidden}, size, bias=bias))

    @classmethod
    def of_layer(cls, layer: Loader) -> "Mlp":
        norm = layer.norm("post_attention_layernorm", layer.spec.hidden_size)
        return cls.load(layer.under("mlp"), layer.spec.intermediate_size, norm)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up(x), x)
