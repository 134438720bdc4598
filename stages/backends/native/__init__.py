"""The compiled CPU kernels. `MISSING` says why they cannot be used, and is None if they loaded."""

import importlib
from importlib import metadata
from typing import Any

INTERFACE_VERSION = 2  # must equal kInterfaceVersion in interface.h

# `launch.py` imports this package from the checkout, but `pip install .` puts the compiled module in the installed
# copy. So the installed folder is searched too.
__path__ += [str(found.locate_file("spd/stages/backends/native")) for found in metadata.distributions(name="spd")]

kernels: Any = None
MISSING: str | None = None
try:
    kernels = importlib.import_module(f"{__name__}._kernels")
except ImportError:
    MISSING = "the native CPU kernels were not built (install a C++ compiler, then reinstall spd)"
else:
    if kernels.VERSION != INTERFACE_VERSION:
        MISSING = "the native CPU kernels were built from other sources (reinstall spd)"
