"""Every method takes the ticks and gives the tokens that it did in release 5c1cc24.

`python -m tests.test_recorded_runs` prints the record. A change that saves ticks may replace the counts, and none may
replace a digest.
"""

import json
from hashlib import sha256
from pathlib import Path

import pytest

from spd import SamplingParams
from tests.drafters import local

SAMPLES = Path(__file__).parent / "samples"
MODEL, PAIR = {"model": str(SAMPLES / "model")}, SAMPLES / "cospec-v1"
HEAD, FLEX = MODEL | {"head": SAMPLES / "head-v2"}, MODEL | {"head": SAMPLES / "flexdraft-v1"}
DRAFT = {"model": str(PAIR / "target"), "draft_model": str(PAIR / "draft")}
EAGLE = {"model": str(SAMPLES / "eagle/target"), "head": SAMPLES / "eagle/plain"}
CRAMPED = {"cache_tokens": 128}
RUNS = {
    "none": MODEL | {"stages": 2},
    "lookup": MODEL | {"stages": 2, "width": 4},
    "spd": HEAD | {"stages": 2, "width": 1},
    "spd by the ratio": HEAD | {"stages": 2, "rule": "ratio"},
    "spd beside": HEAD | {"stages": 2, "width": 5, "passes": 0, "dedicated_head": True},
    "auto": HEAD | {"stages": 2, "width": 6, "passes": 2, "max_rows": 16},
    "auto cramped": HEAD | CRAMPED | {"stages": 1, "width": 3},
    "eagle": EAGLE | {"stages": 2, "width": 4, "passes": 1},
    "draft": DRAFT | {"stages": 2},
    "draft by the ratio": DRAFT | {"stages": 1, "rule": "ratio", "max_rows": 12},
    "draft cramped": DRAFT | CRAMPED | {"stages": 2, "width": 5},
    "minedraft": DRAFT | {"stages": 2, "dedicated_head": True, "width": 4, "groups": 3},
    "minedraft by the ratio": DRAFT | {"stages": 1, "rule": "ratio", "groups": 2},
    "minedraft trimmed": DRAFT | CRAMPED | {"stages": 1, "width": 3, "extra": 2, "groups": 2},
    "flexdraft": FLEX | {"stages": 1, "parallel_batch": 0},
    "flexdraft in both modes": FLEX | {"stages": 1, "parallel_batch": 3, "width": 3},
    "cospec": DRAFT | {"stages": 2, "head": PAIR / "head", "threshold": 0.5},
    "cospec cramped": DRAFT | CRAMPED | {"stages": 2, "head": PAIR / "head", "threshold": 0.5},
}
PROMPTS = [[(7 * place + index // 2) % 90 for place in range(3 + 5 * index)] for index in range(6)]
SAMPLING = [
    SamplingParams(max_tokens=40 - 4 * index, seed=index, ignore_eos=True, **settings)
    for index, settings in enumerate(
        [
            {"temperature": 0},
            {"temperature": 0.7},
            {"temperature": 1, "top_p": 0.8, "presence_penalty": 0.5},
            {"temperature": 0, "repetition_penalty": 1.2},
            {"temperature": 0.5, "allowed_token_ids": list(range(0, 90, 2))},
            {"temperature": 0.2},
        ]
    )
]


def record(name):
    with local(speculation=name.split()[0], **RUNS[name]) as llm:
        results = llm.generate(PROMPTS, SAMPLING)
    counts = [" ".join(str(each.stats[key]) for each in results) for key in ("ticks", "drafted", "accepted")]
    return [sha256(repr([each.token_ids for each in results]).encode()).hexdigest()[:16], *counts]


@pytest.mark.parametrize("name", RUNS)
def test_tokens_and_ticks_are_those_of_the_release(name):
    assert record(name) == json.loads((SAMPLES / "runs.json").read_text())[name]


if __name__ == "__main__":
    print(json.dumps({name: record(name) for name in RUNS}, indent=1))
