"""The steps that only move elements, applied to NumPy arrays, and the geometry of gathers and scatters."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jgs._compiler.program import Step, Value


def _broadcast(
    x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any
) -> np.ndarray:
    expanded = x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
    return np.broadcast_to(np.moveaxis(expanded, range(x.ndim), broadcast_dimensions), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(
    x: np.ndarray, filler: np.ndarray, *, padding_config: Sequence[tuple[int, int, int]], **_: Any
) -> np.ndarray:
    for axis, (before, after, between) in enumerate(padding_config):
        length = x.shape[axis]
        which, rest = np.divmod(np.arange(-before, length + (length - 1) * between + after), between + 1)
        is_kept = np.expand_dims(
            (rest == 0) & (which >= 0) & (which < length), tuple(range(1, x.ndim - axis))
        )
        x = np.where(is_kept, x.take(which, axis, mode="clip"), filler)
    return x


MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "stop_gradient", "pvary", "reshard", "name"), lambda x, **_: x),
    "reshape": lambda x, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(
        new_sizes
    ),
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "rev": lambda x, dimensions, **_: np.flip(x, tuple(dimensions)),
    "tile": lambda x, reps, **_: np.tile(x, reps),
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda x, axis, **_: list(np.moveaxis(x, axis, 0)),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
}
READS, WRITES = ("gather", "dynamic_slice"), ("scatter", "scatter-add", "dynamic_update_slice")


def move(step: Step, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    moved = MOVES[step.name](*operands, **step.params)
    return [np.asarray(each) for each in (moved if step.equation.primitive.multiple_results else [moved])]


class Start(NamedTuple):
    """Where a window starts along one axis of the table."""

    indices: Value
    positions: np.ndarray  # For each element of the windows, its index's position in the flattened `indices`.
    last: int  # The highest start at which the window fits.
    stride: int  # That of the axis in the flattened table.


class Lookup(NamedTuple):
    """A step of `READS` or `WRITES`, which takes *windows* from a table or puts them into it.

    An element of the flattened windows is at `offsets + sum(index * stride)` in the flattened table. For
    `table[i, j]` with a table of `[5, 6, 4]`, the offsets are 0 to 3 and the strides 24 and 4.
    """

    table: Value
    windows: Value
    offsets: np.ndarray
    starts: list[Start]
    clips: bool  # Whether an index out of range is clipped. Otherwise its window is filled or dropped.

    def targets(self, constants: dict[Value, np.ndarray]) -> np.ndarray:
        """With constant indices, each element's position in the flattened table, or -1 if it has none."""
        targets, inside = self.offsets.copy(), np.ones(len(self.offsets), bool)
        for start in self.starts:
            index = constants[start.indices].ravel()[start.positions].astype(np.int64)
            targets += index.clip(0, start.last) * start.stride
            inside &= (index >= 0) & (index <= start.last)
        return targets if self.clips else np.where(inside, targets, -1)


def is_move(step: Step, constants: Container[Value]) -> bool:
    """Whether it is known beforehand which element of an operand each element of the result is."""
    if step.name in (*READS, *WRITES) and step.name != "scatter-add":
        return all(each in constants for each in index_operands(step))
    return step.name in MOVES


def index_operands(step: Step) -> list[Value]:
    if step.name.startswith("dynamic"):
        return step.inputs[1 if step.name in READS else 2 :]
    return step.inputs[1:2]


def windows_of(step: Step) -> Value:
    return step.outputs[0] if step.name in READS else step.inputs[1 if step.name.startswith("dynamic") else 2]


def lookup(step: Step) -> Lookup:
    table, windows, indices = step.inputs[0], windows_of(step), index_operands(step)
    strides = [math.prod(table.shape[axis + 1 :]) for axis in range(len(table.shape))]
    coordinates = np.indices(windows.shape, sparse=True)

    def flat(axes: Sequence[int], weights: Sequence[int]) -> np.ndarray:
        total = sum(
            (coordinates[axis] * weight for axis, weight in zip(axes, weights, strict=True)), np.int64(0)
        )
        return np.broadcast_to(total, windows.shape).ravel()

    if step.name.startswith("dynamic"):
        ends = zip(indices, table.shape, windows.shape, strides, strict=True)
        starts = [
            Start(each, flat((), ()), length - size, stride)
            for each, length, size, stride in ends
            if length > size
        ]
        return Lookup(table, windows, flat(range(len(strides)), strides), starts, True)

    # A gather's and a scatter's dimension numbers have the same fields under different names.
    window_axes, collapsed, indexed, table_batch, index_batch = step.params["dimension_numbers"]
    batch_axes = [axis for axis in range(len(windows.shape)) if axis not in window_axes]
    spanned = [axis for axis in range(len(strides)) if axis not in (*collapsed, *table_batch)]
    sizes = {axis: windows.shape[window_axis] for axis, window_axis in zip(spanned, window_axes, strict=True)}
    shape = indices[0].shape
    first = flat(batch_axes, [math.prod(shape[axis + 1 :]) for axis in range(len(shape) - 1)])
    starts = [
        Start(indices[0], first + number, table.shape[axis] - sizes.get(axis, 1), strides[axis])
        for number, axis in enumerate(indexed)
    ]
    offsets = flat(
        [*window_axes, *(batch_axes[axis] for axis in index_batch)],
        [strides[axis] for axis in (*spanned, *table_batch)],
    )
    mode = step.params["mode"]
    clips = mode == lax.GatherScatterMode.CLIP or (
        step.name in READS and mode != lax.GatherScatterMode.FILL_OR_DROP
    )
    return Lookup(table, windows, offsets, starts, clips)
