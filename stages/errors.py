"""The errors that leave the engine usable, and a helper that suggests a spelling."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize


class InputError(ValueError):
    """Bad settings, files or prompts. The message names the cause and the remedy."""


class GenerationError(RuntimeError):
    """A request failed while it ran. If `LLM.generate` raised this, `results` has every prompt's result."""

    results: list[Any]


def near_miss(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `word` is probably a misspelling of, or None if no choice is close."""
    matches = get_close_matches(normalize("NFKC", word).strip().lower(), list(choices), n=1, cutoff=0.8)
    return matches[0] if matches else None
