"""A record is one request as it was read from a job file, in whatever format. The limits on one are here."""

import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

MOST_CHARACTERS = 32 << 20  # in one line
MOST_NESTING = 64
TOO_DEEP = f"The line is nested deeper than the limit of {MOST_NESTING} levels. Flatten it."
_TOO_LONG = f"The line is longer than the limit of {MOST_CHARACTERS:,} characters. Shorten it."
_UNDECODABLE = re.compile("[\udc80-\udcff]")  # the code points that mark undecodable bytes, as in `surrogateescape`


class Record(NamedTuple):
    line: int  # the line on which the value begins, counted from 1
    number: int  # the default id: the line number if each line is a record, or else the record's position in the file
    value: Any = None
    error: str | None = None
    data: dict[str, Any] | None = None  # the columns that are metadata, whatever their names
    row: dict[str, Any] | None = None  # every column, as the file has it
    types: dict[str, Any] | None = None  # the columns' Arrow types, if the file states them
    is_derived: bool = False  # whether the prompt is made from columns that have other names
    file: str | None = None  # its path, if the job has several


def text_lines(text: IO[str]) -> Iterator[Record]:
    """Yields each line's text. A line past the limit is skipped piece by piece, and gives an error."""
    for number, line in enumerate(iter(lambda: text.readline(MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(1 << 16)
            yield Record(number, number, error=_TOO_LONG)
        else:
            yield Record(number, number, line.lstrip("\ufeff"))  # joined files can have a byte order mark on any line


def checked_record(line: int, number: int, source: str, value: Any) -> Record:
    """Returns the record of `value`, which was parsed from `source`, with an error if it breaks a limit."""
    if _UNDECODABLE.search(source):
        return Record(line, number, value, "The line holds bytes that are not text. Save the file as UTF-8.")
    return Record(line, number, error=TOO_DEEP) if is_too_deep(value) else Record(line, number, value)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        level = [
            x
            for outer in level
            if isinstance(outer, dict | list)
            for x in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not level:
            return False
    return True
