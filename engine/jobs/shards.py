"""Reads a folder or a glob of job files as one job, as if they were joined in the order of their names."""

import glob
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from spd.engine.jobs.columns import Columns
from spd.engine.jobs.files import stamp
from spd.engine.jobs.reader import JobFile
from spd.engine.protocols.records import Record
from spd.stages.errors import InputError

DATA = re.compile(r"\.(parquet|pq|jsonl|ndjson|json|csv|tsv|txt)(\.(gz|bz2|xz|zst|zstd))?$", re.IGNORECASE)
NOT_DATA = re.compile(r"(^|/)([._]|(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\.[^/]*$)", re.IGNORECASE)
SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


class Shards:
    """It has one file open at a time."""

    was_edited = False  # An edit stops the job when it reaches the file.

    def __init__(self, path: Path, files: list[Path], columns: Columns) -> None:
        self.path, self._columns = path, columns
        self._stamps = {file: stamp(file) for file in files}
        if next(iter(self), None) is None:
            raise InputError(f"The files of input={path} hold no requests. Check the path.")
        columns.check(self)

    def __iter__(self) -> Iterator[Record]:
        before = 0
        for path, first_stamp in self._stamps.items():
            if stamp(path) != first_stamp:
                raise InputError(
                    f"{path} was changed while the job ran. The results so far are intact: run the same command again."
                )
            number = 0
            with JobFile(path, None, self._columns, is_shard=True) as file:
                for record in file:
                    number = record.number
                    yield record._replace(number=before + number, file=str(path))
            before += number


def open_input(name: str, columns: Columns, written: list[Path]) -> AbstractContextManager[JobFile | Shards]:
    """`written` has the files that the job writes, which a later run must not take for shards."""
    path = Path(name)
    if not path.is_dir() and (path.exists() or glob.escape(name) == name):
        return JobFile(path, None, columns)
    files = _in_folder(path) if path.is_dir() else [Path(each) for each in glob.glob(name, recursive=True)]
    files = sorted(filter(Path.is_file, files), key=_natural_order)
    for each in written:
        is_inside = each.resolve().is_relative_to(path.resolve()) and DATA.search(each.name)
        if is_inside or each.absolute().match(str(path.absolute())) or each.resolve() in map(Path.resolve, files):
            raise InputError(f"{each} would be read as a part of input={name}. Write it to another folder.")
    if not files:
        raise InputError(f"input={name} has no Parquet, JSON, CSV, TSV or text files. Check the path.")
    return nullcontext(Shards(path, files, columns))


def _in_folder(folder: Path) -> list[Path]:
    """A dataset's folder also has files that describe it, and may have several splits."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    kinds = {name: found[1].lower() for name in names if (found := DATA.search(name)) and not NOT_DATA.search(name)}
    splits = {name: found[1] for name in kinds if (found := SPLIT.search(name.lower()))}
    for what, labels in (("formats", kinds), ("splits", splits)):
        if len(distinct := sorted(set(labels.values()))) > 1:
            example = re.sub(r"\d+", "*", min(name for name in labels if labels[name] == distinct[-1]))
            raise InputError(
                f"input={folder} has files of several {what}: {', '.join(distinct)}. Choose some with a glob, such as "
                f"'input={folder / example}'."
            )
    return [folder / name for name in kinds]


def _natural_order(path: Path) -> list[str]:
    """Part 2 comes before part 10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(32), str(path)), str(path)]
