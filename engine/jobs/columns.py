"""Tells a dataset's columns apart: the prompt, the settings, and the data that is only copied to the output."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from spd.configs.schema import Config
from spd.engine.jobs.template import PromptTemplate
from spd.engine.protocols.lines import KNOWN_KEYS, OTHER_NAMES, PROMPT_KEYS, mistake_in, plain_name, unused_key
from spd.engine.protocols.openai import ENVELOPE_KEYS, is_batch_line
from spd.engine.protocols.records import Record
from spd.stages.errors import InputError, near_miss

log = logging.getLogger(__name__)

SETTING_KEYS = frozenset(KNOWN_KEYS) - {"id", *PROMPT_KEYS}


@dataclass
class Columns:
    prompt_field: str | None = None
    setting_fields: list[str] | None = None  # With None, a column's name decides.
    template: PromptTemplate | None = None

    @classmethod
    def of(cls, config: Config) -> "Columns":
        if config.prompt_template is None:
            return cls(config.prompt_field, config.setting_fields)
        if config.prompt_field:
            raise InputError("prompt_field and a prompt template each make the prompt. Leave one of them out.")
        return cls(None, config.setting_fields or [], PromptTemplate(config.prompt_template))

    def __post_init__(self) -> None:
        for name in self.setting_fields or ():
            if (plain := plain_name(name)) not in SETTING_KEYS:
                meant = OTHER_NAMES.get(plain) or near_miss(plain, SETTING_KEYS)
                advice = f"Call the column {meant!r}, or leave it out." if meant else "Leave it out."
                raise InputError(f"setting_fields has {name!r}, which is not a setting. {advice}")

    @cached_property
    def known(self) -> frozenset[str]:
        """The keys that mean something to a line."""
        listed = SETTING_KEYS if self.setting_fields is None else map(plain_name, self.setting_fields)
        return frozenset({"id", *PROMPT_KEYS, *listed})

    def read(self, record: Record) -> Record:
        if is_bare := isinstance(record.value, str):
            record = record._replace(value={"prompt": record.value})
        if not isinstance(record.value, dict):
            return record
        record = record._replace(row=record.row or record.value)
        if self.template:
            record = _rendered(record, self.template)._replace(is_derived=True)
        elif self.prompt_field and not is_bare:
            record = _renamed(record, self.prompt_field)._replace(is_derived=self.prompt_field != "prompt")
        if self.setting_fields is None:
            return record
        value = {plain_name(key) if key in self.setting_fields else key: each for key, each in record.value.items()}
        own = {*self.known, *(ENVELOPE_KEYS if is_batch_line(value) else ["question_id"])}
        data = {key: each for key, each in value.items() if key not in own}
        return record._replace(value={key: each for key, each in value.items() if key in own}, data=data)

    def check(self, records: Iterable[Record]) -> None:
        """A dataset was not written for spd, so a column that has a setting's name may be something else."""
        if self.template:
            self.template.check(records)
        if not self.setting_fields and (self.setting_fields is not None or not self.prompt_field):
            return
        found: dict[str, None] = {}
        for line in (record.value for record in records if isinstance(record.value, dict)):
            found |= dict.fromkeys(key for key in line if key not in found and _may_be_setting(key, line))
        if self.setting_fields is None and found:
            names = [plain_name(key) for key in found if plain_name(key) in SETTING_KEYS]
            listed = f", or setting_fields=[{','.join(names)}] if those are settings" if names else ""
            raise InputError(
                f"These columns of the input could be settings or data: {', '.join(map(repr, found)):.400}. Add "
                f"setting_fields=[] if all are data{listed}."
            )
        if absent := [name for name in self.setting_fields or () if plain_name(name) not in found]:
            log.warning("setting_fields has %s, for which no line of the input has a value.", ", ".join(absent))


def _may_be_setting(key: str, line: dict[str, Any]) -> bool:
    if key in SETTING_KEYS:
        return line[key] is not None and (key != "documents" or "messages" in line)
    return key not in KNOWN_KEYS and mistake_in(key, line) is not None


def _as_metadata(row: dict[str, Any]) -> dict[str, Any]:
    """Renames the columns that would pass for the prompt."""
    return {unused_key(key, row) if key in PROMPT_KEYS else key: cell for key, cell in row.items()}


def _rendered(record: Record, template: PromptTemplate) -> Record:
    try:
        prompt, error = template.render(record.value), None
    except InputError as failure:
        prompt, error = "", str(failure)
    return record._replace(value=_as_metadata(record.value) | {"prompt": prompt}, error=record.error or error)


def _renamed(record: Record, field: str) -> Record:
    """Moves the named field to the prompt's own key."""
    prompt, value = record.value.get(field), _as_metadata({k: v for k, v in record.value.items() if k != field})
    if field not in record.value:
        return record._replace(value=value, error=record.error or f"The line has no {field!r}. Add it.")
    kinds = {dict: "messages", int: "prompt_token_ids", str: "turns"}
    key = kinds.get(type(prompt[0]), "prompt") if isinstance(prompt, list) and prompt else "prompt"
    return record._replace(value=value | {key: prompt})
