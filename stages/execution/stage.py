"""A pipeline stage: consecutive layers of the target model, with their KV cache and recurrent states."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from spd.stages.backends.grouped import cache_for
from spd.stages.backends.interface import DenseLayer, Shapes, View
from spd.stages.backends.replay import SpareOwners
from spd.stages.backends.runner import Compute, Runner
from spd.stages.backends.windows import WindowMap
from spd.stages.execution.extra_rows import ExtraRows, PairedCache, PairedPacket, PairedRunner, ThroughMlp
from spd.stages.execution.history import TokenHistory
from spd.stages.layers.decoder import load_layer
from spd.stages.layers.dense import Attention, Mlp
from spd.stages.loading.loader import LoadedModel
from spd.stages.packet import CacheSize, Ints, Packet


def output_levels(layers: range, taps: Collection[int]) -> list[int]:
    """Returns the levels whose hidden states a stage outputs. Level j is the hidden state after j layers.

    They are the `taps` (the levels that a drafter reads) that this stage computes, and the stage's last level.
    """
    return [layer + 1 for layer in layers if layer + 1 in taps or layer + 1 == layers.stop]


class Stage:
    def __init__(
        self,
        target: LoadedModel,
        layers: range,
        taps: Collection[int],
        size: CacheSize,
        embed: Callable[[Tensor], Tensor] | None = None,  # if given, it stands in for the first stage's embedding
    ) -> None:
        spec, backend = target.spec, target.backend
        self._embed = (embed or target.embedding.rows) if layers.start == 0 else None
        # As in transformers, the scale is rounded to the model's dtype.
        self._embedding_scale = torch.tensor(spec.embedding_scale, dtype=backend.dtype).item()
        levels = output_levels(layers, taps)
        # A recurrent layer's index counts this stage's recurrent layers. Any other's is its number in the model.
        recurrent = [number for number in layers if spec.mixers[number].is_recurrent]
        indices = {number: recurrent.index(number) if number in recurrent else number for number in layers}
        self.loaded = {number: (index, load_layer(target, number, index)) for number, index in indices.items()}
        self._layers = [(layer, number + 1 in levels) for number, (_, layer) in self.loaded.items()]
        self.mlps = [layer.mlp for layer, _ in self._layers]
        self._streams = spec.width // spec.hidden_size
        self._reads_tokens = bool(self._embed) or any(layer.is_hashed for layer, _ in self._layers)
        self._tables = {layer.ngrams.input: layer.ngrams.table for layer, _ in self._layers if layer.ngrams}
        longest = max((len(each.multipliers) for each in spec.ngrams.values()), default=0)
        self._history = TokenHistory(size, backend.block_size, longest) if self._tables else None
        state = spec.mixers[recurrent[0]].share(target.shards) if recurrent else None
        self.recurrent = backend.recurrent_cache(state, len(recurrent), size) if state else None
        self._owners = SpareOwners(size.branch_slots) if recurrent and size.branch_slots else None
        self._follows_all = bool(self._owners or self._history)  # whether every packet needs `_keep_up`
        attending = [each for layer, _ in self._layers for each in layer.cached]
        has_windows = size.window_blocks and any(mixer.reach for mixer in spec.mixers_in(layers))
        self._windows = WindowMap(size, backend.block_size) if has_windows else None
        self.cache = cache_for(backend, attending, size, self._windows)
        dense = [
            DenseLayer(mixer.qkv, mixer.layer, mixer.output, layer.mlp.gate_up, layer.mlp.down, is_output)
            for layer, is_output in self._layers
            for mixer in [layer.mixer]
            if isinstance(mixer, Attention) and not (mixer.gate or mixer.outer_norms) and isinstance(layer.mlp, Mlp)
        ]
        is_fusable = len(dense) == len(layers) and not (spec.streams or spec.output_norms)
        self._fused = self.cache.fuse(dense) if is_fusable else None
        self._backend, self._size, self._width = backend, size, spec.width
        self._moves_in_view = self.cache.views_move
        parts = [self.recurrent, *(mlp.routed for mlp in self.mlps)]
        self.runner = Runner(
            backend,
            self.cache,
            size,
            self.compute,
            self._shapes,
            spec.width,
            levels=len(levels),
            takes_hidden=not self._embed,
            most_graph_rows=None if all(part.fits_graphs for part in parts if part) else 0,
            arrays_of=self._advance,
        )

    def __call__(self, packet: Packet, hidden: Tensor | None, extra: ExtraRows | None = None) -> Tensor:
        """Runs a packet: `hidden` [rows, width] -> [output levels, rows, width]. The first stage takes None.

        The result lasts until the stage's next packet.
        """
        if packet.has_upkeep or self._follows_all:
            self._keep_up(packet)
        if not self._moves_in_view and (packet.move_count or packet.edit_count):
            self.cache.prepare(packet)
        return self.forward(packet, hidden, extra)

    def forward(self, packet: Packet, hidden: Tensor | None, extra: ExtraRows | None) -> Tensor:
        arrays = self._advance(packet)
        if extra:
            return extra.runner.run(PairedPacket(packet, extra.packet), arrays | extra.arrays, hidden)
        return self.runner.run(packet, arrays, hidden)

    def skip(self, packet: Packet) -> None:
        """Applies a packet's upkeep, moves and edits, and not its rows. A packet of rejected drafts needs only this."""
        if packet.has_upkeep or self._follows_all:
            self._keep_up(packet)
        if packet.move_count or packet.edit_count:
            self.cache.prepare(packet)

    def paired_runner(
        self, compute: Compute, shapes: Callable[[int], Shapes], most_rows: int, per_row: int
    ) -> PairedRunner:
        """Returns a runner for packets of up to `most_rows` rows that come with `per_row` extra rows for each.

        `compute` gets a PairedView, and must call this stage's `compute`. `shapes` gives its own arrays' shapes.
        """
        most_rows = min(most_rows, self._size.max_rows)
        runner = PairedRunner(
            self._backend,
            PairedCache(self.cache, most_rows, per_row),
            self._size,
            compute,
            lambda rows: self._shapes(rows) | shapes(rows),
            self._width,
            takes_hidden=not self._embed,
            most_graph_rows=self.runner.buffers.output.shape[1],
            buffers=self.runner.buffers,
        )
        runner.largest_extra = shapes(most_rows)
        return runner

    def compute(self, view: View, inputs: dict[str, Tensor], through_mlp: ThroughMlp | None = None) -> Tensor:
        if self._moves_in_view:
            view.move()
        x = self._embed(inputs["tokens"]) if self._embed else inputs["hidden"]
        if self._embed and self._embedding_scale != 1:
            x = x * self._embedding_scale
        if self._embed and self._streams > 1:
            x = x.repeat(1, self._streams)
        if self._fused and not through_mlp:
            return self._fused(view, x)
        outputs = []
        recur = partial(self.recurrent.mix, inputs=inputs) if self.recurrent else None
        for index, (layer, is_output) in enumerate(self._layers):
            if through_mlp:
                x = through_mlp(len(self._layers) - index, layer.mlp, layer.mixer(x, view))
            else:
                x = layer(x, view, recur, inputs)
            if is_output:
                outputs.append(x)
        return torch.stack(outputs) if len(outputs) > 1 else x[None]

    def _keep_up(self, packet: Packet) -> None:
        if self._history:
            self._history.prepare(packet)
        if self.recurrent and self._owners:
            if packet.move_count:  # A state that is saved must have the committed rows in its ring.
                self.recurrent.move(self._owners.moves(packet))
            self._owners.note(packet)
        if not packet.has_upkeep:
            return
        copies, window_blocks = packet.upkeep
        if self.recurrent:
            for source, target in copies.tolist():
                self.recurrent.copy(source, target)
        if self._windows:
            self._windows.update(window_blocks)

    def _advance(self, packet: Packet) -> dict[str, Ints]:
        """Returns the arrays that `compute` reads, and marks the packet as run in the recurrent cache."""
        arrays: dict[str, Ints] = {"tokens": packet.tokens} if self._reads_tokens else {}
        if self._history:
            tokens = self._history.advance(packet)
            arrays |= {name: table(tokens) for name, table in self._tables.items()}
        return arrays | self.recurrent.advance(packet) if self.recurrent else arrays

    def _shapes(self, rows: int) -> Shapes:
        shapes: Shapes = {"tokens": (rows,)} if self._reads_tokens else {}
        shapes |= {name: (rows, table.words) for name, table in self._tables.items()}
        return shapes | self.recurrent.shapes(rows) if self.recurrent else shapes
