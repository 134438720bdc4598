"""What a job knows of its ids and of its output's lines. It is a temporary database on disk, so memory stays flat."""

import sqlite3
from collections.abc import Iterable, Iterator

from spd.engine.jobs.output import Written
from spd.engine.protocols.lines import Line
from spd.stages.errors import InputError


class Ledger:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(
            """
            pragma cache_size = -512;
            create table seen (key blob primary key, place int, line int);
            create table results (key blob primary key, start int, digest blob, fingerprint text, cut int);
            create table errors (fingerprint text, digest blob, primary key (fingerprint, digest));
            create table failures (key blob, start int, digest blob, primary key (key, start));
            create table outdated (digest blob primary key);
            """
        )
        self._run = self._database.execute
        self.error_versions: set[str] = set()  # those of the error lines' fingerprints

    def close(self) -> None:
        self._database.close()

    def note_output(self, lines: Iterable[Written]) -> None:
        """An answer that was cut is outdated by a later one with its id, which went on from it."""
        for table in ("results", "errors", "failures", "outdated"):
            self._run(f"delete from {table}")
        for offset, digest, key, mark, failed, is_cut in lines:
            if failed:
                self._run("insert or ignore into errors values (?, ?)", (mark, digest))
                self._run("insert into failures values (?, ?, ?)", (_blob(key), offset, digest))
                self.error_versions.add(mark.partition("-")[0])
                continue
            if (before := self.answered(key)) and before.is_cut and before.digest != digest:
                self.outdate(before)
            self._run("replace into results values (?, ?, ?, ?, ?)", (_blob(key), offset, digest, mark, is_cut))

    def claim_id(self, place: int, line: Line) -> None:
        """Raises if a line at an earlier place in the input has claimed the same id."""
        self._run("insert or ignore into seen values (?, ?, ?)", (_blob(line.key), place, line.line))
        first, first_line = self._run("select place, line from seen where key = ?", (_blob(line.key),)).fetchone()
        if first != place:
            raise InputError(f"The id {line.id!r} is already used on line {first_line}. Give each line its own.")

    def answered(self, key: str) -> Written | None:
        row = self._run("select start, digest, fingerprint, cut from results where key = ?", (_blob(key),)).fetchone()
        return Written(row[0], row[1], key, row[2], False, bool(row[3])) if row else None

    def failures(self, key: str) -> list[Written]:
        rows = self._run("select start, digest from failures where key = ?", (_blob(key),))
        return [Written(start, digest, key, "", True, False) for start, digest in rows]

    def forget(self, line: Written) -> None:
        table = "failures" if line.failed else "results"
        self._run(f"delete from {table} where key = ? and start = ?", (_blob(line.key), line.offset))

    @property
    def is_empty(self) -> bool:
        return not (self._any("results") or self._any("failures"))

    def results(self) -> Iterator[Written]:
        for start, digest, mark, cut in self._run("select start, digest, fingerprint, cut from results order by start"):
            yield Written(start, digest, "", mark, False, bool(cut))

    def models(self) -> list[tuple[str, str]]:
        """Returns the distinct versions and models in the results' fingerprints."""
        return self._run(
            "select distinct substr(fingerprint, 1, 1), substr(fingerprint, 3, 10) from results"
        ).fetchall()

    def is_claimed(self, key: str) -> bool:
        """Whether the input has a valid line with this id."""
        return self._any("seen where key = ?", _blob(key))

    def is_open(self, key: str) -> bool:
        """Whether the input has a line with this id, and the output has no result for it that ended by itself."""
        return self.is_claimed(key) and not self._any("results where key = ? and not cut", _blob(key))

    def has_error(self, mark: str) -> bool:
        return self._any("errors where fingerprint = ?", mark)

    def outdate(self, line: Written) -> None:
        self._run("insert or ignore into outdated values (?)", (line.digest,))

    def outdate_errors(self, mark: str | None = None) -> None:
        """Outdates the error lines with this fingerprint, or all."""
        which = "errors where fingerprint = ?" if mark else "errors where ? is null"
        self._run(f"insert or ignore into outdated select digest from {which}", (mark,))

    def keep_error(self, mark: str) -> None:
        self._run("delete from outdated where digest in (select digest from errors where fingerprint = ?)", (mark,))

    def is_outdated(self, digest: bytes | None = None) -> bool:
        """Whether the output's line with this digest, or any, is to be removed."""
        return self._any("outdated where digest = ?", digest) if digest else self._any("outdated")

    def _any(self, rows: str, *values: object) -> bool:
        return self._run(f"select 1 from {rows} limit 1", values).fetchone() is not None


def _blob(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
