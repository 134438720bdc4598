"""Runs the kernels on a CPU, under Triton's interpreter. It is for tests, and thousands of times slower.

Triton's own switch, TRITON_INTERPRET, works only if it is set before anything has imported Triton, and
then for the whole process. So this turns the interpreter on for one launch at a time. It also gives the
interpreter two things that a GPU has: bfloat16, and a product whose rows round alike.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    with ExitStack() as undo:
        scope = interpreter._patch_lang(_sees_the_language)
        undo.callback(scope.restore)
        for kind in (JITFunction, interpreter.InterpretedFunction):
            scope.set_attr(kind, "__call__", lambda function, *a, **k: _rewritten(function.fn)(*a, **k))
        scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        scope.set_attr(_builder, "options", replace(_builder.options, sanitize_overflow=False))
        scope.set_attr(_builder, "cast_impl", _cast)
        scope.set_attr(_builder, "create_dot", _dot)
        scope.set_attr(_builder, "create_splat", _splat)
        yield


def _sees_the_language() -> None:
    """The interpreter patches the modules of Triton's that it finds among a function's globals."""


_core = tl.core  # for `_sees_the_language`: Triton's own helpers, such as tl.sum, call into this one


@cache
def _rewritten(function: Any) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _values(handle: Any) -> Any:
    """The interpreter keeps a bfloat16 as its 16 bits, which are the upper half of a float32's."""
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _cast(handle: Any, target: Any) -> Any:
    if target.scalar == tl.bfloat16:
        rounded = torch.from_numpy(np.array(_values(handle), np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    return interpreter.TensorHandle(_values(handle).astype(interpreter._get_np_dtype(target)), target.scalar)


def _splat(block: Any, scalar: Any) -> Any:
    """The interpreter's own turns the result of a comparison back into its operands' type, which is then no mask."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0]), scalar.dtype.scalar)


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    """NumPy's float32 product rounds a row by its place in the tile. Summed in float64, the rows come out alike."""
    exact = _values(a).astype(np.float64) @ _values(b).astype(np.float64) + total.data
    return interpreter.TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)
