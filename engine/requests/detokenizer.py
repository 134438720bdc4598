"""Turns a sequence's tokens into text as they come, in whole characters, and watches it for stop strings.

The work per token does not grow with the text, and hardly with the stop strings.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

BROKEN = "\ufffd"  # what a tokenizer gives for bytes that are no character, or not yet a whole one
LONGEST_WINDOW, KEPT_WINDOW = 32, 8  # in tokens; a window of broken text is cut from the first length to the second


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._sorted = sorted(stops)
        by_last: dict[str, list[str]] = {}
        for stop in sorted(stops, key=len, reverse=True):
            by_last.setdefault(stop[-1], []).append(stop)
        self._by_last = {last: tuple(group) for last, group in by_last.items()}

    def first(self, text: str, new: int) -> tuple[int, int] | None:
        """Returns the (start, end) of the first stop to be completed in `text[new:]`. Of two, it is the longer one."""
        for end in range(new + 1, len(text) + 1):
            if (group := self._by_last.get(text[end - 1])) and text.endswith(group, 0, end):
                return end - len(next(stop for stop in group if text.endswith(stop, 0, end))), end
        return None

    def open_end(self, text: str, start: int) -> int:
        """Returns the first place from `start` on at which the rest of the text may become a stop string."""
        return next((place for place in range(start, len(text)) if self._may_begin(text[place:])), len(text))

    def _may_begin(self, start: str) -> bool:
        index = bisect_left(self._sorted, start)
        return index < len(self._sorted) and self._sorted[index].startswith(start)


class FullText:
    """The end of a text with its skipped tokens spelt out, for the stop strings that hold such a token."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self._text = ""  # the longest end that may yet become a stop string
        self.found = ""  # the last stop string that was completed
        self._places = [0]  # where each of its characters lies in the text that is shown, and where that text ends

    @property
    def start(self) -> int:
        return self._places[0]

    def add(self, piece: str, is_shown: bool) -> tuple[int, int] | None:
        """Returns the span in the shown text of the first stop string that the piece completes."""
        old, end = len(self._text), self._places[-1]
        text = self._text + piece
        places = self._places + [end + count * is_shown for count in range(1, len(piece) + 1)]
        kept = self._stops.open_end(text, 0)
        self._text, self._places = text[kept:], places[kept:]
        if found := self._stops.first(text, old):
            self.found = text[slice(*found)]
        return found and (places[found[0]], places[found[1]])


class TextStream:
    """Without stop strings, nothing is decoded until the text is asked for, so a tick does not wait for it."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stops: StopStrings | None = None,
        *,
        context: Sequence[int] = (),  # the prompt's last tokens, which must decode to whole characters
        is_silent: Callable[[int], bool] = lambda _: False,  # whether a token never has any text
        named: dict[int, str] | None = None,  # the special tokens that a stop string holds
        keeps_stop: bool = False,
    ) -> None:
        self._text = ""
        self._decode, self._stops, self._is_silent, self._keeps_stop = decode, stops, is_silent, keeps_stop
        self._named, self._full = named or {}, FullText(stops) if stops and named else None
        self._pending: list[int] = []  # the tokens that have not been decoded yet
        # A token's text depends on the tokens before it, so the window starts with some whose text is already known.
        self._window = list(context)
        self._done = len(context)  # how many of the window's tokens that is
        self._characters = len(decode(context)) if context else 0  # how much of the window's text is accounted for
        self._taken = 0
        self._closed = False
        self.stop: str | None = None  # the stop string that has ended the text

    @property
    def text(self) -> str:
        if self._pending:
            tokens, self._pending = [token for token in self._pending if not self._is_silent(token)], []
            # A tokenizer may turn a whole run of byte tokens into U+FFFD if one of them is invalid, valid characters
            # included. Such a text is decoded token by token, so that it does not depend on when it was asked for.
            decoded = self._decode(self._window + tokens)
            if BROKEN in decoded:
                for token in tokens:
                    self._extend([token], self._decode([*self._window, token]))
            else:
                self._extend(tokens, decoded)
        return self._text

    def push(self, token: int, may_stop: bool = True) -> bool:
        """Returns whether a stop string has ended the text."""
        if self._stops is None:
            self._pending.append(token)
            return False
        old, is_shown = len(self._text), not self._is_silent(token)
        if is_shown:
            self._extend([token], self._decode([*self._window, token]))
        found = self._stops.first(self._text, old)
        stop = found and self._text[slice(*found)]
        piece = self._text[old:] if is_shown else self._named.get(token, "")
        if self._full and (spelt := self._full.add(piece, is_shown)):
            found, stop = spelt, self._full.found
        if may_stop and found:
            self._text, self._closed, self.stop = self._text[: found[self._keeps_stop]], True, stop
        return self._closed

    def close(self) -> None:
        if not self._closed:
            self._text = self.text + self._decode(self._window)[self._characters :]
            self._closed = True

    def take(self) -> str:
        """Returns the text added since the last call, holding back a suffix that could still become a stop string."""
        text = self.text
        end = len(text)
        if self._stops and not self._closed:
            end = min(self._stops.open_end(text, self._taken), self._full.start if self._full else end)
        piece, self._taken = text[self._taken : end], max(end, self._taken)
        return piece

    def _extend(self, tokens: list[int], decoded: str) -> None:
        """Appends the tokens to the window, which then decodes to `decoded`."""
        self._window += tokens
        held = len(decoded) - len(decoded.rstrip(BROKEN))  # these may yet become a character
        is_long = len(self._window) - self._done > LONGEST_WINDOW
        if is_long:
            held = min(held, 3)  # an unfinished character has at most three bytes
        new = decoded[self._characters : len(decoded) - held]
        self._text += new
        self._characters += len(new)
        if new and not held:
            self._window = self._window[self._done :]
            self._done, self._characters = len(self._window), len(self._decode(self._window))
        elif is_long:
            self._window = self._window[-KEPT_WINDOW:]
            self._done, self._characters = 0, max(0, len(self._decode(self._window)) - held)
