"""Turns the user's settings into the policy's, for drafts that are sent in flight or in rounds."""

import logging
from dataclasses import replace

from spd.speculation.method import Method, MethodSetup
from spd.speculation.policy.budget import ASSUMED_ACCEPTANCE
from spd.speculation.policy.timings import Timings
from spd.speculation.registry import count_setting
from spd.stages.errors import InputError

log = logging.getLogger(__name__)

WIDEST = 16  # The upper limit on the width when it is tuned.
MOST_PASSES = 8


def in_flight(name: str, setup: MethodSetup, passes: int = 0) -> Method:
    """Returns a method without a drafter. `passes` is the default, as far as the width has room for their drafts."""
    settings, ratio = setup.settings, setup.settings.rule == "ratio"
    if ratio and (settings.width or 1) > 1:
        raise InputError(
            "speculation.rule=ratio verifies one draft at a time. Use speculation.width=1, or the seeded rule."
        )
    # A tuned width depends on measured times. Under the ratio rule the output would then depend on them too.
    width = settings.width or (1 if ratio else WIDEST)
    if setup.stages == 1 and width == 1:
        log.warning("One stage at width 1 has no room for a draft. Use more stages, or a larger speculation.width.")
    return Method(
        name,
        width,
        tuned=settings.width is None and not ratio,
        siblings=width > 1,  # A chain needs no spare slots, and only one guess.
        passes=count_setting(settings, "passes", default=min(passes, width - 1)),
        rule=settings.rule,
    )


def level_by_level(name: str, setup: MethodSetup, passes: int = 1) -> Method:
    """As `in_flight`, for a drafter that guesses as well after its own drafts, so that each pass adds a level."""
    # Few stages hold few drafts in flight, so a packet must carry a deeper tree.
    method = in_flight(name, setup, passes=3 if setup.stages <= 2 else passes)
    choices = range(setup.stages == 1, min(MOST_PASSES + 1, method.width)) if setup.settings.passes is None else ()
    ticks = {count: ticks_per_miss(setup.stages, count) for count in choices}
    return replace(method, ticks_by_passes=ticks, deepens=bool(ticks))


def block_by_block(name: str, setup: MethodSetup) -> Method:
    """As `in_flight`, for a drafter whose one pass answers for several levels."""
    method = in_flight(name, setup, passes=1)
    if method.passes > 1:
        raise InputError(f"speculation={name} drafts a whole block in one pass. Use speculation.passes=0 or 1.")
    # Beside the stages, the block after a corrected token comes one tick later.
    ticks = {passes: setup.stages + 2.0 - passes for passes in range(setup.stages == 1, 2)}
    return replace(method, ticks_by_passes=ticks if setup.settings.passes is None else {})


def ticks_per_miss(stages: int, passes: int) -> float:
    """Returns the expected ticks from one wrong draft to the next, when each pass adds a draft to a chain.

    The corrected token's packet carries `passes` drafts, and a longer run of right ones takes a tick for each as many
    more. With 0 passes, that packet carries none, and each later one carries one.
    """
    if stages == 1:  # Each tick also yields the token after its last draft.
        return 1 / (1 - ASSUMED_ACCEPTANCE ** (passes + 1))
    return stages + ASSUMED_ACCEPTANCE ** (passes + 1) / (1 - ASSUMED_ACCEPTANCE ** max(1, passes))


def saves_time(method: Method, timings: Timings) -> bool:
    """Whether a drafter that deepens is expected to be faster than plain decoding. Given settings are not judged."""
    if not (method.tuned and method.deepens):
        return True
    seconds = min(ticks * timings.tick_with_head(n + 1, n) for n, ticks in method.ticks_by_passes.items())
    return bool(seconds * (1 - ASSUMED_ACCEPTANCE) < timings.plain_token(1))


def in_rounds(setup: MethodSetup, default_width: int) -> Method:
    """Returns a method without a drafter, whose sequences form one group for each stage."""
    settings = setup.settings
    if settings.width == 1:
        log.warning("A round of width 1 has no room for a draft. Use a larger speculation.width.")
    return Method(settings.method, settings.width or default_width, rule=settings.rule, groups=setup.stages)


def cost_per_tick(method: Method, parameters: int) -> int:
    """A pass's cost in flight. It is halved, since the driver has nothing to verify while the pipeline refills."""
    return parameters * max(1, method.passes) // 2
