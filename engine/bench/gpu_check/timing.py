"""Times spd and its peers on one shape and one card, all by the same method."""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from spd.configs.schema import SamplingParams
from spd.engine.bench.gpu_check.attempts import Skipped
from spd.engine.bench.gpu_check.stage_probe import (
    TREE_ROWS,
    StageProbe,
    queued_seconds,
    random_target,
    require_kernels,
    require_no_fallback,
)
from spd.engine.bench.shapes import CARD, Shape, Workload, model_folder
from spd.engine.llm import LLM
from spd.stages.weights.quantising import PACKINGS

TEMPERATURE, TOP_P = 0.7, 0.9
STAGE_LAYERS = 8  # a quarter of an 8B model

Generate = Callable[[list[list[int]], int, bool], object]  # prompts, tokens for each, and whether to sample
Figures = dict[str, float]  # seconds for a step of decoding, a prompt or a stage's packet, unless it says bytes
ONE, SAMPLED, LONG, BATCH, PREFILL = "one request", "top-p", "long context", "batch", "prompt"
ROW, TREE, LONG_ROW, LONG_TREE, BYTES = "row", "tree", "long row", "long tree", "bytes of weights"


def time_cases(workload: Workload, generate: Generate, vocabulary: int, names: tuple[str, ...]) -> Figures:
    """Times each named case, taking the best of the rounds.

    A decode step's time is the extra time to generate `tokens` more tokens after the first, divided by `tokens`.
    """
    cases = {
        ONE: (1, workload.short),
        SAMPLED: (1, workload.short),
        LONG: (1, workload.long),
        BATCH: (workload.batch, workload.short),
    }

    def seconds(count: int, length: int, tokens: int, sampled: bool = False) -> float:
        times = []
        for seed in range(1 + workload.rounds):  # the first warms up
            prompts = np.random.default_rng(seed).integers(vocabulary, size=(count, length)).tolist()
            start = time.perf_counter()
            generate(prompts, tokens, sampled)
            times.append(time.perf_counter() - start)
        return min(times[1:])

    figures = {}
    for name in names:
        if name == PREFILL:
            figures[name] = seconds(1, workload.prefill, 1)
        else:
            whole, first = (seconds(*cases[name], tokens, name == SAMPLED) for tokens in (1 + workload.tokens, 1))
            figures[name] = (whole - first) / workload.tokens
    return figures


def time_spd(shape: Shape, workload: Workload, kernels: str, quantization: str | None = None) -> Figures:
    require_kernels(kernels, shape)
    engine: dict[str, Any] = {"speculation": "none", "device": CARD.type, "kernels": kernels, "dtype": "bfloat16"}
    engine |= {
        "max_batch": workload.batch,
        "max_context": workload.long + workload.tokens + 1,
        "max_rows": workload.max_rows,
    }
    engine |= {"quantization": quantization, "prefix": False}  # Prompts recur, and would be found in the cache.
    with model_folder(shape) as folder, LLM(folder, **engine) as llm:
        require_no_fallback(llm.pipeline.driver.target.backend)

        def generate(prompts: list[list[int]], tokens: int, sampled: bool) -> object:
            settings = {"temperature": TEMPERATURE, "top_p": TOP_P} if sampled else {}
            return llm.generate(prompts, SamplingParams(max_tokens=tokens, **settings))  # type: ignore[arg-type]

        return time_cases(workload, generate, shape["vocab_size"], (ONE, SAMPLED, LONG, BATCH, PREFILL))


@torch.inference_mode()
def time_stage(shape: Shape, workload: Workload, kernels: str, quantization: str | None = None) -> Figures:
    """Times one row and a binary tree through a first stage's graphs. That leaves out the LM head and the driver."""
    layers = min(STAGE_LAYERS, shape["num_hidden_layers"])
    target = random_target(shape | {"num_hidden_layers": layers}, kernels, quantization=quantization)
    probe, spec = StageProbe(target, workload.long), target.spec
    require_no_fallback(target.backend)
    bits = PACKINGS[quantization].bits_per_weight if quantization else 16
    figures = {BYTES: sum(spec.layer_costs) * bits / 8}
    cases = {ROW: (workload.short, 1), LONG_ROW: (workload.long, 1)}
    cases |= {TREE: (workload.short, TREE_ROWS), LONG_TREE: (workload.long, TREE_ROWS)}
    for name, (position, rows) in cases.items():
        run = partial(probe.stage, probe.packet(position, rows, 2), None)
        figures[name] = queued_seconds(run, workload.tokens, workload.rounds)
    return figures


def time_transformers(shape: Shape, workload: Workload, compiled: bool) -> Figures:
    from transformers import AutoConfig, AutoModelForCausalLM

    with CARD:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16).eval()
    cache = {"cache_implementation": "static"} if compiled else {}  # on a GPU, a static cache makes `generate` compile

    def generate(prompts: list[list[int]], tokens: int, sampled: bool) -> object:
        ids = torch.tensor(prompts, device=CARD)
        settings = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0} if sampled else {}
        mask = torch.ones_like(ids)
        return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **cache, **settings).tolist()

    # The compiled model runs only one case, because each new batch or cache size takes minutes to compile.
    return time_cases(workload, generate, shape["vocab_size"], (ONE,) if compiled else (ONE, SAMPLED, BATCH, PREFILL))


def time_vllm(shape: Shape, workload: Workload) -> Figures:
    if find_spec("vllm") is None:
        raise Skipped("vLLM is not installed")
    import vllm
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    with model_folder(shape | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[shape["model_type"]]]}) as folder:
        llm = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=workload.long + workload.tokens + 1,
            max_num_seqs=workload.batch,
        )

        def generate(prompts: list[list[int]], tokens: int, sampled: bool) -> object:
            filters = {"temperature": TEMPERATURE, "top_p": TOP_P} if sampled else {"temperature": 0}
            settings = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **filters)
            return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)

        return time_cases(workload, generate, shape["vocab_size"], (ONE, SAMPLED, LONG, BATCH, PREFILL))


# The fastest come first.
PEERS: dict[str, Callable[..., Figures]] = {
    "vLLM": time_vllm,
    "compiled transformers": partial(time_transformers, compiled=True),
    "transformers": partial(time_transformers, compiled=False),
}
