"""Other engines, on the same weights: transformers, and llama.cpp through llama-cpp-python."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spd.configs.schema import Config
from spd.engine.bench.gguf_file import GGUF_KINDS, write_gguf
from spd.engine.bench.outcome import Engine, Outcome
from spd.engine.planning.memory import usable_cores
from spd.engine.planning.plan import choose_device, find_model
from spd.engine.requests.request import Request
from spd.stages.errors import InputError

LLAMA_BATCH = 512  # llama.cpp's own default batch size


class Transformers:
    """Runs transformers' `generate` in one process, on all the cores or on one GPU."""

    def __init__(self, config: Config, options: dict[str, Any]) -> None:
        from transformers import AutoModelForCausalLM

        if config.quantization or config.adapter:
            raise InputError("This contender takes no quantization= and no adapter=. Leave it out of bench.contenders.")
        torch.set_num_threads(options.get("threads", usable_cores()))
        self._device = choose_device(config)
        self._model = AutoModelForCausalLM.from_pretrained(
            config.model, revision=config.revision, dtype=options.get("dtype", config.dtype), use_safetensors=True
        ).to(self._device)
        self._max_batch, self._lookup = options["max_batch"], options.get("lookup")
        self._times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        """As generate's streamer, this is called with the prompt and then after every step."""
        self._times.append(time.perf_counter())

    def end(self) -> None:
        self._times.append(time.perf_counter())

    def __call__(self, requests: Sequence[Request]) -> Outcome:
        outcome = Outcome(threads=torch.get_num_threads())
        if any(request.rules or request.bias for request in requests):
            raise InputError("The transformers contender has no constraints or biases. Leave it, or them, out.")
        for first in range(0, len(requests), self._max_batch):
            outcome.add_peer_run(self._generate(requests[first : first + self._max_batch]), self._times)
        return outcome

    def _generate(self, batch: Sequence[Request]) -> list[list[int]]:
        longest, settings = max(len(request.prompt) for request in batch), batch[0].settings
        ids = torch.tensor([[-1] * (longest - len(r.prompt)) + r.prompt for r in batch], device=self._device)
        filters = {name: settings[name] for name in ("temperature", "top_k", "top_p", "min_p")}
        self._times.clear()
        generated = self._model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(request.max_length - len(request.prompt) for request in batch),
            eos_token_id=sorted(batch[0].stop_tokens) or None,
            pad_token_id=0,
            do_sample=settings["temperature"] > 0,
            repetition_penalty=settings["repetition_penalty"],
            prompt_lookup_num_tokens=self._lookup,
            streamer=self,
            **filters if settings["temperature"] else {},
        )
        outputs = []
        for request, row in zip(batch, generated[:, longest:].tolist(), strict=True):
            end = next((index + 1 for index, token in enumerate(row) if token in request.stop_tokens), len(row))
            outputs.append(row[: min(end, request.max_length - len(request.prompt))])
        return outputs


@contextmanager
def llama_cpp_engine(config: Config, options: dict[str, Any], context: int) -> Iterator[Engine]:
    import llama_cpp as api
    from llama_cpp._logger import set_verbose

    source, spec = find_model(config)
    kind = options.get("quantization", GGUF_KINDS.get(config.quantization or "", config.quantization))
    if kind not in (None, *GGUF_KINDS.values()):
        raise InputError(f"llama.cpp has no {kind}. Give it a form of its own, as in llama.cpp/quantization:Q8_0.")
    dtype = options.get("dtype", spec.dtype if config.dtype == "auto" else config.dtype)
    api.llama_backend_init()
    set_verbose(False)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder, "model.gguf"), source, spec, dtype)
        if kind:  # by llama.cpp's own quantiser, with its defaults
            packing = api.llama_model_quantize_default_params()
            packing.ftype, plain, path = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}"), path, Path(folder, "packed.gguf")
            if api.llama_model_quantize(bytes(plain), bytes(path), packing):
                raise InputError(f"llama.cpp could not quantise {config.model} to {kind}. Leave that contender out.")
        placing = api.llama_model_default_params()
        placing.n_gpu_layers = spec.num_layers + 1 if choose_device(config) == "cuda" else 0
        model = api.llama_model_load_from_file(bytes(path), placing)
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_batch = context + options.get("lookup", 0), LLAMA_BATCH
        settings.n_threads = settings.n_threads_batch = options.get("threads", usable_cores())
        settings.flash_attn_type = options.get("flash", int(placing.n_gpu_layers > 0))  # CPUs decode faster without
        if not model or not (state := api.llama_init_from_model(model, settings)):
            raise InputError(f"llama.cpp could not load {config.model}. Leave it out of bench.contenders.")
        try:
            yield LlamaCpp(api, state, spec.vocab_size, settings.n_threads, options.get("lookup", 0))
        finally:
            api.llama_free(state)
            api.llama_model_free(model)


class LlamaCpp:
    """Decodes through llama.cpp's C interface. As its server does, it reuses what a prompt shares with the last one.

    The Python class would add the time of its own sampler, and of computing logits for the prompt.
    """

    def __init__(self, api: Any, state: Any, vocab_size: int, threads: int, lookup: int) -> None:
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        self._api, self._state, self._vocab_size, self._threads = api, state, vocab_size, threads
        self._lookup = LlamaPromptLookupDecoding(num_pred_tokens=lookup) if lookup else None
        self._batch = api.llama_batch_init(LLAMA_BATCH, 0, 1)
        self._cached: list[int] = []

    def __call__(self, requests: Sequence[Request]) -> Outcome:
        outcome = Outcome(threads=self._threads)
        for request in requests:
            if request.sequences[0].sampler.penalises or request.rules:
                raise InputError(
                    "The llama.cpp contender has no penalties, biases or constraints. Leave it, or them, out."
                )
            tokens, times = list(request.prompt), [time.perf_counter()]
            shared = sum(takewhile(bool, map(eq, self._cached, tokens[:-1])))
            with self._chooser(request.settings) as choose:
                for token in self._tokens(tokens, shared, choose):
                    tokens.append(token)
                    times.append(time.perf_counter())
                    if token in request.stop_tokens or len(tokens) == request.max_length:
                        break
            self._cached = tokens[:-1]
            outcome.add_peer_run([tokens[len(request.prompt) :]], times)
            outcome.totals.prompt_tokens += len(request.prompt)
            outcome.totals.cached_tokens += shared
        return outcome

    @contextmanager
    def _chooser(self, settings: dict[str, Any]) -> Iterator[Callable[[int], int]]:
        """Yields a function that chooses the token after a row of the last batch."""
        api, state = self._api, self._state
        if not settings["temperature"]:
            yield lambda row: int(
                np.ctypeslib.as_array(api.llama_get_logits_ith(state, row), (self._vocab_size,)).argmax()
            )
            return
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        for step in (
            api.llama_sampler_init_temp(settings["temperature"]),
            api.llama_sampler_init_top_k(settings["top_k"]),
            api.llama_sampler_init_top_p(settings["top_p"], 1),
            api.llama_sampler_init_min_p(settings["min_p"], 1),
            api.llama_sampler_init_dist(settings["seed"] % 2**31),
        ):
            api.llama_sampler_chain_add(chain, step)
        try:
            yield lambda row: api.llama_sampler_sample(chain, state, row)
        finally:
            api.llama_sampler_free(chain)

    def _tokens(self, tokens: list[int], cached: int, choose: Callable[[int], int]) -> Iterator[int]:
        """Yields generated tokens without end. The caller must append each one to `tokens` before taking the next."""
        for start in range(cached, len(tokens), LLAMA_BATCH):
            self._decode(tokens[start : start + LLAMA_BATCH], start, 1)
        yield choose(self._batch.n_tokens - 1)
        while True:
            drafts = self._lookup(np.array(tokens, np.intc)).tolist() if self._lookup else []
            self._decode([tokens[-1], *drafts], len(tokens) - 1, 1 + len(drafts))
            for row, draft in enumerate([*drafts, None]):
                yield (choice := choose(row))
                if choice != draft:
                    break

    def _decode(self, tokens: list[int], position: int, wanted: int) -> None:
        """Runs `tokens` from `position` on, replacing the KV cache. The last `wanted` rows get logits."""
        api, batch = self._api, self._batch
        api.llama_memory_seq_rm(api.llama_get_memory(self._state), 0, position, -1)
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position + row, row >= len(tokens) - wanted
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        if code := api.llama_decode(self._state, batch):
            raise RuntimeError(f"llama_decode returned {code}")
