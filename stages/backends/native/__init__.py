"""The compiled CPU kernels. `MISSING` says why they cannot be used, and is None if they loaded."""

from spd.stages.extension import load_extension

INTERFACE_VERSION = 7  # must equal kInterfaceVersion in interface.h

kernels, MISSING = load_extension(f"{__name__}._kernels", INTERFACE_VERSION, "the native CPU kernels")
