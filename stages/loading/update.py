"""Named tensors on their way into a loaded model. They pass through files, so that any rank's process can read them."""

import json
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from spd.stages.errors import InputError, near_miss
from spd.stages.loading.names import FINAL_MODULES, usual_name
from spd.stages.loading.source import Source
from spd.stages.loading.weights import Checkpoint, Weights
from spd.stages.weights.matrix import Matrix

LM_HEAD, EXPERTS = "lm_head.weight", ".experts."


def is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()):
        return True
    return all(each.isfinite() for each in tensor.aminmax())


def spool(
    pairs: Iterable[Any], folder: Path, family: str, known: Collection[str], is_wanted: Callable[[str], bool]
) -> list[str]:
    """Writes the wanted tensors as a checkpoint's shards. Returns the names of all.

    Each is written before the next is drawn, since a trainer may gather that one into the same buffer.
    """
    names, files = list[str](), dict[str, str]()
    for pair in pairs:
        name, tensor = _checked(pair, family, known)
        names.append(name)
        if is_wanted(name):
            if not is_finite(tensor := tensor.detach()):
                raise InputError(f"{name} has values that are NaN or infinite. Has the training diverged?")
            files[name] = f"{len(names)}.safetensors"
            save_file({name: tensor.cpu().contiguous()}, folder / files[name])
    if not names:
        raise InputError("The update has no tensors. An iterator can be read only once.")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return names


def _checked(pair: Any, family: str, known: Collection[str]) -> tuple[str, Tensor]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise InputError(f"Give a folder, or pairs of a name and a tensor, not {pair!r:.80}.")
    name, tensor = usual_name(family, pair[0]), pair[1]
    if not isinstance(tensor, Tensor) or tensor.is_meta or hasattr(tensor, "full_tensor"):
        raise InputError(f"{name} is not a whole tensor with values. Gather it first.")
    stem, *rest = name.partition(EXPERTS)  # transformers stacks the experts that a checkpoint keeps apart.
    if name not in known and name != LM_HEAD and not (rest[0] and any(x.startswith(stem + EXPERTS) for x in known)):
        meant = near_miss(name, known)
        advice = f"Did you mean {meant}?" if meant else "Use the names of its checkpoint."
        raise InputError(f"The model has no tensor {name}. {advice}")
    return name, tensor


class Update(Checkpoint):
    """Reads what `spool` wrote. A tensor that it lacks reads as NaN, which marks its places in any backend's layout.

    Packing would lose those marks, so a packed model's layers must come whole.
    """

    def __init__(self, folder: str, loaded: Weights, is_tied: bool, is_packed: bool) -> None:
        super().__init__(Source(folder))
        self.origin, self.prefix = "the update", loaded.prefix
        tables = [LM_HEAD, f"{self.prefix}embed_tokens.weight"]
        for name, other in (tables, tables[::-1]) if is_tied else ():
            if other in self.names and name not in self.names:
                self.alias(name, other)
        self.given = set(self.names)
        restacked = tuple(name.partition(EXPERTS)[0] + EXPERTS for name in self.given if name not in loaded.names)
        final = tuple(f"{self.prefix}{name}." for name in FINAL_MODULES)
        gaps = [x for x in loaded.names if (x.startswith(final) if is_packed else not x.startswith(restacked))]
        self.names = self.given.union(gaps)
        self._gap_shapes: dict[str, tuple[int, ...]] = {}

    def claim(self, name: str, shape: tuple[int, ...]) -> None:
        self._gap_shapes[name] = shape
        super().claim(name, shape)

    def shape(self, name: str) -> tuple[int, ...]:
        return super().shape(name) if name in self.given else self._gap_shapes.get(name, ())

    def read(self, name: str, *index: int | slice) -> Tensor:
        if name in self.given:
            return super().read(name, *index)
        return torch.tensor(torch.nan).expand(self.shape(name))[index].contiguous()

    def matrix(self, name: str, outputs: int, inputs: int, expert: tuple[int, int] | None = None) -> Matrix:
        kind = Weights if name in self.names and name not in self.given else Checkpoint
        return kind.matrix(self, name, outputs, inputs, expert)
