import json
import os
import sys
from pathlib import Path

from spd import LLM, InputError, SamplingParams
from tests.drafters import Oracle, half_right

folder = Path(sys.argv[1])
model, prompt, answer = json.loads((folder / "case.json").read_text())
outcomes, refusal = [], None
for layers, dedicated, transport in (([1, 3, 1], False, "gloo"), ([4, 1], True, "auto")):
    oracle = Oracle(answers={tuple(prompt): answer}, place=half_right)
    with LLM(
        model, speculation=oracle, dtype="float64", layers=layers, dedicated_head=dedicated, transport=transport
    ) as llm:
        try:
            llm.generate([[]])
        except InputError as error:
            refusal = str(error)
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=len(answer)))
        assert llm.report()["requests"] == 1
    outcomes.append([result.token_ids, result.stats["ticks"]])
(folder / f"{os.environ['RANK']}.json").write_text(json.dumps([*outcomes, refusal]))
