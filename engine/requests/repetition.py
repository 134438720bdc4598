"""`repetition_detection`: notices an answer that has come to repeat the same tokens."""

from typing import Any

import numpy as np

from spd.stages.errors import InputError

KEYS = ("max_pattern_size", "min_pattern_size", "min_count")
LONGEST_PATTERN = 4096


def canonical(given: dict[str, Any]) -> dict[str, int]:
    """Returns vLLM's three numbers, or nothing if they turn the detection off."""
    values = [0 if given.get(key) is None else given[key] for key in KEYS]
    most, least, count = values
    is_whole = given.keys() <= set(KEYS) and all(type(each) in (int, float) and each % 1 == 0 for each in values)
    if not (is_whole and 0 <= least <= most <= LONGEST_PATTERN and (2 <= count < 2**31 or not most)):
        raise InputError(
            f"repetition_detection takes max_pattern_size (up to {LONGEST_PATTERN:,}), a min_pattern_size that is not "
            f"above it, and a min_count from 2 up, not {given!r:.120}."
        )
    return dict(zip(KEYS, map(int, (most, max(1, least), count)), strict=True)) if most else {}


class LoopGuard:
    def __init__(self, max_pattern_size: int, min_pattern_size: int, min_count: int) -> None:
        self._recent = np.full(max_pattern_size, -1, np.int32)  # Entry i came i + 1 tokens before the next one.
        self._skipped = min_pattern_size - 1
        # For each size of pattern: how many tokens in a row have equalled the one that far back, and how many must.
        self._runs = np.zeros(max_pattern_size - self._skipped, np.int64)
        self._needed = np.arange(min_pattern_size, max_pattern_size + 1) * (min_count - 1)

    def push(self, token: int) -> bool:
        """Returns whether the tokens now end in `min_count` copies of one pattern."""
        recent = self._recent
        self._runs = (self._runs + 1) * (recent[self._skipped :] == token)
        recent[1:] = recent[:-1]
        recent[0] = token
        return bool((self._runs >= self._needed).any())
