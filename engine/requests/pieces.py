"""What the Python interface streams."""

from typing import Any, Self

from spd.engine.requests.logprobs import as_entry
from spd.engine.requests.request import Sequence


class Piece(str):
    """Some text, with the tokens that have come since the last piece, and their logprobs if those were asked for."""

    token_ids: list[int]
    logprobs: list[dict[str, Any]] | None

    @classmethod
    def of(cls, text: str, token_ids: list[int], logprobs: list[dict[str, Any]] | None) -> Self:
        piece = cls(text)
        piece.token_ids, piece.logprobs = token_ids, logprobs
        return piece


class Pieces:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence, self._taken = sequence, 0

    def take(self) -> Piece | None:
        """Tokens that add no text wait for some that do, unless they have logprobs."""
        sequence, new = self._sequence, self._sequence.generated - self._taken
        text = sequence.stream.take() if sequence.stream else ""
        if not (text or (new and sequence.logprobs)):
            return None
        logprobs = None if sequence.logprobs is None else list(map(as_entry, sequence.logprobs[self._taken :]))
        self._taken += new
        return Piece.of(text, sequence.tokens[len(sequence.tokens) - new :], logprobs)
