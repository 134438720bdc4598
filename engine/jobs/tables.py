"""Streams the rows of a job file that is a table (CSV, TSV or Parquet) or plain text, as the objects of a JSON job."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, repeat, zip_longest
from typing import IO, Any

from spd.engine.jobs.columns import Columns
from spd.engine.jobs.csv_rows import Splitter
from spd.engine.protocols.lines import PROMPT_KEYS, plain_name
from spd.engine.protocols.records import MOST_CHARACTERS, Record, checked_record, text_lines
from spd.engine.requests import params
from spd.stages.errors import InputError

SEPARATORS = ",;\t|"
BATCH_BYTES, BATCH_ROWS = 256 << 20, 256
ROW_TOO_LONG = f"The row is longer than the limit of {MOST_CHARACTERS:,} bytes. Shorten it."
HEADER_WITHIN = 30  # lines; a title or notes may stand above the header
TEXT_KEYS: tuple[str, ...] = ("id", "prompt", "system_prompt", "reasoning_effort", "chat_template")
TEXT_KEYS += ("guided_regex", "guided_grammar", "guided_whitespace_pattern")


def plain_text(text: IO[str]) -> Iterator[Record]:
    """Each line that is not blank is one prompt."""
    for line in text_lines(text):
        if line.error:
            yield line
        elif line.value.strip():
            yield checked_record(line.line, line.number, line.value, {"prompt": line.value.rstrip("\n")})


def delimited(text: IO[str], columns: Columns, usual: str) -> Iterator[Record]:
    """Reads CSV or TSV. `usual` is the separator that the file's name suggests."""
    skipped, splitter = _find_header(text, columns, usual)
    text.seek(0)
    rows = splitter.rows(islice(text_lines(text), skipped, None))
    _, header = next(rows)
    names = _column_names(header, columns)
    # Joined files repeat the header.
    filled = ((line, cells) for line, cells in rows if any(cell.strip() for cell in cells) and cells != header)
    for number, (line, cells) in enumerate(filled, 1):
        yield _row(line, number, names, cells, splitter.separator, columns.known)


def parquet(file: IO[bytes], columns: Columns) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = _column_names(table.schema_arrow.names, columns)
        types = dict(zip(names, table.schema_arrow.types, strict=True))
        for number, (cells, error) in enumerate(_parquet_rows(table), 1):
            # Dates, decimals and bytes become text, because they are copied to the output as JSON.
            row = dict(zip(names, cells, strict=True))
            yield Record(number, number, json.loads(json.dumps(row, default=str)), error, row=row, types=types)
    except MemoryError as error:
        raise InputError(
            "A page of the job file does not fit in memory. Write the Parquet file again, with smaller row groups."
        ) from error
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"The job file is damaged Parquet ({error}). Write it again.") from error


def _parquet_rows(table: Any) -> Iterator[tuple[Iterable[Any], str | None]]:
    for group in range(table.num_row_groups):
        # A dictionary may give every row of a group the same cell, which is then nearly all of the group's bytes.
        rows = min(BATCH_ROWS, 1 + BATCH_BYTES // (1 + table.metadata.row_group(group).total_byte_size))
        for batch in table.iter_batches(rows, [group], use_threads=False):
            for piece in [batch] if batch.nbytes <= MOST_CHARACTERS else map(batch.slice, range(len(batch)), repeat(1)):
                if piece.nbytes <= MOST_CHARACTERS:
                    yield from ((row.values(), None) for row in piece.to_pylist())
                else:  # The short cells, such as the id, go into its error line.
                    yield [cell[0].as_py() if cell.nbytes < 1 << 16 else None for cell in piece.columns], ROW_TOO_LONG


def _find_header(text: IO[str], columns: Columns, usual: str) -> tuple[int, Splitter]:
    """Returns how many lines stand above the first one that names a prompt's column, and how that one is split."""
    names = sorted(columns.template.columns) if columns.template else [columns.prompt_field or "prompt"]
    wanted = set(map(plain_name, names if columns.template or columns.prompt_field else PROMPT_KEYS))
    lines = []
    for record in islice(text_lines(text), HEADER_WITHIN):
        lines.append(line := (record.value or "")[: 1 << 16])
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in usual + SEPARATORS}
        fitting = [each for each, cells in splits.items() if wanted & {plain_name(x).strip('"') for x in cells}]
        if fitting := fitting if wanted else [*splits] * bool(line.strip()):
            return record.line - 1, Splitter(max(fitting, key=lambda each: len(splits[each])), line)
    first = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(
        f"The job file has no column named {' or '.join(map(repr, names))}: it starts with {first!r:.200}. "
        "Give it a header, and name the prompts' column with prompt_field=, or its columns in prompt_template=."
    )


def _column_names(header: list[str], columns: Columns) -> list[str]:
    """Spells the columns that are settings as a JSON line would. The others keep their names, as metadata."""
    known = {plain_name(key): key for key in (*columns.known, *filter(None, [columns.prompt_field]))}
    names = [known.get(plain_name(name), name.strip()) for name in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"The job file has two columns named {twice[0]!r}. Rename one.")
    return [name or f"column_{place}" for place, name in enumerate(names, 1)]


def _row(line: int, number: int, names: list[str], cells: list[str], separator: str, known: frozenset[str]) -> Record:
    if any(cell.strip() for cell in cells[len(names) :]):
        error = f"The row has {len(cells)} cells, and the header {len(names)}. Quote text that holds {separator!r}."
        return Record(line, number, error=error)
    value: dict[str, Any] = {}
    for name, cell in zip_longest(names, cells[: len(names)], fillvalue=""):
        if name not in known:
            value |= {name: cell} if cell or not name.startswith("column_") else {}
        elif cell.strip() or (name == "stop" and cell):
            value[name] = cell if name in TEXT_KEYS else _setting(name, cell)
    return checked_record(line, number, "".join(cells), value)


def _setting(name: str, cell: str) -> Any:
    """Returns the value that a cell spells. What spells none stays text, and the setting's own check then names it."""
    spelt = cell.strip()
    if name == "stop" and not spelt.startswith("["):
        return cell
    if name in params.RULES and isinstance(params.RULES[name][0], float):
        with suppress(ValueError):
            return float(spelt.replace(",", "."))
    if re.fullmatch(r"\d{1,3}\.\d{3}", spelt):  # 1.000 is one in some countries, and a thousand in others
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(spelt.lower() if spelt.isalpha() else spelt)
    return cell
