"""The small models that publishers have made with the tokenizers of their large ones."""

import re
from typing import NamedTuple

from spd.stages.spec import ModelSpec

LARGEST_SHARE = 1 / 8  # of the target's parameters


class Series(NamedTuple):
    pattern: str  # It is searched for in a model's name, in any letter case. Quantised copies keep that name.
    family: str  # a pattern for `ModelSpec.family`
    vocabulary: int  # the tokenizer's size, which a model's own may exceed a little
    siblings: dict[str, float]  # Maps hub ids to parameters, largest first. A base model's id is cut at the bar.


SERIES = [
    Series(r"qwen-?2[._]?5-coder", "qwen2", 151_665, {"Qwen/Qwen2.5-Coder-0.5B|-Instruct": 0.49e9}),
    Series(r"qwen-?2[._]?5", "qwen2", 151_665, {"Qwen/Qwen2.5-0.5B|-Instruct": 0.49e9}),
    Series(r"qwen-?3[._]?5.*base", "qwen3_5.*", 248_000, {"Qwen/Qwen3.5-0.8B-Base": 0.75e9}),
    Series(r"qwen-?3[._]?5", "qwen3_5.*", 248_000, {"Qwen/Qwen3.5-0.8B": 0.75e9}),
    Series(r"qwen-?3.*base", "qwen3(_moe)?", 151_669, {"Qwen/Qwen3-0.6B-Base": 0.6e9}),
    Series(r"qwen-?3", "qwen3(_moe)?", 151_669, {"Qwen/Qwen3-0.6B": 0.6e9}),
    Series(r"llama-?3", "llama", 128_256, {"meta-llama/Llama-3.2-1B|-Instruct": 1.24e9}),
    Series(r"gemma-?3.*-pt", "gemma3.*", 262_144, {"google/gemma-3-1b-pt": 1e9, "google/gemma-3-270m": 0.27e9}),
    Series(r"gemma-?3", "gemma3.*", 262_144, {"google/gemma-3-1b-it": 1e9, "google/gemma-3-270m-it": 0.27e9}),
    Series(r"smollm-?2", "llama", 49_152, {"HuggingFaceTB/SmolLM2-135M|-Instruct": 0.135e9}),
]
MOST_PADDING = 1024


class Sibling(NamedTuple):
    name: str
    is_named: bool  # whether the target's name shows its series. If not, only its shape suggests it.


def sibling_of(name: str, spec: ModelSpec) -> Sibling | None:
    """Returns the largest sibling that is small enough for the model, which has this hub id or folder."""
    alike = [
        series
        for series in SERIES
        if re.fullmatch(series.family, spec.family) and 0 <= spec.vocab_size - series.vocabulary < MOST_PADDING
    ]
    if not alike:
        return None
    named = next((series for series in alike if re.search(series.pattern, name, re.IGNORECASE)), None)
    is_base = named and not re.search("instruct|chat", name, re.IGNORECASE)
    for sibling, parameters in (named or alike[-1]).siblings.items():
        if parameters <= LARGEST_SHARE * spec.parameters:
            return Sibling(sibling.partition("|")[0] if is_base else sibling.replace("|", ""), named is not None)
    return None
