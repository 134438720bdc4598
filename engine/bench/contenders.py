"""What a benchmark can run. A contender is named as `method/key:value/key:value`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from spd.configs.schema import Config, SpeculationConfig
from spd.engine.bench.baselines import chain, lock_step, random_arbitration
from spd.engine.bench.gguf_file import GGUF_KINDS, suits_gguf
from spd.engine.bench.llama_cpp_peer import llama_cpp_engine
from spd.engine.bench.outcome import Engine, Outcome
from spd.engine.bench.transformers_peer import Transformers
from spd.engine.core.totals import Totals
from spd.engine.requests.request import Request
from spd.engine.runtime.pipeline import Pipeline
from spd.speculation.method import MethodMaker
from spd.speculation.registry import METHODS, entry
from spd.stages.errors import InputError
from spd.stages.spec import ModelSpec
from spd.stages.weights.quantising import PACKINGS

# READS lists the `speculation` settings that each spd contender reads. OPTIONS lists every contender's options.
READS = {name: ("width", *entry(name).reads) for name in METHODS} | {"none": (), "chain": ("width",)}
# `auto` has no `learn` here: a head that learnt would know the prompts by the second round.
READS["auto"] = ("width", "model", "draft_quantization", "draft_vocabulary", *entry("spd").reads)
READS |= dict.fromkeys(("lockstep", "random"), ("width", "model", "draft_quantization"))
SHARED = ("stages", "tensor_parallel", "dedicated_head", "max_batch", "threads", "target", "prefix", "quantization")
OPTIONS = {name: (*SHARED, *keys) for name, keys in READS.items()}
OPTIONS["random"] += ("keep",)
OPTIONS["transformers"] = ("dtype", "threads", "lookup", "max_batch")
OPTIONS["llama.cpp"] = ("dtype", "threads", "lookup", "flash", "quantization", "model", "drafts", "confidence")
KINDS: dict[str, type] = dict.fromkeys(("dtype", "target", "model", "head", "rule"), str)
KINDS |= dict.fromkeys(("quantization", "draft_quantization"), str)
KINDS |= dict.fromkeys(("keep", "confidence", "threshold"), float)  # the others are whole numbers
SWITCHES = ("dedicated_head", "calibrate", "prefix")
OWN_HEADS = {"flexdraft", "cospec", "eagle", "dflash"}  # Their weights suit no other contender.
LOSSY = ("cospec", "random")


def default_contenders(config: Config, spec: ModelSpec) -> list[str]:
    method = config.speculation.method
    if config.bench.host:
        grows = "passes" in READS.get(method, ()) and config.speculation.width is None
        own = [f"{method}/width:{width}" for width in (1, 4, 16)] if grows else [method]
        return ["none/stages:1", "none/stages:1/max_batch:64", *own]
    if config.bench.only_simulates:
        return ["none", method]
    llama = ["llama.cpp", "llama.cpp/lookup:2"] if _llama_cpp_obstacle(spec) is None else []
    if config.bench.long:
        return ["none", method, f"{method}/prefix:0", *llama[:1]]
    if llama and not config.quantization:
        llama += [f"llama.cpp/quantization:{kind}" for kind in GGUF_KINDS.values()]
    is_plain = not (config.quantization or spec.quantised)
    return [method, "none", f"{method}/stages:1", *["transformers", "transformers/lookup:3"] * is_plain, *llama]


def _llama_cpp_obstacle(spec: ModelSpec) -> str | None:
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        return "is not installed. Install it with pip install '.[peers]'"
    return (
        None
        if suits_gguf(spec)
        else "runs only unquantised Llama checkpoints here, without biases or YaRN. Leave it out"
    )


@dataclass
class Contender:
    label: str
    method: str
    options: dict[str, Any]

    @classmethod
    def parse(cls, label: str, spec: ModelSpec) -> "Contender":
        method, *parts = re.split(r"/(?=\w+:)", label)  # a value may be a path
        if method not in OPTIONS:
            raise InputError(f"The contender {method!r} is not known. Use one of: {', '.join(OPTIONS)}.")
        if method == "llama.cpp" and (obstacle := _llama_cpp_obstacle(spec)):
            raise InputError(f"The contender llama.cpp {obstacle}.")
        options: dict[str, Any] = {}
        for key, _, value in (part.partition(":") for part in parts):
            try:
                OPTIONS[method].index(key)
                options[key] = bool(int(value)) if key in SWITCHES else KINDS.get(key, int)(value)
            except ValueError:
                raise InputError(
                    f"In {label}, write options as key:value. {method} takes {', '.join(OPTIONS[method])}."
                ) from None
        if method == "random" and not 0 <= options.get("keep", -1) <= 1:
            raise InputError(f"{label} needs the share of mismatches to keep, from 0 to 1, as in random/keep:0.5.")
        kinds = list(GGUF_KINDS.values() if method == "llama.cpp" else PACKINGS)
        if options.get("quantization", kinds[0]) not in kinds:
            raise InputError(f"In {label}, quantization must be one of: {', '.join(kinds)}.")
        return cls(label, method, options)

    @property
    def lossless(self) -> bool:
        return self.method not in LOSSY and not self.options.keys() & {"target", "quantization"}

    def config(self, given: Config) -> Config:
        """Returns an spd contender's config: the benchmark's settings that its method reads, then its own options."""
        options, layout = self.options, given.pipeline
        if given.speculation.learn is not None or given.speculation.learn_share is not None:
            raise InputError("task=bench does not learn. Run a job first, and give its folder as speculation.head=.")
        settings = {key: options.get(key, getattr(given.speculation, key)) for key in READS[self.method]}
        if "head" not in options and given.speculation.method in OWN_HEADS - {self.method}:
            settings.pop("head", None)
        if self.method == "auto" and "model" not in options and settings["model"] != "none":
            settings["model"] = None  # `speculation.model` is for the contenders that cannot do without one
        if "stages" in options:
            layout = replace(layout, stages=options["stages"], layers=None)
        layout = replace(layout, tensor_parallel=options.get("tensor_parallel", layout.tensor_parallel))
        return replace(
            given,
            model=options.get("target", given.model),
            quantization=options.get("quantization", given.quantization),
            pipeline=replace(layout, dedicated_head=options.get("dedicated_head", layout.dedicated_head)),
            speculation=SpeculationConfig(self.method, **settings),
            cache=replace(given.cache, prefix=options.get("prefix", given.cache.prefix)),
            max_batch=options.get("max_batch", given.max_batch or 1),
            threads=options.get("threads", given.threads),
        )

    @property
    def baseline(self) -> MethodMaker | None:
        if self.method == "random":
            return partial(random_arbitration, self.options["keep"])
        return {"chain": chain, "lockstep": lock_step}.get(self.method)

    @contextmanager
    def start(self, config: Config, context: int) -> Iterator[Engine]:
        """Loads the contender's engine. `context` is the length in tokens of the longest request."""
        if self.method == "transformers":
            yield Transformers(config, {"max_batch": config.max_batch or 1} | self.options)
        elif self.method == "llama.cpp":
            with llama_cpp_engine(config, self.options, context) as engine:
                yield engine
        else:
            own = self.config(config)
            with Pipeline(own, self.baseline, disposable=True) as pipeline:
                yield Ours(pipeline)


class Ours:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline.load()

    def __call__(self, requests: Sequence[Request]) -> Outcome:
        pipeline, plan = self._pipeline, self._pipeline.plan
        pipeline.driver.totals = Totals()
        for _ in pipeline.engine.run(pipeline.engine.in_order(requests)):
            pass
        plain = pipeline.method.name == "none" and pipeline.config.max_batch == 1
        spec, item = plan.spec, getattr(torch, plan.dtype).itemsize
        read = sum(spec.layer_bytes(layer, item, active=True) for layer in range(spec.num_layers))
        return Outcome(
            pipeline.driver.totals,
            [request.result().token_ids for request in requests],
            stages=len(plan.split),
            threads=pipeline.device.threads,
            bytes_per_token=read + spec.lm_head_bytes(item) if plain else 0,
        )
