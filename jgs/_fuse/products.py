"""Turns `concatenate([e, x[s], x[d]]) @ W` into `e @ W1 + (x @ W2)[s] + (x @ W3)[d]`.

This comes before the search for regions. It pays whether or not a kernel follows, and it serves any number of
index arrays, such as that of the graph which each edge belongs to.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler.program import AnyJaxpr, Program, Step, Value, flatten
from jgs._fuse.graphs import wrapped
from jgs._fuse.indexing import Access, NoMatch, Rows, behind_broadcasts, read_rows, unfit
from jgs._fuse.spare_rows import with_spare_rows
from jgs._structure.dtypes import accumulator, is_float

# The product moves to the nodes if that divides its rows by at least this,
_LEAST_EDGES_PER_ROW = 2
# if it has at least this many terms, and if it widens the gathered rows by no more than this factor.
_LEAST_TERMS, _MOST_GROWTH = 16, 4


class _Part(NamedTuple):
    """One of the concatenated arrays. Where it is a broadcast, `shape` has 1 on the repeated axes."""

    shape: tuple[int, ...]
    access: Access | None  # That of its gather, if its product moves to the nodes.


class _Product(NamedTuple):
    parts: tuple[_Part, ...]
    matrix_first: bool  # `vmap(lambda row: W @ row)` has the matrix on the left, and gives `[F, E]`.
    matrix_axis: int  # The one that is contracted.
    precision: Any


def move_products(program: Program, least_elements: int) -> tuple[dict[Step, Rows], list[Step]]:
    """Changes the program. Returns the new gathers, by their original indices, and the products that moved.

    A gather of fewer than `least_elements` stays in front of its product.
    """
    steps, gathers, moved = list[Step](), dict[Step, Rows](), list[Step]()
    for step in program.steps:
        found = _read_product(step, least_elements) if step.name == "dot_general" else None
        if found is None:
            steps.append(step)
            continue
        product, operands, old_gathers = found
        types = tuple(value.aval for value in operands)
        new = _splice(_in_parts(product, types, step.outputs[0].aval), operands, step)
        for rows, gather in zip(old_gathers, (each for each in new if each.name == "gather"), strict=True):
            own = read_rows(gather)
            indexed = {name: getattr(rows.access, name) for name in ("num_rows", "wraps", "mode")}
            access = own.access._replace(has_spare_rows=True, **indexed)
            gathers[gather] = dataclasses.replace(own, ids=rows.ids, access=access)
        steps += new
        moved.append(step)
    program.steps = steps
    return gathers, moved


def _read_product(step: Step, least_elements: int) -> tuple[_Product, list[Value], list[Rows]] | None:
    """The product, the operands of `_in_parts`, and the gathers that move. None if there are none."""
    contracted, batch = step.params["dimension_numbers"]
    if batch[0] or len(contracted[0]) != 1 or step.outputs[0].aval.weak_type:
        return None
    if any(unfit(value) or not is_float(value.aval.dtype) for value in (*step.inputs, *step.outputs)):
        return None
    for side in (0, 1):
        joined, matrix = step.inputs[side], step.inputs[1 - side]
        [joined_axis], [matrix_axis] = contracted[side], contracted[1 - side]
        if len(matrix.shape) != 2 or joined_axis != len(joined.shape) - 1:
            continue
        parts, operands, gathers = list[_Part](), [matrix], list[Rows]()
        for value in _concatenated(joined):
            rows = _gather_behind(value, columns=matrix.shape[1 - matrix_axis])
            if rows and value.aval.size >= least_elements:
                parts.append(_Part(value.shape, rows.access))
                operands += rows.table, rows.ids
                gathers.append(rows)
                continue
            small, shape = behind_broadcasts(value, len(value.shape))
            small, shape = (small, shape) if shape[-1] == value.shape[-1] else (value, value.shape)
            parts.append(_Part(shape, None))
            operands.append(small)
        if gathers:
            return _Product(tuple(parts), side == 1, matrix_axis, step.params["precision"]), operands, gathers
    return None


def _concatenated(value: Value) -> list[Value]:
    """The arrays that are joined on their last axis to make the value."""
    pending, parts = [value], []
    while pending:
        value = pending.pop()
        if (joined := value.made_by("concatenate")) and joined.params["dimension"] == len(value.shape) - 1:
            pending += reversed(joined.inputs)
        else:
            parts.append(value)
    return parts


def _gather_behind(value: Value, columns: int) -> Rows | None:
    squeeze = value.made_by("squeeze")
    gather = (squeeze.inputs[0] if squeeze else value).made_by("gather")
    try:
        rows = read_rows(gather) if gather else None
    except NoMatch:
        return None
    if rows is None or rows.num_edges < _LEAST_EDGES_PER_ROW * rows.access.num_rows:
        return None
    access, terms = rows.access, value.shape[-1]
    if squeeze:
        if min(squeeze.params["dimensions"]) <= max(access.edge_axes):
            return None
        row_shape = tuple(size for axis, size in enumerate(value.shape) if axis not in access.edge_axes)
        rows = dataclasses.replace(rows, access=access._replace(row_shape=row_shape))
    pays = terms >= _LEAST_TERMS and columns <= _MOST_GROWTH * terms
    return rows if pays and len(value.shape) - 1 not in access.edge_axes else None


@functools.lru_cache(256)
def _in_parts(product: _Product, types: tuple[Any, ...], result: Any) -> AnyJaxpr:
    """The terms are added in at least 32 bits, as the whole product's are."""
    precision = product.precision
    precision = precision[::-1] if product.matrix_first and type(precision) is tuple else precision
    options: dict[str, Any] = {"precision": precision, "dtype": accumulator(result.dtype)}

    def in_parts(matrix: Array, *operands: Array) -> Array:
        given, terms = iter(operands), list[Array]()
        blocks = lax.split(
            matrix.T if product.matrix_axis else matrix, [shape[-1] for shape, _ in product.parts]
        )
        for (shape, access), block in zip(product.parts, blocks, strict=True):
            if access is None:
                terms.append(_multiply(next(given).reshape(shape), block, **options))
                continue
            table = next(given)
            ids, is_read = jgs_spare_ids(next(given), access.num_rows, access.wraps)
            table = jgs_node_product(table, is_read, block, access, **options)
            rows = tuple(axis for axis in range(len(shape)) if axis not in access.edge_axes)
            ids = ids.reshape(*(shape[axis] for axis in access.edge_axes), 1)
            numbers = lax.GatherDimensionNumbers(rows, (0,), (0,))
            terms.append(lax.gather(table, ids, numbers, (1, *table.shape[1:]), mode="clip"))
        total = functools.reduce(lax.add, terms).astype(result.dtype)
        return jnp.moveaxis(total, -1, 0) if product.matrix_first else total

    return jax.make_jaxpr(in_parts)(*types)


def _multiply(rows: Array, matrix: Array, *, precision: Any, dtype: np.dtype) -> Array:
    numbers = ((rows.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(rows, matrix, numbers, precision, preferred_element_type=dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def jgs_spare_ids(ids: Array, num_rows: int, wraps: bool) -> tuple[Array, Array]:
    """Each edge's row in a table with spare rows, and whether any edge reads each row. Layers share this."""
    ids = wrapped(ids, num_rows, wraps) + 1
    return ids, jnp.zeros_like(ids, shape=num_rows + 2).at[ids].set(1, wrap_negative_indices=False) != 0


@functools.partial(jax.jit, static_argnums=3, static_argnames=("precision", "dtype"))
def jgs_node_product(table: Array, is_read: Array, matrix: Array, access: Access, **options: Any) -> Array:
    """A row that no edge reads may hold NaN, which must not reach the matrix's gradient."""
    rows = with_spare_rows(table, access, is_read[0] | is_read[-1])
    return _multiply(jnp.where(lax.expand_dims(is_read, range(1, rows.ndim)), rows, 0), matrix, **options)


def _splice(jaxpr: AnyJaxpr, operands: list[Value], old: Step) -> list[Step]:
    """The jaxpr's steps, reading `operands` and making the result of `old`."""
    part = flatten(jaxpr)
    outer = dict(zip([*part.inputs, *part.outputs], [*operands, *old.outputs], strict=True))
    for step in part.steps:
        step.inputs = [outer.get(value, value) for value in step.inputs]
        step.outputs = [outer.get(value, value) for value in step.outputs]
        step.source_info, step.origin = old.source_info, old.origin
        for value in step.outputs:
            value.step = step
    return part.steps
