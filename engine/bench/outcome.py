"""A contender's outputs and measurements for one turn, which is a prompt or a set of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from spd.engine.core.totals import Totals
from spd.engine.requests.request import Request


@dataclass
class Outcome:
    totals: Totals = field(default_factory=Totals)
    outputs: list[list[int]] = field(default_factory=list)
    right: list[bool] = field(default_factory=list)  # the checker's result for each line that has an answer
    seconds: float = 0.0
    stages: int = 0  # 0 for an engine that is not a pipeline
    threads: int = 0  # how many threads read the weights at the same time
    bytes_per_token: int = 0  # the size of the weights if each token reads them all exactly once, or else 0
    peak_memory: int = 0

    def add_peer_run(self, outputs: list[list[int]], times: Sequence[float]) -> None:
        """Adds another engine's run. `times` has the start first, the first token second, and the end last."""
        totals = self.totals
        self.outputs += outputs
        totals.requests += len(outputs)
        totals.first_tokens += len(outputs)
        totals.completion_tokens += sum(map(len, outputs))
        totals.prefill_seconds += times[1] - times[0]
        totals.decode_seconds += times[-1] - times[1]


class Engine(Protocol):
    def __call__(self, requests: Sequence[Request]) -> Outcome: ...
