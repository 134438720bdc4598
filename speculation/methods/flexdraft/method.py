"""`speculation=flexdraft`: mask rows draft a whole block at once, in the target's own last layers."""

from dataclasses import replace

from spd.speculation.method import Method, MethodSetup, Needs
from spd.speculation.methods.flexdraft.checkpoint import FLEX
from spd.speculation.methods.flexdraft.drafter import FlexDrafter, Rounds
from spd.speculation.methods.lookup.method import with_lookup
from spd.speculation.policy.schedules import block_by_block, in_rounds
from spd.speculation.registry import count_setting
from spd.stages.errors import InputError

reads = ("head", "parallel_batch", "confidence", "calibrate", "passes")
recipe = "spd.speculation.methods.flexdraft.recipe:FlexRecipe"

# Parallel mode is used up to this many running sequences. The CPU's value is measured; the GPU's is the paper's.
PARALLEL_BATCH = {"cpu": 0, "cuda": 2}
CONFIDENCE = 0.01


def from_settings(setup: MethodSetup) -> Method:
    settings, rounds, calibrate = setup.settings, _rounds(setup), setup.settings.calibrate is not False
    config, tensors = FLEX.read(FLEX.find(settings.head, setup.source, setup.spec, setup.read_weights), "mask")
    if rounds and (settings.width or 0) > config.block:
        raise InputError(
            f"speculation.width={settings.width} is more than these weights' block of {config.block}. "
            "Lower it, or train with a larger speculation.width."
        )
    lm_head = len(tensors["token_ids"]) * len(tensors["mask"])
    needs = Needs(
        stored_parameters=sum(x.numel() for x in tensors.values()) + lm_head,
        shared_layers=config.layers,
        rows=config.block,
        scratch_slots=config.block,  # Each row of a packet may be followed by a block of mask rows.
        parameters_per_tick=config.layers * setup.spec.layer_costs[-1],
    )
    method = in_rounds(setup, config.block) if rounds else block_by_block("flexdraft", setup)
    length = (method.width if rounds else config.block) - 1
    method = replace(
        method,
        needs=needs,
        make_drafter=lambda context: FlexDrafter(config, tensors, context, length, calibrate, rounds),
        reported={"head": settings.head or "the bundled weights", "calibrate": calibrate},
    )
    if rounds:
        return replace(method, reported=method.reported | rounds._asdict())
    return with_lookup(replace(method, reported=method.reported | dict.fromkeys(Rounds._fields)))


def _rounds(setup: MethodSetup) -> Rounds | None:
    """The paper's decoding in rounds is chosen by either of its two settings."""
    settings = setup.settings
    if settings.parallel_batch is None and settings.confidence is None:
        return None
    if settings.passes is not None:
        raise InputError(
            "speculation.passes has no effect on rounds, which parallel_batch and confidence choose. Leave one out."
        )
    confidence = CONFIDENCE if settings.confidence is None else settings.confidence
    if not 0 <= confidence <= 1:
        raise InputError(f"speculation.confidence must be from 0 to 1, not {settings.confidence}.")
    return Rounds(count_setting(settings, "parallel_batch", default=PARALLEL_BATCH[setup.device]), confidence)
