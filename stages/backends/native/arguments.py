"""How tensors are named to the kernels, which take raw addresses."""

import torch
from torch import Tensor

from spd.stages.backends.interface import BLOCK_SIZE

PANEL = BLOCK_SIZE  # must equal kPanel in interface.h
STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # NumPy has no bfloat16.


def address(x: Tensor, width: int) -> int:
    if x.dtype is not torch.float32 or x.shape[-1] != width or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 rows of {width}, got {x.dtype} {list(x.shape)}")
    return x.data_ptr()
