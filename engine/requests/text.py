"""Tokenises prompts and chats, and decodes tokens."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from spd.engine.requests.detokenizer import BROKEN, StopStrings, TextStream
from spd.stages.errors import InputError
from spd.stages.loading.source import Source

log = logging.getLogger(__name__)

VOCABULARY_FILES = (["tokenizer.json"], ["tokenizer.model"], ["vocab.json", "merges.txt"], ["tekken.json"])
SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
PIECE = 1 << 16  # characters
MOST_VETTED = 64  # names of template arguments, each of which may get a warning


def read_text(path: Path) -> str:
    """Returns a whole file's text, without translating its line endings."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error


class Tokenizer:
    def __init__(self, vocabulary: Path) -> None:
        try:
            self.hf = _read_tekken(vocabulary) if vocabulary.name == "tekken.json" else _read_folder(vocabulary.parent)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            remedy = "Install spd[mistral]" if "mistral-common" in str(error) else "Fetch it again"
            raise InputError(f"The tokenizer in {vocabulary.parent} did not load ({error}). {remedy}.") from error
        added = self.hf.added_tokens_decoder.items()
        self.special: dict[str, int] = {each.content: token for token, each in added if each.special}
        self._special_ids, self.size = frozenset(self.special.values()), max(self.hf.get_vocab().values()) + 1
        self._bytes: dict[int, bytes] = {}
        # transformers reads the first three itself, and tools that a template does not use are refused.
        self._vetted = {"continue_final_message", "chat_template", "add_generation_prompt", "tools"}

    @classmethod
    def load(cls, source: Source) -> "Tokenizer | None":
        """An adapter's own tokenizer comes first, since it has the tokens and the template that it was trained with."""
        if source.adapter and (own := cls.load(source.adapter_source)):
            return own
        for names in VOCABULARY_FILES:
            if found := [path for name in names if (path := source.find(name))]:
                for name in SETTINGS_FILES:
                    source.find(name)
                return cls(found[0])
        return None

    @property
    def has_chat_template(self) -> bool:
        return bool(self.hf.chat_template)

    def template(self, arguments: dict[str, Any]) -> str:
        """Returns the source of the chat template that `render` would use, or "" if there is none.

        A model may have several by name, such as Hermes 3's `default` and `tool_use`.
        """
        if not (given := str(arguments.get("chat_template") or "")) and not self.hf.chat_template:
            return ""
        try:
            return self.hf.get_chat_template(given or None, arguments.get("tools") or None)
        except ValueError:
            names = ", ".join(self.hf.chat_template)
            raise InputError(
                f"This model has no default chat template. Give chat_template as one of: {names}."
            ) from None

    def encode(self, text: str, templated: bool = False) -> list[int]:
        """Adds special tokens unless the text is templated or already starts with BOS, to avoid a second BOS."""
        starts_with_bos = bool(self.hf.bos_token) and text.startswith(self.hf.bos_token)
        return self.hf.encode(text, add_special_tokens=not (templated or starts_with_bos), verbose=False)

    def continuation(self, text: str) -> list[int]:
        """Encodes text that follows other text. Some tokenizers would put a space before it otherwise."""
        before, tokens = self.encode("\n", templated=True), self.encode(f"\n{text}", templated=True)
        return tokens[len(before) :] if tokens[: len(before)] == before else self.encode(text, templated=True)

    def render(self, messages: list[dict[str, Any]], arguments: dict[str, Any]) -> str:
        if not self.template(arguments):
            raise InputError("This model has no chat template. Give plain text, with chat=false.")
        for name in islice(arguments.keys() - self._vetted, max(0, MOST_VETTED - len(self._vetted))):
            self._vetted.add(name)
            if name not in self.template(arguments):
                log.warning("This model's chat template does not use %.80r, so setting it has no effect.", name)
        arguments = {"add_generation_prompt": not arguments.get("continue_final_message")} | arguments
        try:
            return self.hf.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:  # a template may raise anything
            raise InputError(f"The model's chat template refused these messages: {error}") from error

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text surely has more than `tokens` tokens. It stops counting there, so a refusal is quick."""
        count = 0
        for start in range(0, len(text) - PIECE, PIECE):
            count += len(self.hf.encode(text[start : start + PIECE], add_special_tokens=False, verbose=False))
            count -= 64  # far more than cutting the text can have added
            if count > tokens:
                return True
        return False

    def decode(self, tokens: Sequence[int], skip_special: bool = True) -> str:
        return self.hf.decode(tokens, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    def stream_opener(
        self, prompt: Sequence[int], settings: dict[str, Any], marks: frozenset[int] = frozenset()
    ) -> Callable[[], TextStream]:
        """Returns a function that opens a stream for the text that follows `prompt`. It never skips the `marks`."""
        decode = partial(self.decode, skip_special=settings["skip_special_tokens"] and not marks)
        skipped = self._special_ids - marks if settings["skip_special_tokens"] else ()

        def is_silent(token: int) -> bool:
            return token in skipped or token >= self.size  # a model's vocabulary may be padded

        # Some tokenizers drop a space at the start of a text, so the output is decoded behind the prompt's end.
        last = list(islice(filterfalse(is_silent, reversed(prompt)), 8))[::-1]
        endings = (last[start:] for start in reversed(range(len(last))))
        context = next((ending for ending in endings if BROKEN not in decode(ending)), [])
        stops = StopStrings(settings["stop"]) if settings["stop"] else None
        written, keeps = "\0".join(settings["stop"]), settings["include_stop_str_in_output"]
        named = {token: text for text, token in self.special.items() if text in written} if stops else {}
        return partial(TextStream, decode, stops, context=context, is_silent=is_silent, named=named, keeps_stop=keeps)

    def token_bytes(self, token: int) -> bytes:
        """Returns what a token adds to a text, in UTF-8. That may be part of a character."""
        if token not in self._bytes:
            before = self.encode("a", templated=True)[-1:]
            text = self.decode([*before, token], False)[len(self.decode(before, False)) :]
            self._bytes[token] = _spelt_bytes(self.hf.convert_ids_to_tokens(token)) if BROKEN in text else text.encode()
        return self._bytes[token]


def _read_folder(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)


def _read_tekken(path: Path) -> Any:
    """Mistral's own format has no chat template. mistral-common writes one, unless one lies beside the file."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True
    if not tokenizer.chat_template:
        log.warning(
            "%s has no chat template. For an instruct model, install spd[mistral] or give chat_template=.", path
        )
    return tokenizer


def _spelt_bytes(piece: str) -> bytes:
    """Reads a vocabulary's spelling of bytes: <0xE9> in SentencePiece, or a letter for each byte in byte-level BPE."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    values = {letter: value for value, letter in bytes_to_unicode().items()}
    return bytes(map(values.__getitem__, piece)) if values.keys() >= set(piece) else piece.encode()
