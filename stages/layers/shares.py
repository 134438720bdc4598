"""Which rows of a mixer's tensors a shard keeps. With them, it builds the mixer as if that had only its own heads."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spd.stages.loading.loader import Loader
from spd.stages.mixers import AttentionSpec, CompressedSpec, DeltaSpec, LatentSpec, Mixer
from spd.stages.shards import mask_of


def shared_out(layer: Loader, mixer: Mixer) -> Loader:
    if layer.shards.count == 1:
        return layer
    group, head = map(mask_of, layer.shards.heads(*mixer.head_groups), mixer.head_groups)
    kept = {layer.prefix + name: mask for name, mask in _masks(mixer, group, head).items()}
    return replace(layer, kept=kept, head_groups=mixer.head_groups)


def _masks(spec: Mixer, group: Tensor, head: Tensor) -> dict[str, Tensor]:
    """The names are those of modules or tensors, in every layout that a checkpoint may have."""
    masks: dict[str, Any] = {"sinks": head}
    if isinstance(spec, AttentionSpec):
        q, kv = head.repeat_interleave((1 + spec.gated) * spec.head_dim), group.repeat_interleave(spec.head_dim)
        masks |= {"q_proj": q, "k_proj": kv, "v_proj": kv, "qkv_proj": torch.cat([q, kv, kv])}
    elif isinstance(spec, LatentSpec):
        q, kv = (head.repeat_interleave(spec.plain_dim + more) for more in (spec.rotary_dim, spec.value_dim))
        masks |= {"q_proj": q, "q_b_proj": q, "kv_b_proj": kv}
    elif isinstance(spec, CompressedSpec):
        masks |= {"q_b_proj": head.repeat_interleave(spec.latest.width)}
        masks |= {"o_a_proj": group.repeat_interleave(spec.output_rank)}
    elif isinstance(spec, DeltaSpec):
        k, v = group.repeat_interleave(spec.key_dim), head.repeat_interleave(spec.value_dim)
        for names, mask in (
            ("in_proj_qkv conv1d", torch.cat([k, k, v])),
            ("in_proj_qkvz", torch.cat([each.view(len(group), -1) for each in (k, k, v, v)], 1).flatten()),
            ("in_proj_ba", head.view(len(group), -1).repeat(1, 2).flatten()),
            ("in_proj_a in_proj_b b_proj A_log forget_gate.A_log dt_bias", head),
            ("q_proj k_proj q_conv1d k_conv1d forget_gate.f_b_proj forget_gate.dt_bias", k),
            ("in_proj_z v_proj v_conv1d g_b_proj", v),
        ):
            masks |= dict.fromkeys(names.split(), mask)
    return {f"{spec.last_map.partition('.')[0]}.{name}": mask for name, mask in masks.items()}
