"""Recognises the gathers and scatters that move one row of a table for each index."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import GatherScatterMode

from jgs._compiler.program import Program, Step, Value, ancestors, keeps_order
from jgs._structure import MAX_COUNT
from jgs._structure.dtypes import KERNEL_FLOATS, is_float
from jgs._structure.reductions import Reduce

REDUCTIONS: dict[str, Reduce] = {
    "scatter-add": "sum",
    "scatter-sub": "sum",
    "scatter-max": "max",
    "scatter-min": "min",
}

# What an index out of range does. With "clip" it stands for the nearest row. With "fill" it reads a constant
# and writes nothing. With "promise_in_bounds", which `x[i]` has, it reads the nearest row and writes nothing.
# The gradient of a read is a write in the same mode, and the other way round.
Mode = Literal["clip", "fill", "promise_in_bounds"]
_MODES: dict[GatherScatterMode, Mode] = {
    GatherScatterMode.CLIP: "clip",
    GatherScatterMode.FILL_OR_DROP: "fill",
    GatherScatterMode.PROMISE_IN_BOUNDS: "promise_in_bounds",
}
_ON_HOST = int, float, np.generic, np.ndarray  # The types of constants that can be read while tracing.


class NoMatch(Exception):
    """Carries the reason why a step stays as it is."""


class Access(NamedTuple):
    """How a table is indexed. It holds no array, so it can be a static argument."""

    num_rows: int
    node_axis: int  # In the table.
    edge_axes: tuple[int, ...]  # In the gathered rows or the updates. A dense neighbour list has two.
    row_shape: tuple[int, ...]  # The other axes of those.
    window: tuple[tuple[int, int], ...]  # The start and the stop on each of the table's axes.
    wraps: bool  # Whether a negative index first counts from the end.
    mode: Mode
    fill: bytes = b""

    def rows_of(self, table: Array) -> Array:
        """The table as `[nodes, *row_shape]`."""
        table = jnp.moveaxis(lax.slice(table, *zip(*self.window, strict=True)), self.node_axis, 0)
        return table.reshape(len(table), *self.row_shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A gather or a scatter. `ids` are the indices as the user gave them, before any are wrapped."""

    step: Step
    table: Value
    ids: Value
    edge_shape: tuple[int, ...]
    access: Access

    @property
    def num_edges(self) -> int:
        return math.prod(self.edge_shape)

    @property
    def width(self) -> int:
        return math.prod(self.access.row_shape)

    @property
    def reduce(self) -> Reduce:
        return REDUCTIONS[self.step.name]


def read_rows(step: Step) -> Rows:
    """Describes a gather or a scatter, or raises `NoMatch`."""
    table, indices, *updates = step.inputs
    moved = updates[0] if updates else step.outputs[0]
    windows, dropped, indexed, batching, _ = step.params["dimension_numbers"]
    for value in (*step.inputs, *step.outputs):
        if reason := unfit(value) or (value.aval.dtype == bool and "the kernels do not take bool"):
            raise NoMatch(reason)
    if indices.built_in is not None:
        raise NoMatch("its index is a constant along a feature axis, outside any message")
    if batching:
        raise NoMatch("its indices have a batch axis; put vmap outside fuse")
    if 0 in (*table.shape, *moved.shape) or max(*table.shape, indices.aval.size) > MAX_COUNT - 2:
        raise NoMatch("an axis is empty, or too long for 32-bit indices")
    if step.params["mode"] not in _MODES:
        raise NoMatch("its mode is one_hot")

    # `x[i, :8]` has an index for each of the two axes, of which the second is a constant.
    joined = indices.made_by("concatenate")
    is_joined = joined and len(joined.inputs) == len(indexed) > 1
    columns = dict(zip(indexed, joined.inputs if joined and is_joined else [indices], strict=False))
    starts = {axis: _integer(column) if is_joined else None for axis, column in columns.items()}
    varying = [axis for axis, start in starts.items() if start is None]
    if len(varying) != 1 or any(column.shape[-1] != 1 for column in columns.values()):
        raise NoMatch("it is not indexed by one 1-D array or neighbour list")
    [node_axis] = varying

    lengths = iter(row_shape := tuple(moved.shape[axis] for axis in windows))
    sizes = [1 if axis in dropped else next(lengths) for axis in range(len(table.shape))]
    window = [(start := starts.get(axis) or 0, start + size) for axis, size in enumerate(sizes)]
    window[node_axis] = (0, table.shape[node_axis])
    fits = all(start >= 0 and stop <= size for (start, stop), size in zip(window, table.shape, strict=True))
    if sizes[node_axis] != 1 or not fits or (updates and window != [(0, size) for size in table.shape]):
        raise NoMatch("it does not write whole rows, or read one row for each index, by one 1-D array")

    mode, num_rows = _MODES[step.params["mode"]], table.shape[node_axis]
    ids, wraps = _as_given(columns[node_axis], num_rows)
    fills = mode == "fill" and not updates
    fill = np.asarray(step.params["fill_value"], table.aval.dtype).tobytes() if fills else b""
    edge_axes = tuple(axis for axis in range(len(moved.shape)) if axis not in windows)
    access = Access(num_rows, node_axis, edge_axes, row_shape, tuple(window), wraps, mode, fill)
    return Rows(step, table, ids, indices.shape[:-1], access)


def _as_given(ids: Value, num_rows: int) -> tuple[Value, bool]:
    """Looks behind JAX's own handling of indices, so that `x[i]` and `segment_sum(_, i)` share their `i`."""
    ids = _same_numbers(ids)
    if (step := ids.made_by("select_n")) and len(step.inputs) == 3:
        test, given, from_end = step.inputs  # where(i < 0, i + num_rows, i)
        is_negative, shifted = test.made_by("lt"), from_end.made_by("add")
        if (
            is_negative
            and shifted
            and is_negative.inputs[0] is given is shifted.inputs[0]
            and (_integer(is_negative.inputs[1]), _integer(shifted.inputs[1])) == (0, num_rows)
        ):
            return _same_numbers(given), True
    return ids, False


def _same_numbers(ids: Value) -> Value:
    while step := ids.made_by("broadcast_in_dim", "reshape", "convert_element_type", "add", "sub"):
        before = step.inputs[0].aval
        is_exact = before.dtype.kind in "iu" and np.can_cast(before.dtype, ids.aval.dtype)
        is_exact &= all(_integer(offset) == 0 for offset in step.inputs[1:])
        if before.size != ids.aval.size or not is_exact or not keeps_order(step):
            break
        ids = step.inputs[0]
    return ids


def _integer(value: Value) -> int | None:
    """The number that every element is known to be."""
    while step := value.made_by("broadcast_in_dim", "convert_element_type", "pvary", "select_n"):
        if step.name == "select_n":  # JAX wraps a constant index too.
            test = step.inputs[0].made_by("lt")
            sides: list[Any] = [each.constant for each in test.inputs] if test else [None]
            if not all(map(is_number, sides)):
                return None
            value = step.inputs[1 + bool(sides[0] < sides[1])]
        elif np.can_cast(step.inputs[0].aval.dtype, value.aval.dtype):
            value = step.inputs[0]
        else:
            return None
    return int(value.constant) if is_number(value.constant) else None


def is_number(constant: Any) -> bool:
    return isinstance(constant, _ON_HOST) and np.ndim(constant) == 0


def is_filled_with(value: Value, number: Any) -> bool:
    """Whether every element is known to be `number` while tracing."""
    dtype = value.aval.dtype
    while (step := value.made_by("broadcast_in_dim", "convert_element_type", "pvary")) is not None:
        if value.aval.dtype != dtype:
            return False
        value = step.inputs[0]
    constant = value.constant
    return isinstance(constant, _ON_HOST) and bool(np.all(constant == number))


def unfit(value: Value) -> str | None:
    """Why no kernel can take the value, if none can."""
    dtype = getattr(value.aval, "dtype", None)
    is_array = isinstance(value.aval, jax.core.ShapedArray) and isinstance(dtype, np.dtype)
    if not is_array or value.aval.dtype not in _TYPES:
        return f"the kernels do not take {dtype}"
    if not all(isinstance(size, int) for size in value.shape):
        return "its shape is symbolic"
    spec, mesh = value.aval.sharding.spec, value.aval.sharding.mesh
    if mesh.empty:
        return None
    if spec.unreduced or spec.reduced or any(axes is not None for axes in spec):
        return "its operands are sharded explicitly; use shard_map"
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        # XLA cannot split a kernel: it would gather the operands, and the result would be replicated.
        return "its operands may be sharded automatically; use shard_map"
    return None


_INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
_TYPES = {*(np.dtype(each) for each in KERNEL_FLOATS), *_INTEGERS, np.dtype(bool)}


def dtype_kind(value: Value) -> str:
    """NumPy's letter for the value's type. It is empty for a random key or a token."""
    return getattr(getattr(value.aval, "dtype", None), "kind", "")


def _is_pure(step: Step) -> bool:
    return not step.equation.effects and step.name != "rng_uniform"


def is_index_arithmetic(step: Step) -> bool:
    """Whether the step makes integers or booleans from others, and does nothing else."""
    return _is_pure(step) and all(
        isinstance(value.aval, jax.core.ShapedArray) and dtype_kind(value) in ("i", "u", "b")
        for value in (*step.inputs, *step.outputs)
    )


def _is_arithmetic(step: Step) -> bool:
    """Whether two such steps on the same operands are interchangeable, also in their derivatives."""
    return _is_pure(step) and not step.has_body and not any(map(unfit, (*step.inputs, *step.outputs)))


def compared(program: Program) -> set[Value]:
    """The floats that are compared with more than a constant, where the last bit can decide."""
    return {
        value
        for step in program.steps
        if step.name in ("eq", "ne", "lt", "le", "gt", "ge")
        and all(each.constant is None for each in step.inputs)
        for value in step.inputs
        if is_float(value.aval.dtype)
    }


def merge_equal_values(program: Program) -> None:
    """Makes one value of indices that are computed twice, as `edge_index[0]` is in every layer.

    It does the same for gathers, and for the floats behind a comparison, which a kernel and XLA could round
    differently.
    """
    behind = {step for step in ancestors(program, compared(program)) if _is_arithmetic(step)}
    first: dict[Any, Any] = {}
    merged: dict[Value, Value] = {}

    def representative(value: Value) -> Value:
        constant = value.constant
        is_mergeable = dtype_kind(value) in ("i", "u") or is_number(constant)
        if constant is not None and value not in merged and is_mergeable:
            content = np.asarray(constant).tobytes() if isinstance(constant, _ON_HOST) else id(constant)
            merged[value] = first.setdefault((value.aval, content), value)
        return merged.get(value, value)

    for step in program.steps:
        step.inputs = list(map(representative, step.inputs))
        if is_index_arithmetic(step) or step in behind or (step.name == "gather" and _is_arithmetic(step)):
            equal = first.setdefault((step.name, *step.params.items(), *step.inputs), step)
            merged.update(zip(step.outputs, equal.outputs, strict=True))
