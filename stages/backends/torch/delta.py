"""The gated delta net in PyTorch. From a settled state, many steps are solved at once by a triangular solve."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from spd.stages.backends.interface import Backend, DeltaLayer, RecurrentCache
from spd.stages.backends.replay import Replay, SettledPositions
from spd.stages.mixers import DeltaSpec
from spd.stages.packet import CacheSize, Ints, Packet

CHUNK = 64
Rule = Callable[..., tuple[Tensor, Tensor]]


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """T steps of  S <- decay S;  S <- S + k (beta (v - k S));  y = q S,  solved at once.

    q, k, v: [batch, heads, T, dim]. log_decay, beta: [batch, heads, T, 1 or dim]. state: [batch, heads, key dim,
    value dim]. Returns every y, and the state after the leading steps that `kept` [batch, 1, T, 1] marks, if any.
    """
    if log_decay.shape[-1] > 1:
        return _step_by_step(q, k, v, log_decay, beta, state, kept)
    total = log_decay.cumsum(-2)
    between = (total - total.mT).clamp(max=0).exp().tril()  # decay from step j to step i
    since_start = total.exp()
    updates = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), beta * (v - since_start * (k @ state)), upper=False, unitriangular=True
    )
    y = since_start * (q @ state) + (between * (q @ k.mT)) @ updates
    if kept is None:
        return y, state
    end = (log_decay * kept).sum(-2, keepdim=True)
    return y, end.exp() * state + (k * (end - total).clamp(max=0).exp() * kept).mT @ updates


def _step_by_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`delta_rule` with a decay for each key channel."""
    outputs, after, decay = [], state, log_decay.exp()
    for step in range(q.shape[2]):
        query, key, value, own_decay, rate = (x[:, :, step, None] for x in (q, k, v, decay, beta))
        state = state * own_decay.mT
        state = state + key.mT * (rate * (value - key @ state))
        outputs.append(query @ state)
        after = after if kept is None else state.where(kept[:, :, step, None].bool(), after)
    return torch.cat(outputs, 2), after


class TorchRecurrentCache(RecurrentCache):
    """Runs short segments as one batch, and long ones one at a time.

    A segment is short if all its unsettled positions fit in the ring. A long one is a prefill chunk, whose positions
    are all committed.
    """

    fits_graphs = False

    def __init__(
        self, backend: Backend, spec: DeltaSpec, layers: int, size: CacheSize, rule: Rule | None = None
    ) -> None:
        """A `rule` takes the place of `delta_rule`. Its inputs are rounded from float64, and so alike in any batch."""
        self._backend, self._spec, self._rule = backend, spec, rule or delta_rule
        self._dtype = torch.float64 if rule else backend.precise_dtype
        self._settled = SettledPositions(size)
        self._lookahead = size.lookahead
        self._ring_size = spec.ring_size(size.lookahead)
        self._long: list[Replay] = []
        self._longest_short = 1  # the most steps that a short segment of the last packet has
        self._longest_branch = 1  # the same for a row in a spare slot
        self._count = size.states + size.saved_states
        self._spares = backend.zeros(layers, size.branch_slots, spec.raw_width, dtype=backend.activation_dtype)
        self.allocate()
        backend.recurrent_caches.add(self)
        self.fused: Callable[..., Any] | None = None
        if backend.device.type == "cuda" and backend.dtype.itemsize == 2 and not spec.decay_floor and find_spec("fla"):
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule

            self.fused = chunk_gated_delta_rule

    def allocate(self, is_asleep: bool = False) -> None:
        backend, spec, layers, count = self._backend, self._spec, len(self._spares), 1 if is_asleep else self._count
        self._rings = backend.zeros(layers, count * self._ring_size, spec.raw_width, dtype=backend.activation_dtype)
        state = (spec.value_heads, spec.key_dim, spec.value_dim)
        self._states = backend.zeros(layers, count, *state, dtype=backend.precise_dtype)

    def advance(self, packet: Packet) -> dict[str, Ints]:
        rows = np.zeros((packet.size, 3), np.int64)  # per row: (ring entry, index in `short`, step in that segment)
        # per short segment: (state, positions already settled, positions that it settles, its steps)
        short: list[tuple[int, int, int, int]] = []
        self._long, self._longest_short = [], 1
        chains, branches = self._settled.advance(packet)
        for replay in chains:
            first, count, state, start, settled, keep = replay
            if start + count - settled > self._lookahead:
                self._long.append(replay)
                continue
            positions = np.arange(start, start + count)
            rows[first : first + count, 0] = state * self._ring_size + positions % self._ring_size
            rows[first : first + count, 1] = len(short)
            rows[first : first + count, 2] = positions - settled
            short.append((state, settled, keep - settled, start + count - settled))
            self._longest_short = max(self._longest_short, start + count - settled)
        arrays: dict[str, Ints] = {"delta_rows": rows, "delta_segments": np.array(short or [(0, 0, 0, 0)])}
        if branches and self._spares.numel():
            self._longest_branch = max(each.position + 1 - each.settled for each in branches.replays)
            arrays |= {"delta_branches": np.array(branches.replays), "delta_paths": branches.paths}
        return arrays

    def move(self, moves: Ints) -> None:
        slots, states, positions = moves
        slots, entries = self._backend.upload(np.stack([slots, states * self._ring_size + positions % self._ring_size]))
        self._rings[:, entries] = self._spares[:, slots]

    def copy(self, source: int, target: int) -> None:
        self._settled.copy(source, target)
        for each in (self._states, self._rings.unflatten(1, (-1, self._ring_size))):
            each[:, target] = each[:, source]

    def mix(self, layer: DeltaLayer, projected: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        ring = self._rings[layer.number]
        mixed, gate = projected[:, : ring.shape[1]], projected[:, ring.shape[1] :]
        entry, segment, step = inputs["delta_rows"].unbind(1)
        ring.index_copy_(0, entry, mixed)
        y = self._run_short(layer, inputs["delta_segments"], self._longest_short)[segment, :, step]
        for replay in self._long:
            rows = slice(replay.first_row, replay.first_row + replay.rows)
            y[rows] = self._run_long(layer, replay, mixed[rows])
        if (branches := inputs.get("delta_branches")) is not None:
            own = branches[:, 0]
            y[own] = self._run_branches(layer, branches, inputs["delta_paths"][own], mixed[own])
        activation = torch.sigmoid if self._spec.sigmoid_gate else F.silu
        return (layer.norm(y).flatten(1) * activation(gate.to(self._dtype))).to(projected.dtype)

    def _recall(self, layer: DeltaLayer, state: Tensor | int, positions: Tensor) -> Tensor:
        """Reads the inputs at these positions from the ring. Positions before 0 give zeros, to pad the convolution."""
        recalled = self._rings[layer.number][state * self._ring_size + positions % self._ring_size]
        return recalled.masked_fill((positions < 0)[..., None], 0)

    def _steps(self, layer: DeltaLayer, mixed: Tensor) -> list[Tensor]:
        """Turns [batch, kernel - 1 + T, inputs] into the q, k, v, log decay and beta that `delta_rule` takes."""
        spec, heads = self._spec, self._spec.value_heads
        values = heads * spec.value_dim
        qkv, b, a = mixed.to(self._states.dtype).split([spec.channels, heads, heads * spec.decays], -1)
        first, *others = map(torch.mul, qkv.unfold(1, spec.kernel, 1).unbind(-1), layer.convolution.unbind(1))
        qkv = F.silu(sum(others, first).to(self._dtype), inplace=True)
        qk = qkv[..., :-values].unflatten(-1, (2, spec.key_heads, 1, -1))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.expand(-1, -1, -1, -1, heads // spec.key_heads, -1).flatten(3, 4).unbind(2)
        v = qkv[..., -values:].unflatten(-1, (heads, -1))
        b, a = (x[:, spec.kernel - 1 :].to(self._dtype) for x in (b, a))
        a, rate = (a + layer.step_bias).unflatten(-1, (heads, -1)), layer.rate[:, None]
        log_decay = spec.decay_floor * (-rate * a).sigmoid() if spec.decay_floor else rate * F.softplus(a)
        steps = (q * spec.key_dim**-0.5, k, v, log_decay, b.sigmoid()[..., None])
        return [x.transpose(1, 2) for x in steps]

    def _run_short(self, layer: DeltaLayer, segments: Tensor, length: int) -> Tensor:
        """Runs `length` steps of each short segment from its ring. Returns [segments, heads, length, value dim]."""
        states = self._states[layer.number]
        state, settled, newly_settled, own_length = segments.unbind(1)
        offsets = torch.arange(1 - self._spec.kernel, length, device=segments.device)
        # Past a segment's own steps, the ring may hold NaN from an earlier request. Position -1 reads as zeros.
        positions = (settled[:, None] + offsets).where(offsets < own_length[:, None], -1)
        steps = self._steps(layer, self._recall(layer, state[:, None], positions))
        before = states[state].masked_fill((settled == 0)[:, None, None, None], 0)
        kept = (offsets[-length:] < newly_settled[:, None])[:, None, :, None]
        q, k, v, log_decay, beta = steps
        y, after = self._rule(q, k, v, log_decay, beta, before, kept)
        states.index_copy_(0, state, after)
        return y

    def _run_branches(self, layer: DeltaLayer, replays: Tensor, paths: Tensor, mixed: Tensor) -> Tensor:
        """Stores rows in their spare slots, and replays the path to each. Returns [rows, heads, value dim]."""
        spares, (_, _, state, position, settled, _) = self._spares[layer.number], replays.T[..., None]
        spares.index_copy_(0, paths[:, 0], mixed)
        positions = settled + torch.arange(1 - self._spec.kernel, self._longest_branch, device=mixed.device)
        back = position - positions
        slots = paths.gather(1, back.clamp(0, paths.shape[1] - 1)) * (back >= 0) * (back < paths.shape[1])
        in_ring = self._recall(layer, state, positions.where(back >= 0, -1))
        q, k, v, log_decay, beta = self._steps(layer, spares[slots].where(slots[..., None] > 0, in_ring))
        before = self._states[layer.number][state[:, 0]]
        y, _ = self._rule(q, k, v, log_decay, beta, before, None)
        return y[torch.arange(len(y), device=y.device), :, (position - settled)[:, 0]]

    def _run_long(self, layer: DeltaLayer, replay: Replay, mixed: Tensor) -> Tensor:
        """Runs one prefill chunk, and updates its state and ring. Returns [rows, heads, value dim]."""
        ring, states = self._rings[layer.number], self._states[layer.number]
        size = self._ring_size
        start, end = replay.position, replay.position + replay.rows
        earlier = torch.arange(replay.settled + 1 - self._spec.kernel, start, device=mixed.device)
        steps = self._steps(layer, torch.cat([self._recall(layer, replay.state, earlier), mixed])[None])
        latest = torch.arange(max(start, end - size), end, device=mixed.device)
        ring[replay.state * size + latest % size] = mixed[-len(latest) :]

        state = states[replay.state, None]
        state = state if replay.settled else torch.zeros_like(state)
        if self.fused:
            q, k, v, log_decay, beta = (x.transpose(1, 2).contiguous() for x in steps)
            q, k, v, beta = (x.to(mixed.dtype) for x in (q, k, v, beta))
            y, state = self.fused(
                q, k, v, g=log_decay[..., 0], beta=beta[..., 0], scale=1.0, initial_state=state,
                output_final_state=True,
            )  # fmt: skip
        else:
            outputs = []
            for q, k, v, log_decay, beta in zip(*(x.split(CHUNK, 2) for x in steps), strict=True):
                y, state = self._rule(q, k, v, log_decay, beta, state, torch.ones_like(beta))
                outputs.append(y)
            y = torch.cat(outputs, 2).transpose(1, 2)
        states[replay.state] = state[0]
        return y[0, -len(mixed) :].to(states.dtype)
