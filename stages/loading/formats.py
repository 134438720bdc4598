"""Maps the tensors of quantised checkpoints onto our packed forms.

Each format has its own way of listing the modules that it skips, and some let groups differ between modules. So a
module's format, bits and groups are read from the names and shapes of its tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spd.stages.errors import InputError
from spd.stages.weights.matrix import Matrix
from spd.stages.weights.packed import (
    INPUTS_STEP,
    LEAST_GROUP,
    Code,
    Packed,
    Packing,
    Weight,
    join_nibbles,
    split_nibbles,
)
from spd.stages.weights.schemes import NVFP4_GROUP

if TYPE_CHECKING:
    from spd.stages.loading.weights import Checkpoint

PIECE_WEIGHTS = 1 << 21
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
EXPONENT_DTYPES = (torch.float8_e8m0fnu, torch.uint8)  # scales that are powers of two
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs lies
MXFP4_GROUP = 32
# Every e4m3 scale is exact in bfloat16, which the kernels read without a conversion.
NVFP4 = Packing(Code.FP4, NVFP4_GROUP, torch.bfloat16, has_factors=True)
# Activations keep their precision, so the scales that would quantise them are not needed.
ACTIVATION_SCALES = (
    "input_scale", "input_global_scale", "input_zero_point", "activation_scale", "input_scale_ub", "output_scale",
)  # fmt: skip


@dataclass
class Module:
    """The tensors of one linear map. With `expert`, each is a stack, and this is one entry of it."""

    checkpoint: "Checkpoint"
    stem: str  # how the names of its tensors start, the dot or underscore included
    weight: str  # the name of the tensor that an unquantised checkpoint has
    outputs: int
    inputs: int
    expert: tuple[int, int] | None = None  # its index, and the number of experts

    def has(self, part: str) -> bool:
        return self._name(part) in self.checkpoint.names

    def shape(self, part: str) -> tuple[int, ...]:
        return self.checkpoint.shape(self._name(part))[bool(self.expert) :]

    def dtype(self, part: str) -> torch.dtype | None:
        return self.checkpoint.dtype(self._name(part))

    def claim(self, part: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Callable[..., Tensor]:
        """Checks a tensor, and returns a function that reads slices of it."""
        name, index = self._name(part), (self.expert or ())[:1]
        self.checkpoint.claim(name, (*(self.expert or ())[1:], *shape))
        if self.dtype(part) not in dtypes:
            raise self.refusal(f"its {part} has the dtype {self.dtype(part) or 'of another format'}")
        return lambda *slices: self.checkpoint.read(name, *index, *slices)

    def packing(self, code: Code, groups: int, scales: str, has_zeros: bool = False) -> Packing:
        group = self.block(self.inputs, groups)
        if group < min(LEAST_GROUP, self.inputs) or self.inputs % INPUTS_STEP:
            raise self.refusal(f"it has {self.inputs} inputs in groups of {group}")
        dtype = torch.bfloat16 if self.dtype(scales) in EXPONENT_DTYPES else self.dtype(scales)
        return Packing(code, max(group, LEAST_GROUP), dtype or torch.float32, has_zeros)

    def block(self, size: int, count: int) -> int:
        """Returns the power of two that cuts `size` into `count` blocks."""
        block = 1 << (ceil(size / max(1, count)) - 1).bit_length()
        if ceil(size / block) != count:
            raise self.refusal(f"{count} scales for {size} weights do not make groups of a power of two")
        return block

    def matrix(self, piece: Callable[[slice], Weight], packing: Packing, order: Tensor | None = None) -> Matrix:
        step = max(1, PIECE_WEIGHTS // self.inputs // 8) * 8  # Some formats pack 8 outputs into a word.
        slices = [slice(start, min(start + step, self.outputs)) for start in range(0, self.outputs, step)]
        for part in filter(self.has, ACTIVATION_SCALES):
            self.checkpoint.waive(self._name(part))
        return Matrix(self.outputs, self.inputs, lambda: map(piece, slices), packing, order)

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"{self.stem[:-1]} in {self.checkpoint.origin} cannot be read: {reason}. Use another checkpoint of this "
            "model, or an unquantised one with quantization=."
        )

    def _name(self, part: str) -> str:
        if part.startswith("weight"):
            return self.weight + part.removeprefix("weight")
        return self.stem + part


def read_packed(module: Module, method: str | None) -> Matrix | None:
    """Returns None if the module is not quantised. `method` is the one that config.json names."""
    if module.has("qweight") and method in ("awq", "gptq", "gptq_v2"):
        return _awq(module) if method == "awq" else _gptq(module, stored_less=method == "gptq")
    if module.has("blocks"):
        return _mxfp4(module, "blocks", (module.outputs, module.inputs // MXFP4_GROUP, MXFP4_GROUP // 2), "scales")
    if module.has("weight_scale_2") or module.has("weight_global_scale"):
        return _nvfp4(module)
    if module.has("weight_packed"):
        return _pack_quantized(module)
    scales = next(filter(module.has, ("weight_scale_inv", "weight_scale")), None)
    if scales and module.dtype(scales) in EXPONENT_DTYPES and module.shape("weight")[-1:] == (module.inputs // 2,):
        return _mxfp4(module, "weight", (module.outputs, module.inputs // 2), scales)
    return _scaled(module, scales) if scales else None


def _bytes(words: Tensor) -> Tensor:
    return words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)


def _codes(words: Tensor, bits: int) -> Tensor:
    """Gives each code of these int32 rows a byte of its own."""
    return _bytes(words) if bits == 8 else split_nibbles(_bytes(words))


def _powers(scales: Tensor) -> Tensor:
    """A scale of one byte is an exponent with a bias of 127, as in bfloat16."""
    return (scales.view(torch.uint8).short() << 7).view(torch.bfloat16) if scales.dtype in EXPONENT_DTYPES else scales


def _words(rows: slice, bits: int) -> slice:
    return slice(rows.start * bits // 32, ceil(rows.stop * bits / 32))


def _integer_code(module: Module, words: int) -> Code:
    for code in (Code.INT4, Code.INT8):
        if words * 32 == module.inputs * code.bits:
            return code
    raise module.refusal(f"it has {words * 32 / module.inputs:.3g} bits a weight, and not 4 or 8")


def _grid(module: Module, part: str, *dtypes: torch.dtype) -> tuple[Callable[[slice], Tensor], int]:
    """Reads a value for each tensor, row, group or block. Returns a function that gives it by row, and its width."""
    shape = module.shape(part)
    count, groups = prod(shape[:1]), prod(shape[1:])  # ModelOpt gives blocks the shape [count, 1, groups, 1].
    read, block = module.claim(part, shape, *dtypes), module.block(module.outputs, count)

    def by_row(rows: slice) -> Tensor:
        first = rows.start // block
        values = read(slice(first, ceil(rows.stop / block))) if shape else read()
        return values.reshape(-1, groups)[torch.arange(rows.start, rows.stop) // block - first]

    return by_row, groups


def _scaled(module: Module, scale_name: str) -> Matrix:
    """FP8 in any format, and compressed-tensors' int8. Despite its name, `weight_scale_inv` multiplies."""
    weight = module.claim("weight", (module.outputs, module.inputs), torch.float8_e4m3fn, torch.int8)
    is_integer = module.dtype("weight") == torch.int8
    scales, groups = _grid(module, scale_name, *SCALE_DTYPES, *EXPONENT_DTYPES)
    zeros = (
        _grid(module, "weight_zero_point", torch.int8)[0] if is_integer and module.has("weight_zero_point") else None
    )
    packing = module.packing(Code.INT8 if is_integer else Code.FP8, groups, scale_name, zeros is not None)

    def unsigned(values: Tensor) -> Tensor:
        return values.view(torch.uint8) ^ 128 if is_integer else values.view(torch.uint8)

    def piece(rows: slice) -> Packed:
        return Packed(packing, unsigned(weight(rows)), _powers(scales(rows)), unsigned(zeros(rows)) if zeros else None)

    return _regrouped(module, "weight_g_idx", piece, packing)


def _pack_quantized(module: Module) -> Matrix:
    """compressed-tensors' integers in words. Their zeros are packed along the outputs."""
    code = _integer_code(module, words := module.shape("weight_packed")[-1])
    weight = module.claim("weight_packed", (module.outputs, words), torch.int32)
    if module.has("weight_shape"):
        module.claim("weight_shape", (2,), torch.int64, torch.int32)
    (scales, groups), zeros = _grid(module, "weight_scale", *SCALE_DTYPES), None
    if module.has("weight_zero_point"):
        zeros = module.claim("weight_zero_point", (ceil(module.outputs * code.bits / 32), groups), torch.int32)
    packing = module.packing(code, groups, "weight_scale", zeros is not None)

    def piece(rows: slice) -> Packed:
        points = _codes(zeros(_words(rows, code.bits)).T, code.bits).T[: rows.stop - rows.start] if zeros else None
        return Packed(packing, _bytes(weight(rows)), scales(rows), points)

    return _regrouped(module, "weight_g_idx", piece, packing)


def _awq(module: Module) -> Matrix:
    """Every tensor has the inputs first, and a word holds eight outputs."""
    groups, words, every = module.shape("scales")[0], module.outputs // 8, slice(None)
    weight = module.claim("qweight", (module.inputs, words), torch.int32)
    zeros = module.claim("qzeros", (groups, words), torch.int32)
    scales = module.claim("scales", (groups, module.outputs), *SCALE_DTYPES)
    packing = module.packing(Code.INT4, groups, "scales", has_zeros=True)

    def by_output(read: Callable[..., Tensor], rows: slice) -> Tensor:
        return _codes(read(every, _words(rows, 4)), 4).unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1)

    def piece(rows: slice) -> Packed:
        codes = join_nibbles(by_output(weight, rows).T)
        return Packed(packing, codes, scales(every, rows).T, by_output(zeros, rows).T)

    return module.matrix(piece, packing)


def _gptq(module: Module, stored_less: bool) -> Matrix:
    """Every tensor has the inputs first. The format's first version stores each zero less one."""
    groups, words, every = module.shape("scales")[0], module.shape("qweight")[0], slice(None)
    code = _integer_code(module, words)
    weight = module.claim("qweight", (words, module.outputs), torch.int32)
    zeros = module.claim("qzeros", (groups, module.outputs * code.bits // 32), torch.int32)
    scales = module.claim("scales", (groups, module.outputs), *SCALE_DTYPES)
    packing = module.packing(code, groups, "scales", has_zeros=True)
    if module.has("bias") and not module.checkpoint.read(f"{module.stem}bias").any():
        module.checkpoint.waive(f"{module.stem}bias")  # AutoGPTQ gives zeros to a map that has no bias.

    def piece(rows: slice) -> Packed:
        points = (_codes(zeros(every, _words(rows, code.bits)), code.bits) + stored_less) & (2**code.bits - 1)
        return Packed(packing, _bytes(weight(every, rows).T), scales(every, rows).T, points.T)

    return _regrouped(module, "g_idx", piece, packing)


def _regrouped(module: Module, part: str, piece: Callable[[slice], Packed], packing: Packing) -> Matrix:
    """If the tensor `part` scatters a group's columns (activation order), sorts them to lie together again."""
    if not module.has(part):
        return module.matrix(piece, packing)
    owners = module.claim(part, (module.inputs,), torch.int32, torch.int64)().long()
    plain = torch.arange(module.inputs) // packing.group
    if torch.equal(owners, plain):
        return module.matrix(piece, packing)
    order = owners.argsort(stable=True)
    if not torch.equal(owners[order], plain):
        raise module.refusal(f"its {part} does not give each group {packing.group} inputs")

    def in_order(rows: slice) -> Packed:
        packed = piece(rows)
        codes = packed.codes
        packed.codes = codes[:, order] if packing.code.bits == 8 else join_nibbles(split_nibbles(codes)[:, order])
        return packed

    return module.matrix(in_order, packing, order)


def _nvfp4(module: Module) -> Matrix:
    """ModelOpt's scale for the whole tensor multiplies, and compressed-tensors' divides."""
    divides = module.has("weight_global_scale")
    codes = module.claim("weight_packed" if divides else "weight", (module.outputs, module.inputs // 2), torch.uint8)
    scales = module.claim("weight_scale", (module.outputs, module.inputs // NVFP4.group), torch.float8_e4m3fn)
    whole, _ = _grid(module, "weight_global_scale" if divides else "weight_scale_2", *SCALE_DTYPES)

    def piece(rows: slice) -> Packed:
        factors = whole(rows).float()
        return NVFP4.of(codes(rows), scales(rows).to(NVFP4.scale_dtype), 1 / factors if divides else factors)

    return module.matrix(piece, NVFP4)


def _mxfp4(module: Module, code_name: str, shape: tuple[int, ...], scale_name: str) -> Matrix:
    codes = module.claim(code_name, shape, torch.uint8, torch.int8)
    scales = module.claim(scale_name, (module.outputs, module.inputs // MXFP4_GROUP), *EXPONENT_DTYPES)
    packing = Packing(Code.FP4, MXFP4_GROUP, torch.bfloat16)

    def piece(rows: slice) -> Packed:
        return Packed(packing, codes(rows).flatten(1).view(torch.uint8), _powers(scales(rows)))

    return module.matrix(piece, packing)
