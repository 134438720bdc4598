"""Changes a rank's weights in place, and lends its card's memory out.

An update is built beside the weights in use, exactly as loading would build it, and waits in host memory. Taking it up
is then only copies, which cannot fail and which leave every graph's addresses as they were.
"""

from collections.abc import Iterator
from typing import Any, TypedDict

import torch
from torch import Tensor

from spd.stages.errors import InputError
from spd.stages.execution.stage import Stage
from spd.stages.layers.decoder import load_layer
from spd.stages.loading.loader import LoadedModel
from spd.stages.loading.model import open_weights
from spd.stages.loading.names import FINAL_MODULES
from spd.stages.loading.source import Source
from spd.stages.loading.update import Update, is_finite
from spd.stages.weights.packed import Packing

OTHER_FORM = "The update's weights are packed or tied otherwise than the model's. Give them in its checkpoint's form."


class Offer(TypedDict, total=False):
    source: dict[str, Any]  # a whole checkpoint's `Source`, or
    spooled: str  # the folder of some named tensors
    digest: str  # of their names
    error: str


class Keeper:
    """The driver calls a method on every rank. Each takes one JSON value."""

    def __init__(self, target: LoadedModel, stage: Stage | None) -> None:
        self.target, self.layers = target, stage.loaded if stage else {}
        self.own_offer: Offer | None = None  # Under torchrun, each rank's script gives its own.
        self._staged: list[tuple[Tensor, Tensor]] = []

    @torch.inference_mode()
    def call(self, name: str, argument: Any) -> str | None:
        """Returns why it could not be done, if the rank is none the worse for that."""
        try:
            getattr(self, name)(argument)
        except (InputError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            if name == "commit":
                raise
            return str(error) or "There is not enough host memory."
        return None

    def prepare(self, drivers: Offer) -> None:
        offer, old = self.own_offer or drivers, self.target
        if "error" in offer:
            raise InputError(offer["error"])
        if offer.get("digest") != drivers.get("digest"):
            raise InputError("The ranks were given different tensors. Give every rank the same ones.")
        if "source" in offer:
            weights = open_weights(Source(**offer["source"]))
        elif "spooled" in offer:
            weights = Update(offer["spooled"], old.weights, old.spec.tied, bool(old.quantization or old.spec.quantised))
        else:
            return
        given = weights.given if isinstance(weights, Update) else None
        model = LoadedModel(old.backend, old.spec, weights, old.quantization, shards=old.shards)
        for name, before, after in self._rebuilt(model, given):
            for own, new in _pairs(before, after):
                held, new = old.backend.held_values(own), new.cpu()
                if (held.shape, held.dtype) != (new.shape, new.dtype):
                    raise InputError(OTHER_FORM)
                if not is_finite(new) and (given is None or not is_finite(new := new.where(new == new, held.cpu()))):
                    raise InputError(f"The update has values in {name} that are not finite in {new.dtype}.")
                self._staged.append((held, new))

    def commit(self, _: None) -> None:
        while self._staged:
            Tensor.copy_(*self._staged.pop())

    def discard(self, _: None) -> None:
        self._staged.clear()

    def sleep(self, _: None) -> None:
        self.target.backend.sleep()

    def wake_up(self, _: None) -> None:
        shards = self.target.shards
        was_live, shards.is_live = shards.is_live, False  # Each rank records its graphs again by itself.
        try:
            self.target.backend.wake_up()
        finally:
            shards.is_live = was_live

    def _rebuilt(self, new: LoadedModel, given: set[str] | None) -> Iterator[tuple[str, Any, Any]]:
        """Yields each of the rank's parts that the update touches: its name, and what it is and is to be."""
        old, prefix = vars(self.target), new.prefix

        def touches(*starts: str) -> bool:
            return given is None or any(name.startswith(starts) for name in given)

        if "final_norm" in old and touches(f"{prefix}norm."):
            yield "the final norm", old["final_norm"], new.final_norm
        if "final_connection" in old and touches(*(f"{prefix}{name}." for name in FINAL_MODULES)):
            yield "the final connection", old["final_connection"], new.final_connection
        if "lm_head" in old and touches("lm_head."):
            yield "the LM head", old["lm_head"], new.lm_head
        if "embedding" in old and touches(f"{prefix}embed_tokens."):
            if old["embedding"] is not old.get("lm_head"):
                vars(new).pop("lm_head", None)  # It needs a matrix of its own, even if the two are now equal.
                yield "the embedding", old["embedding"], new.embedding
            elif new.embedding is not new.lm_head:
                raise InputError(OTHER_FORM)
        for number, (index, layer) in self.layers.items():
            if touches(f"{prefix}layers.{number}."):
                yield f"layer {number}", layer, load_layer(new, number, index)


def _pairs(old: Any, new: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Walks two objects that the same code has built, and pairs their tensors."""
    if old is new:
        return
    if type(old) is not type(new) or (isinstance(old, Packing) and old != new):
        raise InputError(OTHER_FORM)
    if isinstance(old, Tensor):
        yield old, new
    elif isinstance(old, list | tuple):
        if len(old) != len(new):
            raise InputError(OTHER_FORM)
        for pair in zip(old, new, strict=True):
            yield from _pairs(*pair)
    elif hasattr(old, "__dict__"):
        for name in vars(old).keys() & vars(new).keys():
            yield from _pairs(vars(old)[name], vars(new)[name])
