"""Times spd and its peers on one shape and one card, all by the same method."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from spd.configs.schema import SamplingParams
from spd.engine.bench.gpu.correctness import Skipped, require_kernels
from spd.engine.bench.gpu.shapes import Shape, model_folder
from spd.engine.bench.gpu.stage_probe import TREE_ROWS, StageProbe
from spd.engine.llm import LLM
from spd.stages.families import describe_model

TEMPERATURE, TOP_P = 0.7, 0.9

Generate = Callable[[list[list[int]], int, bool], object]  # prompts, tokens for each, and whether to sample
Figures = dict[str, float]  # seconds for a step of decoding or for a prompt; for a tree, its time ÷ one row's
ONE, SAMPLED, LONG, BATCH, PREFILL = "one request", "top-p", "long context", "batch", "prompt"
TREE, LONG_TREE = "tree", "long tree"


@dataclass
class Workload:
    short: int = 300  # positions
    long: int = 16_000
    prefill: int = 2048
    batch: int = 64
    tokens: int = 64
    rounds: int = 3

    @property
    def context(self) -> int:
        return self.long + self.tokens + 1

    def time(self, generate: Generate, vocabulary: int, names: tuple[str, ...]) -> Figures:
        """Times each named case, taking the best of the rounds.

        A decode step's time is the extra time to generate `tokens` more tokens after the first, divided by `tokens`.
        """
        cases = {ONE: (1, self.short), SAMPLED: (1, self.short), LONG: (1, self.long), BATCH: (self.batch, self.short)}

        def seconds(count: int, length: int, tokens: int, sampled: bool = False) -> float:
            times = []
            for seed in range(1 + self.rounds):  # the first warms up
                prompts = np.random.default_rng(seed).integers(vocabulary, size=(count, length)).tolist()
                start = time.perf_counter()
                generate(prompts, tokens, sampled)
                times.append(time.perf_counter() - start)
            return min(times[1:])

        figures = {}
        for name in names:
            if name == PREFILL:
                figures[name] = seconds(1, self.prefill, 1)
            else:
                whole, first = (seconds(*cases[name], tokens, name == SAMPLED) for tokens in (1 + self.tokens, 1))
                figures[name] = (whole - first) / self.tokens
        return figures


def time_spd(
    shape: Shape, device: torch.device, workload: Workload, kernels: str, quantization: str | None = None
) -> Figures:
    require_kernels(kernels, shape, device)
    engine: dict[str, Any] = {"speculation": "none", "device": device.type, "kernels": kernels, "dtype": "bfloat16"}
    engine |= {"max_batch": workload.batch, "max_context": workload.context, "quantization": quantization}
    engine |= {"prefix": False}  # Prompts recur, and would otherwise be found in the cache.
    with model_folder(shape) as folder, LLM(folder, **engine) as llm:

        def generate(prompts: list[list[int]], tokens: int, sampled: bool) -> object:
            settings = {"temperature": TEMPERATURE, "top_p": TOP_P} if sampled else {}
            return llm.generate(prompts, SamplingParams(max_tokens=tokens, **settings))  # type: ignore[arg-type]

        return workload.time(generate, shape["vocab_size"], (ONE, SAMPLED, LONG, BATCH, PREFILL))


@torch.inference_mode()
def time_trees(shape: Shape, device: torch.device, workload: Workload, kernels: str) -> Figures:
    """Times a binary tree relative to one row. Only the stage and the LM head run, to leave out the driver's time."""
    require_kernels(kernels, shape, device)
    if describe_model(shape).delta_layers:
        raise Skipped("a recurrent model drafts no trees")
    probe, figures = StageProbe(shape, device, kernels, True, workload.long), {}
    for name, position in ((TREE, workload.short), (LONG_TREE, workload.long)):
        tree, row = (probe.seconds(probe.packet(position, rows, 2), workload.tokens) for rows in (TREE_ROWS, 1))
        figures[name] = tree / row
    return figures


def time_transformers(shape: Shape, device: torch.device, workload: Workload, compiled: bool) -> Figures:
    from transformers import AutoConfig, AutoModelForCausalLM

    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16).eval()
    cache = {"cache_implementation": "static"} if compiled else {}  # on a GPU, a static cache makes `generate` compile

    def generate(prompts: list[list[int]], tokens: int, sampled: bool) -> object:
        ids = torch.tensor(prompts, device=device)
        settings = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0} if sampled else {}
        mask = torch.ones_like(ids)
        return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **cache, **settings).tolist()

    # The compiled model runs only one case, because each new batch or cache size takes minutes to compile.
    return workload.time(generate, shape["vocab_size"], (ONE,) if compiled else (ONE, SAMPLED, BATCH, PREFILL))


def time_vllm(shape: Shape, device: torch.device, workload: Workload) -> Figures:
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
            max_model_len=workload.context,
            max_num_seqs=workload.batch,
        )

        def generate(prompts: list[list[int]], tokens: int, sampled: bool) -> object:
            filters = {"temperature": TEMPERATURE, "top_p": TOP_P} if sampled else {"temperature": 0}
            settings = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **filters)
            return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)

        return workload.time(generate, shape["vocab_size"], (ONE, SAMPLED, LONG, BATCH, PREFILL))
