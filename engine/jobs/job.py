"""Runs a job file: checks it against what is already done, then answers the rest."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from math import inf
from typing import Any

from spd.engine.jobs import fingerprint
from spd.engine.jobs.lines import Line, read_line
from spd.engine.jobs.openai import BatchLine, is_batch_line
from spd.engine.jobs.output import Output
from spd.engine.jobs.reader import JobFile
from spd.engine.requests.prompts import Style
from spd.engine.requests.request import Request, Result
from spd.engine.runtime.pipeline import Pipeline
from spd.stages.errors import InputError
from spd.stages.progress import Progress

log = logging.getLogger(__name__)

MOST_ERRORS_SHOWN = 10


def read_lines(file: JobFile, style: Style) -> Iterator[Line]:
    kind = Line
    for record in file:
        if isinstance(record.value, dict):  # an unreadable line gets its error in the format of the line before it
            kind = BatchLine if is_batch_line(record.value) else Line
        yield read_line(record, kind(record.line, record.number, style=style))


class Job:
    """One run of a job file. Ids are kept in a temporary database on disk, so memory does not grow with the job."""

    def __init__(
        self, pipeline: Pipeline, file: JobFile, output: Output, sampling: dict[str, Any], style: Style
    ) -> None:
        self._pipeline, self._file, self._output = pipeline, file, output
        self._sampling, self._style = sampling, style
        plan = pipeline.plan
        self._model = fingerprint.model_hash(plan.source, plan.dtype)
        if (pipeline.config.tokenizer or pipeline.config.chat_template) and pipeline.maker.tokenizer:
            self._model = fingerprint.with_tokenizer(self._model, pipeline.maker.tokenizer)
        self._lossy = pipeline.method.lossy_settings()
        self._ids = sqlite3.connect("")
        self._ids.executescript(
            """
            pragma cache_size = -512;
            create table seen (key blob primary key, place int, line int);
            create table results (key blob primary key, fingerprint text, prompt int, cut int);
            create table errors (number int primary key, fingerprint text, current int);
            create index by_fingerprint on errors (fingerprint);
            """
        )
        self.total = self._done = self._cut_short = 0
        self._first_cut: Any = None
        # For each unfinished request: its line, the line's fingerprint, and all of the line's requests.
        self._running: dict[Request, tuple[Line, str, list[Request]]] = {}
        self._unsynced = False

    def check(self) -> None:
        """Finds the lines that the output already answers, and raises if their fingerprints have changed.

        It needs no weights and does not modify the output, so a mismatch is reported at once and does no harm.
        """
        for number, key, mark, failed, cut in self._output.written():
            if failed:
                self._ids.execute("insert into errors values (?, ?, 0)", (number, mark))
            else:
                self._ids.execute("insert or replace into results values (?, ?, ?, ?)", (_blob(key), mark, *cut))
        unheeded: list[Any] = []
        for line, settings in self._lines():
            self.total += 1
            if (earlier := self._finished(line)) is None:
                continue
            self._done += 1
            changed = [] if line.error else fingerprint.changes(earlier, self._mark(line, settings))
            if line.error or (
                changed and fingerprint.is_first_releases(earlier, self._model, settings, line, self._lossy)
            ):
                unheeded.append(line.id)
                del unheeded[MOST_ERRORS_SHOWN:]
            elif changed:
                raise InputError(
                    f"{self._output.path} already answers id {line.id!r} (line {line.line}), but its "
                    f"{' and its '.join(changed)} changed since. To resume, go back to what you had; "
                    "to start afresh, choose another output or delete this one."
                )
        if unheeded:
            log.warning(
                "An earlier release answered some lines without all of their settings, such as the ids %s. Those "
                "answers are kept. To have them anew, delete their lines from %s.",
                unheeded, self._output.path,
            )  # fmt: skip

    def run(self, echo: bool = False) -> None:
        """Answers the remaining lines. With `echo`, each request's first sequence also streams to stdout."""
        self._drop_outdated_errors()
        with Progress("job", self.total, "requests", self._done, shown=not echo) as progress, closing(self._ids):
            engine = self._pipeline.engine
            with closing(engine.run(engine.in_order(self._requests(progress)), yields_failed=True)) as ticks:
                for finished in ticks:
                    for request in self._running if echo else ():
                        if stream := request.sequences[0].stream:
                            print(stream.take(), end="\n" if request in finished else "", flush=True)
                    lines = sum(map(self._finish, finished))
                    self._sync()
                    if lines or progress.is_due:
                        progress.advance(lines, self._state(progress.seconds))
            self._sync()
        if self._cut_short:
            log.warning(
                "%d answers in %s were cut short by an earlier run's shorter context, such as that of id %r. They are "
                "kept. To have them in full, delete their lines and run again.",
                self._cut_short, self._output.path, self._first_cut,
            )  # fmt: skip

    def _state(self, seconds: float) -> str:
        totals, parts = self._pipeline.totals, []
        if left := self._pipeline.engine.prompt_tokens_left:
            parts.append(f"prefilling ({left:,} prompt tokens left)")
        parts.append(f"{totals.tokens_so_far / seconds:.1f} tokens/s")
        if totals.acceptance is not None:
            parts.append(f"acceptance {totals.acceptance:.2f}")
        return ", ".join(parts)

    def _finish(self, request: Request) -> int:
        """Writes the request's line, if it was the last of the line's requests. Returns how many lines it wrote."""
        line, mark, requests = self._running.pop(request)
        if any(each in self._running for each in requests):
            return 0
        if error := next((each.error for each in requests if each.error), None):
            self._show_error(line, error)
            line.error = error
            self._write(line.refusal(), fingerprint.TRY_AGAIN)
        else:
            model, tokenizer = self._pipeline.config.model, self._pipeline.maker.tokenizer
            self._write(line.answer(Result.joined([each.result() for each in requests]), model, tokenizer), mark)
        for each in requests:  # They and their sequences refer to each other, which only a full collection would free.
            each.sequences.clear()
        return 1

    def _show_error(self, line: Line, reason: str) -> None:
        if self._pipeline.totals.failed <= MOST_ERRORS_SHOWN:
            log.warning("line %d: %s", line.line, reason)

    def _lines(self) -> Iterator[tuple[Line, dict[str, Any]]]:
        """Yields each line with its resolved settings. If lines share an id, all after the first valid one fail."""
        for place, line in enumerate(read_lines(self._file, self._style)):
            settings: dict[str, Any] = {}
            if not line.error:
                try:
                    settings = self._pipeline.maker.settings(line.id, self._sampling, line.settings)
                    self._claim_id(place, line)
                except InputError as error:
                    line.error = str(error)
            yield line, settings

    def _claim_id(self, place: int, line: Line) -> None:
        self._ids.execute("insert or ignore into seen values (?, ?, ?)", (_blob(line.key), place, line.line))
        first, first_line = self._ids.execute(
            "select place, line from seen where key = ?", (_blob(line.key),)
        ).fetchone()
        if first != place:
            raise InputError(f"The id {line.id!r} is already used on line {first_line}. Give each line its own.")

    def _finished(self, line: Line) -> str | None:
        """Returns the fingerprint of the line's result, if the output has one."""
        row = self._ids.execute("select fingerprint from results where key = ?", (_blob(line.key),)).fetchone()
        if row and (not line.error or (line.has_unapplied_field and fingerprint.lacks_details(row[0]))):
            return row[0]
        return None

    def _note_if_cut_short(self, line: Line, settings: dict[str, Any]) -> None:
        prompt, cut = self._ids.execute("select prompt, cut from results where key = ?", (_blob(line.key),)).fetchone()
        room = min(settings.get("max_tokens") or inf, self._pipeline.maker.context - prompt)
        if 0 < cut < room and not line.more_prompts and not line.error:
            self._first_cut = self._first_cut if self._cut_short else line.id
            self._cut_short += 1

    def _any(self, rows: str) -> bool:
        return self._ids.execute(f"select 1 from {rows} limit 1").fetchone() is not None

    def _mark(self, line: Line, settings: dict[str, Any]) -> str:
        return fingerprint.of_result(self._model, settings, line, self._lossy)

    def _error_mark(self, line: Line) -> str:
        job = [self._model, self._sampling, asdict(self._style), self._pipeline.maker.context]
        return fingerprint.of_error(job, line)

    def _drop_outdated_errors(self) -> None:
        """Removes the error lines whose input line or job settings have changed, so that new results replace them."""
        if self._any("errors"):
            for line, _ in self._lines():
                self._ids.execute("update errors set current = 1 where fingerprint = ?", (self._error_mark(line),))
        outdated = "errors where not current"
        self._output.repair((lambda n: self._any(f"{outdated} and number = {n}")) if self._any(outdated) else None)

    def _requests(self, progress: Progress) -> Iterator[Request]:
        totals = self._pipeline.totals
        for line, settings in self._lines():
            if self._finished(line):
                totals.resumed += 1
                self._note_if_cut_short(line, settings)
                continue
            try:
                if line.error:
                    raise InputError(line.error)
                prompts = [line.prompt, *line.more_prompts]
                requests = [self._pipeline.maker.make(line.id, each, settings, line.style) for each in prompts]
            except InputError as error:
                self._refuse(line, str(error))
                progress.advance(1)
            else:
                requests[0].attached_bytes = len(repr(line.metadata))
                self._running |= dict.fromkeys(requests, (line, self._mark(line, settings), requests))
                yield from requests

    def _refuse(self, line: Line, reason: str) -> None:
        totals, mark = self._pipeline.totals, self._error_mark(line)
        totals.requests += 1
        totals.failed += 1
        self._show_error(line, reason)
        if not self._ids.execute("select 1 from errors where fingerprint = ?", (mark,)).fetchone():
            line.error = reason
            self._write(line.refusal(), mark)

    def _write(self, value: dict[str, Any], mark: str) -> None:
        self._output.append(value | {"fingerprint": mark})
        self._unsynced = True

    def _sync(self) -> None:
        if self._unsynced:
            self._output.sync()
            self._unsynced = False


def _blob(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
