"""Merges a PEFT LoRA into a model's weights as they are read."""

import re
from collections.abc import Callable
from math import sqrt
from typing import Any

import torch
from torch import Tensor

from spd.stages.errors import InputError
from spd.stages.loading.source import ADAPTER_CONFIG, Source
from spd.stages.loading.weights import NOT_TEXT, Checkpoint, Overlay

WEIGHTS_FILE = "adapter_model.safetensors"
# With any of these set, the adapter is more than a change to the base model's matrices.
UNMERGEABLE = (
    "target_parameters", "layer_replication", "alora_invocation_tokens", "trainable_token_indices", "use_qalora",
    "lora_bias", "fan_in_fan_out", "arrow_config", "use_bdlora",
)  # fmt: skip
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # The others also change the base's weights.
REMEDY = "Merge it with PEFT's merge_and_unload, save the model, and run that."
# An adapter's tensor: where its module is in the decoder, and which part of the module it is.
TENSOR = re.compile(
    r"base_model\.model\.(?P<outer>.*?)(?P<module>(layers\.\d+\..+?|embed_tokens|norm|lm_head))(\.base_layer)?"
    r"\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|weight|bias)(\.weight)?"
)


def check_adapter(adapter: Source) -> dict[str, Any]:
    """Returns the adapter's config, or raises if it cannot be merged."""
    adapter.require(ADAPTER_CONFIG)
    config = adapter.read_json(ADAPTER_CONFIG)
    used = [key for key in UNMERGEABLE if config.get(key)]
    if config.get("peft_type") != "LORA":
        used.insert(0, f"peft_type {config.get('peft_type')}")
    if (start := config.get("init_lora_weights")) not in PLAIN_STARTS:
        used.append(f"init_lora_weights {start}")
    if used:
        raise InputError(f"The adapter {adapter.name} has {used[0]}, which is not supported. {REMEDY}")
    return config


def changes_tables(adapter: Source) -> bool:
    """Whether the adapter has tensors for the embedding or the LM head, which are then no longer tied."""
    return any(".lm_head." in name or ".embed_tokens." in name for name in Checkpoint(adapter, WEIGHTS_FILE).names)


class Adapted(Overlay):
    def __init__(self, base: Checkpoint, adapter: Source) -> None:
        self._config, self._tensors = check_adapter(adapter), Checkpoint(adapter, WEIGHTS_FILE)
        modules: dict[str, dict[str, str]] = {}  # the names of each module's tensors, by part
        for name in self._tensors.names:
            if NOT_TEXT.search(name):
                continue
            if (found := TENSOR.fullmatch(name)) is None:
                raise InputError(f"The adapter {adapter.name} holds {name}, which cannot be merged. {REMEDY}")
            modules.setdefault(found["module"], {})[found["part"]] = name
        super().__init__(base, {})
        if "lm_head.weight" not in base.names and modules.keys() & {"lm_head", "embed_tokens"}:
            base.alias("lm_head.weight", f"{base.prefix}embed_tokens.weight")
        for module, parts in modules.items():
            own = module if module == "lm_head" else base.prefix + module
            if "bias" in parts:
                self._change(f"{own}.bias", {"weight": parts.pop("bias")})
            if parts:
                self._change(f"{own}.weight", parts)

    def _change(self, name: str, parts: dict[str, str]) -> None:
        if name not in self.names:
            raise InputError(
                f"The adapter {self._tensors.origin} changes {name}, which {self.origin} lacks. Use the model that it "
                f"was trained on, {self._config.get('base_model_name_or_path')}. Or: {REMEDY}"
            )
        self.changes[name] = self._merger(name, parts)

    def _merger(self, name: str, parts: dict[str, str]) -> Callable[[Tensor, slice], Tensor]:
        tensors = self._tensors
        is_embedding = "lora_embedding_A" in parts  # Its factors multiply to the matrix's transpose.
        factors = [parts.get(f"lora_{'embedding_' * is_embedding}{factor}") for factor in "AB"]
        if any(factors) != all(factors) or (is_embedding and "lora_magnitude_vector" in parts):
            raise InputError(f"The adapter {tensors.origin} has factors for {name} that cannot be merged. {REMEDY}")

        def read(tensor: str, shape: tuple[int, ...], *slices: slice) -> Tensor:
            tensors.claim(tensor, shape)
            return tensors.read(tensor, *slices).to(torch.float32, copy=True)

        def merge(piece: Tensor, rows: slice) -> Tensor:
            shape, (a, b) = self.shape(name), factors
            merged = read(parts["weight"], shape, rows) if "weight" in parts else piece.float()
            if a and b:
                rank = tensors.shape(a)[0]
                if is_embedding:
                    left, right = read(a, (rank, shape[0]), slice(None), rows).T, read(b, (shape[1], rank)).T
                else:
                    left, right = read(b, (shape[0], rank), rows), read(a, (rank, shape[1]))
                # In float64, the order of the sums all but never shows, so that ranks and thread counts agree.
                merged = merged.double().addmm_(left.double(), right.double(), alpha=self._scale(a, rank))
            if magnitudes := parts.get("lora_magnitude_vector"):  # DoRA
                merged = merged * (read(magnitudes, shape[:1], rows) / merged.norm(dim=1))[:, None]
            return merged.float()

        return merge

    def _scale(self, tensor: str, rank: int) -> float:
        module = tensor.removeprefix("base_model.model.").partition(".lora_")[0]
        patterns = (self._config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(own, self._config.get("lora_alpha", 8)) / (sqrt(rank) if self._config.get("use_rslora") else rank)
