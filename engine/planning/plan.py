"""Checks the settings against the model, and fixes everything that the ranks must agree on.

Only the driver plans, before any rank loads a weight, so a bad setting is reported once and early.
"""

import logging
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from typing import Any

import torch

from spd.configs.schema import Config
from spd.engine.planning.split import choose_split
from spd.engine.requests.text import Tokenizer
from spd.speculation.method import Method, MethodMaker, MethodSetup
from spd.speculation.registry import choose_method
from spd.stages.backends import native
from spd.stages.errors import InputError
from spd.stages.execution.choice import choose_kernels
from spd.stages.loading.model import describe_source
from spd.stages.loading.source import Source
from spd.stages.spec import ModelSpec

log = logging.getLogger(__name__)

DTYPES = ("bfloat16", "float16", "float32", "float64")
FP8_NAMES = ("fp8", "fp8_e4m3")  # The second is vLLM's other name for it.
MAX_ROWS = {"cpu": 96, "cuda": 512}
# A prefill chunk reads every expert's weights, which on a GPU takes as long as multiplying a few hundred rows by them.
ROWS_PER_EXPERT, MAX_ROWS_WITH_EXPERTS = 128, 4096
# Buffers are sized by these settings, so a slip of the finger must not reach them.
LIMITS = {
    "threads": 4096, "max_batch": 16_384, "max_rows": 65_536, "max_context": 2**31 - 1,
    "speculation.width": 1024, "speculation.extra": 1024, "speculation.passes": 256, "speculation.groups": 1024,
}  # fmt: skip


@dataclass(frozen=True)
class Plan:
    source: Source
    spec: ModelSpec
    device: str
    dtype: str
    kernels: str
    graphs: bool
    threads: int | None
    split: list[int]
    dedicated_head: bool
    taps: list[int]
    max_rows: int
    decode_rows: int  # The most of them that go to decoding. Their logits take much more memory than a prompt's rows.
    trace: bool
    transport: str
    random_weights: bool = False
    timed: bool = False  # whether the ranks time their work after loading
    tunes_split: bool = False  # whether those times may change the split of the next load
    substitute: tuple[str, Any] | None = None  # a `Substitute`'s maker, as module:name, and its argument in JSON
    quantization: str | None = None
    drains: bool = False  # whether the driver finishes its requests after a signal to stop
    checks_drafter: bool = False  # whether the pipeline tries the drafter on a short text after loading
    shards: int = 1  # the ranks of each stage

    @property
    def ranks(self) -> int:
        return len(self.split) * self.shards + self.dedicated_head

    def setup(self, config: Config) -> MethodSetup:
        """Rebuilds the `MethodSetup` that the method was chosen from, for a rank that has received only the plan."""
        return _setup(config, self.source, self.spec, self.device, len(self.split), self.kernels)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "Plan":
        return replace(cls(**raw), source=Source(**raw["source"]), spec=ModelSpec.from_json(raw["spec"]))


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name}={value} is not known. Use one of: {', '.join(choices)}.")


def check_settings(config: Config) -> None:
    require_choice("device", config.device, ("auto", "cpu", "cuda"))
    require_choice("dtype", config.dtype, ("auto", *DTYPES))
    require_choice("cache.dtype", config.cache.dtype, ("auto", *FP8_NAMES))
    require_choice("pipeline.transport", config.pipeline.transport, ("auto", "gloo", "local"))
    counts = {name: getattr(config, name) for name in ("threads", "max_batch", "max_rows", "max_context")}
    counts |= {"pipeline.stages": config.pipeline.stages, "cache.tokens": config.cache.tokens}
    counts |= {"pipeline.tensor_parallel": config.pipeline.tensor_parallel or 0}
    for name, count in (counts | {"speculation.width": config.speculation.width}).items():
        if count is not None and (type(count) is not int or count < 1):
            raise InputError(f"{name} must be a whole number from 1 up, not {count!r}.")
    for name, most in LIMITS.items():
        if isinstance(count := attrgetter(name)(config), int) and count > most:
            raise InputError(f"{name}={count} is past the limit of {most:,}. Lower it.")
    if not isinstance(config.cache.prefix, bool):
        raise InputError(f"cache.prefix must be true or false, not {config.cache.prefix!r:.80}.")
    if config.doctor.memory_gb is not None and not 0 < config.doctor.memory_gb < 1e6:
        raise InputError(f"doctor.memory_gb must be one device's memory, such as 80, not {config.doctor.memory_gb}.")
    if not config.pipeline.timeout >= 1:
        raise InputError(f"pipeline.timeout must be at least 1 second, not {config.pipeline.timeout}.")
    if config.cache.memory_fraction is not None and not 0 < config.cache.memory_fraction <= 1:
        raise InputError(f"cache.memory_fraction must be above 0 and at most 1, not {config.cache.memory_fraction}.")


def choose_device(config: Config) -> str:
    device = config.device
    if config.doctor.memory_gb is not None and device != "cpu":  # a card that need not be here
        return "cuda"
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("device=cuda, but PyTorch sees no GPU. Use device=cpu, or install its CUDA build.")
    if device == "cuda" and config.pipeline.transport == "gloo":
        raise InputError("pipeline.transport=gloo is for CPUs. Use auto, which is NCCL on GPUs, or device=cpu.")
    return device


def find_model(config: Config) -> tuple[Source, ModelSpec]:
    source = Source.of_model(config.model, config.revision, config.adapter)
    spec = describe_source(source, config.quantization, config.max_context)
    return source, replace(spec, fp8_cache=config.cache.dtype in FP8_NAMES)


def default_max_rows(device: str, spec: ModelSpec) -> int:
    if device != "cuda" or not spec.experts:
        return MAX_ROWS[device]
    return max(MAX_ROWS[device], min(ROWS_PER_EXPERT * (spec.experts // spec.active_experts), MAX_ROWS_WITH_EXPERTS))


def make_plan(config: Config, started_ranks: int | None, own_method: MethodMaker | None = None) -> tuple[Plan, Method]:
    """Returns the plan and the method. `started_ranks` is torchrun's world size if that is above 1, or else None."""
    check_settings(config)
    source, spec = find_model(config)
    random_weights = source.is_local and source.read_json("config.json").get("random_weights") is True
    if random_weights and (spec.quantised or source.adapter):
        raise InputError("Random weights take no quantization_config and no adapter. Pack them with quantization=.")
    if random_weights:
        log.warning("config.json asks for random weights, so the text will mean nothing.")
    if config.max_context is not None:
        if config.max_context > spec.context:
            log.warning("max_context is beyond the model's own %d tokens; its text may degrade there.", spec.context)
        spec = replace(spec, context=config.max_context)

    device = choose_device(config)
    dtype = config.dtype
    if dtype == "auto":
        dtype = spec.dtype if spec.dtype in DTYPES else "float32"
    kernels = choose_kernels(config.kernels, device, getattr(torch, dtype), spec, config.doctor.memory_gb is None)
    if device == "cpu" and config.kernels == "auto" and native.MISSING:
        log.warning("Using plain PyTorch, which is slower: %s.", native.MISSING)
    if device == "cuda" and config.graphs and kernels != "triton":
        log.warning("kernels=%s has no CUDA graphs, and runs eagerly. Use kernels=triton, or graphs=false.", kernels)
    if device == "cpu" and kernels == "torch" and config.dtype == "auto" and dtype != "float64":
        dtype = "float32"  # PyTorch's 16-bit matrix products are several times slower on most CPUs

    stages = _count_stages(config, started_ranks)
    method = (own_method or choose_method)(_setup(config, source, spec, device, stages, kernels))
    _check_streams(spec, method, config.task)
    if (shards := config.pipeline.tensor_parallel) > 1:
        _check_shards(config, spec, method)
    # Threads meet on the host for a collective, which a graph cannot hold.
    graphs = config.graphs and not (shards > 1 and config.pipeline.transport == "local")
    if device == "cuda" and graphs != config.graphs:
        log.warning("With pipeline.transport=local, tensor parallelism runs without CUDA graphs.")
    certain = method.offer.fallback if method.offer else method
    split = choose_split(
        config, spec, stages, certain, getattr(torch, dtype).itemsize, shards * _card_memory(config, device)
    )
    max_rows = config.max_rows or max(default_max_rows(device, spec), method.widest)
    if max_rows < method.width and not method.tuned:
        raise InputError(f"speculation.width={method.width} is more than max_rows={max_rows}. Raise max_rows.")
    if max_rows * max(1, method.needs.scratch_slots) < method.needs.rows:
        raise InputError(f"A block of {method.needs.rows} drafts is more than max_rows={max_rows}. Raise max_rows.")
    plan = Plan(
        source=source,
        spec=spec,
        device=device,
        dtype=dtype,
        kernels=kernels,
        graphs=graphs,
        shards=shards,
        threads=config.threads,
        split=split,
        dedicated_head=config.pipeline.dedicated_head,
        taps=list(method.needs.taps),
        max_rows=max_rows,
        decode_rows=config.max_rows or max(MAX_ROWS[device], method.widest),
        trace=config.trace is not None,
        drains=config.task == "serve",
        transport=config.pipeline.transport,
        random_weights=random_weights,
        quantization=config.quantization,
        checks_drafter=method.needs.unproven is not None and not random_weights,
    )
    return plan, method


def _check_shards(config: Config, spec: ModelSpec, method: Method) -> None:
    setting = f"pipeline.tensor_parallel={config.pipeline.tensor_parallel}"
    if config.pipeline.tensor_parallel > spec.most_shards:
        raise InputError(f"{setting} would leave a rank without heads or experts. Use at most {spec.most_shards}.")
    if config.task == "train":
        raise InputError(f"task=train does not work with {setting}. Use more stages in its place.")
    if method.needs.shared_layers:
        raise InputError(
            f"speculation={method.name} drafts in the target's layers, so it cannot have {setting}. Use auto."
        )


def _check_streams(spec: ModelSpec, method: Method, task: str) -> None:
    needs = method.needs
    if spec.streams and needs.taps and not needs.reads_streams:
        raise InputError(
            f"A {spec.family}'s layers pass on {spec.streams.count} hidden states, and a head reads only one, so "
            f"{'task=train' if task == 'train' else 'this drafter'} cannot be used with it. Use speculation=mtp, "
            "lookup or a draft model."
        )
    if any(model.streams for model in needs.models):
        raise InputError("A draft model's layers must pass on one hidden state. Name another with speculation.model=.")


def _card_memory(config: Config, device: str) -> int:
    """The other ranks' GPUs are taken to be like this node's first."""
    if device != "cuda":
        return 0
    return int((config.doctor.memory_gb or 0) * 1e9) or torch.cuda.get_device_properties(0).total_memory


def _count_stages(config: Config, started_ranks: int | None) -> int:
    pipeline = config.pipeline
    if started_ranks is None:
        return pipeline.stages or len(pipeline.layers or [0])
    if pipeline.transport == "local":
        raise InputError("pipeline.transport=local runs every stage in one process. Start it without torchrun.")
    shards, with_head = pipeline.tensor_parallel, " with a dedicated head" if pipeline.dedicated_head else ""
    stages, left = divmod(started_ranks - pipeline.dedicated_head, shards)
    if left:
        raise InputError(
            f"torchrun's {started_ranks} ranks{with_head} make no whole stages of pipeline.tensor_parallel={shards}. "
            "Change --nproc-per-node."
        )
    if pipeline.stages not in (None, stages):
        raise InputError(
            f"pipeline.stages={pipeline.stages} needs {pipeline.stages * shards + pipeline.dedicated_head} ranks"
            f"{with_head}, but torchrun started {started_ranks}. "
            "Change --nproc-per-node, or leave pipeline.stages out."
        )
    return stages


def _setup(config: Config, source: Source, spec: ModelSpec, device: str, stages: int, kernels: str) -> MethodSetup:
    read_weights = config.task != "doctor"
    return MethodSetup(config.speculation, source, spec, device, stages, read_weights, _vocabulary_of, kernels)


def _vocabulary_of(source: Source) -> dict[str, int] | None:
    tokenizer = Tokenizer.load(source)
    return tokenizer.hf.get_vocab() if tokenizer else None
