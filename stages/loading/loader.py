"""Builds a backend's norms and linear maps from named weights."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from spd.stages.backends.interface import Backend, Linear, Norm
from spd.stages.backends.joined import CappedLinear, SpreadLinear, linear_of
from spd.stages.loading.connections import ConnectedLinear, Connection, final_connection
from spd.stages.loading.names import FINAL_MODULES
from spd.stages.loading.weights import NOT_TEXT, Weights
from spd.stages.shards import ALONE, Shards, mask_of
from spd.stages.spec import Gate, ModelSpec
from spd.stages.weights.matrix import Matrix
from spd.stages.weights.quantising import LM_HEAD_PACKING, PACKINGS, quantised

log = logging.getLogger(__name__)


@dataclass
class Loader:
    """Loads the weights under one prefix. Names are relative to it, and `norm` and `linear` append ".weight"."""

    backend: Backend
    spec: ModelSpec
    weights: Weights
    prefix: str = ""
    quantization: str | None = None  # how to pack the matrices that are not packed yet
    unpacks: bool = False  # whether packed matrices become plain ones, as training needs
    shards: Shards = ALONE
    kept: dict[str, Tensor] = field(default_factory=dict)  # by module or tensor: a mask of the rows that it loads
    head_groups: tuple[int, int] = (1, 1)  # those of the whole mixer that it loads

    def under(self, name: str) -> "Loader":
        own = {each.name: getattr(self, each.name) for each in fields(self)}  # `self` may be a LoadedModel.
        return replace(Loader(**own), prefix=f"{self.prefix}{name}.")

    def either(self, *names: str) -> str:
        """Returns the first of a module's `names` that the weights have, or else the very first."""
        return next((name for name in names if self.weights.has_module(self.prefix + name)), names[0])

    def tensor(self, name: str, *shape: int) -> Tensor:
        if (kept := self._kept(name)) is not None:
            return self.weights.tensor(self.prefix + name, len(kept), *shape[1:])[kept]
        return self.weights.tensor(self.prefix + name, *shape)

    def matrix(self, name: str, outputs: int, inputs: int, expert: tuple[int, int] | None = None) -> Matrix:
        if (kept := self._kept(name)) is not None:
            return self.packed(self.weights.matrix(self.prefix + name, len(kept), inputs).kept(kept))
        return self.packed(self.weights.matrix(self.prefix + name, outputs, inputs, expert))

    def packed(self, matrix: Matrix) -> Matrix:
        if self.unpacks:
            return matrix.unpacked()
        return quantised(matrix, PACKINGS.get(self.quantization or ""), self.backend.device)

    def norm(self, name: str, size: int) -> Norm:
        return self.backend.norm(self.tensor(f"{name}.weight", size), self.spec.eps, self.spec.norm_offset)

    def input_norm(self, name: str) -> Norm | None:
        """The norm in front of a layer's block. Gated streams are normalised already."""
        return None if self.spec.streams and self.spec.streams.rank else self.norm(name, self.spec.hidden_size)

    def stream_norm(self, name: str) -> Norm:
        """A norm of each stream, with gains of its own. It takes [rows, streams, hidden]."""
        gains = self.tensor(f"{name}.weight", self.spec.width).view(-1, self.spec.hidden_size)
        return self.backend.norm(gains, self.spec.eps, self.spec.norm_offset)

    def precise(self, name: str, *shape: int) -> Tensor:
        """Returns a small tensor on the device, in float32 or wider."""
        return self.tensor(name, *shape).to(self.backend.device, self.backend.precise_dtype)

    def linear(
        self, parts: dict[str, int], inputs: int, norm: Norm | None = None, bias: bool = False, gate: Gate = Gate.NONE
    ) -> Linear:
        """Fuses the matrices in `parts` (name -> number of outputs) into one linear map, with outputs in that order."""
        matrices = [self.matrix(f"{name}.weight", outputs, inputs) for name, outputs in parts.items()]
        return linear_of(self.backend, matrices, norm, self.biases(parts) if bias else None, gate)

    def spread(
        self, parts: dict[str, int], inputs: int, norm: Norm | None = None, bias: bool = False, gate: Gate = Gate.NONE,
        input_widths: Sequence[int] = (),
    ) -> Linear:  # fmt: skip
        """As `linear`, for a map that the shards share out."""
        if self.shards.count == 1:
            return self.linear(parts, inputs, norm, bias, gate)
        outputs = sum(parts.values()) // (1 + bool(gate))
        masks = mask_of(self.shards.span(outputs), outputs).repeat(1 + bool(gate)).split(list(parts.values()))
        own = replace(self, kept={self.prefix + name: mask for name, mask in zip(parts, masks, strict=True)})
        return SpreadLinear(own.linear(parts, inputs, norm, bias, gate), self.shards, outputs, input_widths)

    def output(self, name: str, inputs: int, bias: bool = False) -> Linear:
        """A mixer's last map. `inputs` come from this shard's heads."""
        heads = [len(each.heads(*self.head_groups).heads) for each in self.shards.all]
        widths = [inputs * each // heads[self.shards.index] for each in heads]
        return self.spread({name: self.spec.hidden_size}, sum(widths), bias=bias, input_widths=widths)

    def biases(self, parts: dict[str, int]) -> Tensor:
        return torch.cat([self.tensor(f"{name}.bias", outputs) for name, outputs in parts.items()])

    def _kept(self, name: str) -> Tensor | None:
        return self.kept.get(self.prefix + name, self.kept.get((self.prefix + name).rpartition(".")[0]))


class LoadedModel(Loader):
    """A model on one rank: the target, or a draft model. The embedding and the LM head load on first use.

    If they are tied and the LM head is loaded first, the embedding shares its weights. As in transformers, a
    checkpoint that has two different matrices is not tied, whatever its config says.
    """

    def __init__(
        self,
        backend: Backend,
        spec: ModelSpec,
        weights: Weights,
        quantization: str | None = None,
        unpacks: bool = False,
        shards: Shards = ALONE,
    ) -> None:
        super().__init__(backend, spec, weights, weights.prefix, quantization, unpacks, shards)

    @cached_property
    def final_norm(self) -> Norm:
        norm = self.norm("norm", self.spec.hidden_size)
        self.weights.require_all_read(f"{self.prefix}norm.")
        return norm

    @cached_property
    def final_connection(self) -> Connection:
        return final_connection(self)

    @cached_property
    def lm_head(self) -> Linear:
        """The LM head. It takes what the last layer passes on, and so includes the final connection and norm."""
        name = "lm_head" if self._has_lm_head or not self.spec.tied else f"{self.prefix}embed_tokens"
        streams = self.spec.streams
        head = self._capped(self._table(name, None if streams and streams.rank else self.final_norm, is_packed=True))
        return ConnectedLinear(self.final_connection, head) if streams else head

    @cached_property
    def embedding(self) -> Linear:
        """A tied one is packed as the LM head is, so that it has the same rows on every rank."""
        name, tied = f"{self.prefix}embed_tokens", self.spec.tied
        if tied and self._has_lm_head and not self.weights.has_module(name):
            name = "lm_head"
        if tied and "lm_head" in vars(self) and (not self._has_lm_head or self._are_equal([name, "lm_head"])):
            return self.lm_head
        return self._table(name, None, is_packed=tied)

    def cut_lm_head(self, tokens: Tensor) -> Linear:
        """Returns an LM head with only these tokens' logits."""
        rows = Matrix(len(tokens), self.spec.hidden_size, lambda: map(self.lm_head.rows, tokens.split(256)))
        packing = LM_HEAD_PACKING if self.quantization else None
        return self._capped(linear_of(self.backend, [quantised(rows, packing, self.backend.device)], self.final_norm))

    def activations(self, *shape: int) -> Tensor:
        """Returns an uninitialised [*shape, width] tensor for activations, on the backend's device."""
        backend = self.backend
        return torch.empty(*shape, self.spec.width, dtype=backend.activation_dtype, device=backend.device)

    def report_unused(self) -> None:
        """Names the tensors that belong to no rank. Those that are left over in a rank's own modules are errors."""
        layers = "|".join(map(str, range(self.spec.num_layers)))
        finals = "|".join(FINAL_MODULES if self.spec.streams else FINAL_MODULES[:1])
        used = re.compile(
            rf"(lm_head|{re.escape(self.prefix)}(embed_tokens|{finals}|layers\.({layers})))\.|.*inv_freq$"
        )
        drafts = re.compile(rf"(.*\.)?mtp\.|{re.escape(self.prefix)}layers\.{self.spec.num_layers}\.")
        unused = sorted(name for name in self.weights.names if not used.match(name))
        unknown = [name for name in unused if not (NOT_TEXT.search(name) or drafts.match(name))]
        if unused:
            log.log(
                logging.WARNING if unknown else logging.INFO,
                "%d tensors of %s are no part of its text model, and are not loaded, such as %s.",
                len(unused), self.weights.origin, (unknown or unused)[0],
            )  # fmt: skip

    @property
    def _has_lm_head(self) -> bool:
        return self.weights.has_module("lm_head")

    def _capped(self, lm_head: Linear) -> Linear:
        return CappedLinear(lm_head, self.spec.logit_cap) if self.spec.logit_cap else lm_head

    def _matrix(self, name: str) -> Matrix:
        return self.weights.matrix(f"{name}.weight", self.spec.vocab_size, self.spec.hidden_size)

    def _table(self, name: str, norm: Norm | None, is_packed: bool) -> Linear:
        packing = LM_HEAD_PACKING if self.quantization and is_packed else None
        matrix, shards, size = self._matrix(name), self.shards, self.spec.vocab_size
        matrix = matrix if shards.count == 1 else matrix.kept(mask_of(shards.span(size), size))
        table = linear_of(self.backend, [quantised(matrix, packing, self.backend.device)], norm)
        self.weights.require_all_read(f"{name}.")
        return table if shards.count == 1 else SpreadLinear(table, shards, size)

    def _are_equal(self, names: Sequence[str]) -> bool:
        first, second = map(self._matrix, names)
        return not (first.packing or second.packing) and all(map(torch.equal, first.pieces(), second.pieces()))  # type: ignore[arg-type]
