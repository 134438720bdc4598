"""Rotary position embeddings. Angles are float32 whatever the model's dtype, as in transformers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spd.stages.errors import InputError
from spd.stages.mixers import AttentionSpec
from spd.stages.parts import RecordSpec, Rope

SCALED_TYPES = ("linear", "llama3", "yarn", "longrope", "proportional")


class Rotary(NamedTuple):
    frequencies: list[float]
    scale: float  # the factor on cos and sin
    context: int  # the length that the scaling allows
    is_long: bool = False

    @property
    def rope(self) -> Rope:
        return tuple(self.frequencies), self.scale


def rotary_from_config(config: Any, head_dim: int, layer_type: str = "full_attention", wanted: int = 0) -> Rotary:
    """`wanted` is the context that the user asks for, if any. Only LongRoPE depends on it.

    transformers changes to LongRoPE's long factors in the middle of a text, which outdates its KV cache. Here a run has
    one set of factors: the short ones, unless `wanted` is beyond their range.
    """
    if not getattr(config, "rope_parameters", None):
        return Rotary([], 1.0, config.max_position_embeddings)
    by_type = {"layer_type": layer_type} if layer_type in config.rope_parameters else {}
    parameters = config.rope_parameters[layer_type] if by_type else config.rope_parameters
    kind, context = parameters.get("rope_type", "default"), config.max_position_embeddings
    if kind == "default":
        size = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return Rotary((1.0 / parameters["rope_theta"] ** exponents).tolist(), 1.0, context)
    if kind not in SCALED_TYPES:
        raise InputError(
            f"The RoPE scaling {kind!r} is not supported. Use a model with {', '.join(SCALED_TYPES)} or none."
        )
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config.head_dim = head_dim
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=wanted or None, **by_type)
    original = parameters.get("original_max_position_embeddings") or context
    is_long = kind == "longrope" and wanted > original
    if kind == "longrope":
        context = context if is_long else original
    elif kind in ("linear", "yarn") and not by_type:
        # Linear and YaRN scaling are often added to a config without raising its max_position_embeddings.
        context = max(context, int(original * (parameters.get("factor") or 1)))
    return Rotary(frequencies.tolist(), float(scale), context, is_long)


def ropes_on(device: torch.device, specs: Iterable[AttentionSpec | RecordSpec]) -> dict[Rope, tuple[Tensor, float]]:
    """Returns each RoPE that these layers have, with its frequencies on the device."""
    ropes = dict.fromkeys(spec.rope for spec in specs)
    return {rope: (torch.tensor(rope[0], dtype=torch.float32, device=device), rope[1]) for rope in ropes}


def cos_sin(positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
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
