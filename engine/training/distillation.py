"""Training in two phases, either of which resumes: the target writes a corpus, and a drafter is fitted to it."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from spd.configs.schema import Config
from spd.engine.memory import usable_cores
from spd.engine.pipeline import Pipeline
from spd.engine.plan import Plan
from spd.engine.progress import Progress
from spd.engine.prompts import Style
from spd.engine.session import Session
from spd.engine.training.folder import SAVE_SECONDS, claim
from spd.engine.training.settings import FlexSettings, HeadSettings, settings_for
from spd.engine.training.writing import Recording, Task, Writer, tasks_from_file
from spd.speculation.corpus import Corpus
from spd.speculation.files import write_whole
from spd.speculation.fitting import Fitting, Schedule, Teacher
from spd.speculation.flexdraft.checkpoint import FlexConfig
from spd.speculation.flexdraft.trainer import FlexTrainer
from spd.speculation.sampling import digest
from spd.speculation.spd.checkpoint import HeadConfig
from spd.speculation.spd.trainer import HeadTrainer
from spd.speculation.stored import target_digest, target_shape
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.errors import InputError
from spd.stages.loader import Target
from spd.stages.spec import ModelSpec
from spd.stages.weights import Checkpoint

log = logging.getLogger(__name__)

EVALUATIONS = 8
LEAST_WINDOW = 512
FLEX_BLOCK, FLEX_SHARE = 4, 1 / 5  # the share is of the target's layers


class Recipe(ABC):
    """What differs between the methods that learn from a corpus."""

    settings: HeadSettings | FlexSettings
    levels: list[int]  # to record, from the embedding to the last, which the teacher needs

    @abstractmethod
    def __init__(self, config: Config, spec: ModelSpec) -> None: ...

    @abstractmethod
    def trainer(self, record: dict[str, Any], plan: Plan, *lesson: Any) -> Fitting:
        """`record` has the fields that all stored configs share, and `lesson` is what `Fitting` takes."""


class HeadRecipe(Recipe):
    settings: HeadSettings

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        self.settings, total = settings_for(HeadSettings, config, ()), spec.num_layers
        anchors = self.settings.anchors or [round(total * share) for share in (1 / 8, 1 / 4, 1 / 2, 2 / 3)]
        if not all(0 <= anchor <= total for anchor in anchors):
            raise InputError(f"train.anchors must lie between 0 and the model's {total} layers, not {anchors}.")
        self.levels = sorted({0, *anchors, total})

    def trainer(self, record: dict[str, Any], plan: Plan, *lesson: Any) -> Fitting:
        config = HeadConfig(
            anchors=self.levels,
            layers=self.settings.layers,
            intermediate_size=plan.spec.intermediate_size or 3 * plan.spec.hidden_size,
            window=max(LEAST_WINDOW, 2 * self.settings.answer_tokens),  # it has never seen a longer distance
            **record,
        )
        return HeadTrainer(config, plan.spec, *lesson)


class FlexRecipe(Recipe):
    settings: FlexSettings

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        self.settings, total = settings_for(FlexSettings, config, ("width",)), spec.num_layers
        self._layers = self.settings.layers or max(1, round(total * FLEX_SHARE))
        self._block = config.speculation.width or FLEX_BLOCK
        if spec.delta_layers:
            raise InputError(
                "FlexDraft's mask rows need attention in every layer, and this model is recurrent. Use spd."
            )
        if self._layers > total:
            raise InputError(f"train.layers={self._layers} is more than the model's {total} layers. Lower it.")
        if self._block < 2:
            raise InputError("speculation.width=1 leaves a block no room for a draft. Use 2 or more.")
        self.levels = sorted({0, *range(total - self._layers, total + 1)})

    def trainer(self, record: dict[str, Any], plan: Plan, *lesson: Any) -> Fitting:
        record["training"]["width"] = self._block
        config = FlexConfig(layers=self._layers, block=self._block, rank=self.settings.rank, **record)
        backend = TorchBackend(lesson[0].lm_head.device, torch.float32)
        return FlexTrainer(config, Target(backend, plan.spec, Checkpoint(plan.source)), *lesson)


def distil(config: Config, kind: type[Recipe]) -> None:
    def recording(spec: ModelSpec) -> Recording:
        return Recording(anchors=kind(config, spec).levels)

    with Pipeline(config, recording, disposable=True) as pipeline, ExitStack() as held:
        crew = pipeline.crew if pipeline.under_torchrun else None
        job = _write_corpus(config, kind(config, pipeline.plan.spec), pipeline, held) if pipeline.is_driver else None
        if not pipeline.is_driver:
            pipeline.load()
        pipeline.unload()
        if crew:
            job = crew.share("training", job)
        assert job
        pipeline.rank.enter()
        if not crew:  # ranks that we started have ended, and their cores are ours
            torch.set_num_threads(config.threads or usable_cores())
        _fit(kind(config, pipeline.plan.spec), pipeline, job["record"], Path(job["folder"]))


def _write_corpus(config: Config, recipe: Recipe, pipeline: Pipeline, held: ExitStack) -> dict[str, Any]:
    assert config.output
    plan, settings, folder = pipeline.plan, recipe.settings, Path(config.output).expanduser()
    style = Style(config.chat, config.system_prompt, config.chat_template_kwargs)
    session, model = Session(pipeline), target_digest(plan.source, plan.spec)
    given: Iterator[Task] | None = None
    identity = {"model": model, "train.anchors": recipe.levels, "train.seed": settings.seed}
    identity |= {"train.answer_tokens": settings.answer_tokens, "input": None, **asdict(style)}
    if config.input:
        given, identity["input"] = tasks_from_file(Path(config.input), session.maker, style)
    work = held.enter_context(claim(folder, identity))

    session.load()
    corpus = Corpus(work)
    Writer(session, corpus, settings, style).write(given)
    if len(corpus) == 0:
        raise InputError(f"{config.input} has no prompts to train on. Add some, or leave input= out.")
    token_ids = corpus.commonest(plan.spec.vocab_size, settings.vocabulary)
    _save_teacher(pipeline.driver.target, token_ids, work / "teacher.safetensors")
    training = asdict(settings) | {"corpus_tokens": sum(len(corpus.targets(i)) for i in range(len(corpus)))}
    target = {"target": config.model, "target_shape": target_shape(plan.spec), "target_digest": model}
    return {"record": target | {"training": training}, "folder": str(folder)}


def _save_teacher(target: Target, token_ids: torch.Tensor, path: Path) -> None:
    rows = target.lm_head.rows(token_ids.to(target.backend.device))
    tensors = {"token_ids": token_ids, "lm_head": rows.float(), "final_norm": target.final_norm.weight.float()}
    write_whole(path, lambda partial: save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, partial))


def _fit(recipe: Recipe, pipeline: Pipeline, record: dict[str, Any], folder: Path) -> None:
    work, settings, crew = folder / "work", recipe.settings, pipeline.crew if pipeline.under_torchrun else None
    if not (work / "teacher.safetensors").exists():
        raise InputError(f"This node cannot see {work}. To train on several nodes, put output= on a shared disk.")
    teacher = Teacher(**load_file(work / "teacher.safetensors", device=str(pipeline.rank.device)))
    schedule = Schedule(settings.epochs, settings.batch_tokens, settings.learning_rate, settings.seed)
    trainer = recipe.trainer(record, pipeline.plan, teacher, Corpus(work), schedule)
    # Other settings, or more text, start the fit again from the same corpus.
    state = work / f"state-{digest(record['training']) % 16**8:08x}.pt"
    if state.exists():
        trainer.restore(state)
    share = (crew.place.rank, crew.place.size, crew.transport.add_up) if crew and crew.transport else ()

    steps, saved, held_out = len(trainer.batches), time.monotonic(), ""
    with Progress("training", steps, "steps", trainer.step, shown=pipeline.is_driver) as progress:
        while trainer.step < steps:
            loss = trainer.train_step(*share)
            if not pipeline.is_driver:
                continue
            if trainer.step % max(1, steps // EVALUATIONS) == 0 and (rate := trainer.held_out_acceptance()) is not None:
                held_out = f", held-out acceptance {rate:.3f}"
            if time.monotonic() - saved > SAVE_SECONDS or trainer.step == steps:
                trainer.save(state)
                saved = time.monotonic()
            progress.advance(1, f"loss {loss:.3f}{held_out}")
    if pipeline.is_driver:
        trainer.save_weights(folder, rate := trainer.held_out_acceptance())
        log.info("Held-out acceptance: %s", "too little text to tell" if rate is None else f"{rate:.3f}")
        log.info("Use it with speculation.head=%s. %s is only needed to train further.", folder, work)
