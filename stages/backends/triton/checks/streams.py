"""The start-up check of the connections between residual streams."""

from torch import Tensor

from spd.stages.backends.streams import Mixing, Reading, StreamKernels
from spd.stages.backends.triton.checks.base import Checks, require_close, require_same
from spd.stages.backends.triton.kernels.streams import TritonStreams
from spd.stages.parts import StreamSpec

ROWS = 19


def check_streams(checks: Checks, spec: StreamSpec, hidden: int) -> None:
    width = spec.count * hidden
    streams, gates, y = (checks.random(ROWS, size, seed=seed) for seed, size in enumerate((width, width, hidden)))
    matrix, bias = checks.random(spec.weights, width, seed=3, scale=width**-0.5), checks.random(spec.weights, seed=4)
    mixing = Mixing(matrix.float(), 1 + checks.random(3, seed=5, scale=0.2).float(), bias.float(), 1e-6)

    def run(kernels: StreamKernels, rows: slice) -> list[Tensor]:
        if spec.rank:
            reading = Reading(kernels.read_gated(streams[rows], gates[rows]), gates[rows, : spec.count])
        else:
            reading = kernels.read_mixed(streams[rows], mixing)
        return [reading.x, kernels.write(streams[rows], y[rows], reading)]

    ours, every = TritonStreams(spec, checks.card), slice(None)
    results = run(ours, every), run(StreamKernels(spec), every), run(ours, slice(-1, None))
    for batch, expected, alone in zip(*results, strict=True):
        require_close(batch, expected, checks.dtype)
        require_same(alone, batch[-1:], "alone than in a batch")
