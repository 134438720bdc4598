"""The tile shapes that a matrix product may use.

No tile splits the input dimension among programs (there is no split-K). Narrow tiles of outputs fill the GPU instead.
So every tile shape adds the same products in the same order, and should give bit-identical results. That holds only if
tensor-core instructions of different shapes round alike, so the tuner checks it.
"""

from typing import NamedTuple

import torch

from spd.stages.packed import Packing

ROW_BUCKETS = (16, 32, 64, 128, 256, 512)  # A tile is chosen for each. The last one also serves larger packets.


class Tile(NamedTuple):
    rows: int
    outputs: int  # the rows of W in the tile; in a gated map, half are gate rows and half are up rows
    inputs: int  # the inputs that are read in each step of the loop
    warps: int
    stages: int  # the number of loop steps whose loads are in flight at once


Tiling = dict[int, Tile]  # the chosen tile for each row bucket

# The first tile of each list is the reference, which the others must match bit for bit. In 16 bits, every row bucket
# has a candidate with 32 outputs like the reference, so the two use the same instruction on every GPU.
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
# Packed weights are unpacked in registers, which hold less than shared memory.
PACKED = (
    Tile(16, 32, 256, 4, 4),
    Tile(16, 64, 128, 4, 4),
    Tile(32, 32, 128, 4, 4),
    Tile(64, 64, 64, 4, 4),
    Tile(128, 32, 64, 4, 4),
    Tile(128, 128, 64, 8, 3),
)
# Float32 products do not use tensor cores, which would round the inputs.
FLOAT32 = (Tile(16, 32, 32, 4, 3), Tile(64, 64, 16, 4, 3))
# The tile is large because the interpreter's time grows with the number of steps.
INTERPRETED = Tile(32, 256, 256, 4, 1)


def candidates(
    dtype: torch.dtype, shared_memory: int, share: float = 1.0, packing: Packing | None = None
) -> dict[int, list[Tile]]:
    """Returns the tiles worth timing for each row bucket, for a matrix that gets this `share` of a packet's rows."""

    def fitted(tile: Tile) -> Tile:
        stage_bytes = (tile.rows + tile.outputs) * tile.inputs * dtype.itemsize
        return tile._replace(stages=min(tile.stages, shared_memory // stage_bytes))

    tiles = list(map(fitted, FLOAT32 if dtype.itemsize != 2 else PACKED if packing else SIXTEEN_BIT))
    choices = {}
    for bucket in ROW_BUCKETS:
        tallest = max(tile.rows for tile in tiles if tile.rows <= max(16, bucket * share))
        choices[bucket] = [tile for tile in tiles if tallest // 2 <= tile.rows <= tallest]
    return choices


def tile_for(tiling: Tiling, rows: int) -> Tile:
    return next((tile for bucket, tile in tiling.items() if rows <= bucket), tiling[max(tiling)])
