"""Hyper-connections, which join a block to several residual streams in place of one.

A connection *reads* the streams into the block's input, and then *writes* the block's output to each, by weights that
it computes for each row. A mixing one (DeepSeek-V4, GLM) also mixes the streams, by a matrix whose rows and columns sum
to 1. A gated one (Qwen) normalises each stream, and reads each channel through a gate of its own. One more reading
gives the LM head its input.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional as F

from spd.stages.backends.interface import Linear
from spd.stages.backends.joined import linear_of
from spd.stages.backends.precision import evenly, widened
from spd.stages.backends.streams import Mixing, Reading

if TYPE_CHECKING:
    from spd.stages.loading.loader import Loader


class Connection:
    def __init__(self, load: "Loader") -> None:
        assert load.spec.streams
        self.spec, self.kernels = load.spec.streams, load.backend.streams(load.spec.streams, load.spec.hidden_size)

    def read(self, streams: Tensor) -> Reading:
        """Takes the mean. Only an LM head reads so."""
        first, *others = widened(streams).chunk(self.spec.count, 1)
        return Reading((sum(others, first) / self.spec.count).to(streams.dtype), streams[:, :0])

    def around(self, block: Callable[[Tensor], Tensor], streams: Tensor) -> Tensor:
        reading = self.read(streams)
        return self.kernels.write(streams, block(reading.x), reading)


class MixingConnection(Connection):
    def __init__(self, load: "Loader", only_reads: bool = False) -> None:
        super().__init__(load)
        weights = self.spec.weights
        stem, stored, scales = ("hc_", self.spec.count, 1) if only_reads else ("", weights, 3)
        matrix = F.pad(load.precise(f"{stem}fn", stored, load.spec.width), (0, 0, 0, weights - stored))
        scale = F.pad(load.precise(f"{stem}scale", scales), (0, 3 - scales))
        bias = F.pad(load.precise(f"{stem}base", stored), (0, weights - stored))
        self._mixing = Mixing(matrix, scale, bias, load.spec.eps)

    def read(self, streams: Tensor) -> Reading:
        return self.kernels.read_mixed(streams, self._mixing)


class GatedConnection(Connection):
    def __init__(self, load: "Loader", only_reads: bool = False) -> None:
        super().__init__(load)
        load, count, rank, width = replace(load, unpacks=True), self.spec.count, self.spec.rank, load.spec.width
        self._norm = load.stream_norm("hc_norm")
        parts = {"input_mix_weight_down": rank} | ({} if only_reads else {"block_inject_weight": count})
        matrices = [load.matrix(f"{name}.weight", outputs, width) for name, outputs in parts.items()]
        self._down = linear_of(
            load.backend, [each.changed(lambda piece, _: piece.double() / count) for each in matrices]
        )
        self._up = load.linear({"input_mix_weight_up": width}, rank)

    def read(self, streams: Tensor) -> Reading:
        normed, rank = self._norm(streams.unflatten(1, (self.spec.count, -1))).flatten(1), self.spec.rank
        down = self._down(normed)
        gates = self._up(evenly(F.silu, down[:, :rank]).contiguous())
        return Reading(self.kernels.read_gated(normed, gates), down[:, rank:])


def layer_connections(layer: "Loader") -> tuple[Connection, Connection]:
    """Returns those of the mixer and of the MLP."""
    if layer.spec.streams and layer.spec.streams.rank:
        return GatedConnection(layer.under("attn_hyper_connection")), GatedConnection(
            layer.under("mlp_hyper_connection")
        )
    return MixingConnection(layer.under("attn_hc")), MixingConnection(layer.under("ffn_hc"))


def final_connection(model: "Loader") -> Connection:
    streams = model.spec.streams
    assert streams
    if streams.averaged:
        return Connection(model)
    load = model.under("hyper_connection_mixer" if streams.rank else "hc_head")
    connection = (GatedConnection if streams.rank else MixingConnection)(load, only_reads=True)
    load.weights.require_all_read(load.prefix)
    return connection


@dataclass
class ConnectedLinear(Linear):
    """An LM head that takes streams."""

    connection: Connection
    inner: Linear

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.inner(self.connection.read(x).x, residual)

    def rows(self, indices: Tensor) -> Tensor:
        return self.inner.rows(indices)
