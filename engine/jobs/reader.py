"""Opens a job file of any format, compressed or not, and streams its records."""

import bz2
import codecs
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

from spd.engine.jobs import json_values, tables
from spd.engine.jobs.columns import Columns
from spd.engine.jobs.files import stamp
from spd.engine.protocols.lines import PROMPT_KEYS
from spd.engine.protocols.records import Record
from spd.stages.errors import InputError

codecs.register_error("spd-mark", lambda error: ("\udc80", error.end))


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


# By the bytes that a compressed file starts with.
DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
PARQUET, ZIP = b"PAR1", b"PK\x03\x04"
LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^\n]*"\s*:')


class JobFile:
    """A job file that can be read repeatedly, one pass at a time.

    It is read from a temporary copy, so that editing it does no harm.
    """

    def __init__(
        self, path: Path, content: IO[bytes] | None = None, columns: Columns | None = None, is_shard: bool = False
    ) -> None:
        """A shard may be empty, and its columns are checked with those of the others."""
        self.path, self._columns = path, columns or Columns()
        self._prompt_field = self._columns.prompt_field
        try:
            self._file: IO[bytes] = content or path.open("rb")
        except OSError as error:
            raise InputError(f"input={path} cannot be read: {error.strerror}. Check the path.") from error
        self._stamp = stamp(self._file.fileno())  # of the file that is being read
        self._given_stamp = stamp(path) if path.is_file() and not content else None
        try:
            self._format = self._prepare()
            if not self._columns.template:
                self._require_prompts(is_shard)
            if not is_shard:
                self._columns.check(self)
        except BaseException:
            self._file.close()
            raise

    @classmethod
    def of_prompt(cls, prompt: str) -> Self:
        content = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
        content.write(json.dumps({"prompt": prompt}).encode())
        content.seek(0)
        return cls(Path("prompt"), content)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def digest(self) -> str:
        with self._rewound() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @property
    def was_edited(self) -> bool:
        return self._given_stamp not in (None, stamp(self.path))

    def __iter__(self) -> Iterator[Record]:
        for record in self._records():
            self._require_unchanged()
            yield self._columns.read(record)
        self._require_unchanged()

    def _prepare(self) -> str:
        """Makes the file seekable and uncompressed. Returns its format, as a file name's suffix."""
        room = shutil.disk_usage(tempfile.gettempdir()).free // 2
        if not self._file.seekable() or os.fstat(self._file.fileno()).st_size < room:
            try:
                self._replace_by_copy(self._file)
            except OSError as error:
                raise InputError(
                    f"input={self.path} could not be copied ({error}). Set TMPDIR to a folder that has room for it."
                ) from error
        name = self.path
        for magic, decompressor in DECOMPRESSORS.items():
            if self._start().startswith(magic):
                try:
                    with self._rewound() as compressed:
                        self._replace_by_copy(decompressor(compressed))
                except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                    raise InputError(
                        f"input={self.path} could not be decompressed ({error}). Copy it again."
                    ) from error
                name = name.with_suffix("") if len(name.suffixes) > 1 else name
                break
        start = self._start()
        if start.startswith(PARQUET):
            return ".parquet"
        self._encoding = json.detect_encoding(start[:4])  # by the byte order mark, or by where zero bytes are
        text = start.decode(self._encoding, "replace")
        if start.startswith(ZIP) or "\0" in text[:64]:
            raise InputError(f"input={self.path} is not text. Give JSON Lines, CSV, TSV, Parquet or plain text.")
        suffix = name.suffix.lower()
        has_columns = self._prompt_field or (self._columns.template and self._columns.template.columns - {"prompt"})
        if suffix == ".txt" and has_columns and not LOOKS_LIKE_JSON.match(text):
            return ".tsv"  # as spreadsheets name it
        return suffix if suffix in (".csv", ".tsv", ".txt") and not LOOKS_LIKE_JSON.match(text) else ".json"

    def _replace_by_copy(self, source: IO[bytes]) -> None:
        with self._file as original, source:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
            shutil.copyfileobj(source, self._file)
            if source is original and source.seekable() and stamp(source.fileno()) != self._stamp:
                raise InputError(f"input={self.path} is still being written. Run the job once it is whole.")
        self._file.flush()
        self._stamp = stamp(self._file.fileno())

    def _require_unchanged(self) -> None:
        if stamp(self._file.fileno()) != self._stamp:
            raise InputError(
                f"input={self.path} was edited while the job ran, and TMPDIR had no room for a copy of it. The results "
                "so far are intact: run the same command again."
            )

    def _require_prompts(self, may_be_empty: bool) -> None:
        """Refuses a file in which no line even tries to be a request, so that it does not get an error for each."""
        first, telling = None, {*PROMPT_KEYS, *(() if self._prompt_field else ("body", "url"))}
        for record in self:
            if isinstance(record.value, dict) and record.value.keys() & telling:
                return
            first = first or record
        if first is None:
            if may_be_empty:
                return
            each = {".json": "one JSON object on each line", ".txt": "one prompt on each line"}
            raise InputError(
                f"input={self.path} holds no requests. Write {each.get(self._format, 'a row for each prompt')}."
            )
        if isinstance(first.value, dict) and self._format in (".csv", ".tsv"):  # Its header has been found.
            raise InputError(
                f"The prompts' column of input={self.path} is empty. Fill it, or name another with prompt_field=."
            )
        if isinstance(first.value, dict):
            raise InputError(
                f"No line of input={self.path} has a {self._prompt_field or 'prompt'!r}. The first has "
                f"{[*first.value, *(first.data or ())]!r:.200}. Name the prompts' field with prompt_field=."
            )
        raise InputError(
            f"input={self.path} is not a job. Line {first.line}: {first.error or 'It is not an object.'} "
            "For a table or for one prompt per line, end the file's name in .csv, .tsv or .txt."
        )

    def _records(self) -> Iterator[Record]:
        with self._rewound() as file:
            if self._format == ".parquet":
                yield from tables.parquet(file, self._columns)
                return
            # Only CR and LF end a line: U+2028 and U+0085 may stand raw inside a JSON string.
            with io.TextIOWrapper(file, self._encoding, errors="spd-mark") as text:
                if self._format == ".json":
                    yield from json_values.records(text)
                elif self._format == ".txt":
                    yield from tables.plain_text(text)
                else:
                    yield from tables.delimited(text, self._columns, "," if self._format == ".csv" else "\t")

    def _start(self) -> bytes:
        with self._rewound() as file:
            return file.read(4096)

    def _rewound(self) -> io.BufferedReader:
        """Returns a new reader at the start of the file. Closing that reader leaves the file open."""
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), "rb", closefd=False)
