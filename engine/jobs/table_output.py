"""`output=answers.parquet`. Results go to a *journal* of JSON Lines, from which the table is made when the job is done.

The journal stays, since it is what a later run resumes from.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import parquet

from spd.engine.jobs.files import replacing
from spd.engine.jobs.output import OutputError
from spd.engine.protocols.lines import PARSED_KEYS, unused_key
from spd.engine.protocols.records import Record
from spd.engine.requests.request import COUNTS
from spd.stages.errors import InputError

log = logging.getLogger(__name__)

MARK, VERSION = b"spd-table", 1  # in the file's footer
GROUP_ROWS, GROUP_CHARACTERS = 1024, 16 << 20
LONGEST_TYPE = 1 << 14  # in characters. An object with ever new keys is a map, and not a struct.
UNFIT = (pa.ArrowException, OverflowError, UnicodeError, TypeError)

_ENTRY = {"token_id": pa.int64(), "logprob": pa.float64()}
_LOGPROBS = pa.list_(pa.struct(_ENTRY | {"top": pa.list_(pa.struct(_ENTRY))}))
_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_SAMPLE = {
    "text": pa.string(),
    "token_ids": pa.list_(pa.int64()),
    "finish_reason": pa.string(),
    "stop_reason": pa.string(),
    "reasoning": pa.string(),
    "content": pa.string(),
    "tool_calls": pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})),
    "logprobs": _LOGPROBS,
}
_TURN = _SAMPLE | {
    "usage": pa.struct(dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens"), pa.int64())),
    "stats": pa.struct(dict.fromkeys(COUNTS, pa.int64())),
    "choices": pa.list_(pa.struct(_SAMPLE)),
    "prompt_logprobs": _LOGPROBS,
}
RESULT_TYPES = _TURN | {"turn_results": pa.list_(pa.struct(_TURN)), "error": pa.string()}
ASKED_FOR = ("logprobs", "choices", "prompt_logprobs", "turn_results")  # These are columns only if some row has them.


class Row(NamedTuple):
    cells: dict[str, Any]  # the input's
    types: dict[str, Any]  # their Arrow types, if the input states them
    result: dict[str, Any]  # as in the journal

    @classmethod
    def of(cls, record: Record | None, result: dict[str, Any]) -> "Row":
        """A prompt that was made from other columns gets one of its own. A line that is gone has only its id."""
        cells, types = (record.row or {}, record.types or {}) if record else ({}, {})
        if record and record.is_derived:
            own = unused_key("prompt", cells)
            cells, types = ({own if k == "prompt" else k: v for k, v in each.items()} for each in (cells, types))
            cells["prompt"] = record.value.get("prompt") or None
        return cls({"id": None} | cells | {"id": result["id"]}, {k: v for k, v in types.items() if k != "id"}, result)


def require_own(table: Path, journal: Path) -> None:
    """Raises if the table exists, and could not be made again from the journal."""
    if not (table.is_file() and table.stat().st_size):
        if journal.exists():
            log.info("The job goes on from %s. To start afresh, delete that too.", journal)
        return
    try:
        version = (parquet.read_metadata(table).metadata or {}).get(MARK)
    except (pa.ArrowException, OSError):
        version = None
    if version != b"%d" % VERSION:
        cause = "was written by a newer spd" if version else "was not written by spd, or has been edited since"
        raise InputError(f"{table} {cause}, so it is left as it is. Move it, or choose another output.")
    if not (journal.is_file() and journal.stat().st_size):
        raise InputError(
            f"{table} cannot be resumed without {journal}, and is left as it is. Put that back, or choose another "
            "output."
        )


def write_table(table: Path, journal: Path, entries: Callable[[], Iterable[tuple[Record | None, Any]]]) -> None:
    """Reads the entries once for the schema, and again to write them. A column that fits no one type becomes text."""
    cell_types, fields = _survey(starmap(Row.of, entries()))
    while True:
        try:
            with replacing(table.resolve(), like=journal) as file:
                _write(file, starmap(Row.of, entries()), cell_types, fields)
            return
        except Unfit as error:
            types, name = error.args
            types[name] = pa.string()
        except OSError as error:
            raise OutputError(
                f"{table} could not be written: {error.strerror or error}. The results are intact in {journal}. "
                "Free some space, and run the same command again."
            ) from error


class Unfit(Exception):
    """A column's values do not fit its type. The arguments are the table of types, and the column's name in it."""


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    group, size = list[Row](), 0
    for row in rows:
        group.append(row)
        size += len(repr((row.cells, row.result)))
        if len(group) == GROUP_ROWS or size > GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _survey(rows: Iterable[Row]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the types of the input's columns, and of the results'."""
    types: dict[str, Any] = {}
    asked: set[str] = set()
    for group in _groups(rows):
        asked.update(name for row in group for name in ASKED_FOR if name in row.result)
        for name in dict.fromkeys(name for row in group for name in row.cells):
            stated = {row.types[name] for row in group if name in row.types}
            try:
                own = stated or {pa.array([row.cells.get(name) for row in group]).type}
                schemas = [pa.schema({"": each}) for each in (types.get(name, pa.null()), *own)]
                kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except UNFIT:
                kind = pa.string()
            types[name] = pa.string() if len(str(kind)) > LONGEST_TYPE else kind
    types |= {name: pa.string() for name, kind in types.items() if "struct<>" in str(kind)}  # Parquet has none.
    return types, {name: kind for name, kind in RESULT_TYPES.items() if name in asked or name not in ASKED_FOR}


def _write(file: Any, rows: Iterable[Row], cell_types: dict[str, Any], fields: dict[str, Any]) -> None:
    """Names that clash are told apart as in JSON Lines."""
    clashes = fields.keys() - set(PARSED_KEYS)
    names = [unused_key(name, cell_types) if name in clashes else _text(name) for name in cell_types]
    names += [f"output_{name}" if name in names else name for name in fields]
    schema = pa.schema(zip(names, [*cell_types.values(), *fields.values()], strict=True))
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _groups(rows):
            cells, results = [row.cells for row in group], [_filled(row.result) for row in group]
            columns = [_column(cells, cell_types, name) for name in cell_types]
            columns += [_column(results, fields, name) for name in fields]
            writer.write_batch(pa.record_batch(columns, schema))
        writer.add_key_value_metadata({MARK: str(VERSION)})


def _filled(result: dict[str, Any]) -> dict[str, Any]:
    """Gives every answer its `content`, and its `stop_reason` as text."""
    nested = {name: list(map(_filled, result[name])) for name in ("choices", "turn_results") if name in result}
    return {"content": result.get("text")} | result | nested | {"stop_reason": _text(result.get("stop_reason"))}


def _column(rows: list[dict[str, Any]], types: dict[str, Any], name: str) -> Any:
    values = [row.get(name) for row in rows]
    if types[name] == pa.string():
        return pa.array(map(_text, values), pa.string())
    try:
        return pa.array(values, types[name])
    except UNFIT:
        raise Unfit(types, name) from None


def _text(value: Any) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()
