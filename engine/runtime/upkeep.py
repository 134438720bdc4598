"""What a trainer does to a pipeline between rollouts: it gives it new weights, and borrows its cards' memory."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from spd.engine.planning.topology import Call, call_message, read_message
from spd.engine.runtime.pipeline import Pipeline
from spd.stages.errors import InputError
from spd.stages.execution.keeper import Offer
from spd.stages.loading.model import describe_source, read_config
from spd.stages.loading.source import Source
from spd.stages.loading.update import spool

NewWeights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


@contextmanager
def offered(pipeline: Pipeline, weights: NewWeights) -> Iterator[Offer]:
    """Under torchrun every rank reads its own argument, and one that cannot must still take part in the call."""
    keeper, everywhere = pipeline.keeper, pipeline.launcher.runs_script_everywhere
    with TemporaryDirectory(prefix="spd-update-") as folder:
        try:
            if isinstance(weights, str | os.PathLike):
                offer = _checkpoint(pipeline, os.fspath(weights))
            else:
                offer = _tensors(pipeline, weights.items() if isinstance(weights, Mapping) else weights, Path(folder))
        except Exception as error:
            if not everywhere:
                raise
            offer = Offer(error=str(error) if isinstance(error, InputError) else repr(error))
        keeper.own_offer = offer if everywhere else None
        yield offer


def update_weights(pipeline: Pipeline, offer: Offer) -> None:
    """This and the next two run on the driver, between ticks."""
    if error := _on_all_ranks(pipeline, "prepare", offer):
        _on_all_ranks(pipeline, "discard")
        raise InputError(f"{error} The old weights are unchanged.")
    _on_all_ranks(pipeline, "commit")
    pipeline.driver.scheduler.blocks.forget_prefixes()


def sleep(pipeline: Pipeline) -> None:
    error = _on_all_ranks(pipeline, "sleep")
    pipeline.engine.is_asleep = True
    pipeline.driver.scheduler.blocks.forget_prefixes()
    if error:
        raise InputError(f"Not all weights could be moved to the host. {error} Call wake_up().")


def wake_up(pipeline: Pipeline) -> None:
    if error := _on_all_ranks(pipeline, "wake_up"):
        _on_all_ranks(pipeline, "sleep")
        raise InputError(f"The LLM is still asleep. Free the cards' memory, and call wake_up() again. ({error:.300})")
    pipeline.engine.is_asleep = False


def _on_all_ranks(pipeline: Pipeline, name: str, argument: Any = None) -> str | None:
    """Returns the first rank's error. Ranks that are threads take turns, since a card must be idle while it records."""
    if pipeline.engine.has_unfinished:
        raise InputError("Requests are still running. Wait for them, or close their streams, and call this again.")
    pipeline.engine.drain()
    driver, call = pipeline.driver, Call(name, argument, in_turn=pipeline.plan.transport == "local")
    with pipeline.guard():
        pipeline.device.enter()
        errors = [driver.keeper.call(name, argument)] if call.in_turn else []
        driver.broadcast(call_message(call))
        errors += [] if call.in_turn else [driver.keeper.call(name, argument)]
        errors += [read_message(driver.transport.take(rank)) for rank in range(driver.topology.driver)]
    return next(filter(None, errors), None)


def _checkpoint(pipeline: Pipeline, name: str) -> Offer:
    source, own = Source.of_model(name), pipeline.plan.spec
    spec = describe_source(source, pipeline.plan.quantization, pipeline.config.max_context)
    spec = replace(spec, context=own.context, dtype=own.dtype, fp8_cache=own.fp8_cache)
    theirs, ours = (json.loads(json.dumps(asdict(each))) for each in (spec, own))  # A worker's has been JSON.
    if changed := [key for key in ours if theirs[key] != ours[key]]:
        raise InputError(
            f"{name} is another kind of model: it differs in {', '.join(changed)}. Start a new LLM for it."
        )
    return Offer(source=asdict(source))


def _tensors(pipeline: Pipeline, pairs: Any, folder: Path) -> Offer:
    keeper, everywhere = pipeline.keeper, pipeline.launcher.runs_script_everywhere

    def is_wanted(name: str) -> bool:
        layer = re.search(r"\.layers\.(\d+)\.", name)
        return not (everywhere and layer) or int(layer[1]) in keeper.layers

    if not isinstance(pairs, Iterable):
        raise InputError(f"Give a folder, or pairs of a name and a tensor, not a {type(pairs).__name__}.")
    names = spool(pairs, folder, pipeline.plan.spec.family, keeper.target.weights.names, is_wanted)
    if pipeline.plan.spec.quantised:
        (folder / "config.json").write_text(json.dumps(read_config(pipeline.plan.source)))
    offer = Offer(digest=sha256(repr(sorted(names)).encode()).hexdigest())
    return offer | Offer(spooled=str(folder)) if any(map(is_wanted, names)) else offer
