"""Stored arbitrators: LoRA factors for the draft model, and a binary head."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from torch import Tensor

from spd.speculation.drafting.stored import Format, target_digest
from spd.stages.errors import InputError
from spd.stages.loading.source import Source
from spd.stages.loading.weights import Overlay, Weights
from spd.stages.spec import ModelSpec

THRESHOLD = 0.6  # The paper's.


@dataclass
class ArbitratorConfig:
    target: str
    target_shape: dict[str, int]
    target_digest: str | None
    draft: str
    draft_digest: str
    width: int  # The width of the rounds that the arbitrator was trained on.
    separator: int  # The token that precedes the drafts, and also precedes the target's choices.
    scale: float  # The LoRA scale: a weight W becomes W + scale * B @ A.
    training: dict[str, Any] = field(default_factory=dict)  # A record of how the arbitrator was trained.
    threshold: float = THRESHOLD  # The default of `speculation.threshold`. Version 1 has none.


# The file holds `head.weight`, `head.bias`, and `<name>.lora_A` and `<name>.lora_B` for each adapted projection, under
# the draft model's name for it.
ARBITRATOR = Format("spd-arbitrator", 2, ArbitratorConfig, "an arbitrator", "cospec", Path(__file__).parent / "bundled")


@dataclass
class StoredArbitrator:
    origin: str
    config: ArbitratorConfig
    tensors: dict[str, Tensor]

    @cached_property
    def digest(self) -> str:
        content = sha256()
        for _, tensor in sorted(self.tensors.items()):
            content.update(tensor.float().numpy().tobytes())
        return content.hexdigest()[:16]

    def merged_into(self, draft: Weights) -> Weights:
        def merge(name: str) -> Callable[[Tensor, slice], Tensor]:
            a, b = (self.tensors[f"{name}.lora_{factor}"].float() for factor in "AB")
            return lambda piece, rows: piece.float().addmm(b[rows], a, alpha=self.config.scale)

        names = [name.removesuffix(".lora_A") for name in self.tensors if name.endswith(".lora_A")]
        return Overlay(draft, {f"{draft.prefix}{name}.weight": merge(name) for name in names})


def load_arbitrator(
    name: str | None, target: tuple[Source, ModelSpec], draft: tuple[Source, ModelSpec], read_weights: bool
) -> StoredArbitrator:
    origin = name or "the bundled arbitrator"
    config, tensors = ARBITRATOR.read(ARBITRATOR.find(name, *target, read_weights), "head.weight")
    if read_weights and config.draft_digest != target_digest(*draft):
        raise InputError(
            f"{origin} was made from another draft model. Use speculation.model={config.draft}, or train an "
            f"arbitrator for {draft[0].name} with task=train speculation=cospec."
        )
    return StoredArbitrator(origin, config, tensors)
