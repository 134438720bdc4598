"""Loads a compiled module. Each is optional, because a machine may have no C++ compiler."""

import sys
from importlib import import_module, metadata
from typing import Any


def load_extension(name: str, version: int, contents: str) -> tuple[Any, str | None]:
    """Returns the module, and the reason why it cannot be used, or None. `contents` names it in that reason."""
    package = name.rpartition(".")[0]
    # `launch.py` imports the package from the checkout, but `pip install .` puts the compiled module in the installed
    # copy. So the installed folder is searched too.
    for installed in metadata.distributions(name="spd"):
        sys.modules[package].__path__.append(str(installed.locate_file(package.replace(".", "/"))))
    try:
        module = import_module(name)
    except ImportError:
        return None, f"{contents} were not built (install a C++ compiler, then reinstall spd)"
    return module, None if version == module.VERSION else f"{contents} were built from other sources (reinstall spd)"
