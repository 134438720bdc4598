"""Fills a recipe's own dataclass from the `train` settings.

The file name of a saved training state contains a digest of that dataclass, so the class's name and the order of its
fields must not change.
"""

from dataclasses import asdict, fields
from typing import Any, TypeVar

from spd.configs.schema import Config
from spd.speculation.registry import unread_settings
from spd.stages.errors import InputError

MAY_BE_ZERO = ("seed", "updates")


S = TypeVar("S", bound=Any)


def settings_for(kind: type[S], config: Config, speculation_keys: tuple[str, ...], reads_checker: bool = False) -> S:
    """Builds a `kind` from the `train` settings, and raises InputError for any setting that this training ignores.

    `speculation_keys` are the `speculation` settings that it does read.
    """
    method = config.speculation.method
    known = [field.name for field in fields(kind)]
    if config.output is None:
        raise InputError("task=train needs output=, the folder to write the weights to.")
    given = {name: value for name, value in asdict(config.train).items() if value is not None}
    unread = [f"train.{name}" for name in given if name not in known]
    unread += [f"speculation.{name}" for name in unread_settings(config.speculation, speculation_keys)]
    if config.checker is not None and not reads_checker:
        unread.append("checker")
    if unread:
        raise InputError(f"{unread[0]} has no effect on task=train speculation={method}. Leave it out.")
    for name, value in given.items():
        if name != "anchors" and not (value > 0 or (name in MAY_BE_ZERO and value == 0)):
            raise InputError(f"train.{name} must be above 0, not {value}.")
    return kind(**given)
