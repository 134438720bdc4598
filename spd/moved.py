"""Keeps the old import paths of modules that have moved since a release. Each is an alias of the new module."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "spd.engine.answers": "spd.engine.jobs.answers",
    "spd.engine.assembly": "spd.engine.runtime.rank",
    "spd.engine.doctor": "spd.engine.tasks.doctor",
    "spd.engine.driver": "spd.engine.core.driver",
    "spd.engine.generate": "spd.engine.tasks.generate",
    "spd.engine.memory": "spd.engine.planning.memory",
    "spd.engine.params": "spd.engine.requests.params",
    "spd.engine.pipeline": "spd.engine.runtime.pipeline",
    "spd.engine.plan": "spd.engine.planning.plan",
    "spd.engine.progress": "spd.stages.progress",
    "spd.engine.prompts": "spd.engine.requests.prompts",
    "spd.engine.report": "spd.engine.core.totals",
    "spd.engine.request": "spd.engine.requests.request",
    "spd.engine.scheduler": "spd.engine.core.scheduler",
    "spd.engine.text": "spd.engine.requests.text",
    "spd.engine.trace": "spd.engine.runtime.trace",
    "spd.engine.training.folder": "spd.speculation.training.folder",
    "spd.engine.training.run": "spd.engine.tasks.train",
    "spd.engine.worker": "spd.engine.core.worker",
    "spd.speculation.budget": "spd.speculation.policies.budget",
    "spd.speculation.corpus": "spd.speculation.training.corpus",
    "spd.speculation.files": "spd.speculation.training.files",
    "spd.speculation.fitting": "spd.speculation.training.fitting",
    "spd.speculation.growth": "spd.speculation.policies.growth",
    "spd.speculation.muon": "spd.speculation.training.muon",
    "spd.speculation.policy": "spd.speculation.policies.base",
    "spd.speculation.rounds": "spd.speculation.policies.rounds",
    "spd.stages.attention": "spd.stages.backends.torch.attention",
    "spd.stages.backend": "spd.stages.backends.interface",
    "spd.stages.delta": "spd.stages.layers.delta",
    "spd.stages.experts": "spd.stages.layers.experts",
    "spd.stages.graphs": "spd.stages.backends.graphs",
    "spd.stages.kernels": "spd.stages.backends.choice",
    "spd.stages.loader": "spd.stages.loading.loader",
    "spd.stages.native": "spd.stages.backends.native",
    "spd.stages.native.backend": "spd.stages.backends.native.backend",
    "spd.stages.source": "spd.stages.loading.source",
    "spd.stages.torch_backend": "spd.stages.backends.torch.backend",
    "spd.stages.weights": "spd.stages.loading.weights",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
