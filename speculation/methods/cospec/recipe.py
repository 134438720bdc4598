"""Trains CoSpec's arbitrator, first on labelled mismatches and then on its own rollouts. Every phase can resume.

The paper gives the two phases, the arbitrator's input and mask, the clip and the KL weight. These parts are ours: the
labels (it asks a judge model), the rewards of `episodes.py`, the entropy weight, EOS as the separator, positions that
simply count on, no LoRA dropout, and no rebalancing of rewards beyond standardising.
"""

import json
import logging
import random
import time
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from spd.configs.schema import Config
from spd.speculation.drafting.stored import target_digest, target_shape
from spd.speculation.method import MethodSetup
from spd.speculation.methods.cospec.checkpoint import ARBITRATOR, THRESHOLD, ArbitratorConfig, StoredArbitrator
from spd.speculation.methods.cospec.episodes import Episode, advantages
from spd.speculation.methods.cospec.method import threshold_or
from spd.speculation.methods.cospec.rollouts import Exploring, Rollouts
from spd.speculation.methods.cospec.trainer import ArbitratorTrainer, Network
from spd.speculation.sampling.sampler import digest
from spd.speculation.training.files import write_whole
from spd.speculation.training.folder import SAVE_SECONDS
from spd.speculation.training.recipe import Problem, ProblemRecipe, Solver
from spd.speculation.training.settings import settings_for
from spd.stages.errors import InputError
from spd.stages.progress import Progress

log = logging.getLogger(__name__)

WIDTH = 8
LORA_SCALE = 2.0
PROBLEMS_PER_FILE = 32
WARM_UP_STEPS = 4
# The reinforcement stage multiplies the learning rate by RL_RATE, and makes RL_PASSES passes over each batch.
RL_RATE, RL_PASSES = 0.25, 2


@dataclass
class ArbitratorSettings:
    problems: int = 512
    answer_tokens: int = 256
    epochs: float = 2.0
    layers: int | None = None
    rank: int = 16
    batch_problems: int = 8
    updates: int = 32
    rollouts: int = 4
    learning_rate: float = 0.0005
    seed: int = 0


class ArbitratorRecipe(ProblemRecipe):
    settings: ArbitratorSettings

    def __init__(self, config: Config, setup: MethodSetup) -> None:
        self._threshold, reads = threshold_or(config.speculation.threshold, THRESHOLD), ("model", "width", "threshold")
        self.settings = settings = settings_for(ArbitratorSettings, config, reads, reads_checker=True)
        if find_spec("peft") is None:
            raise InputError("Training an arbitrator needs peft. Install it with pip install '.[cospec]'.")
        if not config.input:
            raise InputError('Training an arbitrator needs input=, a job file with an "answer" on each line.')
        self._exploring = Exploring(setup, WIDTH)
        self.method, (source, draft, _) = self._exploring.method, self._exploring.draft
        if draft.quantised or source.adapter or draft.fused_projections:
            raise InputError(
                "An arbitrator is trained on a draft model that is not quantised, has no adapter, and has separate "
                "q, k and v maps. Use another speculation.model."
            )
        if not draft.has_plain_attention or draft.expert_layers:
            raise InputError(
                "An arbitrator needs plain attention and a plain MLP in every layer. Use another speculation.model."
            )
        if (settings.layers or 0) > draft.num_layers:
            raise InputError(
                f"train.layers={settings.layers} is more than the draft model's {draft.num_layers}. Lower it."
            )
        if settings.rollouts < 2 or config.speculation.width == 1:
            raise InputError("train.rollouts and speculation.width must be at least 2. Raise them.")
        self._model = config.model
        self._setup = setup
        self._draft_digest = target_digest(source, draft)

    def identity(self) -> dict[str, Any]:
        return {"speculation.model": self._draft_digest, "speculation.width": self.method.width}

    def train(self, solver: Solver, work: Path) -> None:
        setup = self._setup
        problems = solver.problems
        labelled = self.settings.problems
        record = ArbitratorConfig(
            target=self._model,
            target_shape=target_shape(setup.spec),
            target_digest=target_digest(setup.source, setup.spec),
            draft=str(setup.settings.model),
            draft_digest=self._draft_digest,
            width=self.method.width,
            separator=min(solver.eos_tokens, default=0),
            scale=LORA_SCALE,
            training=asdict(self.settings),
            threshold=self._threshold,
        )
        rollouts = Rollouts(solver, self._exploring.explorer)
        episodes = _label(rollouts, problems[:labelled], work)
        training = Training(record, self.settings, self._exploring, solver.device, work)
        training.supervise(episodes)
        # Problems that the first stage has not seen come first.
        training.reinforce(rollouts, problems[labelled:] + problems[:labelled])


def _label(rollouts: Rollouts, problems: list[Problem], work: Path) -> list[Episode]:
    episodes: list[Episode] = []
    with Progress("labelling", len(problems), "problems") as progress:
        for start in range(0, len(problems), PROBLEMS_PER_FILE):
            path = work / f"labels-{start:08}.json"
            part = problems[start : start + PROBLEMS_PER_FILE]
            raw: list[dict[str, Any]] = json.loads(path.read_text()) if path.exists() else []
            if len(raw) < len(part):
                raw += map(asdict, rollouts.label(part[len(raw) :]))
                write_whole(path, lambda partial, raw=raw: partial.write_text(json.dumps(raw)))  # type: ignore[misc]
            episodes += map(Episode.from_json, raw[: len(part)])
            progress.advance(len(part), f"the target solves {fmean(each.correct for each in episodes):.0%}")
    solved = fmean(each.correct for each in episodes)
    if not 0.1 <= solved <= 0.9:
        log.warning("The target solves %.0f%% of these problems. Between 30%% and 70%% teaches most.", 100 * solved)
    if not any(episode.steps for episode in episodes):
        raise InputError("The two models never disagreed on these problems. Use speculation=draft, or other problems.")
    return [episode for episode in episodes if episode.steps]


class Training:
    """Runs the two stages of training: supervised learning, and then reinforcement learning.

    The first stage's weights go to `supervised` inside the output folder, and the final weights to the output folder
    itself.
    """

    def __init__(
        self,
        record: ArbitratorConfig,
        settings: ArbitratorSettings,
        exploring: Exploring,
        device: torch.device,
        work: Path,
    ) -> None:
        self._record = record
        self._settings = settings
        self._exploring, (source, spec, _) = exploring, exploring.draft
        self._folder = work.parent
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.seed)
            network = Network(record, source, spec, settings.rank, settings.layers or spec.num_layers)
        self._trainer = ArbitratorTrainer(network.to(device))
        # The file name ignores `updates`, so raising it resumes from the same state. Changing any other setting
        # restarts the training, and reuses the labels.
        self._state = work / f"state-{digest(replace(settings, updates=0)) % 16**8:08x}.pt"
        if self._state.exists():
            self._trainer.restore(self._state)
        self._supervised_steps = 0

    def supervise(self, episodes: list[Episode]) -> None:
        settings = self._settings
        trainer = self._trainer
        choose = random.Random(self._settings.seed)
        order = [each for _ in range(ceil(settings.epochs)) for each in choose.sample(episodes, len(episodes))]
        order = order[: ceil(settings.epochs * len(episodes))]
        size = settings.batch_problems
        self._supervised_steps = steps = ceil(len(order) / size)
        saved = time.monotonic()
        with Progress("stage 1", steps, "steps", min(steps, trainer.step)) as progress:
            while (step := trainer.step) < steps:
                rate = settings.learning_rate * min((step + 1) / WARM_UP_STEPS, 1, 2 * (1 - step / steps))
                loss = trainer.supervise(order[step * size : (step + 1) * size], rate)
                if trainer.step == steps:
                    ARBITRATOR.save(self._folder / "supervised", self._record, trainer.network.export())
                if trainer.step == steps or time.monotonic() - saved > SAVE_SECONDS:
                    trainer.save(self._state)
                    saved = time.monotonic()
                progress.advance(1, f"loss {loss:.3f}")

    def reinforce(self, rollouts: Rollouts, problems: list[Problem]) -> None:
        settings = self._settings
        trainer = self._trainer
        group = self._settings.rollouts
        done = trainer.step - self._supervised_steps
        if done > settings.updates:
            raise InputError(f"{self._folder} has had {done} updates already. Give train.updates={done} or more.")
        with Progress("stage 2", settings.updates, "updates", done) as progress:
            for update in range(done, settings.updates):
                self._exploring.use(StoredArbitrator("in training", self._record, trainer.network.export()))
                numbers = range(update * settings.batch_problems, (update + 1) * settings.batch_problems)
                batch = [problems[number % len(problems)] for number in numbers for _ in range(group)]
                episodes = rollouts.play(batch, (settings.seed, update))
                gains = [
                    x for first in range(0, len(batch), group) for x in advantages(episodes[first : first + group])
                ]
                trainer.reinforce(list(zip(episodes, gains, strict=True)), RL_RATE * settings.learning_rate, RL_PASSES)
                trainer.save(self._state)
                kept = fmean([decision.kept for episode in episodes for decision in episode.decisions] or [0])
                progress.advance(1, f"right {fmean(each.correct for each in episodes):.0%}, mismatches kept {kept:.0%}")
        ARBITRATOR.save(self._folder, self._record, trainer.network.export())
