"""llama.cpp on the same weights, through llama-cpp-python's C interface.

The Python class would add the time of its own sampler, and of computing logits for the prompt.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spd.configs.schema import Config
from spd.engine.bench.gguf_file import GGUF_KINDS, suits_gguf, write_gguf
from spd.engine.bench.outcome import Engine, Outcome
from spd.engine.planning.memory import usable_cores
from spd.engine.planning.plan import choose_device, find_model
from spd.engine.requests.request import Request
from spd.stages.errors import InputError
from spd.stages.loading.model import describe_source
from spd.stages.loading.source import Source
from spd.stages.spec import ModelSpec

BATCH = 512  # llama.cpp's own default batch size
DRAFTS = 3
DRAFT_KIND = "Q8_0"  # It has the bits of our own draft model.

Drafting = Callable[[list[int]], list[int]]


@contextmanager
def llama_cpp_engine(config: Config, options: dict[str, Any], context: int) -> Iterator[Engine]:
    import llama_cpp as api
    from llama_cpp._logger import set_verbose
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    kind = options.get("quantization", GGUF_KINDS.get(config.quantization or "", config.quantization))
    if kind not in (None, *GGUF_KINDS.values()):
        raise InputError(f"llama.cpp has no {kind}. Give it a form of its own, as in llama.cpp/quantization:Q8_0.")
    if ("model" not in options and options.keys() & {"drafts", "confidence"}) or options.keys() >= {"model", "lookup"}:
        raise InputError("llama.cpp takes either lookup, or model with drafts and confidence. Leave some out.")
    api.llama_backend_init()
    set_verbose(False)
    count, threads = options.get("lookup") or options.get("drafts", DRAFTS), options.get("threads", usable_cores())
    with ExitStack() as stack:

        def load(source: Source, spec: ModelSpec, kind: str | None) -> Model:
            dtype = options.get("dtype", spec.dtype if config.dtype == "auto" else config.dtype)
            path = _converted(api, Path(stack.enter_context(tempfile.TemporaryDirectory())), source, spec, dtype, kind)
            placing, settings = api.llama_model_default_params(), api.llama_context_default_params()
            placing.n_gpu_layers = spec.num_layers + 1 if choose_device(config) == "cuda" else 0
            settings.n_ctx, settings.n_batch = context + count, BATCH
            settings.n_threads = settings.n_threads_batch = threads
            settings.flash_attn_type = options.get("flash", int(placing.n_gpu_layers > 0))  # CPUs decode faster without
            model = api.llama_model_load_from_file(bytes(path), placing)
            if not model or not (state := api.llama_init_from_model(model, settings)):
                raise InputError(f"llama.cpp could not load {source.name}. Leave it out of bench.contenders.")
            stack.callback(api.llama_model_free, model)
            stack.callback(api.llama_free, state)
            return Model(api, state, spec.vocab_size)

        lookup, draft = LlamaPromptLookupDecoding(num_pred_tokens=count), None
        if "model" in options:
            if not suits_gguf(spec := describe_source(source := Source.of_model(options["model"]))):
                raise InputError(f"llama.cpp runs only unquantised Llamas here. Use another than {source.name}.")
            draft = load(source, spec, DRAFT_KIND)

        def drafting(tokens: list[int]) -> list[int]:
            if draft:
                return draft.drafts(tokens, count, options.get("confidence", 0.0))
            return lookup(np.array(tokens, np.intc)).tolist() if options.get("lookup") else []

        yield LlamaCpp(load(*find_model(config), kind), threads, drafting)


def _converted(api: Any, folder: Path, source: Source, spec: ModelSpec, dtype: str, kind: str | None) -> Path:
    """Writes the GGUF file. A `kind` is made by llama.cpp's own quantiser, with its defaults."""
    write_gguf(plain := folder / "model.gguf", source, spec, dtype)
    if not kind:
        return plain
    packing = api.llama_model_quantize_default_params()
    packing.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(bytes(plain), bytes(packed := folder / "packed.gguf"), packing):
        raise InputError(f"llama.cpp could not quantise {source.name} to {kind}. Leave that contender out.")
    plain.unlink()
    return packed


class Model:
    """One sequence's KV cache. As llama.cpp's server does, it reuses what a text shares with the last one."""

    def __init__(self, api: Any, state: Any, vocab_size: int) -> None:
        self.api, self.state, self._vocab_size = api, state, vocab_size
        self._batch, self._cached = api.llama_batch_init(BATCH, 0, 1), list[int]()

    def run(self, tokens: list[int], wanted: int) -> int:
        """Gives the last `wanted` tokens logits, at the rows -wanted to -1. Returns how many others were cached."""
        api, batch = self.api, self._batch
        shared = sum(takewhile(bool, map(eq, self._cached, tokens[:-wanted])))
        api.llama_memory_seq_rm(api.llama_get_memory(self.state), 0, shared, -1)
        for stop in range(len(tokens), shared, -BATCH)[::-1]:
            positions = range(max(shared, stop - BATCH), stop)
            batch.n_tokens = len(positions)
            for row, at in enumerate(positions):
                batch.token[row], batch.pos[row], batch.logits[row] = tokens[at], at, at >= len(tokens) - wanted
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            if code := api.llama_decode(self.state, batch):
                raise RuntimeError(f"llama_decode returned {code}")
        self._cached = list(tokens)
        return shared

    def logits(self, row: int) -> NDArray[Any]:
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.state, row), (self._vocab_size,))

    def drafts(self, tokens: list[int], count: int, confidence: float) -> list[int]:
        """Drafts greedily, and stops after a draft whose probability is below `confidence`."""
        drafts: list[int] = []
        while len(drafts) < count:
            self.run(tokens + drafts, 1)
            drafts.append(best := int((logits := self.logits(-1)).argmax()))
            if confidence and 1 / np.exp(logits - logits[best]).sum() < confidence:
                break
        return drafts


class LlamaCpp:
    def __init__(self, model: Model, threads: int, drafting: Drafting) -> None:
        self._model, self._threads, self._drafting = model, threads, drafting

    def __call__(self, requests: Sequence[Request]) -> Outcome:
        outcome = Outcome(threads=self._threads)
        for request in requests:
            if request.sequences[0].sampler.penalises or request.rules:
                raise InputError(
                    "The llama.cpp contender has no penalties, biases or constraints. Leave it, or them, out."
                )
            tokens, times = list(request.prompt), [time.perf_counter()]
            shared = self._model.run(tokens, 1)
            with self._chooser(request.settings) as choose:
                for token in self._tokens(tokens, choose):
                    tokens.append(token)
                    times.append(time.perf_counter())
                    if token in request.stop_tokens or len(tokens) == request.max_length:
                        break
            outcome.add_peer_run([tokens[len(request.prompt) :]], times)
            outcome.totals.prompt_tokens += len(request.prompt)
            outcome.totals.cached_tokens += shared
        return outcome

    @contextmanager
    def _chooser(self, settings: dict[str, Any]) -> Iterator[Callable[[int], int]]:
        """Yields a function that chooses the token after a row of the last batch."""
        api, state = self._model.api, self._model.state
        if not settings["temperature"]:
            yield lambda row: int(self._model.logits(row).argmax())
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

    def _tokens(self, tokens: list[int], choose: Callable[[int], int]) -> Iterator[int]:
        """Yields generated tokens without end. The caller must append each one to `tokens` before taking the next."""
        yield choose(-1)
        while True:
            drafts = self._drafting(tokens)
            self._model.run(tokens + drafts, 1 + len(drafts))
            for row, draft in enumerate([*drafts, None], -1 - len(drafts)):
                yield (choice := choose(row))
                if choice != draft:
                    break
