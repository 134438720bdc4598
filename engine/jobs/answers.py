"""Checks generated text against the `answer` field of a job line."""

import pkgutil
import re
import runpy
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from spd.stages.errors import InputError

Checker = Callable[[str, Any], bool]  # the generated text, and the line's `answer`

NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def final_answer(text: str, answer: Any) -> bool:
    """The default checker. A numeric answer must equal the last number in the text.

    Any other answer must end the text, as whole words, ignoring case and trailing punctuation.
    """
    wanted = str(answer).strip()
    if NUMBER.fullmatch(wanted):
        numbers = NUMBER.findall(text)
        return bool(numbers) and Decimal(numbers[-1].replace(",", "")) == Decimal(wanted.replace(",", ""))
    return re.search(rf"(?<!\w){re.escape(wanted)}\W*\Z", text, re.IGNORECASE) is not None


def load_checker(name: str | None) -> Checker:
    """Imports the checker named as module:function or file.py:function. None gives `final_answer`."""
    if name is None:
        return final_answer
    path, _, function = name.rpartition(":")
    try:
        checker = runpy.run_path(path)[function] if path.endswith(".py") else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, KeyError, OSError, ValueError) as error:
        raise InputError(
            f"checker={name} was not found ({error!r}). Give module:function or file.py:function."
        ) from error
    if not callable(checker):
        raise InputError(f"checker={name} is not a function. Give one that takes the text and the answer.")
    return checker
