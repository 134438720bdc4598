"""`speculation=minedraft`: a draft model drafts for one group of sequences while the stages verify the others."""

from dataclasses import replace

from spd.speculation.method import Method, MethodSetup
from spd.speculation.methods.draft.method import WIDTH, find_draft, with_draft
from spd.speculation.policy.schedules import in_rounds
from spd.speculation.registry import count_setting
from spd.stages.errors import InputError

reads = ("model", "rule", "draft_quantization", "extra")


def from_settings(setup: MethodSetup) -> Method:
    extra = count_setting(setup.settings, "extra", default=0)
    if extra and setup.settings.rule == "ratio":
        raise InputError(
            "speculation.extra trims drafts by their own probabilities, which would bias speculation.rule=ratio. "
            "Leave one of them out."
        )
    method = replace(in_rounds(setup, WIDTH), groups=setup.stages + 1, extra=extra, reported={"extra": extra})
    return with_draft(method, find_draft(setup), setup.device)
