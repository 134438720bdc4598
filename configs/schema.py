"""Every setting, with its default. docs/settings.md explains them."""

from dataclasses import dataclass, field
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class SamplingParams:
    """A field that is None takes its value from the job, then generation_config.json, then the built-in default."""

    temperature: float | None = None  # 0 means greedy decoding
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: Any = None  # a string, or a list of them
    stop_token_ids: list[int] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token
    n: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None  # as `logprobs`, for the prompt's tokens
    # Give at most one constraint. They are OpenAI's and vLLM's forms of the same thing.
    response_format: Any = None
    structured_outputs: Any = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    logit_bias: Any = None  # token id -> what is added to its logit
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    thinking_token_budget: int | None = None
    repetition_detection: Any = None  # max_pattern_size, min_pattern_size and min_count


@dataclass
class PipelineConfig:
    stages: int | None = None
    layers: list[int] | None = None
    dedicated_head: bool = False
    transport: str = "auto"
    timeout: float = 120.0
    tensor_parallel: int = 1


@dataclass
class SpeculationConfig:
    method: str = "auto"
    head: str | None = None
    width: int | None = None
    passes: int | None = None
    rule: str = "seeded"
    model: str | None = None
    extra: int | None = None
    parallel_batch: int | None = None
    confidence: float | None = None
    calibrate: bool | None = None
    threshold: float | None = None
    learn: str | None = None
    learn_share: float | None = None
    draft_quantization: str | None = None
    draft_vocabulary: int | None = None
    groups: int | None = None


@dataclass
class CacheConfig:
    memory_fraction: float | None = None
    tokens: int | None = None
    prefix: bool = True
    dtype: str = "auto"


@dataclass
class TrainConfig:
    """A field that is None takes the default of the method being trained."""

    tokens: int | None = None
    answer_tokens: int | None = None
    epochs: float | None = None
    layers: int | None = None
    anchors: list[int] | None = None
    rank: int | None = None
    vocabulary: int | None = None
    batch_tokens: int | None = None
    problems: int | None = None
    batch_problems: int | None = None
    updates: int | None = None
    rollouts: int | None = None
    learning_rate: float | None = None
    seed: int | None = None


@dataclass
class BenchConfig:
    contenders: list[str] | None = None
    rounds: int = 3
    every: int = 1
    repeat: bool = True
    project: list[int] | None = None
    plot: str | None = None
    host: bool = False
    stage_ms: float | None = None
    draft_ms: float | None = None
    long: bool = False
    interleave: bool | None = None
    like: str | None = None
    cards: int | None = None
    links: list[str] | None = None

    @property
    def only_simulates(self) -> bool:
        return self.stage_ms is not None or self.like is not None


@dataclass
class DoctorConfig:
    memory_gb: float | None = None
    cards: int | None = None
    links: str | None = None


@dataclass
class ServeConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: Any = field(default=None, repr=False)  # one key, or a list
    name: str | None = None
    max_queue: int = 1024
    max_body_bytes: int = 16 << 20
    drain_seconds: float = 25.0


@dataclass
class Config:
    task: str = "generate"
    model: str = DEFAULT_MODEL
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    kernels: str = "auto"
    graphs: bool = True
    threads: int | None = None
    max_batch: int | None = None
    max_rows: int | None = None
    max_context: int | None = None
    pipeline: PipelineConfig = field(default_factory=PipelineConfig)
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)

    prompt: str | None = None
    prompt_file: str | None = None
    input: str | None = None
    output: str | None = None
    report: str | None = None
    trace: str | None = None
    chat: Any = "auto"  # "auto", true or false
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    sampling: SamplingParams = field(default_factory=SamplingParams)

    checker: str | None = None
    train: TrainConfig = field(default_factory=TrainConfig)
    bench: BenchConfig = field(default_factory=BenchConfig)

    prompt_field: str | None = None
    system_prompt_file: str | None = None
    chat_template: str | None = None
    tokenizer: str | None = None
    checkpoint_seconds: float = 30.0
    all_turns: bool = False
    shard: str | None = None
    quantization: str | None = None
    adapter: str | None = None
    doctor: DoctorConfig = field(default_factory=DoctorConfig)
    serve: ServeConfig = field(default_factory=ServeConfig)
    setting_fields: list[str] | None = None
    prompt_template: str | None = None
    prompt_template_file: str | None = None
    limit: int | None = None
