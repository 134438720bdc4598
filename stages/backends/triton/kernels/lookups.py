"""Finds the slots and the entries in which one row sees any of its positions."""

from typing import TypeAlias

import triton
import triton.language as tl

from spd.stages.backends.triton.kernels.attention_jobs import PAGE, tables_and_tails
from spd.stages.backends.triton.kernels.common import (
    HORIZON,
    TABLE_START,
    TAIL_LENGTH,
    TAIL_START,
    Block,
    Scalar,
    column,
    entry_of,
)

# How many positions a row sees, its table, its tail, and the position at which that begins. A padding row sees none.
Context: TypeAlias = tl.tuple
# Some records: the packet's array, the kept tables, the entries, and the first home slot
Source: TypeAlias = tl.tuple
DATA, KEPT_TABLES, ENTRIES, SPARES = map(tl.constexpr, range(4))


@triton.jit
def context_of(source: Source, row: Scalar) -> Context:
    data = source[DATA]
    valid = row < tl.load(data)
    tables, tails = tables_and_tails(data, source[KEPT_TABLES])
    length = tl.where(valid, column(data, row, valid, HORIZON) + 1, 0)
    table, tail = tables + column(data, row, valid, TABLE_START), tails + column(data, row, valid, TAIL_START)
    return length, table, tail, length - column(data, row, valid, TAIL_LENGTH)


@triton.jit
def slots_at(context: Context, positions: Block, exists: Block) -> Block:
    """Gives slot 0 where a position does not exist."""
    _, table, tail, tail_position = context
    at_home = positions < tail_position
    places = tl.where(at_home, table + positions // PAGE, tail + (positions - tail_position))
    found = tl.load(places, exists, 0)
    return tl.where(at_home & exists, found * PAGE + positions % PAGE, found)


@triton.jit
def entries_at(
    source: Source, context: Context, groups: Block, exists: Block, RATIO: tl.constexpr, STRIDE: tl.constexpr
) -> Block:
    return entry_of(slots_at(context, (groups + 1) * RATIO - 1, exists), source[SPARES], STRIDE)
