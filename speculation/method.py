"""A method is one way to speculate: what it needs, a drafter, an acceptance rule, and the policy's settings."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

from spd.configs.schema import SpeculationConfig
from spd.speculation.drafter import Drafter
from spd.speculation.rules import Arbiter, RatioRule, Rule
from spd.stages.errors import InputError
from spd.stages.execution.stage import Stage
from spd.stages.loading.loader import LoadedModel
from spd.stages.loading.source import Source
from spd.stages.packet import CacheSize
from spd.stages.spec import ModelSpec


class MethodSetup(NamedTuple):
    """What is known when a method is chosen, before any rank has loaded."""

    settings: SpeculationConfig
    source: Source  # Where the target model's files are.
    spec: ModelSpec
    device: str
    stages: int
    read_weights: bool  # This is False for `task=doctor`, which must not download the target's weights.
    # Returns a model's map from token to id, or None if the model has no tokenizer.
    vocabulary_of: Callable[[Source], dict[str, int] | None]
    kernels: str


class DriverContext(NamedTuple):
    """What a method can use on the driver's rank, once the target model has loaded."""

    target: LoadedModel
    stage: Stage | None  # The last stage, or None if the driver has a rank to itself.
    size: CacheSize
    stages: int
    max_rows: int
    row_numbers: int  # Every row in flight has a row number below this; see `Taps`.


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What the planner must know of a method's drafter and rule."""

    taps: Sequence[int] = ()  # The depths whose hidden states it reads, ascending. Depth j follows the first j layers.
    skips_prefixes: bool = False  # Whether it can do without the taps of a cached prefix. If not, that cache is off.
    reads_streams: bool = False  # Whether its taps may be several hidden states side by side, as some models have.
    models: Sequence[ModelSpec] = ()  # The complete models that the driver loads besides the target.
    stored_parameters: int = 0  # Its weights, not counting those in `models`.
    cached_layers: int = 0  # How many of the target's layers would have as large a KV cache as those weights.
    shared_layers: int = 0  # How many of the target's last layers it also runs, which must be on the driver's rank.
    trained_split: list[int] | None = None  # The layers per stage that it was trained for, if it suits only those.
    rows: int = 0  # The rows that a sequence has in the drafter's own packets, if they are more than the width.
    scratch_slots: int = 0  # The spare KV cache slots that it takes for each row of a packet. They are the last ones.
    parameters_per_tick: int = 0  # Its cost, for balancing the layer split until it has been timed.
    serial_passes: int = 0  # How many passes of one row each a round's drafts take. With 0, one pass serves all rows.
    unproven: str | None = None  # Names a drafter whose files do not prove that it fits. It is tried on a text at load.


class Offer(NamedTuple):
    """A drafter that spd has chosen unasked. If it cannot be had or does not pay, the job runs without it."""

    name: str
    fetch: Callable[[], None]  # It downloads the weights, and raises if that fails.
    fallback: "Method"  # It has the same taps and width, so that one plan serves both.


@dataclass
class Method:
    """Plain decoding if `name` is "none". `Policy` explains the settings from `width` to `least_hit_rate`."""

    reads: ClassVar[tuple[str, ...]] = ()  # These two and `from_settings` make a subclass an entry for the registry.
    recipe: ClassVar[str | None] = None

    name: str = "none"
    width: int = 1  # The most rows that one sequence sends in a tick.
    tuned: bool = False  # If True, `width` is only an upper limit, and the policy chooses each tick's width.
    siblings: bool = False  # If True, drafts may branch into a tree.
    passes: int = 0  # How many times the drafter runs between verifying one packet and sending the next.
    rule: str = "seeded"
    _: KW_ONLY
    groups: int = 0  # If this is set, the sequences send rounds, in so many groups. If not, trees grow in flight.
    tunes_groups: bool = False  # If True, `groups` is only an upper limit, and measured times choose the count.
    follows: bool = False  # Whether a sequence's next round may follow its last one into an idle pipeline.
    extra: int = 0  # How far a round may exceed the width, if the others of its group are that much shorter.
    # If the measured times may choose `passes`: the ticks that a text takes with each number of them, in any unit.
    ticks_by_passes: dict[int, float] = field(default_factory=dict)
    deepens: bool = False  # Whether each pass adds a level. Measured times then decide on each pass by itself.
    least_hit_rate: float = 0.0  # If this is set, the drafter's passes rest for a sequence in which they hit less.

    needs: Needs = Needs()
    make_drafter: Callable[[DriverContext], Drafter] | None = None
    make_arbiter: Callable[[DriverContext], Arbiter] | None = None  # An arbiter takes the place of `rule`.
    offer: Offer | None = None

    advice: str | None = None  # Sentences that tell the user of a better drafter.
    reported: dict[str, Any] = field(default_factory=dict)  # Settings of its own, for the run's report.
    lossy: dict[str, Any] = field(default_factory=dict)  # What an arbiter's text depends on, for a job's fingerprint.
    figures: dict[str, Any] = field(default_factory=dict)  # Fields for the report, which its parts keep up to date.
    resources: ExitStack = field(default_factory=ExitStack)  # Closed when the pipeline has unloaded or failed.

    @classmethod
    def from_settings(cls, setup: MethodSetup) -> "Method":
        """Raises InputError for settings that cannot work."""
        name, width = setup.settings.method, setup.settings.width or 1
        if name == "none" and width > 1:
            raise InputError(
                "speculation.width has no effect on speculation=none. Leave it out, or use speculation=auto."
            )
        return cls(name, width)

    def drafter(self, context: DriverContext) -> Drafter:
        return self.make_drafter(context) if self.make_drafter else Drafter()

    def acceptance_rule(self, context: DriverContext) -> Rule:
        if self.make_arbiter:
            return self.make_arbiter(context)
        return RatioRule() if self.rule == "ratio" else Rule()

    def settings(self) -> dict[str, Any]:
        width = "tuned" if self.tuned else self.width
        return {
            "method": self.name,
            "head": None,
            "model": None,
            "width": width,
            "passes": self.passes,
            "rule": self.rule,
        } | self.reported

    @property
    def lossless(self) -> bool:
        return self.make_arbiter is None

    @property
    def widest(self) -> int:
        """The most rows that one sequence has in a packet, whether the packet is the target's or the drafter's."""
        return max(self.width + self.extra, self.needs.rows)

    @property
    def typical_rows(self) -> int:
        """The rows of the packets that the measured choices are made for."""
        return min(self.width, 4)

    def spare_slots(self, stages: int, max_rows: int, decode_rows: int) -> int:
        """Returns the KV cache slots to reserve outside the block tables. Any draft in flight may be a sibling."""
        return (stages + 1) * self.siblings * decode_rows + self.needs.scratch_slots * max_rows


MethodMaker = Callable[[MethodSetup], Method]
