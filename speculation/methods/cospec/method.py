"""`speculation=cospec`: a draft model, and an arbitrator that may keep a draft against the target's choice."""

from dataclasses import replace
from math import isnan
from pathlib import Path

from spd.speculation.drafting.stored import WEIGHTS_FILE
from spd.speculation.method import Method, MethodSetup
from spd.speculation.methods.cospec.arbitrator import SCRATCH_SLOTS, Arbitrator, Threshold
from spd.speculation.methods.cospec.checkpoint import load_arbitrator
from spd.speculation.methods.draft.method import find_draft, with_draft
from spd.speculation.policy.schedules import in_rounds
from spd.stages.errors import InputError

reads = ("model", "head", "threshold")
recipe = "spd.speculation.methods.cospec.recipe:ArbitratorRecipe"

BUNDLED = "bundled"  # An arbitrator changes the answers, so even the bundled one has to be named.


def threshold_or(given: float | None, default: float) -> float:
    if given is not None and (isnan(given) or given > 1):
        raise InputError(f"speculation.threshold must be at most 1, not {given}.")
    return default if given is None else float(given)


def from_settings(setup: MethodSetup) -> Method:
    settings = setup.settings
    threshold_or(settings.threshold, 0)  # A bad one is refused before anything is fetched.
    draft = find_draft(setup)
    is_bundled = settings.head == BUNDLED and not Path(BUNDLED, WEIGHTS_FILE).exists()
    stored = load_arbitrator(
        None if is_bundled else settings.head, (setup.source, setup.spec), draft[:2], setup.read_weights
    )
    if not settings.head:
        raise InputError(
            "speculation=cospec needs an arbitrator that was trained on your kind of task. Train one with "
            f"task=train speculation=cospec, and name it with speculation.head=. speculation.head={BUNDLED} takes "
            "the bundled one, which knows only short arithmetic problems, and lowers accuracy on others."
        )
    threshold = threshold_or(settings.threshold, stored.config.threshold)
    method = with_draft(in_rounds(setup, stored.config.width), draft, setup.device)
    # The arbitrator is a fine-tuned copy of the draft model. Its one pass counts twice on a CPU, for twice the rows.
    cost = method.needs.parameters_per_tick + sum(draft.spec.layer_costs) * (1 if setup.device == "cuda" else 2)
    return replace(
        method,
        follows=setup.stages > 1 and method.width > 1,
        needs=replace(method.needs, models=[draft.spec] * 2, scratch_slots=SCRATCH_SLOTS, parameters_per_tick=cost),
        make_arbiter=lambda context: Threshold(Arbitrator(stored, draft.load(context), context.size), threshold),
        reported=method.reported | {"head": stored.origin, "threshold": threshold},
        lossy={"cospec": [stored.digest, threshold, method.width]},
    )
