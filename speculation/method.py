"""A method is one way to speculate. It checks its settings, says what it needs, and builds its drafter and policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from spd.configs.schema import SpeculationConfig
from spd.speculation.drafter import Drafter
from spd.speculation.policies.base import Policy
from spd.speculation.policies.budget import RowCosts
from spd.speculation.policies.growth import Growth
from spd.stages.errors import InputError
from spd.stages.loading.loader import Target
from spd.stages.loading.source import Source
from spd.stages.packet import CacheSize
from spd.stages.spec import ModelSpec
from spd.stages.stage import Stage

if TYPE_CHECKING:
    from spd.speculation.training.recipe import Recipe


class MethodSetup(NamedTuple):
    """What is known when a method is chosen, before any rank has loaded."""

    settings: SpeculationConfig
    source: Source  # of the target model
    spec: ModelSpec
    device: str
    stages: int
    read_weights: bool  # false for `task=doctor`, which must not download the target's
    vocabulary_of: Callable[[Source], dict[str, int] | None]  # a model's tokens and ids, if it has a tokenizer


class DriverContext(NamedTuple):
    """What a method finds on the driver's rank, once the target has loaded."""

    target: Target
    stage: Stage | None  # the last stage, unless the driver has a rank to itself
    size: CacheSize
    stages: int
    max_rows: int
    row_numbers: int  # how many numbers the rows in flight can have; see `Drafter`


@dataclass
class Method:
    """The base class is plain decoding. A subclass under another name grows trees from its drafter's guesses."""

    reads: ClassVar[tuple[str, ...]] = ()  # the `speculation` settings that it uses, besides `width`

    name: str = "none"
    width: int = 1  # the most rows that one request sends in a tick
    tuned: bool = False  # whether `width` is only a ceiling, below which each tick's width is chosen
    siblings: bool = False  # whether drafts may branch; if not, they form a chain
    passes: int = 0  # of the drafter between verifying a packet and sending the next
    rule: str = "seeded"

    @classmethod
    def from_settings(cls, setup: MethodSetup) -> "Method":
        """Raises InputError for settings that cannot work."""
        name, width = setup.settings.method, setup.settings.width or 1
        if name == "none" and width > 1:
            raise InputError(
                "speculation.width has no effect on speculation=none. Leave it out, or use speculation=auto."
            )
        return cls(name, width)

    @classmethod
    def recipe(cls) -> "type[Recipe] | None":
        """How `task=train` makes its weights, if it has any. Import it here, so that decoding does not wait for it."""
        return None

    def drafter(self, context: DriverContext) -> Drafter:
        return Drafter()

    def policy(self, drafter: Drafter, context: DriverContext) -> Policy:
        target, stages, max_rows = context.target, context.stages, context.max_rows
        if self.name == "none":
            return Policy(drafter, stages, max_rows)
        costs = RowCosts.measure(target.lm_head, target.backend, target.spec, max_rows) if self.tuned else None
        return Growth(
            drafter, stages, max_rows, width=self.width, siblings=self.siblings, passes=self.passes, costs=costs
        )

    def settings(self) -> dict[str, Any]:
        """For the report."""
        width = "tuned" if self.tuned else self.width
        return {"method": self.name, "head": None, "width": width, "passes": self.passes, "rule": self.rule}

    def lossy_settings(self) -> dict[str, Any]:
        """Whatever makes the text differ from the target's own. It becomes part of a job's fingerprint."""
        return {}

    @property
    def lossless(self) -> bool:
        return not self.lossy_settings()

    # The rest tells the plan what the method needs.

    @property
    def taps(self) -> Sequence[int]:
        """The depths whose hidden states the drafter reads, ascending. Depth j is after j layers."""
        return ()

    @property
    def widest(self) -> int:
        """The most rows that one request, or the drafter for it, has in a packet."""
        return self.width

    @property
    def shared_layers(self) -> int:
        """How many of the target's last layers the drafter also runs, which must therefore be on the driver's rank."""
        return 0

    @property
    def trained_split(self) -> list[int] | None:
        """The layers per stage that the drafter was trained for, if it suits only one split."""
        return None

    @property
    def models(self) -> list[ModelSpec]:
        """Whole models that the driver loads beside the target."""
        return []

    @property
    def stored_parameters(self) -> int:
        """The size of the drafter's other weights."""
        return 0

    @property
    def cached_layers(self) -> int:
        """How many attention layers of the target's shape those weights have. Each needs a KV cache."""
        return 0

    @property
    def parameters_per_tick(self) -> int:
        """The drafter's cost per tick, in parameters, for balancing the layer split.

        It is halved because the driver has no rows to verify while the pipeline refills after a wrong draft.
        """
        return self.stored_parameters * max(1, self.passes) // 2

    def spare_slots(self, stages: int, max_rows: int) -> int:
        """KV cache slots for rows whose position another row has taken. Every row in flight may be such a sibling."""
        return (stages + 1) * max_rows * self.siblings


MethodMaker = Callable[[MethodSetup], Method]
