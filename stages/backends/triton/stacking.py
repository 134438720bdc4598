"""Loads a layer's experts as two stacks of matrices, which is how the kernels read them."""

from collections.abc import Callable, Sequence

from spd.stages.backends.interface import Backend, ExpertWeights
from spd.stages.backends.torch.experts import Stack
from spd.stages.backends.torch.linear import Held, fill
from spd.stages.spec import Gate, ModelSpec
from spd.stages.weights.packed import Packing


def shared_packings(weights: Sequence[ExpertWeights]) -> tuple[Packing | None, Packing | None] | None:
    """Returns how every expert's two maps are packed, or None if they differ in that or reorder their inputs."""
    gate_ups, downs = [matrix for each in weights for matrix in each.gate_up], [each.down for each in weights]
    if any(matrix.order is not None for matrix in gate_ups + downs):
        return None
    first, second = ({matrix.packing for matrix in matrices} or {None} for matrices in (gate_ups, downs))
    return (first.pop(), second.pop()) if len(first) == len(second) == 1 else None


def stack_experts(
    backend: Backend, spec: ModelSpec, weights: Sequence[ExpertWeights], allocate: Callable[..., Held]
) -> tuple[Stack[Held], Stack[Held]]:
    """Loads all experts onto the device. They must have `shared_packings`.

    `allocate(packing, gate, *shape)` returns an empty stack.
    """
    count, size, hidden = len(weights), spec.expert_size, spec.hidden_size
    packings = shared_packings(weights)
    assert packings

    def empty(outputs: int, inputs: int, packing: Packing | None, gate: Gate) -> Stack[Held]:
        bias = backend.zeros(count, outputs, dtype=backend.dtype) if spec.expert_bias else None
        return Stack(allocate(packing, gate, count, outputs, inputs), bias)

    gate_up, down = empty(2 * size, hidden, packings[0], spec.gate), empty(hidden, size, packings[1], Gate.NONE)
    for index, expert in enumerate(weights):
        fill(gate_up.weight[index], (piece for matrix in expert.gate_up for piece in matrix.pieces()))
        fill(down.weight[index], expert.down.pieces())
        for stack, bias in ((gate_up, expert.gate_up_bias), (down, expert.down_bias)):
            if stack.bias is not None and bias is not None:
                stack.bias[index] = bias
    return gate_up, down
