"""The command line on the stand-in for CUDA, without the kernels' start-up checks, which are most of its time.

Each rank writes the most that one of its ticks asked of the card. The rank DYING is killed in mid-job.
"""

import json
import os
import signal
from itertools import count
from pathlib import Path

from spd import cli
from spd.stages.backends.triton.backend import TritonBackend
from spd.stages.execution.stage import Stage
from tests.interpreter import without_check
from tests.standin.ticks import counted_ticks, most

KINDS = ("sync", "launch", "replay", "compilation", "pageable upload")
rank, step, steps = os.environ["RANK"], Stage.__call__, count()
TritonBackend.check = without_check


def faulty_step(*arguments):
    if next(steps) == int(os.getenv("DYING_AT", "40")):
        os.kill(os.getpid(), signal.SIGKILL)
    return step(*arguments)


if os.getenv("DYING") == rank:
    Stage.__call__ = faulty_step

with counted_ticks() as ticks:
    try:
        cli.main()
    finally:
        found = {kind: most(ticks.driver + ticks.workers, kind) for kind in KINDS}
        Path(os.environ["STANDIN_FOLDER"], f"ticks-{rank}.json").write_text(json.dumps(found))
