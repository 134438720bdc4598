"""`speculation=auto`: the lookup, merged with the best drafter that there is for the model."""

import logging
from dataclasses import replace

from spd.speculation.drafter import MOST_GUESSES
from spd.speculation.drafting.published import config_of
from spd.speculation.method import Method, MethodSetup, Offer
from spd.speculation.methods.dflash import method as dflash
from spd.speculation.methods.dflash.checkpoint import is_dflash
from spd.speculation.methods.draft import method as draft
from spd.speculation.methods.draft.siblings import sibling_of
from spd.speculation.methods.eagle import method as eagle
from spd.speculation.methods.eagle.checkpoint import is_eagle
from spd.speculation.methods.lookup import method as lookup
from spd.speculation.methods.mtp import method as mtp
from spd.speculation.methods.spd import method as spd
from spd.speculation.registry import count_setting, unread_settings
from spd.stages.errors import InputError
from spd.stages.loading.source import Source

log = logging.getLogger(__name__)

DRAFT_KEYS = ("draft_quantization", "draft_vocabulary")
reads = (*spd.reads, "model", *DRAFT_KEYS, "learn", "learn_share")
recipe = spd.recipe


def from_settings(setup: MethodSetup) -> Method:
    settings = setup.settings
    if draft.named_draft(setup):
        if others := unread_settings(settings, ("model", "width", "passes", *DRAFT_KEYS)):
            raise InputError(
                f"speculation.{others[0]} has no effect on speculation=auto with a draft model. Leave one out."
            )
        return _with_model(setup, draft.find_draft(setup))
    if method := _with_head(setup):
        _refuse(setup, DRAFT_KEYS, "a draft model", "name one with speculation.model=")
        return method
    _refuse(setup, ("rule",), "an SPD head", "name a head")
    sibling = sibling_of(setup.source.name, setup.spec) if settings.model is None else None
    # A folder's owner may want no download, and its name is no proof of what it holds.
    if sibling and sibling.is_named and not setup.source.is_local:
        return _with_sibling(setup, sibling.name)
    keys = (*DRAFT_KEYS, *["passes"] * bool(count_setting(settings, "passes", default=0)))
    _refuse(setup, keys, "a head or a draft model", "name one")
    advice = "Only the lookup drafts. " + (
        f"speculation.model={sibling.name} would probably be much faster."
        if sibling
        else "A far smaller model with the same tokenizer (speculation.model=) or a head (task=train) would add speed."
    )
    log.info("%s", advice)
    return replace(lookup.from_settings(setup), advice=advice)


def _with_head(setup: MethodSetup) -> Method | None:
    settings, ratio = setup.settings, setup.settings.rule == "ratio"
    if settings.learn is not None:
        from spd.speculation.methods.learn.method import learning  # Other jobs need not import the training code.

        return lookup.with_lookup(learning(setup))
    _refuse(setup, ("learn_share",), "speculation.learn=", "name a folder to learn in")
    raw = config_of(settings.head)[1] if settings.head else {}
    published = dflash if is_dflash(raw) else eagle if is_eagle(raw) else None
    if head := None if published else spd.find_head(setup):
        if ratio:  # That rule needs the distribution that a draft was sampled from, and a lookup has none.
            return spd.with_head("spd", head, setup)
        return lookup.with_lookup(spd.with_head("auto", head, setup, MOST_GUESSES))
    if not ratio and (published or mtp.has_mtp(setup)):
        method: Method = (published or mtp).from_settings(setup)
        return method
    return None


def _with_model(setup: MethodSetup, model: draft.Draft) -> Method:
    return lookup.with_lookup(draft.growing("auto", setup, model), "model")


def _with_sibling(setup: MethodSetup, name: str) -> Method:
    alone = lookup.from_settings(setup)
    try:
        Source(name).require_hub("config.json")
        model = draft.find_draft(setup, name)
    except Exception as error:  # A download that breaks off raises the HTTP library's own errors.
        log.warning("Only the lookup drafts, since the sibling %s cannot be fetched or used: %s", name, error)
        return replace(alone, advice=f"A draft model would add speed, but {name} could not be used.")
    return replace(_with_model(setup, model), offer=Offer(name, model.fetch, alone))


def _refuse(setup: MethodSetup, keys: tuple[str, ...], lacking: str, remedy: str) -> None:
    for key in unread_settings(setup.settings, ()):
        if key in keys:
            raise InputError(f"speculation.{key} has no effect without {lacking}. Leave it out, or {remedy}.")
