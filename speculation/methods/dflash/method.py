"""`speculation=dflash`: drafts with a published DFlash or DSpark network, and the lookup."""

from dataclasses import replace
from functools import partial

from spd.speculation.method import Method, MethodSetup
from spd.speculation.methods.dflash.checkpoint import read_dflash
from spd.speculation.methods.dflash.drafter import BlockDrafter
from spd.speculation.methods.lookup.method import with_lookup
from spd.speculation.policy.schedules import block_by_block, cost_per_tick
from spd.stages.errors import InputError

reads = ("head", "passes")


def from_settings(setup: MethodSetup) -> Method:
    if not setup.settings.head:
        raise InputError("speculation=dflash needs speculation.head=, the folder or hub id of a DFlash or a DSpark.")
    stored, method = read_dflash(setup.settings.head, setup.source, setup.spec), block_by_block("dflash", setup)
    cost = cost_per_tick(method, stored.parameters + setup.spec.lm_head_cost)
    needs = replace(stored.needs(setup.spec), rows=stored.block, scratch_slots=1, parameters_per_tick=cost)
    return with_lookup(
        replace(method, needs=needs, make_drafter=partial(BlockDrafter, stored), reported={"head": stored.origin})
    )
