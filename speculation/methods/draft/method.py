"""`speculation=draft`, and what the other methods with a draft model share."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spd.speculation.method import DriverContext, Method, MethodSetup, Needs
from spd.speculation.methods.draft.drafter import ModelDrafter
from spd.speculation.methods.draft.growing import GrowingDrafter
from spd.speculation.policy.schedules import cost_per_tick, in_rounds, level_by_level
from spd.speculation.registry import count_setting
from spd.stages.errors import InputError
from spd.stages.loading.loader import LoadedModel
from spd.stages.loading.model import describe_source, open_weights
from spd.stages.loading.source import Source
from spd.stages.loading.weights import weight_files
from spd.stages.spec import ModelSpec

reads = ("model", "rule", "draft_quantization")

WIDTH = 4
NONE = "none"  # As `speculation.model`, it declines a sibling. As `draft_quantization`, it keeps the weights as stored.
PACKING = "int8"
PACKING_KERNELS = ("native", "portable", "triton")  # The others unpack a matrix each time that they use it.
TRAILING_TOKENS = 1024  # Special tokens lie at a vocabulary's start or at its end, so a cut one keeps its end too.


class Draft(NamedTuple):
    """A draft model that has not been loaded."""

    source: Source
    spec: ModelSpec
    quantization: str | None = None

    @property
    def pass_cost(self) -> int:
        return sum(self.spec.layer_costs) + self.spec.lm_head_cost

    @property
    def reported(self) -> dict[str, str | None]:
        return {"model": self.source.name, "draft_quantization": self.quantization}

    def fetch(self) -> None:
        """Downloads the weights. Raises InputError if some are missing or damaged."""
        weights = open_weights(self.source)
        for name in {file: name for name, file in weight_files(self.source).items() if name in weights.names}.values():
            weights.shape(name)

    def load(self, context: DriverContext) -> LoadedModel:
        return LoadedModel(context.target.backend, self.spec, open_weights(self.source), self.quantization)


def from_settings(setup: MethodSetup) -> Method:
    return with_draft(in_rounds(setup, WIDTH), find_draft(setup), setup.device)


def named_draft(setup: MethodSetup) -> str | None:
    name = setup.settings.model
    return name if name and name.lower() != NONE else None


def find_draft(setup: MethodSetup, sibling: str | None = None) -> Draft:
    """Checks the `sibling` that spd chose, which is packed by default, or else `speculation.model`."""
    if not (name := sibling or named_draft(setup)):
        raise InputError(
            f"speculation={setup.settings.method} needs a draft model. Name a smaller model with the same tokenizer, "
            "as in speculation.model=HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    source = Source.of_model(name)
    spec = describe_source(source)
    _require_same_tokens(setup, source)
    wanted = setup.settings.draft_quantization
    if wanted is None:
        wanted = PACKING if sibling and setup.kernels in PACKING_KERNELS else NONE
    elif spec.quantised:
        raise InputError(f"{name} is quantised already ({spec.quantised}). Leave speculation.draft_quantization out.")
    return Draft(source, spec) if wanted == NONE else Draft(source, describe_source(source, wanted), wanted)


def _require_same_tokens(setup: MethodSetup, source: Source) -> None:
    """Either vocabulary may have more tokens at its end, or give a meaning to an id that the other has reserved."""
    drafted = {index: token for token, index in (setup.vocabulary_of(source) or {}).items()}
    for token, index in (setup.vocabulary_of(setup.source) or {}).items():
        if (other := drafted.get(index, token)) != token and "<|reserved_" not in token + other:
            raise InputError(
                f"The draft model {source.name} has another tokenizer than {setup.source.name}: id {index} is "
                f"{other!r} there, and {token!r} here. Give speculation.model= one of the same family."
            )


def with_draft(method: Method, draft: Draft, device: str) -> Method:
    length = method.widest - 1
    usual = WIDTH - 1 + method.extra if method.tuned else length
    # On a GPU, time follows the passes over the weights, and each draft takes one. On a CPU it follows the rows. The
    # target runs as many rows as the draft model, so there the relative cost does not depend on the width.
    cost = (usual if device == "cuda" else 1.5) * draft.pass_cost
    return replace(
        method,
        needs=Needs(models=[draft.spec], parameters_per_tick=int(cost), serial_passes=usual),
        make_drafter=lambda context: ModelDrafter(draft.load(context), context, length, method.rule == "ratio"),
        reported=draft.reported | method.reported,
    )


def growing(name: str, setup: MethodSetup, draft: Draft) -> Method:
    """Returns a method whose draft model guesses in flight."""
    method, tokens = level_by_level(name, setup, passes=2), _draft_tokens(setup, draft)
    is_cut = len(tokens) < min(draft.spec.vocab_size, setup.spec.vocab_size)
    needs = Needs(
        models=[draft.spec],
        stored_parameters=is_cut * len(tokens) * draft.spec.hidden_size,
        # It needs a slot for each row in flight, as siblings do, and for those of a pass that are then not sent.
        scratch_slots=1 if method.siblings else setup.stages + 2,
        parameters_per_tick=cost_per_tick(method, draft.pass_cost),
    )
    return replace(
        method,
        needs=needs,
        make_drafter=lambda context: GrowingDrafter(draft.load(context), context, tokens),
        reported=draft.reported,
    )


def _draft_tokens(setup: MethodSetup, draft: Draft) -> Tensor:
    """Returns the ids that the draft model may guess. A tokenizer gives its commonest tokens the lowest ones."""
    tokens = torch.arange(min(draft.spec.vocab_size, setup.spec.vocab_size))
    count = count_setting(setup.settings, "draft_vocabulary", default=len(tokens), least=1)
    return tokens[(tokens < count) | (tokens >= len(tokens) - min(TRAILING_TOKENS, count))]
