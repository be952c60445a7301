"""Makes a `Schedule`, by which the GPU kernels balance their load. That class has a worked example.

A row of at most `limit` edges is one run. A longer one is cut into equal pieces. There is a slot at every
`limit / 2` positions of the edge list, so a cut row covers at least as many slots as it has pieces, and it
uses the first of those. Every shape then depends on N and E alone, and each run can be worked out by itself.
"""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._structure import MAX_COUNT, Ordering, Schedule, as_array

# `import jgs` loads this module and must not load the kernels, so the functions below import them.
if TYPE_CHECKING:
    from pallas_kernels.routes.base import Route

# This is `Backend.order`, or the primitive that calls it.
Sort = Callable[[Array, None, int], Ordering]

# A run's steps follow one another at a memory latency each, so long runs outlast a small launch, while short
# ones leave more to merge. On an H100 the best limit was the power of two above sqrt(edges) / this.
_ROOT_PER_LIMIT = 16
_SHORTEST_LIMIT, _LONGEST_LIMIT = 24, 512
# Walking so few edges in one run takes less than launching the merge.
_NEVER_CUT = 32
# Above this many edges, sorting the runs by length saves more than it costs, even for a single call.
_ALWAYS_SORTED = 1 << 22
# Room for a program's lanes beyond the last run.
_MOST_RUNS = MAX_COUNT - (1 << 12)


def limit_for(num_edges: int) -> int:
    if num_edges <= _NEVER_CUT:
        return _NEVER_CUT
    wanted = 1 << (math.isqrt(num_edges) // _ROOT_PER_LIMIT).bit_length()
    return max(_SHORTEST_LIMIT, min(wanted, _LONGEST_LIMIT))


def fits(ordering: Ordering) -> bool:
    return len(ordering.start) + 2 * len(ordering.row) // limit_for(len(ordering.row)) < _MOST_RUNS


def for_one_call(ordering: Ordering, order: Sort, route: "Route") -> Schedule:
    """For edges that were not prepared. One kernel sorts their runs roughly, where that is worth it."""
    from pallas_kernels import runs
    from pallas_kernels.tiling import SHORT_ROW

    num_rows, num_edges = len(ordering.start), len(ordering.row)
    limit = limit_for(num_edges)
    if num_edges >= _ALWAYS_SORTED or not fits(ordering):
        return make(ordering, order)
    arrays = runs.schedule(
        ordering.start,
        ordering.stop,
        ordering.row,
        limit=limit,
        hub_pieces=Schedule.HUB_PIECES,
        sorts=num_edges >= SHORT_ROW * num_rows,  # Short rows are too much alike to be worth sorting.
        route=route,
    )
    return Schedule(*arrays)


def make(ordering: Ordering, order: Sort, xp: ModuleType = jnp) -> Schedule:
    """Two small sorts put the longest runs first, and equal ones together.

    With `xp=numpy`, and an `ordering` and an `order` in NumPy, it runs on the host.
    """
    from pallas_kernels import runs
    from pallas_kernels.tiling import divide_up

    if not fits(ordering):
        raise ValueError("The GPU kernels need nodes + edges / 256 below 2**31. Use backend='xla'.")
    num_rows, num_edges = len(ordering.start), len(ordering.row)
    limit = limit_for(num_edges)
    spacing = limit // 2
    num_slots = divide_up(num_edges, spacing) if num_edges > limit else 0

    # There is a possible run for each slot, and then one for each row.
    item = xp.arange(num_slots + num_rows, dtype=np.int32)
    is_slot = item < num_slots
    row = xp.where(is_slot, _take(ordering.row, xp.minimum(item, num_slots - 1) * spacing), item - num_slots)
    start = _take(ordering.start, row)
    length = xp.where((row >= 0) & (row < num_rows), _take(ordering.stop, row) - start, 0)
    *found, pieces = runs.describe(item, is_slot, row, start, length, limit, xp)

    longest_first = _descending(order, runs.steps(found[1], found[2], xp), limit // runs.LENGTH_STEP)
    # No graph of this size has more runs, and even a program without any takes time to start.
    most_runs = num_rows + num_edges // limit
    first, count, target = (_take(array, longest_first[:most_runs]) for array in found)
    if not num_slots:
        return Schedule(first, count, target, None, None, None)
    cut_slot = compact_cuts(order, pieces[:num_slots], num_edges // limit, xp)
    return Schedule(first, count, target, row[:num_slots], cut_slot, _take(pieces, cut_slot))


def compact_cuts(order: Sort, pieces: Array, most_cuts: int, xp: ModuleType) -> Array:
    """The first slots of the cut rows, by falling number of pieces, but with one hub leading each group."""
    most = Schedule.HUB_PIECES
    ranked = _descending(order, xp.minimum(pieces, most + 1), most + 1)
    hubs = (pieces > most).sum(dtype=np.int32)
    entry = xp.arange(most_cuts, dtype=np.int32)
    group, within = xp.divmod(entry, most)
    return _take(
        ranked, xp.where(group >= hubs, entry, xp.where(within == 0, group, hubs + entry - group - 1))
    )


def _descending(order: Sort, keys: Array, largest: int) -> Array:
    """The stable permutation that sorts `keys`, which are from -1 to `largest`."""
    ranked = order(largest - keys, None, largest + 2).edge
    assert ranked is not None
    return ranked


def order_on_host(rows: Any, sources: Any, num_rows: int) -> Ordering:
    """`Backend.order` in NumPy, whose stable sort is a radix sort for keys of up to 16 bits."""
    keys: Any = np.where(rows < 0, num_rows, rows)
    if num_rows < 1 << 16:
        edge: Any = keys.astype(np.min_scalar_type(num_rows)).argsort(kind="stable")
        row = keys.take(edge)
    else:
        row, edge = sort_on_host(keys)
    source = None if sources is None else sources.take(edge)
    return Ordering(*bounds_on_host(row, num_rows), row, source, edge.astype(np.int32))


def sort_on_host(keys: Any) -> tuple[Any, Any]:
    """Sorted int32 keys, and where they were. Sorting both as one int64 is far faster than a stable sort."""
    pairs = np.left_shift(keys, 32, dtype=np.int64)
    pairs |= np.arange(len(keys), dtype=np.int32)
    pairs.sort()
    ascending = np.right_shift(pairs, 32, out=np.empty(len(keys), np.int32), casting="unsafe")
    pairs &= 0xFFFFFFFF
    return ascending, pairs


def bounds_on_host(rows: Any, num_rows: int) -> tuple[Any, Any]:
    bounds: Any = np.zeros(num_rows + 1, np.int32)
    np.bincount(rows, minlength=num_rows)[:num_rows].cumsum(out=bounds[1:])
    return bounds[:-1], bounds[1:]


def with_loops(ordering: Ordering) -> Schedule | None:
    """The schedule once every row has one more edge at its end. The runs keep their order."""
    if ordering.schedule is None:
        return None
    schedule = Schedule(*map(as_array, vars(ordering.schedule).values()))
    first, count, target, slot_row = schedule.first, schedule.count, schedule.target, schedule.slot_row
    row = target
    if slot_row is not None:
        row = jnp.where(target < -1, _take(slot_row, -2 - target), target)
    is_last = (target != -1) & (count >= 0) & (first + count == _take(ordering.stop, row))
    return dataclasses.replace(schedule, first=first + row, count=count + is_last.astype(jnp.int32))


def _take(array: Any, indices: Any) -> Array:
    if isinstance(array, np.ndarray) and isinstance(indices, np.ndarray):
        return array.take(indices, mode="clip")  # type: ignore[return-value]
    # `mode="clip"` would do the same, but `checkify.index_checks` takes what it clips for a mistake.
    inside = jnp.clip(indices, 0, len(array) - 1)
    return array.at[inside].get(mode="promise_in_bounds", wrap_negative_indices=False)
