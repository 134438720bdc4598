"""Decides whether a job keeps a drafter that spd chose unasked. It must never be worse off than without."""

import logging
from dataclasses import replace

from spd.configs.schema import Config
from spd.engine.planning.memory import FreeMemory, size_cache
from spd.engine.planning.plan import Plan
from spd.speculation.method import Method
from spd.speculation.policy.schedules import saves_time
from spd.speculation.policy.timings import Timings
from spd.stages.errors import InputError

log = logging.getLogger(__name__)

LEAST_CACHE_SHARE = 0.25  # A small model's KV cache can be larger than that of a large one's last stage.


def if_it_fits(config: Config, plan: Plan, method: Method, memories: list[FreeMemory]) -> Method:
    """Returns the method, or its fallback if the drafter would shorten the context or take most of the KV cache."""
    if not method.offer:
        return method
    try:
        without = size_cache(config, plan, method.offer.fallback, memories)
    except InputError:  # The caller says why nothing fits.
        return method.offer.fallback
    try:
        size = size_cache(config, plan, method, memories)
    except InputError:
        return _declined(method, "does not fit on the last rank. pipeline.dedicated_head=true gives it a rank")
    if size.context < without.context:
        room = f"would cut the longest request to {size.context:,} tokens"
        return _declined(method, f"does not fit: it {room}. max_context={size.context} lets it in")
    if size.blocks < LEAST_CACHE_SHARE * without.blocks:
        return _declined(method, "does not fit: it would take most of the KV cache. speculation.model= insists on it")
    return method


def if_it_arrives(method: Method) -> Method:
    """Fetches the drafter's weights. Returns the method, or its fallback if that fails."""
    if method.offer:
        log.info("Drafting with %s, the model's small sibling. speculation.model=none declines it.", method.offer.name)
        try:
            method.offer.fetch()
        except Exception as error:  # A download that breaks off raises the HTTP library's own errors.
            return _declined(method, f"could not be fetched: {str(error).rstrip('.')}")
    return method


def if_it_pays(method: Method, timings: Timings) -> Method:
    if not method.offer or saves_time(method, timings):
        return method
    return _declined(method, "takes more time here than it would save. speculation.model= insists on it")


def _declined(method: Method, reason: str) -> Method:
    assert method.offer
    log.warning("Only the lookup drafts, since %s %s.", method.offer.name, reason)
    return replace(method.offer.fallback, advice=f"The draft model {method.offer.name} {reason}.")
