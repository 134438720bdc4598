"""Runs a job file: checks it against what is already done, then answers the rest."""

import logging
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from spd.engine.core.totals import finish_reasons
from spd.engine.jobs import fingerprint
from spd.engine.jobs.forecast import Forecast
from spd.engine.jobs.output import Output, OutputChanged, OutputError
from spd.engine.jobs.paths import lines_path
from spd.engine.jobs.resume import Resume
from spd.engine.jobs.unfinished import Unfinished
from spd.engine.jobs.work import Work
from spd.engine.protocols.lines import Line, read_line
from spd.engine.protocols.openai import BatchLine, is_batch_line
from spd.engine.protocols.records import Record
from spd.engine.requests.prompts import Style
from spd.engine.requests.request import Request
from spd.engine.runtime.pipeline import Pipeline
from spd.stages.errors import InputError, one_line
from spd.stages.progress import Progress

log = logging.getLogger(__name__)

MOST_ERRORS_SHOWN = 10
CONFIRM_SECONDS = 0.1  # A stop may come in the middle of a tick, so it saves what was last confirmed between two.


def read_lines(file: Iterable[Record], style: Style, all_turns: bool = False) -> Iterator[Line]:
    return (line for _, line in _read(file, style, all_turns))


def _read(file: Iterable[Record], style: Style, all_turns: bool) -> Iterator[tuple[Record, Line]]:
    kind = Line
    for record in file:
        if isinstance(record.value, dict):  # an unreadable line gets its error in the format of the line before it
            kind = BatchLine if is_batch_line(record.value) else Line
        line = kind(record.line, record.number, style=style, all_turns=all_turns, file=record.file)
        yield record, read_line(record, line)


def read_shard(text: str | None) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "0/1" if text is None else text)
    if not found or int(found[1]) >= int(found[2]):
        raise InputError(f"shard={text} must be k/n, with k from 0 to n - 1. For example, 0/2 and 1/2 share a job.")
    return int(found[1]), int(found[2])


class Job:
    """One run of a job file. Making it checks the file against the output, before the model needs to be loaded."""

    def __init__(
        self, pipeline: Pipeline, file: Iterable[Record], output: Output, sampling: dict[str, Any], style: Style
    ) -> None:
        self._pipeline, self._file, self._output = pipeline, file, output
        self._sampling, self._style, self._limit = sampling, style, pipeline.config.limit
        named = Path(str(pipeline.config.output))
        self._table = named if lines_path(named) != named else None
        self._shard, self._shards = read_shard(pipeline.config.shard)
        self._resume = Resume(pipeline, output, sampling, style)
        self._ledger = self._resume.ledger
        self._unfinished = Unfinished(output.path, pipeline.config.checkpoint_seconds)
        self._kept = 0  # the lines that keep a result although they are no longer valid
        self._running: dict[Request, Work] = {}
        self._handled = 0  # the lines that the progress display has yet to count
        self._forecast = Forecast()
        self._left: float | None = None  # its latest estimate, in seconds
        self._confirmed_at = 0.0
        self._unsynced = False
        self._total, self._done = self._resume.check(self._lines())

    def run(self, echo: bool = False) -> None:
        """Answers the remaining lines. With `echo`, each request's first sequence also streams to stdout."""
        totals = self._pipeline.totals
        totals.requests = totals.failed = totals.resumed = 0  # A job that has started over counts its lines again.
        self._resume.begin((line, settings) for _, line, settings in self._all_lines())
        self._unfinished.load(self._may_be_open)
        with Progress("job", self._total, "requests", self._done, shown=not echo) as progress, closing(self._ledger):
            try:
                self._answer_all(progress, echo)
            except BaseException:
                self._save_unfinished()
                for request in self._running:
                    totals.add_stopped(request)
                with suppress(OutputChanged, OutputError):  # The next run does it otherwise.
                    self._resume.end()
                raise
            self._save_unfinished()
            self._resume.end()
            if self._table:
                from spd.engine.jobs.table_output import write_table  # Importing Arrow takes time and memory.

                write_table(self._table, self._output.path, self._in_order)
            else:
                self._output.put_schema_first()
        if self._kept > MOST_ERRORS_SHOWN:
            log.warning("%d lines in all keep their answers although they are no longer valid.", self._kept)

    def _answer_all(self, progress: Progress, echo: bool) -> None:
        engine = self._pipeline.engine
        with closing(engine.run(engine.in_order(self._requests(progress)), yields_failed=True)) as ticks:
            for finished in ticks:
                for request in self._running if echo else ():
                    if stream := request.sequences[0].stream:
                        print(stream.take(), end="\n" if request in finished else "", flush=True)
                for request in finished:
                    work = self._running.pop(request)
                    work.waiting -= 1
                    self._forecast.finished(request)
                    for following in self._advance(work):
                        engine.add(following)
                self._sync()
                is_due = self._unfinished.is_due
                if is_due or time.monotonic() >= self._confirmed_at + CONFIRM_SECONDS:
                    self._confirmed_at = time.monotonic()
                    engine.confirm()
                if is_due:
                    self._unfinished.save()
                if self._handled or progress.is_due:
                    self._show(progress)
        self._output.sync()

    def _save_unfinished(self) -> None:
        """Saves before the run ends. If a peer's exit is what ends it, torchrun's SIGTERM may arrive meanwhile."""
        try:
            self._unfinished.save()
        except BaseException:
            self._unfinished.save()
            raise

    def _show(self, progress: Progress) -> None:
        totals, parts = self._pipeline.totals, []
        if left := self._pipeline.engine.prompt_tokens_left:
            parts.append(f"prefilling ({left:,} prompt tokens left)")
        parts.append(f"{totals.tokens_so_far / progress.seconds:.1f} tokens/s")
        if totals.acceptance is not None:
            parts.append(f"acceptance {totals.acceptance:.2f}")
        parts += filter(None, [finish_reasons(vars(totals))])
        if progress.is_due:
            lines = progress.left - self._handled - len(set(self._running.values()))
            self._left = self._forecast.seconds(self._running, lines, totals.tokens_so_far / progress.seconds)
        progress.advance(self._handled, ", ".join(parts), self._left, self._forecast.is_upper_bound)
        self._handled = 0

    def _may_be_open(self, key: str) -> bool:
        """The lines beyond a limit have not been read."""
        return self._ledger.is_open(key) or (self._limit is not None and not self._ledger.is_claimed(key))

    def _lines(self) -> Iterator[tuple[Line, dict[str, Any]]]:
        """Yields the lines that this run answers."""
        own = islice(self._all_lines(), self._shard, self._limit, self._shards)
        return ((line, settings) for _, line, settings in own)

    def _all_lines(self) -> Iterator[tuple[Record, Line, dict[str, Any]]]:
        """Yields each line with its resolved settings. If lines share an id, all after the first valid one fail.

        That holds across shards, so that their outputs together are the output of the whole job.
        """
        for place, (record, line) in enumerate(_read(self._file, self._style, self._pipeline.config.all_turns)):
            if self._table:
                if isinstance(line, BatchLine):
                    raise InputError(f"{line.place} is an OpenAI batch line, whose answer is no row. Write to .jsonl.")
                line.metadata = {}  # The table takes it from the input.
            settings: dict[str, Any] = {}
            if not line.error:
                try:
                    settings = line.resolve(self._pipeline.maker, self._sampling)
                    self._ledger.claim_id(place, line)
                except InputError as error:
                    line.error = str(error)
            yield record, line, settings

    def _in_order(self) -> Iterator[tuple[Record | None, dict[str, Any]]]:
        return self._resume.in_order((record, line) for record, line, _ in self._all_lines())

    def _requests(self, progress: Progress) -> Iterator[Request]:
        resume = self._resume
        for line, settings in self._lines():
            result = resume.result(line)
            earlier = resume.to_go_on(result, line, settings) if result else []
            if result and not earlier:
                self._keep(line)
            elif line.error:
                self._refuse(line, line.error)
            elif line.later_turns and resume.has_error(line):  # It would fail at the same turn.
                self._refuse(line, "It failed in an earlier run, and has not changed.")
            else:
                yield from self._advance(Work(line, settings, [resume.mark(line, settings)], earlier))
            if self._handled:
                self._show(progress)

    def _keep(self, line: Line) -> None:
        self._pipeline.totals.resumed += 1
        self._unfinished.drop(line.key)
        if line.error:
            self._handled += 1
            self._kept += 1
            if self._kept <= MOST_ERRORS_SHOWN:
                log.warning("%s keeps its answer, but would now fail: %s", line.place, one_line(line.error))

    def _advance(self, work: Work) -> list[Request]:
        """Returns the line's next requests, once its last ones have finished. If there are none, it writes the line."""
        line, pipeline = work.line, self._pipeline
        while not work.waiting:
            if work.failure:
                self._refuse(line, work.failure, work.turns[:-1], fingerprint.TRY_AGAIN)
            elif work.is_complete and work.is_as_before:
                self._keep(line)
            elif work.is_complete:
                self._count(failed=False)
                self._write(line.answer(work.turns, pipeline.config.model, pipeline.maker.tokenizer), work.marks[0])
                self._resume.answered_anew(line)
            else:
                try:
                    requests = self._begin_turn(work)
                except InputError as error:
                    self._refuse(line, str(error), work.turns)
                else:
                    if requests:
                        return requests
                    continue
            self._unfinished.drop(line.key)
            work.close()
            break
        return []

    def _begin_turn(self, work: Work) -> list[Request]:
        """Returns those of the next turn's requests that an earlier run did not finish."""
        line, unfinished, before = work.line, self._unfinished, sum(map(len, work.turns))
        requests = work.next_turn(self._pipeline.maker)
        if not before and unfinished.has_any(line.key) and not unfinished.has(line.key, work.marks[0], requests):
            if mark := self._resume.format1_mark(line, work.settings, lambda x: unfinished.has(line.key, x, requests)):
                work.marks.append(mark)
            else:
                log.warning("%s has changed since its unfinished answer was saved, so it starts again.", line.place)
        pieces = work.earlier_pieces()
        for number, request in enumerate(requests, before):
            request.lossless = self._pipeline.method.lossless
            self._pipeline.totals.resumed_tokens += unfinished.follow(line.key, work.marks, number, request, pieces)
        requests = [request for request in requests if request.unfinished]
        self._running |= dict.fromkeys(requests, work)
        work.waiting = len(requests)
        self._forecast.begun(requests, is_new_line=not before)
        return requests

    def _refuse(self, line: Line, reason: str, done: list[list[Request]] | None = None, mark: str = "") -> None:
        """Writes an error line, unless the output has this very one, or a result. `done` has the turns before it."""
        self._count(failed=True)
        if self._pipeline.totals.failed <= MOST_ERRORS_SHOWN:
            log.warning("%s: %s", line.place, one_line(reason))
        if not self._resume.result(line) and (mark or not self._resume.has_error(line)):
            mark = mark or self._resume.error_mark(line)
            line.error = reason
            self._write(line.refusal() | (line.turn_results(done) if done else {}), mark)

    def _count(self, failed: bool) -> None:
        self._handled += 1
        self._pipeline.totals.requests += 1
        self._pipeline.totals.failed += failed

    def _write(self, value: dict[str, Any], mark: str) -> None:
        self._output.append(value | {"fingerprint": mark})
        self._unsynced = True

    def _sync(self) -> None:
        if self._unsynced:
            self._output.sync()
            self._unsynced = False
