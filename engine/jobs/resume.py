"""Compares a job's lines with what its output already holds."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import takewhile
from math import inf
from typing import Any, NoReturn

from spd.engine.jobs import fingerprint, format1
from spd.engine.jobs.earlier import Earlier, earlier_samples
from spd.engine.jobs.ledger import Ledger
from spd.engine.jobs.model_hash import model_hash
from spd.engine.jobs.output import Output, Written
from spd.engine.protocols.lines import Line
from spd.engine.protocols.records import Record
from spd.engine.requests.prompts import Style
from spd.engine.runtime.pipeline import Pipeline
from spd.stages.errors import InputError

log = logging.getLogger(__name__)

MOST_IDS_SHOWN = 10

Lines = Iterable[tuple[Line, dict[str, Any]]]  # each with its resolved settings


class Resume:
    def __init__(self, pipeline: Pipeline, output: Output, sampling: dict[str, Any], style: Style) -> None:
        self._maker, self._output, self._job = pipeline.maker, output, [sampling, asdict(style)]
        self._model, self._lossy = model_hash(pipeline), pipeline.method.lossy
        self._format1 = format1.Format1(pipeline, sampling)
        self._misread: list[Any] = []  # the ids of some lines that an earlier release read otherwise
        self.ledger = Ledger()
        self.ledger.note_output(output.written())

    def check(self, lines: Lines) -> tuple[int, int]:
        """Returns how many lines there are, and how many the output answers. Raises if it answers them otherwise.

        It needs no weights and does not modify the output, so a mismatch is reported at once and does no harm.
        """
        total = done = 0
        for line, settings in lines:
            total += 1
            if not line.error and (result := self.ledger.answered(line.key)):
                done += not self._may_go_on(self._compared(result, line, settings), settings)
        for version, model in self.ledger.models():
            if model != self._model_in(version):
                self._refuse("other ids", fingerprint.PARTS[:1])
        if self._misread:
            log.warning(
                "An earlier release answered some lines without all of their settings, or sampled because of a filter "
                "that is off, such as the ids %s. Those answers are kept. To have them anew, delete them from %s.",
                self._misread, self._output.path,
            )  # fmt: skip
        return total, done

    def result(self, line: Line) -> Written | None:
        """Returns the line's result, even if the line is no longer valid, unless a valid one has the same id."""
        return None if line.error and self.ledger.is_claimed(line.key) else self.ledger.answered(line.key)

    def to_go_on(self, result: Written, line: Line, settings: dict[str, Any]) -> list[list[Earlier]]:
        """Returns the result's samples if one was cut by a limit that is now higher, and otherwise nothing."""
        samples = self._compared(result, line, settings) if result.is_cut and not line.error else []
        return samples if self._may_go_on(samples, settings) else []

    def mark(self, line: Line, settings: dict[str, Any]) -> str:
        return fingerprint.of_result(self._model, settings, line, self._lossy)

    def format1_mark(self, line: Line, settings: dict[str, Any], fits: Callable[[str], bool]) -> str | None:
        match = self._format1.find([(line, settings)], fits)
        return match.mark if match else None

    def error_mark(self, line: Line, version: str = fingerprint.VERSION) -> str:
        return fingerprint.of_error(version, [self._model_in(version), *self._job, self._maker.context], line)

    def has_error(self, line: Line) -> bool:
        """Whether the output has an error for this very line."""
        return any(map(self.ledger.has_error, self._error_marks(line)))

    def answered_anew(self, line: Line) -> None:
        """Outdates what the output had for the line before. Call it once the new result has been written."""
        if result := self.result(line):
            self.ledger.outdate(result)
        for mark in self._error_marks(line):
            self.ledger.outdate_errors(mark)

    def begin(self, lines: Lines) -> None:
        """Repairs the output, and removes the errors of lines that have a result or whose cause may have gone."""
        self._output.repair()
        self.ledger.outdate_errors()
        for line, _ in lines if self.ledger.error_versions else ():
            for mark in () if self.result(line) else self._error_marks(line):
                self.ledger.keep_error(mark)
        if self.ledger.is_outdated():
            self._output.remove(self.ledger.is_outdated)
            self.ledger.note_output(self._output.written())

    def end(self) -> None:
        if self.ledger.is_outdated():
            self._output.remove(self.ledger.is_outdated)

    def in_order(self, lines: Iterable[tuple[Record, Line]]) -> Iterator[tuple[Record | None, dict[str, Any]]]:
        """Yields the output's entry for each line that has one, and then the results of lines that are gone."""
        ledger, read = self.ledger, self._output.read
        ledger.note_output(self._output.written())
        for record, line in takewhile(lambda _: not ledger.is_empty, lines):
            errors = (each for each in ledger.failures(line.key) if read(each).get("line") == line.line)
            if entry := self.result(line) or next(errors, None):
                ledger.forget(entry)
                yield record, read(entry)
        yield from ((None, read(entry)) for entry in ledger.results())

    def _error_marks(self, line: Line) -> list[str]:
        return [self.error_mark(line, version) for version in self.ledger.error_versions]

    def _model_in(self, version: str) -> str:
        return self._format1.model if version == format1.VERSION else self._model

    def _compared(self, result: Written, line: Line, settings: dict[str, Any]) -> list[list[Earlier]]:
        """Raises unless the line would get this result again, or a longer one. Returns its samples, if they matter."""
        earlier, limit, what = result.fingerprint, settings["max_tokens"], f"id {line.id!r} ({line.place})"
        if not earlier.startswith(format1.VERSION):
            if changed := fingerprint.changes(earlier, self.mark(line, settings)):
                self._refuse(what, changed)
            then = None
        elif (match := self._format1.of_result(earlier, line, settings)) is None:
            self._refuse(what, fingerprint.changes(earlier, self._format1.mark(line, settings)))
        elif match.was_misread:
            self._misread += [line.id][: MOST_IDS_SHOWN - len(self._misread)]
            return []
        else:
            then = match.max_tokens
        if limit is None and not result.is_cut:
            return []
        samples = earlier_samples(self._output.read(result), line, settings, then)
        if limit is not None and any(sample.tokens > limit for turn in samples for sample in turn):
            self._refuse(what, ["sampling settings (max_tokens, to below that answer's length)"])
        return samples

    def _may_go_on(self, samples: list[list[Earlier]], settings: dict[str, Any]) -> bool:
        limit = inf if settings.get("max_tokens") is None else settings["max_tokens"]
        cut = (sample for turn in samples for sample in turn if sample.is_cut)
        has_room = any(each.tokens < min(limit, self._maker.context - each.prompt_tokens) for each in cut)
        return has_room and not fingerprint.fits_prompt(settings)

    def _refuse(self, what: str, changed: Iterable[str]) -> NoReturn:
        raise InputError(
            f"{self._output.path} already answers {what}, but its {' and its '.join(changed)} changed since. To "
            "resume, go back to what you had; to start afresh, choose another output or delete this one."
        )
