"""Reads what the published drafters share: a config of Llama or Qwen3 layers, their weights, and a draft vocabulary."""

import pickle
from dataclasses import dataclass, replace
from math import ceil, prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spd.speculation.drafting.stored import hub_or_folder
from spd.speculation.method import Needs
from spd.stages.backends.interface import Linear, Norm
from spd.stages.errors import InputError
from spd.stages.families import describe_model
from spd.stages.loading.loader import LoadedModel, Loader
from spd.stages.loading.source import Source
from spd.stages.loading.weights import Checkpoint, MemoryWeights, Weights
from spd.stages.spec import ModelSpec

PICKLED = "pytorch_model.bin"


@dataclass
class Published:
    origin: str
    weights: Weights
    spec: ModelSpec  # The spec of the drafter's layers. Its vocabulary is the target's.
    draft_vocab_size: int
    taps: list[int]  # In the order in which `fc` reads them.

    @property
    def parameters(self) -> int:
        return sum(prod(self.weights.shape(name)) for name in self.weights.names)

    def needs(self, target: ModelSpec) -> Needs:
        cached = sum(mixer.token_bytes(1) for mixer in self.spec.mixers)
        return Needs(
            taps=sorted(set(self.taps)),
            skips_prefixes=True,
            stored_parameters=self.parameters,
            cached_layers=ceil(cached / target.attention.token_bytes(1)),
            unproven=f"The drafter {self.origin}",
        )

    def require_fit(self, target: Source, spec: ModelSpec) -> None:
        weights, own, taps = self.weights, self.spec, self.taps
        read = weights.shape("fc.weight")[1] if "fc.weight" in weights.names else None
        if read not in (None, len(taps) * spec.hidden_size):
            reason = f"it reads states of size {read // len(taps)}, and this model's have {spec.hidden_size}"
        elif not all(0 < tap <= spec.num_layers for tap in taps):
            reason = f"it reads the states after {taps} layers, and this model has {spec.num_layers}"
        elif own.hidden_size != spec.hidden_size and "embed_tokens.weight" not in weights.names:
            reason = f"it takes embeddings of size {own.hidden_size}, and this model's have {spec.hidden_size}"
        elif own.vocab_size != spec.vocab_size:
            reason = f"its target has {own.vocab_size} tokens, and this model has {spec.vocab_size}"
        else:
            return
        raise InputError(f"The drafter {self.origin} was made for another model: {reason}. Use one for {target.name}.")

    def tap_order(self, target: LoadedModel) -> Tensor:
        """Returns each tap's place among those that the pipeline sends, which come once each, in ascending order."""
        return target.backend.upload([sorted(set(self.taps)).index(tap) for tap in self.taps])

    def embedding(self, load: Loader, target: LoadedModel) -> Linear:
        if "embed_tokens.weight" not in self.weights.names:
            return target.embedding
        return load.linear({"embed_tokens": self.spec.vocab_size}, self.spec.hidden_size)

    def lm_head(self, load: Loader, target: LoadedModel, norm: Norm) -> tuple[Linear, Tensor]:
        """Returns the LM head, with `norm` in front, and the token that each of its logits stands for."""
        token_ids, hidden = self._token_ids().to(target.backend.device), self.spec.hidden_size
        if "lm_head.weight" in self.weights.names or hidden != target.spec.hidden_size:
            return load.linear({"lm_head": len(token_ids)}, hidden, norm), token_ids
        is_whole = self.draft_vocab_size == self.spec.vocab_size and "d2t" not in self.weights.names
        return (target.lm_head if is_whole else target.cut_lm_head(token_ids)).with_norm(norm), token_ids

    def require_all_read(self, *unused: str) -> None:
        """`unused` has the prefixes of tensors that play no part. `speculators` keeps some of its own for training."""
        for name in self.weights.names:
            if name.startswith(("d2t", "t2d", "verifier_", *unused)):
                self.weights.waive(name)
        self.weights.require_all_read("")

    def _token_ids(self) -> Tensor:
        """`d2t` holds offsets: the target's id is the draft id plus its entry."""
        size, weights = self.draft_vocab_size, self.weights
        token_ids = torch.arange(size)
        if "d2t" in weights.names or size != self.spec.vocab_size:
            weights.claim("d2t", (size,))
            token_ids += weights.read("d2t", slice(None)).long()
        if not 0 <= token_ids.min() <= token_ids.max() < self.spec.vocab_size:
            raise InputError(f"d2t in {self.origin} leads outside the vocabulary. Use a drafter for this model.")
        return token_ids


def config_of(name: str) -> tuple[Source | None, dict[str, Any]]:
    """Returns the folder or repository that `speculation.head=name` is, if any, and its config.json."""
    source = hub_or_folder(name)
    return source, source.read_json("config.json") if source else {}


def layer_spec(raw: dict[str, Any], layers: int, name: str, target: ModelSpec) -> ModelSpec:
    """The layers are counted from the tensors, because some configs give the target's count."""
    config = dict(raw.get("transformer_layer_config") or raw)
    config = {"model_type": "llama"} | config | {"architectures": [], "num_hidden_layers": layers}
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][:layers]
    if config["model_type"] not in ("llama", "qwen3"):
        raise InputError(f"The drafter {name} has {config['model_type']} layers. Use one with llama or qwen3 layers.")
    try:
        spec = describe_model(config)
    except InputError as error:
        raise InputError(f"The drafter {name} cannot be used: {error}") from error
    if "sliding_attention" in (kinds := config.get("layer_types") or ()):
        windowed = [index for index, kind in enumerate(kinds) if kind == "sliding_attention"]
        spec = replace(spec, window=config.get("sliding_window") or 0, window_layers=windowed)
    return replace(spec, context=target.context)


def open_published(source: Source) -> Weights:
    has_safetensors = source.find("model.safetensors") or source.find("model.safetensors.index.json")
    path: Path | None = None if has_safetensors else source.find(PICKLED)
    if path is None:
        return Checkpoint(source)
    try:
        return MemoryWeights(source.name, dict(torch.load(path, map_location="cpu", weights_only=True)))
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} does not load safely with weights_only=True ({type(error).__name__}). "
            "Fetch it again, or convert it to model.safetensors."
        ) from error
