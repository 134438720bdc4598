"""`prompt_template`: makes a row's prompt from its columns, in Jinja's sandbox. A cell is only ever a value."""

from collections.abc import Iterable
from math import isnan
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from spd.engine.protocols.lines import plain_name
from spd.engine.protocols.records import Record
from spd.stages.errors import InputError, near_miss

ROW = "row"  # All the columns, for those whose names are no identifiers.


class Absent(StrictUndefined):
    """A column that this row lacks. It may be tested for, and not printed."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _printable(value: Any) -> Any:
    if value is None or (isinstance(value, float) and isnan(value)):
        raise ValueError("a cell that it prints is null")
    return value


class PromptTemplate:
    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(undefined=Absent, finalize=_printable)
        environment.globals = {"range": environment.globals["range"]}  # The others would hide columns' absence.
        environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
        try:
            tree = environment.parse(source)
            self._variables = meta.find_undeclared_variables(tree)
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(f"Line {error.lineno} of the prompt template is not Jinja: {error}. Mend it.") from None
        if not self._variables:
            raise InputError("The prompt template uses no column. Write a column's name as in {{ question }}.")
        keys = (each.arg for each in tree.find_all(nodes.Getitem) if each.node == nodes.Name(ROW, "load"))
        self.columns = self._variables - {ROW} | {str(key.value) for key in keys if isinstance(key, nodes.Const)}

    def render(self, row: dict[str, Any]) -> str:
        """A column is also found in another letter case, and with underscores for its spaces."""
        plain = {plain_name(name): cell for name, cell in row.items()}
        cells = {name: plain[plain_name(name)] for name in self.columns if plain_name(name) in plain} | row
        try:
            return self._template.render({ROW: cells} | cells)
        except Exception as error:  # a template may raise anything
            raise InputError(
                f"The prompt template fails on this row: {error!s:.200}. Fill the cell, or test it with {{% if %}}."
            ) from None

    def check(self, records: Iterable[Record]) -> None:
        """Raises unless the input has every column that the template names, and some row gives a prompt."""
        found: dict[str, str] = {}
        first_error, has_prompt = None, False
        for record in records:
            found |= {plain_name(name): name for name in record.row or ()}
            first_error, has_prompt = first_error or record.error, has_prompt or not record.error
            if has_prompt and all(plain_name(name) in found for name in self.columns):
                return
        if found and (missing := sorted(name for name in self.columns if plain_name(name) not in found)):
            meant = near_miss(missing[0], found)
            raise InputError(
                f"The prompt template uses the column {missing[0]!r}, and the input has only "
                f"{[*found.values()]!r:.400}. " + (f"Did you mean {found[meant]!r}?" if meant else "Use those.")
            )
        raise InputError(f"No row of the input gives a prompt. {first_error or 'It has no rows.'}")
