"""Builds a backend's norms and linear maps from named weights."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch

from spd.stages.backends.interface import Backend, Linear, Norm
from spd.stages.loading.weights import Weights
from spd.stages.spec import ModelSpec


@dataclass
class Loader:
    """Loads the weights under one prefix. Names are relative to it, and `norm` and `linear` append ".weight"."""

    backend: Backend
    spec: ModelSpec
    weights: Weights
    prefix: str = ""

    def under(self, name: str) -> "Loader":
        return Loader(self.backend, self.spec, self.weights, f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self.weights.tensor(self.prefix + name, *shape)

    def norm(self, name: str, size: int) -> Norm:
        return self.backend.norm(self.tensor(f"{name}.weight", size), self.spec.eps, self.spec.norm_offset)

    def linear(
        self, parts: dict[str, int], inputs: int, norm: Norm | None = None, bias: bool = False, gated: bool = False
    ) -> Linear:
        """Fuses the matrices in `parts` (name -> number of outputs) into one linear map, with outputs in that order."""
        pieces = [self.weights.pieces(f"{self.prefix}{name}.weight", n, inputs) for name, n in parts.items()]
        biases = torch.cat([self.tensor(f"{name}.bias", n) for name, n in parts.items()]) if bias else None
        return self.backend.linear(chain(*pieces), sum(parts.values()), inputs, norm=norm, bias=biases, gated=gated)


class Target(Loader):
    """The target model on one rank. The embedding and the LM head are loaded on first use.

    If they are tied and the LM head is loaded first, the embedding shares its weights. As in transformers, a
    checkpoint that has two different matrices is not tied, whatever its config says.
    """

    def __init__(self, backend: Backend, spec: ModelSpec, weights: Weights) -> None:
        super().__init__(backend, spec, weights, weights.prefix)

    @cached_property
    def final_norm(self) -> Norm:
        return self.norm("norm", self.spec.hidden_size)

    @cached_property
    def lm_head(self) -> Linear:
        """The LM head, which applies the final norm to its input first."""
        name = "lm_head" if self._has_lm_head or not self.spec.tied else f"{self.prefix}embed_tokens"
        return self._root.linear({name: self.spec.vocab_size}, self.spec.hidden_size, self.final_norm)

    @cached_property
    def embedding(self) -> Linear:
        name, shape = f"{self.prefix}embed_tokens", (self.spec.vocab_size, self.spec.hidden_size)
        if self.spec.tied and self._has_lm_head and f"{name}.weight" not in self.weights.names:
            name = "lm_head"
        if self.spec.tied and "lm_head" in vars(self):
            pieces = (self.weights.pieces(f"{each}.weight", *shape) for each in (name, "lm_head"))
            if not self._has_lm_head or all(map(torch.equal, *pieces)):
                return self.lm_head
        return self._root.linear({name: shape[0]}, shape[1])

    @property
    def _has_lm_head(self) -> bool:
        return "lm_head.weight" in self.weights.names

    @property
    def _root(self) -> Loader:
        return Loader(self.backend, self.spec, self.weights)

    def activations(self, *shape: int) -> torch.Tensor:
        """Returns an uninitialised [*shape, hidden] tensor for activations, on the backend's device."""
        backend = self.backend
        return torch.empty(*shape, self.spec.hidden_size, dtype=backend.activation_dtype, device=backend.device)
