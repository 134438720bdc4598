"""Reads an EAGLE-3 drafter in the layout of its authors, of SpecForge or of `speculators`."""

import re
from dataclasses import dataclass
from typing import Any

from spd.speculation.drafting.published import Published, config_of, layer_spec, open_published
from spd.stages.errors import InputError
from spd.stages.loading.source import Source
from spd.stages.spec import ModelSpec

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


@dataclass
class EagleCheckpoint(Published):
    layer_names: list[str]
    norm_before_residual: bool = False  # The residual stream starts from the normalised state.
    norm_before_fc: bool = False  # One norm over all the taps.
    fc_norm: bool = False  # A norm for each tap.
    norm_output: bool = False  # The next step's state is the output after the final norm.


def is_eagle(raw: dict[str, Any]) -> bool:
    """Whether a config.json is that of an EAGLE drafter, if it is not that of a DFlash one."""
    return "draft_vocab_size" in raw or "speculators_model_type" in raw


def read_eagle(name: str, target: Source, spec: ModelSpec) -> EagleCheckpoint:
    source, raw = config_of(name)
    if not source or not is_eagle(raw) or raw.get("speculators_model_type", "eagle3") != "eagle3":
        raise InputError(
            f"speculation.head={name} is not an EAGLE-3 drafter. Give the folder or hub id of one, whose config.json "
            "has draft_vocab_size. EAGLE-1 and EAGLE-2 are not supported, and speculation=auto takes the other kinds."
        )
    weights = open_published(source)
    layers = {match[0] for each in weights.names if (match := re.match(r"midlayer|layers\.\d+", each))}
    stored = EagleCheckpoint(
        name,
        weights,
        layer_spec(raw, len(layers) or 1, name, spec),
        raw.get("draft_vocab_size") or spec.vocab_size,
        _taps(raw, spec.num_layers),
        sorted(layers, key=lambda layer: (len(layer), layer)) or ["midlayer"],
        **{flag: bool(raw.get(flag)) for flag in FLAGS},
    )
    stored.require_fit(target, spec)
    return stored


def _taps(raw: dict[str, Any], layers: int) -> list[int]:
    """A tap is the number of layers before a state. SpecForge names the layer that outputs it, which is one less."""
    if taps := raw.get(TAPS_KEY):
        return list(taps)
    if outputs := (raw.get("eagle_config") or {}).get(TAPS_KEY):
        return [layer + 1 for layer in outputs]
    return [2, layers // 2, layers - 3]
