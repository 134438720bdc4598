"""Writes logprobs in OpenAI's two shapes, which name tokens by their text."""

import codecs
from itertools import accumulate
from typing import Any

from spd.engine.requests.text import Tokenizer

Entry = dict[str, Any]  # one token's, as in `Choice.logprobs`


class Speller:
    """Spells one choice's logprobs. They may come in pieces, and the offsets then run on."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self._decoder, self._characters = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def chat(self, entries: list[Entry]) -> dict[str, Any]:
        content = [self._spelt(entry) | {"top_logprobs": list(map(self._spelt, entry["top"]))} for entry in entries]
        return {"content": content, "refusal": None}

    def completion(self, entries: list[Entry]) -> dict[str, Any]:
        return {
            "tokens": list(map(self._text, entries)),
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [self._by_text(entry["top"]) for entry in entries],
            "text_offset": self._offsets(entries),
        }

    def echoed(self, first_token: int, prompt: list[Entry | None], text: str, answer: list[Entry]) -> dict[str, Any]:
        """Returns a completion's logprobs with the prompt's in front. `text` is the prompt as it is echoed."""
        entries: list[Entry] = [entry or {"token_id": first_token, "logprob": None, "top": []} for entry in prompt]
        logprobs = self.completion(entries)
        logprobs["top_logprobs"][0] = None
        added = self._characters - len(text)  # A tokenizer may put BOS or a space before the text.
        for name, values in self.completion(answer).items():
            logprobs[name] += values
        return logprobs | {"text_offset": [max(0, offset - added) for offset in logprobs["text_offset"]]}

    def _bytes(self, entry: Entry) -> bytes | None:
        return self.tokenizer.token_bytes(entry["token_id"]) if self.tokenizer else None

    def _text(self, entry: Entry) -> str:
        if (data := self._bytes(entry)) is None:
            return f"token_id:{entry['token_id']}"
        try:
            return data.decode()
        except UnicodeDecodeError:  # OpenAI spells part of a character so
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _spelt(self, entry: Entry) -> dict[str, Any]:
        data = self._bytes(entry)
        return {"token": self._text(entry), "logprob": entry["logprob"], "bytes": None if data is None else list(data)}

    def _by_text(self, entries: list[Entry]) -> dict[str, float]:
        logprobs: dict[str, float] = {}
        for entry in entries:  # Two tokens may have the same text.
            text = self._text(entry)
            logprobs[f"token_id:{entry['token_id']}" if text in logprobs else text] = entry["logprob"]
        return logprobs

    def _offsets(self, entries: list[Entry]) -> list[int]:
        """Returns the character at which each token starts."""
        lengths = (len(self._decoder.decode(self._bytes(entry) or b"")) for entry in entries)
        *starts, self._characters = accumulate(lengths, initial=self._characters)
        return starts
