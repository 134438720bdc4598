"""Routed experts. Rows are grouped by expert on the device, so no weight is copied and the host never waits.

A *choice* pairs a row with one of its ACTIVE experts. Its index is row x ACTIVE + k for the row's k-th best expert,
counting from 0.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from spd.stages.backends.interface import RoutedExperts
from spd.stages.backends.torch.experts import Stack
from spd.stages.backends.triton.kernels.card import Card, aligned, per_program
from spd.stages.backends.triton.kernels.common import INFINITY, LARGEST, Block, Pointer, Scalar, await_inputs, softplus
from spd.stages.backends.triton.kernels.packed import weight_arguments
from spd.stages.backends.triton.kernels.panels import Panels
from spd.stages.backends.triton.kernels.product import activate, product, weight_rows
from spd.stages.backends.triton.kernels.tiles import Tiling, tile_for
from spd.stages.spec import Gate, ModelSpec


@triton.jit
def _in_best_groups(
    scores: Block, experts: Block, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> Block:
    """Returns which experts lie in each row's KEPT best groups. A group is as good as its two best experts together."""
    merits = tl.full(scores.shape, -INFINITY, tl.float32)
    for group in range(GROUPS):
        own = tl.where(experts // SIZE == group, scores, -INFINITY)
        second = tl.max(tl.where(experts == tl.argmax(own, 1)[:, None], -INFINITY, own), 1)
        merits = tl.where(experts // SIZE == group, (tl.max(own, 1) + second)[:, None], merits)
    for _ in range(KEPT):
        merits = tl.where(experts // SIZE == tl.argmax(merits, 1)[:, None] // SIZE, -INFINITY, merits)
    return merits == -INFINITY


@triton.jit(do_not_specialize=["count"])
def route(
    logits: Pointer,
    score_bias: Pointer,
    listed: Pointer,
    chosen: Pointer,
    shares: Pointer,
    count: Scalar,
    scale: Scalar,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALISE: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes each choice's expert and its weight, as `route` in ../torch/experts.py. In a tie, the lower index wins."""
    await_inputs(EARLY)
    rows, experts = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    given = tl.load(logits + rows[:, None] * EXPERTS + experts, (rows < count)[:, None] & (experts < EXPERTS), 0.0)
    scores = tl.where(experts < EXPERTS, given.to(tl.float32), -INFINITY)
    if score_bias is None:
        weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    else:
        weights = tl.sqrt(softplus(scores)) if SOFTPLUS else tl.sigmoid(scores)
        scores = weights + tl.load(score_bias + experts, experts < EXPERTS, -INFINITY)
        if ACTIVE_GROUPS < GROUPS:
            is_open = _in_best_groups(scores, experts, EXPERTS // GROUPS, GROUPS, ACTIVE_GROUPS)
            scores = tl.where(is_open, scores, -INFINITY)
    if listed is not None:  # An expert that is listed twice runs once, with twice the weight.
        scores = tl.zeros((ROWS, PADDED), tl.float32)
        for rank in range(ACTIVE):
            scores += (experts == tl.load(listed + rows * ACTIVE + rank, rows < count, 0.0)[:, None]).to(tl.float32)
        weights *= scores
    # A row of NaN logits must still choose experts that exist. The NaN reaches its result through the weights.
    order = tl.where(scores > -LARGEST, scores, tl.where(experts < EXPERTS, -LARGEST, -INFINITY))
    ranks = tl.full((ROWS, PADDED), ACTIVE, tl.int32)
    for rank in range(ACTIVE):
        is_best = experts == tl.argmax(order, 1)[:, None]
        ranks, order = tl.where(is_best, rank, ranks), tl.where(is_best, -INFINITY, order)
    if NORMALISE:
        weights = tl.where(ranks < ACTIVE, weights, 0.0)
    if NORMALISE or score_bias is None:
        weights = weights / tl.sum(weights, 1)[:, None]
    choices, is_chosen = rows[:, None] * ACTIVE + ranks, (rows < count)[:, None] & (ranks < ACTIVE)
    tl.store(chosen + choices, experts, is_chosen)
    tl.store(shares + choices, weights * scale, is_chosen)


@triton.jit(do_not_specialize=["choices", "count", "first"])
def group_by_expert(
    chosen: Pointer,
    members: Pointer,
    sizes: Pointer,
    choices: Scalar,
    count: Scalar,
    first: Scalar,
    EARLY: tl.constexpr,
) -> None:
    """Each program lists one expert's choices in `members`, [experts, count], and writes their number to `sizes`."""
    await_inputs(EARLY)
    expert, size = tl.program_id(0), 0
    for start in range(0, choices, 1024):
        numbers = start + tl.arange(0, 1024)
        own = tl.load(chosen + numbers, numbers < choices, -1) == first + expert
        tl.store(members + expert * count + size + tl.cumsum(own.to(tl.int32), 0) - 1, numbers, own)
        size += tl.sum(own.to(tl.int32), 0)
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["count"])
def expert_linear(
    x: Pointer,
    weights: Pointer,
    scales: Pointer,
    factors: Pointer,
    bias: Pointer,
    members: Pointer,
    sizes: Pointer,
    y: Pointer,
    count: Scalar,
    width: Scalar,
    inputs: Scalar,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    ACTIVE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
    SLICES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    GATE: tl.constexpr,
    FORM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Applies each expert's linear map to its choices, and writes y, [choices, width].

    For the gated map, x has one entry per row; for the down projection, it has one per choice. Each expert's choices
    are cut into tiles of ROWS, and the tiles of all experts are numbered consecutively. The grid is sized for the
    largest possible number of tiles, and the surplus programs do nothing.
    """
    await_inputs(EARLY)
    experts = tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(sizes + experts, experts < EXPERTS, 0), ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert < EXPERTS:
        places = (tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        valid = places < tl.load(sizes + expert)
        choices = tl.load(members + expert * count + places, valid, 0).to(tl.int64)
        rows = choices // ACTIVE if GATE else choices
        outputs = expert * width * (2 if GATE else 1) + weight_rows(width, OUTPUTS, GATE)
        total = product(
            weights, scales, factors, expert, outputs, x, rows, valid, width, inputs,
            STEP, EVEN, SLICES, AT_ONCE, GATE, FORM,
        )  # fmt: skip
        if bias is not None:
            total += tl.load(bias + outputs).to(tl.float32)[:, None]
        results, columns = activate(total, GATE)
        tl.store(y + choices[:, None] * width + columns[None, :], results, valid[:, None] & (columns < width)[None, :])


@triton.jit(do_not_specialize=["count"])
def combine(
    outputs: Pointer,
    shares: Pointer,
    y: Pointer,
    count: Scalar,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    ELEMENTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Sums each row's expert outputs times their weights, best expert first: [choices, WIDTH] -> [count, WIDTH]."""
    await_inputs(EARLY)
    places = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    rows, columns = places // WIDTH, places % WIDTH
    total = tl.zeros((ELEMENTS,), tl.float32)
    for rank in tl.static_range(ACTIVE):
        choices = rows * ACTIVE + rank
        output = tl.load(outputs + choices * WIDTH + columns, rows < count, 0.0).to(tl.float32)
        total += output * tl.load(shares + choices, rows < count, 0.0)
    tl.store(y + places, total, rows < count)


@dataclass
class TritonExperts(RoutedExperts):
    spec: ModelSpec
    gate_up: Stack[Tensor | Panels]  # [experts, 2 x expert size, hidden]
    down: Stack[Tensor | Panels]  # [experts, hidden, expert size]
    score_bias: Tensor | None
    card: Card
    tiling: Tiling

    def __call__(self, x: Tensor, router_logits: Tensor, given: Tensor | None = None) -> Tensor:
        spec, x = self.spec, aligned(x)
        shares, members, sizes = self.routed(router_logits, given)
        inner = self.linear(x, self.gate_up, members, sizes, spec.gate)
        outputs = self.shards.add_up(self.linear(inner, self.down, members, sizes, Gate.NONE))
        y = torch.empty_like(x)
        fixed = spec.hidden_size, spec.active_experts, 1024
        self.card.launch(combine, (triton.cdiv(y.numel(), 1024),), outputs, shares, y, len(x), *fixed)
        return y

    def routed(self, logits: Tensor, given: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each choice's weight, each expert's choices, [experts, rows], and how many each expert has."""
        spec, count = self.spec, len(logits)
        choices = count * spec.active_experts
        padded = triton.next_power_of_2(spec.experts)
        chosen = logits.new_empty(choices, dtype=torch.int32)
        shares = logits.new_empty(choices, dtype=torch.float32)
        each = per_program(padded, 512)
        fixed = (
            spec.experts,
            padded,
            spec.active_experts,
            spec.normalise_experts,
            spec.softplus_scores,
            spec.expert_groups,
            spec.active_groups,
        )
        arguments = aligned(logits), self.score_bias, given, chosen, shares, count, float(spec.expert_scale)
        self.card.launch(route, (triton.cdiv(count, each),), *arguments, *fixed, each)

        own = self.shards.span(spec.experts)
        members, sizes = chosen.new_empty(len(own), count), chosen.new_empty(len(own))
        self.card.launch(group_by_expert, (len(own),), chosen, members, sizes, choices, count, own.start)
        return shares if self.scales is None else shares * self.scales[chosen], members, sizes

    def linear(self, x: Tensor, stack: Stack[Tensor | Panels], members: Tensor, sizes: Tensor, gate: Gate) -> Tensor:
        experts, outputs, inputs = stack.weight.shape
        count = members.shape[1]
        active = self.spec.active_experts
        tile = tile_for(self.tiling, count)
        choices = count * active
        width = outputs // 2 if gate else outputs
        y = (x.new_empty if gate or self.shards.count == 1 else x.new_zeros)(choices, width)
        most_tiles = min(choices, (choices + experts * (tile.rows - 1)) // tile.rows)
        grid = most_tiles, triton.cdiv(outputs, tile.outputs)
        weight, form = weight_arguments(stack.weight)
        arguments = x, *weight, stack.bias, members, sizes, y, count, width, inputs
        routing = experts, triton.next_power_of_2(experts), active
        fixed = *routing, *tile.arguments(inputs), int(gate), form
        self.card.launch(expert_linear, grid, *arguments, *fixed, warps=tile.warps, stages=tile.stages)
        return y
