"""Reads named tensors a piece at a time, so that loading needs little more memory than the weights themselves."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spd.stages.errors import InputError
from spd.stages.loading.formats import Module, read_packed
from spd.stages.loading.names import usual_name
from spd.stages.loading.source import Source
from spd.stages.weights.matrix import Matrix
from spd.stages.weights.schemes import read_scheme

SINGLE_FILE = "model.safetensors"
PIECE_ELEMENTS = 1 << 20
# Mapped pages count as the process's memory until their file is closed, and opening it again is slow. So a shard is
# opened about this many times.
OPENINGS = 128
FLOATS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPES = FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8, "U8": torch.uint8, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip
PREFIXES = ("model.language_model.", "language_model.model.", "model.")
NOT_TEXT = re.compile(r"(^|\.)(visual|(vision|audio)_tower|embed_(vision|audio)|(multi_modal|mm)_projector)\.")
# RoPE's frequencies follow from the config, and only an FP8 cache reads the scales.
NOT_NEEDED = ("inv_freq", "q_scale", "k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point")


class Weights:
    """A source of tensors by name. It checks their shapes, and tracks which ones have been read.

    A subclass implements `shape` and `read`, or overrides `pieces`.
    """

    prefix = ""  # what the names of the decoder's tensors start with, such as "model."

    def __init__(self, origin: str, names: Collection[str]) -> None:
        self.origin = origin
        self.names = names
        self._read: set[str] = set()

    def shape(self, name: str) -> tuple[int, ...]:
        raise NotImplementedError

    def read(self, name: str, *index: int | slice) -> Tensor:
        """Returns part of a tensor as it is stored, with no check."""
        raise NotImplementedError

    def has_module(self, name: str) -> bool:
        """Whether some tensor's name is `name`, a dot, and one more word."""
        return name in self._modules

    @cached_property
    def _modules(self) -> set[str]:
        return {name.rpartition(".")[0] for name in self.names}

    def claim(self, name: str, shape: tuple[int, ...]) -> None:
        """Checks that the tensor has this shape, and counts it as read."""
        if self.shape(self._present(name)) != shape:
            raise InputError(
                f"{name} in {self.origin} has the shape {list(self.shape(name))}, but the model's config "
                f"needs {list(shape)}. Use weights that were made for this model."
            )
        self._read.add(name)

    def waive(self, name: str) -> None:
        """Counts a tensor as read that has no part in the result."""
        self._read.add(name)

    def stored_pieces(self, name: str, *shape: int, expert: tuple[int, int] | None = None) -> Iterator[Tensor]:
        """Checks the tensor's shape, and yields it in slices along its first dimension.

        With `expert`, (index, count), the tensor is a stack of `count` with this shape, and one of them is read.
        """
        self.claim(name, (*(expert or ())[1:], *shape))
        step = max(1, PIECE_ELEMENTS // prod(shape[1:]))
        for start in range(0, shape[0], step):
            yield self.read(name, *(expert or ())[:1], slice(start, min(start + step, shape[0])))

    def pieces(self, name: str, *shape: int, expert: tuple[int, int] | None = None) -> Iterator[Tensor]:
        """As `stored_pieces`, for a tensor that must not be quantised."""
        for piece in self.stored_pieces(name, *shape, expert=expert):
            if piece.dtype not in FLOATS.values():
                raise InputError(f"{name} is quantised ({piece.dtype}), but has no scales. Use another checkpoint.")
            yield piece

    def indices(self, name: str, limit: int, *shape: int) -> Tensor:
        """Returns whole numbers below `limit`. They come in float32, so that an update can leave them out as NaN."""
        numbers = torch.cat(list(self.stored_pieces(name, *shape))).float()
        if ((numbers < 0) | (numbers >= limit)).any():
            raise InputError(f"{name} in {self.origin} has numbers outside 0 to {limit - 1}. Use another checkpoint.")
        return numbers

    def tensor(self, name: str, *shape: int) -> Tensor:
        return torch.cat(list(self.pieces(name, *shape)))

    def matrix(self, name: str, outputs: int, inputs: int, expert: tuple[int, int] | None = None) -> Matrix:
        """Returns the matrix that an unquantised checkpoint stores as `name`. A quantised one gives it packed."""
        return Matrix(outputs, inputs, lambda: self.pieces(name, outputs, inputs, expert=expert))

    def require_all_read(self, prefix: str) -> None:
        """Raises if a tensor under `prefix` was never read, since ignoring it would compute a different model."""
        for name in self.names:
            if name.startswith(prefix) and name not in self._read and not name.endswith(NOT_NEEDED):
                raise InputError(
                    f"{self.origin} holds the tensor {name}, which its config does not call for. "
                    "Use a checkpoint whose config matches its weights."
                )

    def _present(self, name: str) -> str:
        if name not in self.names:
            raise InputError(f"{self.origin} lacks the tensor {name}. Use a complete checkpoint.")
        return name


class MemoryWeights(Weights):
    def __init__(self, origin: str, tensors: dict[str, Tensor]) -> None:
        super().__init__(origin, tensors)
        self._tensors = tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def read(self, name: str, *index: int | slice) -> Tensor:
        return self._tensors[name][index]


class Overlay(Weights):
    """Wraps other weights, and changes some of their tensors as they are read. A changed matrix is not packed."""

    def __init__(self, base: Weights, changes: dict[str, Callable[[Tensor, slice], Tensor]]) -> None:
        """`changes` maps a tensor's name to a function (some of its rows, their slice in it) -> the new rows."""
        super().__init__(base.origin, base.names)
        self.prefix, self._read = base.prefix, base._read
        self._base, self.changes = base, changes

    def shape(self, name: str) -> tuple[int, ...]:
        return self._base.shape(name)

    def read(self, name: str, *index: int | slice) -> Tensor:
        piece = self._base.read(name, *index)
        if name not in self.changes:
            return piece
        (rows,) = index
        assert isinstance(rows, slice)
        return self.changes[name](piece, rows)

    def matrix(self, name: str, outputs: int, inputs: int, expert: tuple[int, int] | None = None) -> Matrix:
        matrix = self._base.matrix(name, outputs, inputs, expert)
        return matrix.unpacked().changed(self.changes[name]) if name in self.changes else matrix


class Checkpoint(Weights):
    """A model's safetensors, single or sharded. A shard is fetched when a tensor in it is first read."""

    def __init__(self, source: Source, single: str = SINGLE_FILE) -> None:
        self._source = source
        self._open_name, self._mapped, self._most_mapped = "", 0, 0
        self._open_file: Any = None
        self._files = weight_files(source, single)
        if not self._files:
            raise InputError(
                f"{source.name} has no {single} and no index of shards. Pickled weights are not "
                "loaded: convert them with save_pretrained."
            )
        raw = source.read_json("config.json") if single == SINGLE_FILE else {}
        self._stored_as = {usual_name(raw.get("model_type"), name): name for name in self._files}
        self._files = {name: self._files[stored] for name, stored in self._stored_as.items()}
        super().__init__(source.name, self._files)
        self.prefix = next((each for each in PREFIXES if any(name.startswith(each) for name in self.names)), "model.")
        for name in [name for name in self.names if name.startswith("language_model.lm_head.")]:
            self.alias(name.removeprefix("language_model."), name)
            del self._files[name]

    def alias(self, name: str, stored: str) -> None:
        """Makes the tensor `stored` readable as `name` too."""
        self._files[name], self._stored_as[name] = self._files[stored], self._stored_as[stored]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored(name).get_shape())

    def dtype(self, name: str) -> torch.dtype | None:
        return DTYPES.get(self._stored(name).get_dtype())

    def read(self, name: str, *index: int | slice) -> Tensor:
        stored = self._stored(name)
        piece = stored[index] if index else stored[...]
        # A slice of columns maps pages from all over its tensor.
        self._mapped += piece.itemsize * (PIECE_ELEMENTS if index[:1] == (slice(None),) else piece.numel())
        if self._mapped >= self._most_mapped:
            self._open_name, self._open_file = "", None
        return piece

    def matrix(self, name: str, outputs: int, inputs: int, expert: tuple[int, int] | None = None) -> Matrix:
        stem = f"{name}_" if expert else name.removesuffix("weight")
        packed = read_packed(Module(self, stem, name, outputs, inputs, expert), self._method)
        return packed or super().matrix(name, outputs, inputs, expert)

    @cached_property
    def _method(self) -> str | None:
        scheme = read_scheme(self._source.read_json("config.json"))
        return scheme.method if scheme else None

    def _stored(self, name: str) -> Any:
        filename = self._files[self._present(name)]
        try:
            return self._open(filename).get_slice(self._stored_as[name])
        except SafetensorError as error:
            raise InputError(f"{self._source.require(filename)} is damaged ({error}). Fetch it again.") from error

    def _open(self, filename: str) -> Any:
        """The last file stays open, because parsing a header of thousands of tensors takes milliseconds."""
        if filename != self._open_name:
            path = self._source.require(filename)
            self._open_name, self._open_file, self._mapped = filename, _opened(path), 0
            self._most_mapped = max(PIECE_ELEMENTS, path.stat().st_size // OPENINGS)
        return self._open_file


def weight_files(source: Source, single: str = SINGLE_FILE) -> dict[str, str]:
    """Maps each tensor to the file that it is read from.

    Beside the `single` file, an index adds its other files, such as an MTP layer's. But it may be left over from an
    earlier save, so a file that is gone does not count, nor does another copy of the single file's tensors.
    """
    listed: dict[str, str] = source.read_json(f"{single}.index.json").get("weight_map", {})
    if (listed and not source.has_cached(single)) or (path := source.find(single)) is None:
        return listed
    own, files = dict.fromkeys(_opened(path).keys(), single), set(listed.values())
    if single not in files:
        files -= {listed[name] for name in own.keys() & listed.keys()}
    files = {file for file in files - {single} if not source.is_local or source.has_cached(file)}
    return own | {name: file for name, file in listed.items() if file in files}


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Fetch it again.") from error
