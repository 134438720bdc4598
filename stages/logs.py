"""The form of a line of the log, in every process."""

import logging
import sys


def to_stderr(kind: type[logging.Formatter] = logging.Formatter) -> logging.Handler:
    """A log that goes to a file is read later, so each of its lines has the time."""
    handler, time = logging.StreamHandler(), "" if sys.stderr.isatty() else "[%(asctime)s] "
    handler.setFormatter(kind(f"spd: {time}%(message)s", "%Y-%m-%d %H:%M:%S"))
    return handler
