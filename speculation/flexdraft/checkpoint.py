"""Stored FlexDraft weights, and the layers that they make out of the target's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from spd.speculation.stored import Format
from spd.stages.layers.dense import Attention
from spd.stages.loading.loader import Target
from spd.stages.loading.weights import Overlay


@dataclass
class FlexConfig:
    target: str
    target_shape: dict[str, int]
    target_digest: str | None
    layers: int  # the target's last so many also draft
    block: int  # mask rows in a group: one for the bonus token's place, and one for each draft
    rank: int  # of the calibrator
    training: dict[str, Any] = field(default_factory=dict)  # for the record


# Tensors: `mask`, `token_ids`, `calibrator.*`, and `layers.<index>.self_attn.*` under the target's own names.
FLEX = Format("spd-flexdraft", 1, FlexConfig, "FlexDraft weights", "flexdraft", Path(__file__).parent / "bundled")


def tuned_attention(target: Target, tensors: dict[str, Tensor], layers: int, first_cached: int) -> list[Attention]:
    """The last layers' attention, with `tensors` in place of the target's. The cache starts at layer `first_cached`."""

    def replacement(tensor: Tensor) -> Callable[[Tensor, slice], Tensor]:
        return lambda _, rows: tensor[rows]

    spec, changes = target.spec, {target.prefix + name: replacement(x) for name, x in tensors.items()}
    tuned = Target(target.backend, spec, Overlay(target.weights, changes))
    return [
        Attention(tuned.under(f"layers.{index}"), index - first_cached, spec.window_of(index))
        for index in range(spec.num_layers - layers, spec.num_layers)
    ]
