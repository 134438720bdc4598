"""`speculation=lookup`, and `speculation=auto`, which merges the lookup's guesses with an SPD head's."""

import logging
from typing import TYPE_CHECKING

from spd.speculation.drafter import MOST_GUESSES, Drafter
from spd.speculation.lookup import native
from spd.speculation.lookup.drafter import LookupDrafter, NativeLookupDrafter
from spd.speculation.method import DriverContext, Method, MethodSetup
from spd.speculation.registry import count_setting
from spd.speculation.spd.method import SpdMethod, find_head
from spd.stages.errors import InputError

if TYPE_CHECKING:
    from spd.speculation.training.recipe import Recipe

log = logging.getLogger(__name__)


class AutoMethod(SpdMethod):
    @classmethod
    def from_settings(cls, setup: MethodSetup) -> Method:
        head = find_head(setup)
        ratio = setup.settings.rule == "ratio"
        if head is None and (ratio or count_setting(setup.settings, "passes", default=0)):
            key = "rule" if ratio else "passes"
            raise InputError(f"speculation.{key} has no effect without an SPD head. Leave it out, or name a head.")
        if ratio:  # The ratio rule needs the distribution that a draft was sampled from, and a lookup has none.
            return SpdMethod.with_head("spd", head, setup)
        return cls.with_head("auto" if head else "lookup", head, setup)

    def drafter(self, context: DriverContext) -> Drafter:
        if native.MISSING:
            log.warning("The lookup runs in Python, which slows wide ticks: %s.", native.MISSING)
        kind = LookupDrafter if native.MISSING else NativeLookupDrafter
        return kind(self.head_drafter(context, MOST_GUESSES), may_rest=self.tuned)


class LookupMethod(AutoMethod):
    reads = ()

    @classmethod
    def from_settings(cls, setup: MethodSetup) -> Method:
        return cls.with_head("lookup", None, setup)

    @classmethod
    def recipe(cls) -> "type[Recipe] | None":
        return None
