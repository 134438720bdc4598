"""Records in PyTorch, which the native backend uses too. Each row sums by itself, and so the same in any packet."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spd.stages.backends.interface import Chosen, Norm, View
from spd.stages.backends.precision import widened
from spd.stages.backends.records import RecordCache, Records, RecordView
from spd.stages.packet import HORIZON, POSITION, SLOT, TAIL_LENGTH, Ints, Packet
from spd.stages.parts import RecordSpec
from spd.stages.weights.packed import FP8_LARGEST


class TorchRecordCache(RecordCache):
    def view(self, packet: Packet) -> View:
        return TorchRecordsView(self, packet)

    def move(self, moves: Ints) -> None:
        for stride, stack in self.stacks:
            for source, target in self.entry_of(moves[(moves[:, 1] + 1) % stride == 0], stride).tolist():
                stack[:, target] = stack[:, source]


@dataclass
class TorchRecordsView(View):
    cache: TorchRecordCache
    packet: Packet

    def of(self, records: Records) -> RecordView:
        return TorchRecords(self.cache, self.packet, records)


class TorchRecords(RecordView):
    def __init__(self, cache: TorchRecordCache, packet: Packet, records: Records) -> None:
        self._cache, self._backend, self._packet, self._rows = cache, cache.backend, packet, packet.rows
        self._spec, self._norm, self._entries = records.spec, records.norm, cache.entries[records]
        self._lengths = packet.rows[:, HORIZON] + 1

    def write(self, x: Tensor) -> None:
        spec, upload = self._spec, self._backend.upload
        (closing,) = np.nonzero(self._lengths % spec.ratio == 0)
        rows = self._rows[closing]
        x = self._rotated(x[upload(closing)][:, None], self._norm, rows[:, POSITION] + 1 - spec.ratio)[:, 0]
        if spec.fp8:  # x - x is NaN where x is not finite.
            x = (x + (x - x)).float().clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)
        self._entries.index_copy_(
            0, upload(self._cache.entry_of(rows[:, SLOT], spec.stride)), x.to(self._entries.dtype)
        )

    def rotate(self, q: Tensor, norm: Norm | None = None, undo: bool = False) -> Tensor:
        positions = self._rows[:, POSITION] * (-1 if undo else 1)
        return self._rotated(q.unflatten(1, (-1, self._spec.width)), norm, positions).flatten(1).to(q.dtype)

    def recall(self, back: int) -> Tensor:
        positions = self._lengths[:, None] - 1 - back
        x = self._read(self._rows, positions.clip(0))[:, 0].to(self._backend.activation_dtype)
        return x.masked_fill(self._backend.upload(positions) < 0, 0)

    def pool(self, spec: RecordSpec, bias: Tensor | None) -> Tensor:
        y = torch.zeros(len(self._rows), spec.width, dtype=self._backend.activation_dtype, device=self._entries.device)
        for row in np.flatnonzero(self._lengths % spec.ratio == 0).tolist():
            raw = self._window(row)
            if bias is None:
                y[row] = raw.mean(0)
                continue
            values, logits = raw.chunk(2, 1)
            logits = logits + bias.repeat(len(raw) // spec.ratio, 1)
            if spec.overlaps:
                own = -spec.ratio
                values, logits = (torch.cat([x[:own, : spec.width], x[own:, spec.width :]]) for x in (values, logits))
            y[row] = (values * logits.softmax(0)).sum(0)
        return y

    def choose(self, q: Tensor, weights: Tensor | None, context: int) -> Tensor:
        spec, queries = self._spec, widened(q).unflatten(1, (self._spec.heads, -1))
        chosen = torch.arange(spec.top, dtype=torch.int32, device=q.device).repeat(len(q), 1)
        for row, keys in enumerate(self._seen()):
            if len(keys) > spec.top:
                products = (queries[row] @ keys.T).relu_()
                scores = (products if weights is None else products.mul_(weights[row, :, None])).sum(0)
                ranked = scores.to(self._backend.precise_dtype).nan_to_num().argsort(descending=True, stable=True)
                chosen[row] = ranked[: spec.top].sort().values
        return chosen

    def slots_of(self, groups: Tensor) -> Chosen:
        ratio, (closed, still_open) = self._spec.ratio, np.divmod(self._lengths, self._spec.ratio)
        taken, listed = closed.clip(max=groups.shape[1]), np.pad(groups.cpu().numpy(), ((0, 0), (0, 1)))
        listed[np.arange(len(listed)), taken] = closed
        positions = (listed[..., None] * ratio + np.arange(ratio)).reshape(len(listed), -1)[:, :-1]
        arrays = self._slots(self._rows, positions), taken * ratio + still_open
        return Chosen(*(self._backend.upload(each).int().contiguous() for each in arrays))

    def attend(self, q: Tensor, sinks: Tensor, pooled: RecordView | None, groups: Tensor | None) -> Tensor:
        queries = widened(q).unflatten(1, (len(sinks), -1)) * self._spec.width**-0.5
        y, earlier = torch.empty_like(queries), pooled._seen() if isinstance(pooled, TorchRecords) else None
        for row, query in enumerate(queries):
            keys = self._window(row)
            if earlier:
                seen = next(earlier)
                keys = torch.cat([keys, seen if groups is None else seen[groups[row, : len(seen)]]])
            y[row] = torch.cat([query @ keys.T, sinks[:, None]], 1).softmax(1)[:, :-1] @ keys
        return y.flatten(1).to(q.dtype)

    def _rotated(self, x: Tensor, norm: Norm | None, positions: Ints) -> Tensor:
        """x is [rows, heads, width]. The result is `widened`."""
        spec, (frequencies, scale) = self._spec, self._cache.ropes[self._spec.rope]
        x = widened(x).clone()
        if norm:
            x = torch.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps)
        if pairs := len(frequencies):
            angles = (self._backend.upload(positions)[:, None, None].float() * frequencies).to(x.dtype)
            cos, sin = angles.cos() * scale, angles.sin() * scale
            part = x[..., spec.rotated_from : spec.rotated_from + 2 * pairs]
            a, b = (part[..., ::2], part[..., 1::2]) if spec.interleaved else (part[..., :pairs], part[..., pairs:])
            a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return x

    def _slots(self, rows: Ints, positions: Ints) -> Ints:
        return self._packet.slots_at(rows, positions, self._cache.kept, self._backend.block_size)

    def _read(self, rows: Ints, groups: Ints) -> Tensor:
        """[rows, count] -> `widened` [rows, count, width]"""
        spec = self._spec
        slots = self._slots(rows, (groups + 1) * spec.ratio - 1)
        x = self._entries[self._backend.upload(self._cache.entry_of(slots, spec.stride))]
        x = x.view(torch.float8_e4m3fn).to(self._backend.dtype) if spec.fp8 else x
        return widened(x)

    def _window(self, row: int) -> Tensor:
        length = self._lengths[row]
        return self._read(self._rows[row, None], np.arange(max(0, length - self._spec.window), length)[None])[0]

    def _seen(self) -> Iterator[Tensor]:
        """Yields all the records that each row sees. A segment's rows share one copy of those in home slots."""
        closed, at_home = (x // self._spec.ratio for x in (self._lengths, self._lengths - self._rows[:, TAIL_LENGTH]))
        for first, count in self._packet.segments[:, :2].tolist():
            furthest = first + at_home[first : first + count].argmax()
            shared = self._read(self._rows[furthest, None], np.arange(at_home[furthest])[None])[0]
            for row in range(first, first + count):
                seen, in_tail = shared[: at_home[row]], np.arange(at_home[row], closed[row])
                yield torch.cat([seen, self._read(self._rows[row, None], in_tail[None])[0]]) if len(in_tail) else seen
