"""The tiles that a matrix product may be cut into.

No tile splits the inputs among programs. Narrow tiles of outputs fill the card instead, so every tile
adds up the same products in the same order, and a choice between them should not change a bit. That
rests on tensor-core instructions of different shapes rounding alike, so the tuner checks it.
"""

from typing import NamedTuple

import torch

ROW_BUCKETS = (16, 32, 64, 128, 256, 512)  # a tile is chosen for each; the last also serves larger packets


class Tile(NamedTuple):
    rows: int
    outputs: int  # rows of the weights: half gate and half up, in a gated map
    inputs: int  # per step of the loop
    warps: int
    stages: int  # steps whose loads are in flight at once


Tiling = dict[int, Tile]  # by row bucket

# The first tile of each list defines the right bits. Each row count has a tile of 32 outputs like it, which
# uses the same instruction on every card.
SIXTEEN_BIT = (
    Tile(16, 32, 256, 4, 5),
    Tile(16, 16, 256, 2, 4),
    Tile(16, 64, 128, 4, 5),
    Tile(16, 128, 128, 4, 4),
    Tile(32, 32, 256, 4, 4),
    Tile(32, 64, 128, 4, 5),
    Tile(64, 64, 128, 4, 5),
    Tile(64, 128, 64, 4, 4),
    Tile(128, 32, 64, 4, 4),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 256, 64, 8, 4),
)
FLOAT32 = (Tile(16, 32, 32, 4, 3), Tile(64, 64, 16, 4, 3))  # without tensor cores, which would round the inputs
INTERPRETED = Tile(32, 256, 256, 4, 1)  # the interpreter's time goes by the number of steps


def candidates(dtype: torch.dtype, shared_memory: int, share: float = 1.0) -> dict[int, list[Tile]]:
    """The tiles worth timing for each row bucket, if a matrix gets this `share` of a packet's rows."""

    def fitted(tile: Tile) -> Tile:
        stage_bytes = (tile.rows + tile.outputs) * tile.inputs * dtype.itemsize
        return tile._replace(stages=min(tile.stages, shared_memory // stage_bytes))

    tiles = [fitted(tile) for tile in (SIXTEEN_BIT if dtype.itemsize == 2 else FLOAT32)]
    choices = {}
    for bucket in ROW_BUCKETS:
        tallest = max(tile.rows for tile in tiles if tile.rows <= max(16, bucket * share))
        choices[bucket] = [tile for tile in tiles if tallest // 2 <= tile.rows <= tallest]
    return choices


def tile_for(tiling: Tiling, rows: int) -> Tile:
    return next((tile for bucket, tile in tiling.items() if rows <= bucket), tiling[max(tiling)])
