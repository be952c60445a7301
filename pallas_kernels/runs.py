"""Cuts rows into the runs of `pallas_kernels.rows`, in one launch, for edges that serve only one call.

There is a possible run for each slot and one for each row (`jgs._backends.gpu.schedule`). The walk is fastest
with the longest runs first and equal ones together, but a real sort would take longer than it saves here. So
a program ranks only its own possible runs, by comparing every pair, and cuts that ranking into bands. The
first bands of all programs lead the schedule, then come all second bands, and so on. The cut rows are listed
likewise.
"""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.routes.base import Route
from pallas_kernels.tile import Index, Tile, launch, when
from pallas_kernels.tiling import Tiling, divide_up

# Lengths are sorted in steps of this many edges. Finer steps gain nothing, and scatter neighbouring rows.
LENGTH_STEP = 4
# With 64 runs a program, the walk is slower. With 256, this kernel loses what the walk gains.
_TILING = Tiling(lanes=128, heads=1, width=1, warps=4, unroll=1)
# A band has as many runs as the walk's usual tile.
_BAND = 8


def describe(
    slot: Any, is_slot: Any, row: Any, start: Any, length: Any, limit: int, xp: ModuleType = jnp
) -> tuple[Array, Array, Array, Array]:
    """The `first`, `count` and `target` of possible runs, and the `pieces` of a cut row at its first slot.

    A possible run belongs to a `slot` in `row`, or stands for the whole `row`. With `xp=numpy` it is NumPy.
    """
    pieces = xp.maximum(_divide_up(length, limit, xp), 1)
    piece = xp.where(is_slot, slot - _divide_up(start, limit // 2, xp), 0)
    exists = (is_slot & (pieces > 1) & (piece < pieces)) | (~is_slot & (pieces == 1))
    share, spare = _divmod(length, pieces, xp)
    return (
        start + piece * share + xp.minimum(piece, spare),
        xp.where(exists, share + (piece < spare).astype(np.int32), 0),
        xp.where(exists, xp.where(is_slot, -2 - slot, row), -1),
        xp.where(is_slot & exists & (piece == 0), pieces, 0),
    )


def steps(count: Any, target: Any, xp: ModuleType = jnp) -> Array:
    """What runs are sorted by. It is -1 where there is no run."""
    return xp.where(target == -1, -1, _divide_up(xp.maximum(count, 0), LENGTH_STEP, xp))


# Every kernel of a model asks for a schedule, which took half its time to lower. With `jit` they share it.
@functools.partial(jax.jit, static_argnames=("limit", "hub_pieces", "sorts", "route"))
def schedule(
    start: Array, stop: Array, rows: Array, *, limit: int, hub_pieces: int, sorts: bool, route: Route
) -> list[Any]:
    """The `first`, `count`, `target`, `slot_row`, `cut_slot` and `pieces` of a schedule.

    Without `sorts`, the runs keep the order of their slots and rows.
    """
    size, num_rows = _TILING.lanes, len(start)
    num_slots = divide_up(len(rows), limit // 2) if len(rows) > limit else 0
    slot_programs = divide_up(num_slots, size)
    programs = slot_programs + divide_up(num_rows, size)
    # A cut row covers at least two slots.
    num_runs, num_cuts = programs * size, slot_programs * size // 2

    def body(tile: Tile, refs: Any, outputs: Any) -> None:
        start, stop, rows = refs
        item = tile.assigned(num_runs)
        is_slot = item.at < slot_programs * size
        row = Index(item.at - slot_programs * size, ~is_slot).within(num_rows)
        is_run = row.live | (item.at < num_slots)
        if num_slots:
            slot = item.within(num_slots)
            at = jnp.where(is_slot, Index(slot.at * (limit // 2), slot.live).read(rows), row.at)
            slot.write(outputs[3], at)
            row = Index(at, is_run).within(num_rows)
        begin = row.read(start)
        # What lies past the last row counts as a slot in an empty row, which is no run.
        *found, pieces = describe(item.at, is_slot | ~is_run, row.at, begin, row.read(stop) - begin, limit)

        def store(refs: Any, arrays: Any, entry: Index) -> None:
            for ref, array in zip(refs, arrays, strict=True):
                entry.write(ref, array)

        def banded(rank: Array, band: int, programs: int, count: int) -> Index:
            number, within = _divmod(rank, band, jnp)
            return Index((number * programs + tile.program) * band + within, rank < count)

        def list_cuts() -> None:
            rank = _rank(jnp.minimum(pieces, hub_pieces + 1), tile.lanes)
            # Each hub leads a band of its own, and the other rows fill up the bands in turn.
            hubs = (pieces > hub_pieces).sum(dtype=jnp.int32)
            band, within = _divmod(jnp.maximum(rank - hubs, 0), hub_pieces - 1, jnp)
            beside = jnp.where(band < hubs, band * hub_pieces + 1 + within, rank)
            rank = jnp.where(rank < hubs, rank * hub_pieces, beside)
            store(outputs[4:], (item.at, pieces), banded(rank, hub_pieces, slot_programs, size // 2))

        entry = banded(_rank(steps(found[1], found[2]), tile.lanes), _BAND, programs, size) if sorts else item
        store(outputs[:3], found, entry)
        if num_slots:
            when(tile.program < slot_programs, list_cuts)

    lengths = [num_runs] * 3 + [num_slots, num_cuts, num_cuts] * bool(num_slots)
    arrays = launch(
        "jgs_schedule",
        body,
        (start, stop, rows),
        [jax.ShapeDtypeStruct((length,), jnp.int32) for length in lengths],
        programs=programs,
        shape=(1, 1),
        tiling=_TILING,
        route=route,
    )
    return arrays + [None] * (6 - len(arrays))


def _rank(keys: Array, lanes: Array) -> Array:
    """Each lane's index if the lanes were sorted by falling key, and stably."""
    distinct = keys * len(lanes) - lanes
    return (distinct[:, None] > distinct[None, :]).sum(0, dtype=jnp.int32)


def _divmod(counts: Any, divisor: Any, xp: ModuleType) -> Any:
    """`jnp.divmod` would spend several more operations on negative numbers."""
    if xp is np:
        return np.divmod(counts, divisor)
    divisor = jnp.asarray(divisor, jnp.int32)
    return lax.div(counts, divisor), lax.rem(counts, divisor)


def _divide_up(counts: Any, divisor: int, xp: ModuleType) -> Any:
    whole, rest = _divmod(counts, divisor, xp)
    return whole + (rest > 0).astype(np.int32)
