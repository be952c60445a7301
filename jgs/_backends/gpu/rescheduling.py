"""The schedules that `optimize` makes in NumPy. Their shapes depend on the edges."""

import dataclasses
from typing import Any

import numpy as np

from jgs._backends.gpu.schedule import compact_cuts, limit_for, order_on_host
from jgs._structure import Schedule
from pallas_kernels import runs
from pallas_kernels.tiling import divide_up

# In a new order, runs are sorted by length only within this many rows, so that like rows stay together.
_ROWS_SORTED_TOGETHER = 4096


def reordered(schedule: Any, order: np.ndarray) -> Schedule:
    """Puts `trimmed` runs into an `order` of their rows. They are sorted by length only locally."""
    row = schedule.target
    if schedule.slot_row is not None:
        row = np.where(row < -1, schedule.slot_row.take(-2 - row, mode="clip"), row)
    rank = np.argsort(order)[row]
    steps = runs.steps(schedule.count, schedule.target, np)
    ranked = np.lexsort((rank, -steps, rank // _ROWS_SORTED_TOGETHER))
    return dataclasses.replace(
        schedule, **{name: getattr(schedule, name)[ranked] for name in ("first", "count", "target")}
    )


def trimmed(schedule: Any) -> Schedule:
    """Drops the entries at the end that stand for no run and for no cut row."""
    count = np.count_nonzero(schedule.target != -1)
    walked = schedule.first[:count], schedule.count[:count], schedule.target[:count]
    if schedule.pieces is None or not schedule.pieces.any():
        return Schedule(*walked, None, None, None)
    cuts = np.flatnonzero(schedule.pieces)[-1] + 1
    return Schedule(*walked, schedule.slot_row, schedule.cut_slot[:cuts], schedule.pieces[:cuts])


def cut_evenly(lengths: Any, limit: int, fewest: Any = 0) -> tuple[np.ndarray, ...]:
    """Cuts consecutive rows into runs, and gives each run's row, number in that row, start and length."""
    pieces = np.maximum(divide_up(lengths, limit), fewest)
    row = np.repeat(np.arange(len(lengths)), pieces)
    piece = np.arange(len(row)) - (np.cumsum(pieces) - pieces)[row]
    share, spare = np.divmod(lengths[row], pieces[row])
    count = share + (piece < spare)
    return row, piece, np.cumsum(count) - count, count


def with_spare_slots(lengths: np.ndarray, spare: np.ndarray) -> tuple[Schedule, np.ndarray]:
    """A schedule of consecutive rows in which each has `spare` more slots, and those slots.

    Another kernel fills them, and the merge then adds them to their row.
    """
    row, piece, first, count = cut_evenly(lengths, limit_for(int(lengths.sum())), fewest=spare == 0)
    num_pieces = np.bincount(row, minlength=len(lengths))
    slots = np.where((num_pieces > 1) | (spare > 0), num_pieces + spare, 0)
    first_slot, slot_row = np.cumsum(slots) - slots, np.repeat(np.arange(len(lengths)), slots)
    target = np.where(slots[row] > 0, -2 - (first_slot[row] + piece), row)
    within = np.arange(len(slot_row)) - first_slot[slot_row]
    pieces: Any = np.where(within == 0, slots[slot_row], 0)
    cuts = max(np.count_nonzero(slots), Schedule.HUB_PIECES * np.count_nonzero(slots > Schedule.HUB_PIECES))
    cut_slot = compact_cuts(order_on_host, pieces, int(cuts), np)
    ranked = np.argsort(-runs.steps(count, target, np), kind="stable")
    # The last entry stands for no run, since a kernel cannot take an empty array.
    walked = [np.append(array[ranked], none) for array, none in ((first, 0), (count, 0), (target, -1))]
    parts: list[Any] = [*walked, slot_row, cut_slot, pieces[cut_slot]]
    spare_slots = np.flatnonzero(within >= num_pieces[slot_row])
    return Schedule(*(part.astype(np.int32) for part in parts)), spare_slots
