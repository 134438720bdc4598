"""What a contender made of one set of prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from spd.engine.core.totals import Totals
from spd.engine.requests.request import Request


@dataclass
class Outcome:
    totals: Totals = field(default_factory=Totals)
    outputs: list[list[int]] = field(default_factory=list)
    right: list[bool] = field(default_factory=list)  # for each line that has an answer
    seconds: float = 0.0
    stages: int = 0  # 0: not a pipeline
    threads: int = 0  # that read the weights at one time
    bytes_per_token: int = 0  # of weights, if each token reads them all once; else 0
    peak_memory: int = 0

    def add_peer_run(self, outputs: list[list[int]], times: Sequence[float]) -> None:
        """`times`: at the start, at the first token and at the last."""
        totals = self.totals
        self.outputs += outputs
        totals.requests += len(outputs)
        totals.first_tokens += len(outputs)
        totals.completion_tokens += sum(map(len, outputs))
        totals.prefill_seconds += times[1] - times[0]
        totals.decode_seconds += times[-1] - times[1]


class Engine(Protocol):
    def __call__(self, requests: Sequence[Request]) -> Outcome: ...
