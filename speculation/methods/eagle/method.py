"""`speculation=eagle`: drafts with a published EAGLE-3 network."""

from dataclasses import replace
from functools import partial

from spd.speculation.method import Method, MethodSetup
from spd.speculation.methods.eagle.checkpoint import read_eagle
from spd.speculation.methods.eagle.network import EagleNetwork
from spd.speculation.methods.eagle.stepping import stepping
from spd.stages.errors import InputError

reads = ("head", "passes")


def from_settings(setup: MethodSetup) -> Method:
    if not setup.settings.head:
        raise InputError("speculation=eagle needs speculation.head=, the folder or hub id of an EAGLE-3 drafter.")
    stored = read_eagle(setup.settings.head, setup.source, setup.spec)
    method = stepping("eagle", setup, partial(EagleNetwork, stored), stored.needs(setup.spec), stored.parameters)
    return replace(method, reported={"head": stored.origin})
