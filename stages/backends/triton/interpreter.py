"""Runs the kernels on a CPU, under Triton's interpreter. It is for tests, and thousands of times slower.

Triton's own switch, TRITON_INTERPRET, works only if it is set before anything has imported Triton, and then for the
whole process. So this module turns the interpreter on for one launch at a time. It also adds two things that a GPU has:
bfloat16, and a matrix product that rounds a row the same way wherever it lies in the tile.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from spd.stages.backends.triton.card import Card

_builder = interpreter.interpreter_builder
_one_at_a_time = threading.Lock()  # the interpreter's state is global, and ranks may be threads


class Interpreter(Card):
    name, device = "Triton's interpreter", torch.device("cpu")
    capability, multiprocessors, shared_memory = 90, 1, 1 << 30

    def _run(self, kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        grid += (1,) * (3 - len(grid))
        with _one_at_a_time, _interpreting(), np.errstate(all="ignore"):
            fixed = kernel.fn.__annotations__
            values = [
                value if fixed[name] is tl.constexpr else interpreter._implicit_cvt(value)
                for name, value in zip(kernel.arg_names, arguments, strict=True)
            ]
            _builder.set_grid_dim(*grid)
            for program in product(*map(range, grid)):
                _builder.set_grid_idx(*program)
                kernel(*values)


@contextmanager
def _interpreting() -> Iterator[None]:
    scope = interpreter._LangPatchScope()
    try:
        for patch in _patches():
            scope.set_attr(*patch)
        yield
    finally:
        scope.restore()


@cache
def _patches() -> list[tuple[Any, str, Any]]:
    """Returns the (owner, attribute, value) settings that turn the interpreter on.

    They are kept, because Triton takes longer to find them than a small kernel takes to run.
    """
    scope = interpreter._patch_lang(_sees_the_language)
    try:
        for kind in (JITFunction, interpreter.InterpretedFunction):
            scope.set_attr(kind, "__call__", lambda function, *a, **k: _rewritten(function.fn)(*a, **k))
        scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        scope.set_attr(_builder, "options", replace(_builder.options, sanitize_overflow=False))
        scope.set_attr(_builder, "cast_impl", _cast)
        scope.set_attr(_builder, "create_dot", _dot)
        scope.set_attr(_builder, "create_splat", _splat)
        # These only save time. Every operation of a kernel builds types and shapes, from a small set.
        scope.set_attr(tl.block_type, "__init__", _init_block_type)
        scope.set_attr(tl.block_type, "with_element_ty", _with_element_type)
        scope.set_attr(tl.block_type, "to_ir", lambda block, _: block)
        scope.set_attr(tl.tensor, "__init__", _init_tensor)
        scope.set_attr(interpreter, "_get_np_dtype", _numpy_dtype)
        scope.set_attr(_builder, "create_masked_load", _masked_load)
        changed = dict.fromkeys((owner, name) for owner, name, _ in scope._changes)
        return [(owner, name, vars(owner)[name]) for owner, name in changed]
    finally:
        scope.restore()


def _sees_the_language() -> None:
    """A placeholder for `_patch_lang`, which patches the Triton modules that it finds in a function's globals."""


_core = tl.core  # This global makes `_patch_lang` patch tl.core too, which Triton's helpers such as tl.sum call.


@cache
def _rewritten(function: Any) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _values(handle: Any) -> Any:
    """Returns a handle's values. The interpreter stores a bfloat16 as 16 raw bits, the upper half of a float32."""
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _cast(handle: Any, target: Any) -> Any:
    if target.scalar == tl.bfloat16:
        rounded = torch.from_numpy(np.array(_values(handle), np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    return interpreter.TensorHandle(_values(handle).astype(interpreter._get_np_dtype(target)), target.scalar)


def _splat(block: Any, scalar: Any) -> Any:
    """Broadcasts a scalar and keeps its dtype.

    The interpreter's own version casts the result of a comparison back to its operands' type, which breaks masks.
    """
    return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0]), scalar.dtype.scalar)


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    """Multiplies in float64, because NumPy's float32 product rounds a row differently by its place in the tile."""
    exact = _values(a).astype(np.float64) @ _values(b).astype(np.float64) + total.data
    return interpreter.TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)


def _memoised(function: Callable[..., Any], key: Callable[..., Hashable]) -> Callable[..., Any]:
    """Like functools.cache, for arguments that cannot be hashed. Triton's types have names that identify them."""
    results: dict[Hashable, Any] = {}

    def memoised(*arguments: Any) -> Any:
        name = key(*arguments)
        if name not in results:
            results[name] = function(*arguments)
        return results[name]

    return memoised


def _attributes(kind: Any) -> Callable[..., dict[str, Any]]:
    """Returns a function that gives the attributes which Triton's own `kind.__init__` sets for its arguments."""
    init = kind.__init__

    def attributes(*arguments: Any) -> dict[str, Any]:
        init(blank := object.__new__(kind), *arguments)
        return vars(blank)

    return attributes


_block_attributes = _memoised(
    _attributes(tl.block_type), lambda element, shape: (element.name, *[getattr(n, "value", n) for n in shape])
)
_tensor_attributes = _memoised(_attributes(tl.tensor), lambda _, kind: kind.name)
_with_element_type = _memoised(tl.block_type.with_element_ty, lambda block, element: (block.name, element.name))
_numpy_dtype = _memoised(interpreter._get_np_dtype, lambda kind: kind.name)
_load = _builder.create_masked_load


def _init_block_type(block: Any, element_ty: Any, shape: Any) -> None:
    vars(block).update(_block_attributes(element_ty, shape))


def _init_tensor(tensor: Any, handle: Any, kind: Any) -> None:
    vars(tensor).update(_tensor_attributes(None, kind), handle=handle)


def _masked_load(pointers: Any, mask: Any, other: Any, *options: Any) -> Any:
    """Gives Triton only the lanes that are read. It is slow for each lane, and a small model fills little of a tile."""
    if other is None or mask.data.size < 1024:
        return _load(pointers, mask, other, *options)
    lanes = mask.data.astype(bool, copy=False)
    read = _load(*(replace(each, data=each.data[lanes]) for each in (pointers, mask, other)), *options)
    values = other.data.astype(read.data.dtype)
    values[lanes] = read.data
    return replace(read, data=values)
