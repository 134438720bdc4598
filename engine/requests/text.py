"""Tokenises prompts and chats, and incrementally detokenises the output into whole characters."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from spd.stages.errors import InputError
from spd.stages.loading.source import Source

log = logging.getLogger(__name__)

VOCABULARY_FILES = (["tokenizer.json"], ["tokenizer.model"], ["vocab.json", "merges.txt"])
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
MOST_CHARACTERS_PER_TOKEN = 128


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            self.hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise InputError(f"The tokenizer in {folder} did not load ({error}). Fetch it again.") from error
        self.has_chat_template = bool(self.hf.chat_template)
        self._vetted = {"continue_final_message", "chat_template"}  # transformers reads these itself

    @classmethod
    def load(cls, source: Source) -> "Tokenizer | None":
        for names in VOCABULARY_FILES:
            if found := [path for name in names if (path := source.find(name))]:
                for name in SETTINGS_FILES:
                    source.find(name)
                return cls(found[0].parent)
        return None

    def encode(self, text: str, templated: bool = False) -> list[int]:
        """Adds special tokens unless the text is templated or already starts with BOS, to avoid a second BOS."""
        starts_with_bos = bool(self.hf.bos_token) and text.startswith(self.hf.bos_token)
        return self.hf.encode(text, add_special_tokens=not (templated or starts_with_bos), verbose=False)

    def render(self, messages: list[dict[str, Any]], arguments: dict[str, Any]) -> str:
        if not self.has_chat_template:
            raise InputError("This model has no chat template. Give plain text, with chat=false.")
        for name in arguments.keys() - self._vetted:
            self._vetted.add(name)
            if name not in str(self.hf.chat_template):
                log.warning("This model's chat template does not use %s, so setting it has no effect.", name)
        arguments = {"add_generation_prompt": not arguments.get("continue_final_message")} | arguments
        try:
            return self.hf.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:  # a template may raise anything
            raise InputError(f"The model's chat template refused these messages: {error}") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return self.hf.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class TextStream:
    """Detokenises one sequence incrementally, and watches its text for stop strings.

    Without stop strings, nothing is decoded until the text is asked for, so a tick does not wait for the tokenizer.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self._text = ""
        self._decode, self._stops = decode, stops
        self._pending: list[int] = []  # the tokens that have not been decoded yet
        # A token's text depends on the token before it, so the window starts with tokens that are already in the text.
        self._window: list[int] = []
        self._done = self._characters = 0  # how many of the window's tokens and characters are already in the text
        self._taken = 0
        self._closed = False

    @property
    def text(self) -> str:
        if pending := self._pending:
            self._pending = []
            # A tokenizer may turn a whole run of byte tokens into U+FFFD if one of them is invalid, valid characters
            # included. Such a text is decoded token by token, so that it does not depend on when it was asked for.
            decoded = self._decode(self._window + pending)
            if "\ufffd" in decoded:
                for token in pending:
                    self._extend([token], self._decode([*self._window, token]))
            else:
                self._extend(pending, decoded)
        return self._text

    def push(self, token: int, may_stop: bool = True) -> bool:
        """Returns whether a stop string has ended the text."""
        if not self._stops:
            self._pending.append(token)
            return False
        old = len(self._text)
        self._extend([token], self._decode([*self._window, token]))
        if not may_stop:
            return False
        starts = {stop: self._text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops}
        found = [(start + len(stop), start) for stop, start in starts.items() if start >= 0]
        if found:
            self._text, self._closed = self._text[: min(found)[1]], True
        return self._closed

    def close(self) -> None:
        if not self._closed:
            self._text = self.text + self._decode(self._window)[self._characters :]
            self._closed = True

    def take(self) -> str:
        """Returns the text added since the last call, holding back a suffix that could still become a stop string."""
        text = self.text
        end = len(text)
        for stop in () if self._closed else self._stops:
            size = next((n for n in range(len(stop) - 1, 0, -1) if text.endswith(stop[:n])), 0)
            end = min(end, len(text) - size)
        piece, self._taken = text[self._taken : end], max(end, self._taken)
        return piece

    def _extend(self, tokens: list[int], decoded: str) -> None:
        """Appends the tokens to the window, which then decodes to `decoded`."""
        self._window += tokens
        whole = decoded.rstrip("\ufffd")  # a trailing U+FFFD may be an incomplete character, so it is held back
        new = whole[self._characters :]
        self._text += new
        self._characters += len(new)
        if new and whole == decoded:
            self._window = self._window[self._done :]
            self._done, self._characters = len(self._window), len(self._decode(self._window))
