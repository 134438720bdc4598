"""Reads a DFlash or DSpark drafter, in the layout of the `dflash` package or of `speculators`."""

import re
from dataclasses import dataclass
from typing import Any

from spd.speculation.drafting.published import Published, config_of, layer_spec, open_published
from spd.stages.errors import InputError
from spd.stages.loading.source import Source
from spd.stages.spec import ModelSpec

LONGEST_BLOCK = 64
MARKOV_KINDS = ("vanilla", "gated", "rnn")


@dataclass
class BlockCheckpoint(Published):
    block: int  # Its rows are the root, and then mask tokens.
    mask_token: int
    # Whether each row predicts the token after its own position. If not, it predicts its own, and the root's is unused.
    from_root: bool
    causal: list[bool]  # For each layer, whether a block's rows see only those before them.
    markov_rank: int  # DSpark's, or 0.
    markov_kind: str
    embedding_scale: float
    logit_scale: float
    logit_cap: float

    @property
    def drafts(self) -> int:
        return self.block - (not self.from_root)


def is_dflash(raw: dict[str, Any]) -> bool:
    kind = str(raw.get("speculators_model_type"))
    return kind.startswith(("dflash", "dspark")) or not raw.keys().isdisjoint(("dflash_config", "target_layer_ids"))


def read_dflash(name: str, target: Source, spec: ModelSpec) -> BlockCheckpoint:
    source, raw = config_of(name)
    if not source or not is_dflash(raw):
        raise InputError(
            f"speculation.head={name} is not a DFlash or DSpark drafter. Give the folder or hub id of one, or use "
            "speculation=auto, which takes the other kinds too."
        )
    own, weights = raw | (raw.get("dflash_config") or {}), open_published(source)
    if any(each.startswith("candidate_selector.") for each in weights.names):
        raise InputError(f"The drafter {name} is a DFlash 2, which is not supported. Use a DFlash or a DSpark.")
    layers = len({match[0] for each in weights.names if (match := re.match(r"layers\.\d+", each))}) or 1
    layer = layer_spec(raw, layers, name, spec)
    windowed = [bool(mixer.window) and not own.get("sliding_window_non_causal") for mixer in layer.mixers]
    is_dspark = "markov_rank" in own
    stored = BlockCheckpoint(
        name,
        weights,
        layer,
        draft_vocab_size=own.get("draft_vocab_size") or spec.vocab_size,
        taps=_taps(own, layers, spec.num_layers),
        block=_whole(own, "block_size", range(2, LONGEST_BLOCK + 1), name),
        mask_token=_whole(own, "mask_token_id", range(layer.vocab_size), name),
        from_root=bool(own.get("sample_from_anchor", is_dspark)),
        causal=windowed if own.get("is_causal") is None else [bool(own["is_causal"])] * layers,
        markov_rank=own.get("markov_rank") or 0,
        markov_kind=own.get("markov_head_type") or MARKOV_KINDS[0],
        embedding_scale=own.get("input_embedding_scale") or 1.0,
        logit_scale=own.get("output_multiplier") or 1.0,
        logit_cap=own.get("final_logit_softcapping") or 0.0,
    )
    if stored.markov_kind not in MARKOV_KINDS:
        raise InputError(
            f"The drafter {name} has a {stored.markov_kind} Markov head. Use one of: {', '.join(MARKOV_KINDS)}."
        )
    stored.require_fit(target, spec)
    return stored


def _whole(config: dict[str, Any], key: str, allowed: range, name: str) -> int:
    if type(value := config.get(key)) is not int or value not in allowed:
        raise InputError(
            f"The drafter {name} has {key} {value} in its config.json, and needs one from {allowed.start} to "
            f"{allowed[-1]}. Fetch it again, or use another."
        )
    return value


def _taps(config: dict[str, Any], own_layers: int, layers: int) -> list[int]:
    """`dflash` names the layers that output the states, and by default spreads them evenly."""
    if taps := config.get("aux_hidden_state_layer_ids"):
        return list(taps)
    spread = [round(1 + index * (layers - 4) / max(1, own_layers - 1)) for index in range(own_layers)]
    return [layer + 1 for layer in config.get("target_layer_ids") or (spread if own_layers > 1 else [layers // 2])]
