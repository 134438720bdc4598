"""Loads and saves SPD heads. It reads our safetensors format and version 11 of the SPD authors' format."""

import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spd.speculation.drafting.stored import Format, locate
from spd.stages.errors import InputError
from spd.stages.loading.source import Source
from spd.stages.spec import Gate, ModelSpec


@dataclass
class HeadConfig:
    target: str  # The name of the model that the head was trained for.
    target_shape: dict[str, int]  # The values of some of that model's ModelSpec fields.
    anchors: list[int]  # The depths whose hidden states the head reads, starting with 0 (the embedding).
    layers: int
    intermediate_size: int
    target_digest: str | None = None  # See `target_digest` in speculation/drafting/stored.py.
    # "parent": one projection reads a row's and its parent's normalised features, and the LM head is the target's.
    # "type" (the authors'): each row type has a projection of the raw features, and the head has its own LM head.
    aggregation: str = "parent"
    window: int = 0  # The size of the sliding attention window, or 0 for no limit.
    split: list[int] | None = None  # The layers per stage, if the head was trained for only one split.
    training: dict[str, Any] = field(default_factory=dict)  # A record of how the head was trained.

    def layer_spec(self, spec: ModelSpec) -> ModelSpec:
        """Returns the spec of the head's layers, which are dense Qwen3 layers of the target's width.

        The authors' heads also inherit the target's attention bias, attention gate and norm offset.
        """
        spec = replace(spec, qk_norm=True, mlp_bias=False, intermediate_size=self.intermediate_size)
        spec = replace(spec, gate=Gate.SILU, fused_projections=False, output_norms=False, sinks=False)
        spec = replace(spec, query_scale=1.0, query_growth=0.0, joint_qk_norm=False)
        if self.aggregation == "type":
            return replace(spec, qkv_bias=spec.output_bias)
        return replace(spec, qkv_bias=False, output_bias=False, gated_attention=False, norm_offset=0.0)


# Version 2 adds the tensors of `copying.py`. A head that has none is still written as version 1.
HEAD = Format("spd-head", 2, HeadConfig, "an SPD head", "spd", Path(__file__).parent / "bundled")


@dataclass
class StoredHead:
    origin: str
    config: HeadConfig
    tensors: dict[str, Tensor]
    token_ids: Tensor  # The token ids of the draft vocabulary, in ascending order.

    @property
    def copies(self) -> bool:
        return "copy_biases" in self.tensors

    @property
    def parameters(self) -> int:
        """The number of parameters that one pass reads, including any rows borrowed from the target's LM head."""
        borrowed = 0 if "lm_head.weight" in self.tensors else self.config.target_shape["hidden_size"]
        return sum(x.numel() for x in self.tensors.values()) + borrowed * len(self.token_ids)

    def require_trainable(self) -> None:
        if self.config.aggregation != "parent":
            raise InputError(
                f"Training cannot go on from {self.origin}, which is in the SPD authors' format. Leave "
                "speculation.head out, or name a head from task=train."
            )

    def save(self, folder: Path) -> None:
        HEAD.save(folder, self.config, self.tensors | {"token_ids": self.token_ids.int()}, 2 if self.copies else 1)


def bundled_head(source: Source, spec: ModelSpec, read_weights: bool = True) -> StoredHead | None:
    path = HEAD.bundled_for(source, spec, read_weights)
    return _load_ours(path, "the bundled head") if path else None


def load_head(name: str, source: Source, spec: ModelSpec, read_weights: bool = True) -> StoredHead:
    path = locate(name)
    head = _load_ours(path, name) if path.suffix == ".safetensors" else _load_authors(path, spec, name)
    HEAD.require_fit(name, head.config, source, spec, read_weights)
    return head


def _load_ours(path: Path, origin: str) -> StoredHead:
    config, tensors = HEAD.read(path, "token_ids")
    return StoredHead(origin, config, tensors, tensors.pop("token_ids").long())


def _load_authors(path: Path, spec: ModelSpec, origin: str) -> StoredHead:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        raw, tensors = stored["config"], dict(stored["state_dict"])
        version = 10 if "shallow_hidden_layer_indices" in raw else raw.get("version", 11)
        if version != 11:
            reasons = {10: "the paper's older design, with other weights", 12: "not specified by its authors"}
            raise InputError(
                f"{origin} is an SPD checkpoint of version {version}, which is "
                f"{reasons.get(version, 'unknown to us')}. Use one of version 11."
            )
        stages = raw["num_stages"]
        total = spec.num_layers
        vocabulary, hidden = tensors["lm_head.weight"].shape
        intermediate = tensors["spec_layers.0.mlp.up_proj.weight"].shape[0]
    except InputError:
        raise
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{origin} is not an SPD checkpoint that loads safely with weights_only=True "
            f"({type(error).__name__}). Give one of the authors' .pt files, or a folder from task=train."
        ) from error

    split = raw.get("stage_layers") or [total // stages] * stages
    split = [int(n) for n in (split.split(";") if isinstance(split, str) else split)]
    step = total // stages
    anchors = raw.get("aggr_feature_bound") or sorted({min(n, total) for n in (0, step, 3 * step, 6 * step, total - 1)})
    if sum(split) != total or anchors[-1] > total:
        raise InputError(
            f"The head {origin} was made for another model: its {stages} stages and taps at {anchors} do not "
            f"fit this model's {total} layers. Use {raw.get('base_model_path', 'the model it was trained for')}."
        )
    config = HeadConfig(
        target=raw.get("base_model_path", "which it does not name"),
        target_shape={"hidden_size": hidden, "vocab_size": raw.get("vocab_size", spec.vocab_size)},
        anchors=list(anchors),
        layers=raw.get("num_spec_layers", 1),
        intermediate_size=intermediate,
        aggregation="type",
        split=split,
    )
    token_ids = sorted(set(raw.get("draft_token_ids") or range(vocabulary)))
    return StoredHead(origin, config, tensors, torch.tensor(token_ids))
