"""Turns `concatenate([e, x[s], x[d]]) @ W` into `e @ W1 + (x @ W2)[s] + (x @ W3)[d]`.

This comes before the search for regions. It pays whether or not a kernel follows, and it serves any number of
index arrays, such as that of the graph which each edge belongs to.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._dtypes import accumulator, is_float
from jgs._fuse.graphs import wrapped
from jgs._fuse.indexing import Access, NoMatch, Rows, check_operands, read_rows
from jgs._fuse.spare_rows import with_spare_rows
from jgs._program import AnyJaxpr, Program, Step, Value, flatten

# The product moves to the nodes if that divides its rows by at least this,
_LEAST_EDGES_PER_ROW = 2
# if it has at least this many terms, and if it widens the gathered rows by no more than this factor.
_LEAST_TERMS, _MOST_GROWTH = 16, 4


def move_products(program: Program) -> tuple[dict[Step, Rows], list[Step]]:
    """Changes the program. Returns the new gathers, by their original indices, and the products that moved."""
    steps, gathers, moved = list[Step](), dict[Step, Rows](), list[Step]()
    for step in program.steps:
        parts = list(_parts(step)) if step.name == "dot_general" else []
        found = [rows for _, rows in parts if rows]
        if not found:
            steps.append(step)
            continue
        operands = [step.inputs[1]]
        for value, rows in parts:
            operands += [rows.table, rows.ids] if rows else [value]
        layout = tuple((value.shape, rows and rows.access) for value, rows in parts)
        types = tuple(value.aval for value in operands)
        new = _splice(
            _traced(layout, types, step.outputs[0].aval, tuple(step.params.items())), operands, step
        )
        for rows, gather in zip(found, (each for each in new if each.name == "gather"), strict=True):
            own = read_rows(gather)
            indexed = {name: getattr(rows.access, name) for name in ("num_rows", "wraps", "mode")}
            access = own.access._replace(has_spare_rows=True, **indexed)
            gathers[gather] = dataclasses.replace(own, ids=rows.ids, access=access)
        steps += new
        moved.append(step)
    program.steps = steps
    return gathers, moved


def _parts(step: Step) -> Iterator[tuple[Value, Rows | None]]:
    """The arrays that are joined to make the left operand, each with its gather if the product should move."""
    (left, right), [result] = step.inputs, step.outputs
    (contracted, batch), last = step.params["dimension_numbers"], len(left.shape) - 1
    if batch[0] or len(right.shape) != 2 or tuple(map(tuple, contracted)) != ((last,), (0,)):
        return
    try:
        check_operands(step)
    except NoMatch:
        return
    pending = [left] if is_float(result.aval.dtype) and not result.aval.weak_type else []
    while pending:
        value = pending.pop()
        if (joined := value.made_by("concatenate")) and joined.params["dimension"] == last:
            pending += reversed(joined.inputs)
        else:
            yield value, _gather_behind(value, right.shape[1])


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
def _traced(layout: Any, types: tuple[Any, ...], result: Any, params: Any) -> AnyJaxpr:
    """The terms are added in at least 32 bits, as the whole product's are."""
    options = {"precision": dict(params)["precision"], "dtype": accumulator(result.dtype)}

    def in_parts(matrix: Array, *operands: Array) -> Array:
        given, terms = iter(operands), list[Array]()
        blocks = lax.split(matrix, [shape[-1] for shape, _ in layout])
        for (shape, access), block in zip(layout, blocks, strict=True):
            if access is None:
                terms.append(_multiply(next(given), block, **options))
                continue
            table, ids = jgs_node_product(next(given), next(given), block, access, **options)
            rows = tuple(axis for axis in range(len(shape)) if axis not in access.edge_axes)
            ids = ids.reshape(*(shape[axis] for axis in access.edge_axes), 1)
            numbers = lax.GatherDimensionNumbers(rows, (0,), (0,))
            terms.append(lax.gather(table, ids, numbers, (1, *table.shape[1:]), mode="clip"))
        return functools.reduce(lax.add, terms).astype(result.dtype)

    return jax.make_jaxpr(in_parts)(*types)


def _multiply(rows: Array, matrix: Array, *, precision: Any, dtype: np.dtype) -> Array:
    numbers = ((rows.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(rows, matrix, numbers, precision, preferred_element_type=dtype)


@functools.partial(jax.jit, static_argnums=3, static_argnames=("precision", "dtype"))
def jgs_node_product(table: Array, ids: Array, matrix: Array, access: Access, **options: Any) -> Any:
    """The product of a table with spare rows, and each edge's row in that."""
    ids = wrapped(ids, access.num_rows, access.wraps)
    rows, ids = with_spare_rows(table, ids, access), ids + 1
    # A row that no edge reads may hold NaN, which would reach the matrix's gradient.
    is_read = jnp.zeros_like(ids, shape=len(rows)).at[ids].set(1, wrap_negative_indices=False) != 0
    return _multiply(
        jnp.where(lax.expand_dims(is_read, range(1, rows.ndim)), rows, 0), matrix, **options
    ), ids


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
