"""Rotary position embeddings. Angles are float32 whatever the model's dtype, as in transformers."""

from typing import Any

import torch
from torch import Tensor

from spd.stages.errors import InputError

SCALED_TYPES = ("linear", "llama3", "yarn")


def rotary_from_config(config: Any, head_dim: int) -> tuple[list[float], float, int]:
    """Returns the rotary frequencies, the factor on cos and sin, and the context length that the scaling allows."""
    parameters, context = config.rope_parameters, config.max_position_embeddings
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        size = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return (1.0 / parameters["rope_theta"] ** exponents).tolist(), 1.0, context
    if kind not in SCALED_TYPES:
        raise InputError(
            f"The RoPE scaling {kind!r} is not supported. Use a model with {', '.join(SCALED_TYPES)} or none."
        )
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config.head_dim = head_dim
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    # Linear and YaRN scaling are often added to a config without raising its max_position_embeddings.
    if kind != "llama3":
        original = parameters.get("original_max_position_embeddings") or context
        context = max(context, int(original * (parameters.get("factor") or 1)))
    return frequencies.tolist(), float(scale), context


def turns(positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the cos and the signed sin that `rotate` takes: [rows] -> 2 x [rows, 1, rotated dimensions]."""
    angles = positions[:, None, None].float() * frequencies
    cos, sin = angles.cos() * scale, angles.sin() * scale
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the first r = cos.shape[-1] dimensions of x, [..., rows, heads, dim], pairing j with j + r/2."""
    size = cos.shape[-1]
    if size < x.shape[-1]:
        return torch.cat([rotate(x[..., :size], cos, sin), x[..., size:]], -1)
    return torch.addcmul(x * cos, x.roll(size // 2, -1), sin)
