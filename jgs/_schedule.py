"""Cuts an ordering's rows into runs of bounded length, which is how the GPU kernels balance their load.

A row of at most `limit` edges is one run. A longer one is cut into equal pieces, whose partial results
are merged afterwards. Pieces are numbered by *slots*, which stand at every `limit / 2` positions of the edge
list: a cut row covers at least as many slots as it has pieces, and uses its first ones. So every shape is
static, and each run can be worked out by itself.
"""

import jax.numpy as jnp
from jax import Array, lax

from jgs._primitives.order import order
from jgs._structure import MAX_COUNT, Ordering, Schedule

# A run's steps follow one another, at a memory latency each. One run for this many edges of the graph takes
# about half as long as the whole launch does at 32 features.
_EDGES_PER_LIMIT = 1 << 14
_SHORTEST_LIMIT, _LONGEST_LIMIT = 32, 512
# Runs that are not sorted by length wait for the longest in their tile, so long ones cost more.
_LONGEST_UNSORTED_LIMIT = 128
# A hub with more pieces than this gets longer ones, up to so many limits, because one program merges them.
_MANY_PIECES, _HUB_STRETCH = 256, 4
# Lengths are sorted in steps of this many edges. Finer steps gain nothing, and scatter neighbouring rows.
_LENGTH_STEP = 4
# Room for a program's lanes beyond the last run.
_MOST_RUNS = MAX_COUNT - (1 << 12)


def limit_for(num_edges: int, *, by_length: bool) -> int:
    wanted = 1 << (num_edges // _EDGES_PER_LIMIT).bit_length()
    return max(_SHORTEST_LIMIT, min(wanted, _LONGEST_LIMIT if by_length else _LONGEST_UNSORTED_LIMIT))


def fits(ordering: Ordering) -> bool:
    return len(ordering.start) + 2 * len(ordering.row) // _SHORTEST_LIMIT < _MOST_RUNS


def make(ordering: Ordering, *, by_length: bool) -> Schedule:
    """With `by_length`, the longest runs come first and equal ones stand together, for the cost of a sort."""
    if not fits(ordering):
        raise ValueError("The GPU kernels need nodes + edges / 16 below 2**31. Use backend='xla'.")
    num_rows, num_edges = len(ordering.start), len(ordering.row)
    limit = limit_for(num_edges, by_length=by_length)
    spacing = limit // 2
    slots = lax.iota(jnp.int32, -(-num_edges // spacing) if num_edges > limit else 0)

    row = ordering.row[: len(slots) * spacing : spacing]
    start, stop = (bound.at[row].get(mode="clip") for bound in (ordering.start, ordering.stop))
    length = jnp.where((row >= 0) & (row < num_rows), stop - start, 0)
    pieces = _divide_up(length, limit)
    pieces = jnp.minimum(pieces, jnp.maximum(_MANY_PIECES, _divide_up(length, limit * _HUB_STRETCH)))
    piece = slots - _divide_up(start, spacing)
    is_piece = (length > limit) & (piece < pieces)
    share, spare = jnp.divmod(length, jnp.maximum(pieces, 1))

    whole = ordering.stop - ordering.start
    is_whole = whole <= limit
    first = jnp.concatenate([start + piece * share + jnp.minimum(piece, spare), ordering.start])
    count = jnp.concatenate(
        [jnp.where(is_piece, share + (piece < spare).astype(jnp.int32), 0), jnp.where(is_whole, whole, 0)]
    )
    target = jnp.concatenate(
        [jnp.where(is_piece, -2 - slots, -1), jnp.where(is_whole, lax.iota(jnp.int32, num_rows), -1)]
    )
    if by_length:
        ranks = limit * _HUB_STRETCH // _LENGTH_STEP + 1
        rank = jnp.where(target == -1, -1, ranks - 1 - _divide_up(jnp.maximum(count, 0), _LENGTH_STEP))
        ranked = order(rank, None, ranks).edge
        first, count, target = (array.at[ranked].get(mode="clip") for array in (first, count, target))
    if not len(slots):
        return Schedule(first, count, target, None, None)
    return Schedule(first, count, target, row, jnp.where(is_piece & (piece == 0), pieces, 0))


def with_loops(ordering: Ordering) -> Schedule | None:
    """The schedule once every row has one more edge at its end. The runs keep their order."""
    if ordering.schedule is None:
        return None
    first, count, target, slot_row, _ = schedule = ordering.schedule
    row = target
    if slot_row is not None:
        row = jnp.where(target < -1, slot_row.at[-2 - target].get(mode="clip"), target)
    is_last = (target != -1) & (count >= 0) & (first + count == ordering.stop.at[row].get(mode="clip"))
    return schedule._replace(first=first + row, count=count + is_last.astype(jnp.int32))


def _divide_up(counts: Array, divisor: int) -> Array:
    return (counts - 1) // divisor + 1
