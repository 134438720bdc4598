"""The methods that `speculation=` can name, and the checks that they share.

Methods are imported only when they are asked for, so that the command line can list them without PyTorch.
"""

from dataclasses import asdict
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from spd.configs.schema import SpeculationConfig
from spd.stages.errors import InputError

if TYPE_CHECKING:
    from spd.speculation.method import Method, MethodSetup

METHODS = {
    "auto": "spd.speculation.methods.auto",
    "none": "spd.speculation.method:Method",
    "spd": "spd.speculation.methods.spd.method",
    "lookup": "spd.speculation.methods.lookup.method",
    "draft": "spd.speculation.methods.draft.method",
    "minedraft": "spd.speculation.methods.minedraft",
    "flexdraft": "spd.speculation.methods.flexdraft.method",
    "cospec": "spd.speculation.methods.cospec.method",
    "eagle": "spd.speculation.methods.eagle.method",
    "dflash": "spd.speculation.methods.dflash.method",
    "mtp": "spd.speculation.methods.mtp.method",
}


class Entry(Protocol):
    """What a line of `METHODS` names: a module, or a subclass of `Method`."""

    reads: tuple[str, ...]  # The `speculation` settings that the method uses, besides `width`.
    recipe: str | None  # The `Recipe` with which `task=train` makes its weights, as module:name. It may be left out.

    def from_settings(self, setup: "MethodSetup") -> "Method":
        """Raises InputError for settings that cannot work."""


def entry(name: str) -> Entry:
    if name not in METHODS:
        raise InputError(f"speculation={name} is not known. Use one of: {', '.join(METHODS)}.")
    return resolve_name(METHODS[name])


def recipe_of(name: str) -> type | None:
    recipe = getattr(entry(name), "recipe", None)
    return resolve_name(recipe) if recipe else None


def unread_settings(settings: SpeculationConfig, read: tuple[str, ...]) -> list[str]:
    """Returns the keys that the user has changed from their defaults but that are not in `read`."""
    given = (key for key, value in asdict(settings).items() if value != getattr(SpeculationConfig, key))
    return [key for key in given if key not in ("method", *read)]


def choose_method(setup: "MethodSetup") -> "Method":
    from spd.stages.weights.quantising import PACKINGS

    settings, packings = setup.settings, (*PACKINGS, "none")
    method = entry(settings.method)
    if settings.rule not in ("seeded", "ratio"):
        raise InputError(f"speculation.rule={settings.rule} is not known. Use seeded or ratio.")
    if settings.draft_quantization not in (None, *packings):
        raise InputError(
            f"speculation.draft_quantization={settings.draft_quantization} is not known. "
            f"Use one of: {', '.join(packings)}."
        )
    for key in unread_settings(settings, ("width", *method.reads)):
        readers = " or ".join(name for name in METHODS if key in entry(name).reads)
        raise InputError(
            f"speculation.{key} has no effect on speculation={settings.method}. Leave it out, or use {readers}."
        )
    return method.from_settings(setup)


def count_setting(settings: SpeculationConfig, key: str, default: int, least: int = 0) -> int:
    """Returns a setting that must be a whole number, or `default` if it is not set."""
    value = getattr(settings, key)
    if value is not None and (type(value) is not int or value < least):
        raise InputError(f"speculation.{key} must be {least} or more, not {value!r}.")
    return default if value is None else value
