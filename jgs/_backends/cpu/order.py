"""The C++ counting sort of edges by row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs._backends.cpu.calls import call
from jgs._structure import Ordering

# Up to this many edges, a sort's arrays fit the second-level cache and one step is enough.
_DIRECT_SORT_EDGES = 1 << 15
# A longer list is dealt into at most 2**8 buckets, whose write positions all stay in the first-level cache,
_BUCKET_BITS = 8
# by at most this many tasks.
_SORT_CHUNKS = 64
# A task finds the bounds of 2 ** this many rows.
_BOUNDS_SHIFT = 12


def row_bounds(sorted_rows: Array, num_rows: int) -> tuple[Array, Array]:
    """Where each row starts and stops in `[..., E]` rows that ascend."""
    *batch, num_edges = sorted_rows.shape
    bounds, lists = ShapeDtypeStruct((*batch, num_rows), np.int32), sorted_rows.reshape(-1, num_edges)
    operands = [lists.astype(np.int32), None]
    start, stop = call("row_bounds", [bounds, bounds], operands, num_rows=num_rows, shift=_BOUNDS_SHIFT)
    return start, stop


def order(rows: Array, sources: Array | None, num_rows: int, reads_edge: bool = True) -> Ordering:
    """Stably sorts int32 edges `[..., E]` by row. Those whose row is out of range go last, as padding.

    This sort always yields `edge`, so `reads_edge` makes no difference to it.
    """
    *batch_shape, num_edges = rows.shape
    batch = math.prod(batch_shape)
    lists = [None if ends is None else ends.reshape(batch, num_edges) for ends in (rows, sources)]
    shift = max((num_rows - 1).bit_length() - _BUCKET_BITS, 0)

    def step(target: str, shapes: Sequence[tuple[int, ...] | None], *operands: Array | None) -> list[Any]:
        results = [None if shape is None else ShapeDtypeStruct(shape, np.int32) for shape in shapes]
        return call(target, results, [*lists, *operands], num_rows=num_rows, shift=shift)

    records = bucket_starts = None
    if num_edges > _DIRECT_SORT_EDGES:
        buckets = ((num_rows - 1) >> shift) + 2
        chunks = min(num_edges // (_DIRECT_SORT_EDGES // 2), _SORT_CHUNKS)
        (counts,) = step("bucket_count", [(batch, chunks, buckets)])
        records, bucket_starts = step("bucket_fill", [(batch, num_edges, 3), (batch, buckets)], counts)
    per_row = (*batch_shape, num_rows)
    shapes = [per_row, per_row, rows.shape, None if sources is None else rows.shape, rows.shape]
    return Ordering(*step("order", shapes, records, bucket_starts))
