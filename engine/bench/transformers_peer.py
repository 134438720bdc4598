"""transformers, on the same weights."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from spd.configs.schema import Config
from spd.engine.bench.outcome import Outcome
from spd.engine.planning.memory import usable_cores
from spd.engine.planning.plan import choose_device
from spd.engine.requests.request import Request
from spd.stages.errors import InputError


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
