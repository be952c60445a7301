"""Recognises gathers and scatters of whole rows, and the arithmetic between them.

Indices are taken as the gather or the scatter receives them, after any wrapping of negative ones.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Literal

import numpy as np
from jax.lax import GatherScatterMode

from jgs._dtypes import KERNEL_FLOATS, is_float
from jgs._program import Step, Value
from jgs._reductions import Reduce
from jgs._structure import MAX_COUNT

REDUCTIONS: dict[str, Reduce] = {"scatter-add": "sum", "scatter-max": "max", "scatter-min": "min"}


class NoMatch(Exception):
    """Carries the reason why a step stays as it is."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """A gather or a scatter that moves one whole row of `table` for each index."""

    step: Step
    table: Value
    indices: Value  # [E, 1]
    node_axis: int  # in the table
    edge_axis: int  # in the gathered rows or the updates
    # What an index out of range does: read or write the nearest row, or read `fill` and write nothing.
    outside: Literal["clamp", "skip"]

    @property
    def num_rows(self) -> int:
        return self.table.shape[self.node_axis]

    @property
    def num_edges(self) -> int:
        return self.indices.shape[0]

    @property
    def width(self) -> int:
        return math.prod(self.table.shape) // self.num_rows

    @property
    def fill(self) -> np.ndarray | None:
        """What a gather reads out of range; None if it clamps."""
        if self.outside == "clamp":
            return None
        return np.asarray(self.step.params["fill_value"], self.table.aval.dtype)


@dataclasses.dataclass(frozen=True)
class Factor:
    """A value that messages are multiplied or divided by, once it is reshaped to their rank."""

    value: Value
    shape: tuple[int, ...]
    divides: bool


@dataclasses.dataclass(frozen=True)
class Messages:
    """Gathered rows that are converted to `dtype`, reshaped to `shape` and multiplied by `factors`."""

    gather: Rows
    dtype: np.dtype
    shape: tuple[int, ...]
    factors: tuple[Factor, ...]
    steps: tuple[Step, ...]  # all that this stands for

    @property
    def inputs(self) -> list[Value]:
        return [self.gather.table, self.gather.indices, *(factor.value for factor in self.factors)]

    @property
    def is_exact(self) -> bool:
        """Whether a kernel's messages have the original's bits: no product is regrouped or kept wider."""
        if not self.factors:
            return True
        is_half = is_float(self.dtype) and self.dtype.itemsize < 4
        return len(self.factors) == 1 and not self.factors[0].divides and not is_half


def read_rows(step: Step) -> Rows:
    """Describes a gather or a scatter, or raises `NoMatch`."""
    table, indices, *updates = step.inputs
    moved = updates[0] if updates else step.outputs[0]
    windows, dropped, indexed, batching, _ = step.params["dimension_numbers"]
    _check_operands(step)
    if batching:
        raise NoMatch("its indices have a batch axis; put vmap outside fuse")
    if len(indices.shape) != 2 or len(indexed) != 1 or tuple(dropped) != tuple(indexed):
        raise NoMatch("it is not indexed by one 1-D array")
    [node_axis] = indexed
    [edge_axis] = (axis for axis in range(len(moved.shape)) if axis not in windows)
    if _without(moved.shape, edge_axis) != _without(table.shape, node_axis):
        raise NoMatch("it moves only a part of each row")
    if 0 in (*table.shape, *moved.shape) or max(*table.shape, *moved.shape) > MAX_COUNT:
        raise NoMatch("an axis is empty, or longer than 2**31 - 1")
    mode = step.params["mode"]
    if mode == GatherScatterMode.ONE_HOT:
        raise NoMatch("its mode is one_hot")
    # Where the indices are promised to be in bounds, XLA clamps reads and drops writes.
    clamps = mode == GatherScatterMode.CLIP or (mode == GatherScatterMode.PROMISE_IN_BOUNDS and not updates)
    return Rows(step, table, indices, node_axis, edge_axis, "clamp" if clamps else "skip")


def read_messages(value: Value) -> Messages | None:
    """Follows a per-edge value back to the gather that it comes from, if only known steps lie between."""
    step = value.made_by("gather", "convert_element_type", "reshape", "mul", "div")
    if step is None:
        return None
    try:
        _check_operands(step)
        if step.name == "gather":
            return Messages(read_rows(step), value.aval.dtype, value.shape, (), (step,))
    except NoMatch:
        return None
    if step.name in ("mul", "div"):
        return _read_product(step)
    inner = read_messages(step.inputs[0])
    if inner is None:
        return None
    inner = dataclasses.replace(inner, steps=(*inner.steps, step))
    if step.name == "reshape":
        keeps_rows = inner.gather.edge_axis == 0 and value.shape[:1] == inner.shape[:1]
        if not keeps_rows or step.params["dimensions"] is not None:
            return None
        # After a product, the shape that the factors align with is kept, and the result is reshaped.
        return inner if inner.factors else dataclasses.replace(inner, shape=value.shape)
    if value.aval.dtype == inner.dtype:
        return inner
    converted = inner.dtype != inner.gather.table.aval.dtype
    return None if inner.factors or converted else dataclasses.replace(inner, dtype=value.aval.dtype)


def _read_product(step: Step) -> Messages | None:
    [product] = step.outputs
    divides = step.name == "div"
    for rows, other in (step.inputs,) if divides else (step.inputs, step.inputs[::-1]):
        inner = read_messages(rows) if rows.shape == product.shape else None
        if inner is None or inner.shape != product.shape or inner.dtype != product.aval.dtype:
            continue
        # Regrouping factors could overflow a half type, and an integer has no reciprocal.
        if (divides or inner.factors) and not (is_float(inner.dtype) and inner.dtype.itemsize >= 4):
            continue
        factors = (*inner.factors, _read_factor(other, len(product.shape), divides))
        return dataclasses.replace(inner, factors=factors, steps=(*inner.steps, step))
    return None


def _read_factor(value: Value, rank: int, divides: bool) -> Factor:
    """Looks behind broadcasts, so that a weight is no larger than it has to be."""
    axes = list(range(len(value.shape)))
    while (step := value.made_by("broadcast_in_dim")) is not None:
        placed = list(step.params["broadcast_dimensions"])
        if placed != sorted(placed):
            break
        value, axes = step.inputs[0], [axes[axis] for axis in placed]
    sizes = dict(zip(axes, value.shape, strict=True))
    return Factor(value, tuple(sizes.get(axis, 1) for axis in range(rank)), divides)


def is_filled_with(value: Value, number: Any) -> bool:
    """Whether every element is known to be `number` while tracing."""
    dtype = value.aval.dtype
    while (step := value.made_by("broadcast_in_dim", "convert_element_type", "pvary")) is not None:
        if value.aval.dtype != dtype:
            return False
        value = step.inputs[0]
    constant = value.constant
    return isinstance(constant, (int, float, np.generic, np.ndarray)) and bool(np.all(constant == number))


def _check_operands(step: Step) -> None:
    for value in (*step.inputs, *step.outputs):
        dtype = value.aval.dtype
        if not isinstance(dtype, np.dtype) or not (dtype.name in KERNEL_FLOATS or dtype.kind in "iu"):
            raise NoMatch(f"the kernels do not take {dtype}")
        if not all(isinstance(size, int) for size in value.shape):
            raise NoMatch("its shape is symbolic")
        spec = value.aval.sharding.spec
        if spec.unreduced or spec.reduced or any(axes is not None for axes in spec):
            raise NoMatch("its operands are sharded explicitly; use shard_map")
        mesh = value.aval.sharding.mesh
        if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            # XLA cannot split a kernel: it would gather the operands, and the result would be replicated.
            raise NoMatch("its operands may be sharded automatically; use shard_map")


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]
