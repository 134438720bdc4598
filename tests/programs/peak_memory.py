"""Writes how far each rank's peak memory rose while it loaded and generated."""

import json
import os
import re
import sys
from pathlib import Path

from spd import LLM, SamplingParams
from spd.engine.runtime import rank as assembly


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measured_target(rank, target=assembly.Rank._target):
    global before
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    return target(rank)


before = 0
assembly.Rank._target = measured_target
with LLM(sys.argv[1], speculation="none", **json.loads(sys.argv[2])) as llm:
    llm.generate([[1, 2, 3]], SamplingParams(max_tokens=2))
Path(sys.argv[1], f"{os.environ['RANK']}.txt").write_text(str(status("VmHWM") - before))
