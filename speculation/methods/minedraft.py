"""`speculation=minedraft`: a draft model drafts for one group of sequences while the stages verify the others.

Measured times choose the groups and the width; see `RoundPlanner`.
"""

from dataclasses import replace

from spd.speculation.method import Method, MethodSetup
from spd.speculation.methods.draft.method import WIDTH, find_draft, with_draft
from spd.speculation.policy.schedules import in_rounds
from spd.speculation.registry import count_setting
from spd.stages.errors import InputError

reads = ("model", "rule", "draft_quantization", "extra", "groups")

WIDEST = 8  # The upper limit on the width when it is tuned.


def from_settings(setup: MethodSetup) -> Method:
    settings = setup.settings
    extra = count_setting(settings, "extra", default=0)
    if extra and settings.rule == "ratio":
        raise InputError(
            "speculation.extra trims drafts by their own probabilities, which would bias speculation.rule=ratio. "
            "Leave one of them out."
        )
    # Under the ratio rule, the text would depend on a width that follows measured times.
    tuned = settings.width is None and settings.rule != "ratio"
    method = replace(
        in_rounds(setup, WIDEST if tuned else WIDTH),
        tuned=tuned,
        groups=count_setting(settings, "groups", default=setup.stages + 1, least=1),
        tunes_groups=settings.groups is None,
        extra=extra,
        reported={"extra": extra, "groups": settings.groups or "tuned"},
    )
    return with_draft(method, find_draft(setup), setup.device)
