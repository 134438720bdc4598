"""Runs a network that steps from one token's state to the next's, as EAGLE-3 and MTP do.

The row for a token reads that token's embedding and a state for the token before it. Its output gives the guesses for
the token after it, and can stand in for its own token's state until the target has computed the real one.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from spd.stages.backends.grouped import Cached, cache_for
from spd.stages.backends.interface import Linear, Shapes, View
from spd.stages.backends.runner import Runner
from spd.stages.loading.loader import LoadedModel
from spd.stages.packet import CacheSize
from spd.stages.spec import ModelSpec


class StepNetwork(ABC):
    spec: ModelSpec  # The spec of its own layers.
    cached: list[Cached]
    lm_head: Linear  # It takes `step`'s output.
    token_ids: Tensor

    @abstractmethod
    def state_of_taps(self, taps: Tensor) -> Tensor:
        """[rows, taps, the target's hidden] -> [rows, hidden]"""

    @abstractmethod
    def state_of_output(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def step(self, tokens: Tensor, states: Tensor, view: View) -> Tensor: ...


class StepHead:
    def __init__(
        self, network: StepNetwork, target: LoadedModel, size: CacheSize, taps: int, row_numbers: int, places: int
    ) -> None:
        backend, spec = target.backend, network.spec
        self._network, self.lm_head, self.token_ids = network, network.lm_head, network.token_ids
        self.features = backend.zeros(taps, row_numbers, target.spec.width, dtype=backend.activation_dtype)
        # The outputs of earlier passes, by *place*. Place 0 takes those that nobody will read.
        self._outputs = backend.zeros(places, spec.width, dtype=backend.activation_dtype)
        cache = cache_for(backend, network.cached, size, keeps_tables=False)
        # One pass may include every row in flight, plus the finished rows of one packet.
        most_rows = min(row_numbers, size.max_rows + size.states * size.lookahead)
        self.runner = Runner(backend, cache, size, self._compute, self._shapes, spec.width, most_rows=most_rows)

    def logits(self, outputs: Tensor, probes: Tensor) -> Tensor:
        return self.lm_head(outputs)

    def _shapes(self, rows: int) -> Shapes:
        # For each row, "sources" holds its token, the row number and the place of the token before it, and its own
        # place. The state comes from the taps if that place is 0. "wanted" holds places.
        return {"sources": (4 * rows,), "wanted": (rows,)}

    def _compute(self, view: View, inputs: dict[str, Tensor]) -> Tensor:
        """Returns the outputs at the wanted places: [1, wanted, hidden]."""
        network = self._network
        tokens, rows, earlier, places = inputs["sources"].view(-1, 4).unbind(1)
        real = network.state_of_taps(self.features.transpose(0, 1)[rows].contiguous())
        states = torch.where(earlier[:, None] > 0, network.state_of_output(self._outputs[earlier]), real)
        self._outputs[places] = network.step(tokens.contiguous(), states, view)
        return self._outputs[inputs["wanted"]][None]
