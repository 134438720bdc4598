"""Reads named tensors a piece at a time, so that loading needs little more memory than the weights themselves."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spd.stages.errors import InputError
from spd.stages.loading.source import Source

PIECE_ELEMENTS = 1 << 20


class Weights:
    """A source of tensors by name. It checks their shapes, and tracks which ones have been read.

    A subclass implements `_shape` and `_slice`, or overrides `pieces`.
    """

    prefix = ""  # what the names of the decoder's tensors start with, such as "model."

    def __init__(self, origin: str, names: Collection[str]) -> None:
        self.origin = origin
        self.names = names
        self._read: set[str] = set()

    def _shape(self, name: str) -> tuple[int, ...]:
        raise NotImplementedError

    def _slice(self, name: str, start: int, stop: int) -> Tensor:
        raise NotImplementedError

    def pieces(self, name: str, *shape: int) -> Iterator[Tensor]:
        """Checks the tensor's shape, and yields it in slices along its first dimension."""
        if name not in self.names:
            raise InputError(f"{self.origin} lacks the tensor {name}. Use a complete checkpoint.")
        if self._shape(name) != shape:
            raise InputError(
                f"{name} in {self.origin} has the shape {list(self._shape(name))}, but the model's config "
                f"needs {list(shape)}. Use weights that were made for this model."
            )
        self._read.add(name)
        step = max(1, PIECE_ELEMENTS // prod(shape[1:]))
        for start in range(0, shape[0], step):
            yield self._slice(name, start, min(start + step, shape[0]))

    def tensor(self, name: str, *shape: int) -> Tensor:
        return torch.cat(list(self.pieces(name, *shape)))

    def require_all_read(self, prefix: str) -> None:
        """Raises if a tensor under `prefix` was never read, since ignoring it would compute a different model."""
        for name in self.names:
            if name.startswith(prefix) and name not in self._read and not name.endswith("inv_freq"):
                raise InputError(
                    f"{self.origin} holds the tensor {name}, which its config does not call for. "
                    "Use an unquantised checkpoint whose config matches its weights."
                )


class MemoryWeights(Weights):
    def __init__(self, origin: str, tensors: dict[str, Tensor]) -> None:
        super().__init__(origin, tensors)
        self._tensors = tensors

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def _slice(self, name: str, start: int, stop: int) -> Tensor:
        return self._tensors[name][start:stop]


class Overlay(Weights):
    """Wraps other weights, and changes some of their tensors as they are read."""

    def __init__(self, base: Weights, changes: dict[str, Callable[[Tensor, slice], Tensor]]) -> None:
        """`changes` maps a tensor's name to a function (some of its rows, their slice in it) -> the new rows."""
        super().__init__(base.origin, base.names)
        self.prefix = base.prefix
        self._base, self._changes = base, changes

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._base._shape(name)

    def _slice(self, name: str, start: int, stop: int) -> Tensor:
        piece = self._base._slice(name, start, stop)
        return self._changes[name](piece, slice(start, stop)) if name in self._changes else piece


class Checkpoint(Weights):
    """A model's safetensors, single or sharded. A shard is fetched when a tensor in it is first read."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._paths: dict[str, Path] = {}
        index = {} if source.has_cached("model.safetensors") else source.read_json("model.safetensors.index.json")
        self._files: dict[str, str] = index.get("weight_map", {})
        if not self._files:
            if source.find("model.safetensors") is None:
                raise InputError(
                    f"{source.name} has no model.safetensors and no index of shards. Pickled weights are not "
                    "loaded: convert them with transformers' save_pretrained."
                )
            with self._open("model.safetensors") as file:
                self._files = dict.fromkeys(file.keys(), "model.safetensors")
        super().__init__(source.name, self._files)
        multimodal = any(name.startswith("model.language_model.") for name in self.names)
        self.prefix = "model.language_model." if multimodal else "model."

    @contextmanager
    def _open(self, filename: str) -> Iterator[Any]:
        # The file is reopened for each piece, because mapped pages count as the process's memory until it is closed.
        if filename not in self._paths:
            self._paths[filename] = self._source.require(filename)
        try:
            with safe_open(self._paths[filename], framework="pt") as file:
                yield file
        except SafetensorError as error:
            raise InputError(f"{self._paths[filename]} is damaged ({error}). Fetch it again.") from error

    def _shape(self, name: str) -> tuple[int, ...]:
        with self._open(self._files[name]) as file:
            return tuple(file.get_slice(name).get_shape())

    def _slice(self, name: str, start: int, stop: int) -> Tensor:
        with self._open(self._files[name]) as file:
            piece = file.get_slice(name)[start:stop]
        if not piece.is_floating_point() or piece.element_size() < 2:
            raise InputError(f"{name} is quantised ({piece.dtype}). Use the model's unquantised checkpoint.")
        return piece
