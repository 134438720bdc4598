"""Compiles the Triton kernels for a card that is not here, and reads what the compiler made of them."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from spd.stages.backends.triton.card import Card

SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 120: 101_376}  # for one program, by compute capability


class AbsentCard(Card):
    """Its tensors are on the meta device, and a launch only compiles."""

    device, multiprocessors = torch.device("meta"), 128

    def __init__(self, capability):
        self.name, self.shared_memory, self.early = f"sm_{capability}", SHARED_MEMORY[capability], capability >= 90
        self.capability, self.compiled = capability, {}
        self._driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,  # Triton keeps its kernels by device
            get_current_stream=lambda _: 0,
        )

    def _run(self, kernel, grid, arguments, options):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        with patch.object(triton.runtime.driver, "_active", self._driver):
            binary = kernel.warmup(*arguments, grid=grid, **options)
        self.compiled[binary.hash] = binary


@dataclass
class Report:
    name: str
    shared_memory: int
    registers: int
    spills_in_loops: int  # loads and stores of local memory
    tensor_cores: bool
    asynchronous_copies: bool


def _dump(cubin, flag):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def _spills_in_innermost_loops(cubin):
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", _dump(cubin, "-sass"))]
    jumps = [(int(found[1], 16), at) for at, text in code if (found := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text))]
    loops = [(start, end) for start, end in jumps if start < end]
    innermost = [(a, b) for a, b in loops if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in loops)]
    return sum(bool(re.search(r"\b(LDL|STL)\b", text)) and any(a <= at <= b for a, b in innermost) for at, text in code)


def report(binary):
    cubin, ptx = binary.asm["cubin"], binary.asm["ptx"]
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "-res-usage")).groups())
    spills = _spills_in_innermost_loops(cubin) if stack else 0
    return Report(
        binary.name, binary.metadata.shared, registers, spills, "mma." in ptx or "wgmma" in ptx, "cp.async" in ptx
    )
