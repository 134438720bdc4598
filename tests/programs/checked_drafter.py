"""Under torchrun: no rank makes a call until the driver has loaded, and so has tried its drafter."""

import sys
import time
from pathlib import Path

from spd import LLM, SamplingParams

model, head, loaded = sys.argv[1:]
with LLM(model, speculation="eagle", head=head, width=2) as llm:
    if llm.pipeline.is_driver:
        assert llm.pipeline.first_draft_acceptance > 0.5
        Path(loaded).touch()
    while not Path(loaded).exists():
        time.sleep(0.01)
    (result,) = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=20))
assert result.stats["accepted"] > 5
