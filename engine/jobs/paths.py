"""Checks the paths that a run will write to, and writes its report."""

import json
import os
from itertools import combinations
from operator import attrgetter
from pathlib import Path
from typing import Any

from spd.configs.schema import Config
from spd.engine.jobs.unfinished import path_beside
from spd.stages.errors import InputError

# These files are written when the run ends. They are checked at the start, so that a bad path does not waste the run.
WRITTEN_LAST = {"report", "trace", "bench.plot"}
TABLES = (".parquet", ".pq")
OTHER_FORMATS = (
    ".arrow", ".feather", ".orc", ".avro", ".csv", ".tsv", ".xlsx", ".xls", ".db", ".sqlite", ".pkl",
    ".npy", ".npz", ".h5", ".xml", ".yaml", ".yml", ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".tar",
)  # fmt: skip


def check_paths(config: Config) -> None:
    names = ("input", "prompt_file", "output", "report", "trace", "bench.plot")
    given = {name: Path(path) for name in names if (path := attrgetter(name)(config))}
    written_last = WRITTEN_LAST
    if config.output and config.task == "generate":
        lines = lines_path(given["output"])
        given["the output's file of unfinished answers"] = path_beside(lines)
        if lines != given["output"]:
            given["the output's journal"], written_last = lines, {*written_last, "output"}
    for (first, a), (second, b) in combinations(given.items(), 2):
        if a.resolve() == b.resolve() or (a.exists() and b.exists() and a.samefile(b)):
            raise InputError(
                f"{first} and {second} are the same file, {a}. Choose another {second if second in names else first}."
            )
    for name in given.keys() & written_last:
        path = given[name].resolve()
        folder = next((parent for parent in path.parents if parent.exists()), path)
        if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
            raise InputError(f"{name}={given[name]} cannot be written. Choose another path.")


def lines_path(output: Path) -> Path:
    """Returns where the results go as JSON Lines: to the output itself, or to the journal of a table.

    A job that an earlier release began in JSON Lines goes on so, whatever its name.
    """
    suffix = output.suffix.lower()
    if suffix not in TABLES + OTHER_FORMATS or path_beside(output).exists() or _starts_as_json(output):
        return output
    if suffix in OTHER_FORMATS:
        raise InputError(
            f"output={output} names a {output.suffix} file, but results are JSON Lines or Parquet. "
            "End the name in .jsonl or .parquet."
        )
    return output.with_name(f"{output.name}.journal")


def _starts_as_json(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(1) == b"{"


def save_report(config: Config, report: dict[str, Any]) -> None:
    if config.report:
        Path(config.report).parent.mkdir(parents=True, exist_ok=True)
        Path(config.report).write_text(json.dumps(report, indent=2) + "\n")
