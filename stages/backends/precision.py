"""The precision in which PyTorch's operations give a row the same result in any batch."""

from collections.abc import Callable

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """A CPU's float32 functions round a tensor's last few elements differently. From float64, that is lost again."""
    return x.to(torch.float32 if x.is_cuda and x.itemsize <= 4 else torch.float64)


def evenly(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a function of each element. A GPU treats all elements alike by itself."""
    return function(x) if x.is_cuda else function(widened(x)).to(x.dtype)
