"""Streams the JSON values of a job file, which may be JSON Lines, one array, or a series of indented objects."""

import codecs
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from spd.stages.errors import InputError

MOST_CHARACTERS = 32 << 20  # in one line
MOST_NESTING = 64
PIECE = 1 << 16
_DECODER = json.JSONDecoder()
_UNDECODABLE = re.compile("[\udc80-\udcff]")  # the code points that mark undecodable bytes, as in `surrogateescape`
_TOO_LONG = f"The line is longer than the limit of {MOST_CHARACTERS:,} characters. Shorten it."
_TOO_DEEP = f"The line is nested deeper than the limit of {MOST_NESTING} levels. Flatten it."


class Record(NamedTuple):
    line: int  # the line on which the value begins, counted from 1
    number: int  # the default id: the line number in JSON Lines, or else the value's position in the file
    value: Any = None
    error: str | None = None


def detect_encoding(start: bytes) -> str:
    """Detects the encoding from the byte order mark, or from the zero bytes around a leading ASCII character."""
    return json.detect_encoding(start[:4])


def read_text(path: Path) -> str:
    """Returns a whole file's text, without translating its line endings."""
    try:
        data = path.read_bytes()
        return data.decode(detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error


class JobFile:
    """A job file that can be read repeatedly, one pass at a time. A pipe is first copied to a temporary file."""

    def __init__(self, path: Path, content: IO[bytes] | None = None) -> None:
        self.path = path
        try:
            self._file: IO[bytes] = content or path.open("rb")
        except OSError as error:
            raise InputError(f"input={path} cannot be read: {error.strerror}. Check the path.") from error
        if not self._file.seekable():
            with self._file as pipe:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
                shutil.copyfileobj(pipe, self._file)
        self._file.flush()
        with self._rewound() as file:
            start = file.read(4)
        if start.startswith((b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\x28\xb5\x2f\xfd")):
            self._file.close()
            raise InputError(f"input={path} is compressed or binary. Give JSON Lines, as plain text.")
        self._encoding = detect_encoding(start)

    @classmethod
    def of_prompt(cls, prompt: str) -> Self:
        content = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
        content.write(json.dumps({"prompt": prompt}).encode())
        return cls(Path("prompt"), content)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def digest(self) -> str:
        with self._rewound() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def __iter__(self) -> Iterator[Record]:
        with self._text() as text:
            start = text.read(MOST_CHARACTERS // 32).lstrip()
        with self._text() as text:
            yield from _values(text, start[0] == "[") if _spans_lines(start) else _lines(text)

    def _rewound(self) -> io.BufferedReader:
        """Returns a new reader at the start of the file. Closing that reader leaves the file open."""
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), "rb", closefd=False)

    def _text(self) -> io.TextIOWrapper:
        # Only CR and LF end a line: U+2028 and U+0085 may stand raw inside a JSON string.
        return io.TextIOWrapper(self._rewound(), self._encoding, errors="spd-mark")


codecs.register_error("spd-mark", lambda error: ("\udc80", error.end))


def _spans_lines(start: str) -> bool:
    """Whether the file is one array or a series of indented objects, as opposed to JSON Lines.

    JSON Lines whose first line is malformed must not be mistaken for either.
    """
    first, _, rest = start.partition("\n")
    if not start.startswith("["):
        return first.strip() == "{" and rest.lstrip().startswith('"')
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return re.match(r"\[\s*[{\]]", start) is not None
    return not rest.strip()


def _lines(text: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(PIECE)
            yield Record(number, number, error=_TOO_LONG)
        elif line := line.lstrip("\ufeff").strip():  # concatenated files can have a byte order mark on any line
            try:
                yield _record(number, number, line, json.loads(line))
            except RecursionError:
                yield Record(number, number, error=_TOO_DEEP)
            except ValueError as error:
                where = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                yield Record(number, number, error=f"The line is not valid JSON ({where}). Write one object per line.")


def _values(text: IO[str], in_array: bool) -> Iterator[Record]:
    """Yields values that may span lines.

    A syntax error fails the whole file, because there is no way to tell where the next value begins.
    """
    buffer = ""
    line, number = 1, 0
    ended = False
    between = re.compile(r"[\s,]*")
    expected = "[" if in_array else ""
    while True:
        skipped = between.match(buffer)[0]  # type: ignore[index]
        buffer, line = buffer[len(skipped) :], line + skipped.count("\n")
        if expected and buffer.startswith(expected):
            buffer = buffer[1:]
            expected = "]" if expected == "[" else ""
            continue
        if ended and not buffer and not expected:
            return
        try:
            value, end = _DECODER.raw_decode(buffer)
        except (ValueError, RecursionError) as error:
            if ended or len(buffer) > MOST_CHARACTERS or isinstance(error, RecursionError):
                cause = (
                    _TOO_DEEP
                    if isinstance(error, RecursionError)
                    else f"It is not valid JSON: {getattr(error, 'msg', error)}."
                )
                raise InputError(
                    f"The job file cannot be read from line {line} on. {cause} Repair it, or write one object per line."
                ) from error
            more = text.read(max(PIECE, len(buffer)))
            buffer, ended = buffer + more, not more
            continue
        number += 1
        yield _record(line, number, buffer[:end], value)
        buffer, line = buffer[end:], line + buffer.count("\n", 0, end)


def _record(line: int, number: int, source: str, value: Any) -> Record:
    if _UNDECODABLE.search(source):
        return Record(line, number, value, "The line holds bytes that are not text. Save the file as UTF-8.")
    level = [value]
    for _ in range(MOST_NESTING + 1):
        level = [
            x
            for outer in level
            if isinstance(outer, dict | list)
            for x in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not level:
            return Record(line, number, value)
    return Record(line, number, error=_TOO_DEEP)
