"""Keeps the old names of modules that have moved since a release: each imports as the new module itself."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "spd.stages.attention": "spd.stages.backends.torch.attention",
    "spd.stages.backend": "spd.stages.backends.interface",
    "spd.stages.graphs": "spd.stages.backends.graphs",
    "spd.stages.kernels": "spd.stages.backends.choice",
    "spd.stages.native": "spd.stages.backends.native",
    "spd.stages.native.backend": "spd.stages.backends.native.backend",
    "spd.stages.torch_backend": "spd.stages.backends.torch.backend",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
