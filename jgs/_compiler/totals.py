"""Sums an output over all edges, which is how the gradient of a shared array is made.

For each edge, the gradient of a matrix is an outer product, and that of a table is a whole table with one
row set. Neither is formed, unless it is hardly larger than its factors.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler import moves
from jgs._compiler.analysis import Analysis
from jgs._compiler.batch import BULKY_AT_ONCE, Batch
from jgs._compiler.message import ENDS
from jgs._compiler.products import contracted_size, count_batches
from jgs._compiler.program import Step, Value, bind
from jgs._compiler.unrolling import NARROWEST
from jgs._structure import is_symbolic
from jgs._structure.dtypes import accumulator, is_float

# The sum over the edges of such a step's result is that step applied to the sums of its operands.
_LINEAR = {
    "add_any",
    "add",
    "sub",
    "neg",
    "transpose",
    "reshape",
    "squeeze",
    "convert_element_type",
    "reduce_sum",
}


class Summing(NamedTuple):
    """How a back end adds things up."""

    # It sums `[count, ...]` by row ids, of which -1 is dropped, into a number of rows.
    add_rows: Callable[[Array, Array, int], Array]
    # Given the edges' destinations, it sums the outer products of the rows of `[edges, K, M]` and
    # `[edges, K, N]` to `[M, N]`, without the padding, at a precision. None leaves that to XLA.
    add_outer: Callable[[Array, Array, Array, Any], Array | None] = lambda *arguments: None


def _is_zero(analysis: Analysis, value: Value) -> bool:
    return value in analysis.constants and not analysis.constants[value].any()


def _is_for_each_channel(analysis: Analysis, step: Step) -> bool:
    """Whether a CPU's kernel should form an outer product, such as the gradient of path weights.

    With one tiny product for each channel, XLA is slow, and storing the factors for it saves little.
    """
    is_small = step.outputs[0].aval.size <= 2 * sum(each.aval.size for each in step.inputs)
    on_cpu = analysis.scope is not None and not analysis.scope.for_gpu
    return on_cpu and is_small and count_batches(step) >= NARROWEST and not analysis.obstacle(step)


def _kind(analysis: Analysis, value: Value) -> str:
    """How the value is summed: as "outer", "table", "linear", or "plain" if it is computed for each edge."""
    step = value.step
    if step is None or value not in analysis.varying or not jnp.issubdtype(value.aval.dtype, jnp.inexact):
        return "plain"
    if step.name == "dot_general" and analysis.bulky.isdisjoint(step.inputs):
        if value.aval.size > max(each.aval.size for each in step.inputs):
            return "plain" if _is_for_each_channel(analysis, step) else "outer"
        # A shared matrix must not be repeated for each edge, so a product with one is summed as it is.
        return "outer" if analysis.varying.issuperset(step.inputs) and analysis.obstacle(step) else "plain"
    if step.name in moves.WRITES and analysis.is_lookup(step):
        is_apart = step.name == "dynamic_update_slice" or step.params["unique_indices"]
        adds = step.name == "scatter-add" or (is_apart and _is_zero(analysis, step.inputs[0]))
        return "table" if adds else "plain"
    if step.name in _LINEAR and all(
        each.aval.size >= value.aval.size and is_float(each.aval.dtype) for each in step.inputs
    ):
        return "linear" if any(_kind(analysis, each) != "plain" for each in step.inputs) else "plain"
    return "plain"


def _summands(analysis: Analysis, step: Step, kind: str) -> list[Value]:
    """The operands whose own totals go into that of the step."""
    if kind == "table":
        return [] if _is_zero(analysis, step.inputs[0]) else step.inputs[:1]
    return step.inputs if kind == "linear" else []


def needs(analysis: Analysis, values: list[Value]) -> tuple[list[Value], list[Value], list[Step]]:
    """What `total` sums as it is, what it needs a row of for each edge, and its outer products."""
    summed, read, outers = list[Value](), list[Value](), list[Step]()
    waiting = values[::-1]
    while waiting:
        value = waiting.pop()
        kind, step = _kind(analysis, value), value.step
        if kind == "plain" or step is None:
            summed.append(value)
            continue
        if kind == "outer":
            outers.append(step)
        elif kind == "table":
            read += [moves.windows_of(step), *moves.index_operands(step)]
        waiting += _summands(analysis, step, kind)[::-1]
    return summed, read, list(dict.fromkeys(outers))


def total(batch: Batch, value: Value, how: Summing) -> Array:
    """The sum over the edges, in at least 32 bits."""
    wide, step, kind = accumulator(value.aval.dtype), value.step, _kind(batch.analysis, value)
    if kind == "plain" and value in batch.analysis.bulky:
        return _in_batches(
            batch,
            [value],
            lambda rows, exists: rows[0].sum(0, wide, where=lax.expand_dims(exists, range(1, rows[0].ndim))),
            value,
        )
    if kind == "plain" or step is None:
        terms = next((batch.sums[value, end] for end in ENDS if (value, end) in batch.sums), None)
        return (batch.per_edge(value) if terms is None else terms).sum(0, dtype=wide)
    summands = [total(batch, each, how) for each in _summands(batch.analysis, step, kind)]
    if kind == "linear":
        return (summands[0] if step.name == "convert_element_type" else bind(step, summands)[0]).astype(wide)
    if kind == "outer":
        return batch.outer_sums[step] if step in batch.outer_sums else _outer_total(batch, step, how)
    return sum(summands, _table_total(batch, moves.lookup(step), how))


def _outer_total(batch: Batch, step: Step, how: Summing) -> Array:
    (contracted, batched), result = step.params["dimension_numbers"], step.outputs[0]
    leading = tuple(range(len(contracted[0])))
    if not batched[0] and tuple(contracted[0]) == tuple(contracted[1]) == leading:
        count = contracted_size(step)
        rows = [batch.unmasked(each).reshape(-1, count, each.aval.size // count) for each in step.inputs]
        if (
            found := how.add_outer(batch.destinations, rows[0], rows[1], step.params["precision"])
        ) is not None:
            return found.reshape(result.shape)
    contracted, batched = jax.tree.map(lambda axis: axis + 1, (contracted, batched))
    numbers = tuple((0, *axes) for axes in contracted), batched
    operands = list(map(batch.per_edge, step.inputs))
    return bind(
        step, operands, dimension_numbers=numbers, preferred_element_type=accumulator(result.aval.dtype)
    )[0]


def _table_total(batch: Batch, lookup: moves.Lookup, how: Summing) -> Array:
    """Views the table as rows that every window covers whole, and sums the windows' rows by their ids."""
    table, wide = lookup.table, accumulator(lookup.table.aval.dtype)
    apart = np.diff(lookup.offsets) != 1
    for start in lookup.starts:
        apart |= np.diff(start.positions) != 0
    firsts = np.flatnonzero(np.append(True, apart))
    strides = [start.stride for start in lookup.starts]
    width = math.gcd(*firsts, *lookup.offsets[firsts], len(lookup.offsets), table.aval.size, *strides)

    def add(rows: list[Array], exists: Array) -> Array:
        windows, *indices = rows
        ids, inside = jnp.asarray(lookup.offsets[::width] // width, np.int32)[None], exists[:, None]
        for start, given in zip(lookup.starts, indices, strict=True):
            index = given.reshape(exists.shape[0], start.indices.aval.size)[:, start.positions[::width]]
            index = index.astype(np.int32) if index.dtype.itemsize < 4 else index
            clipped = jnp.clip(index, 0, start.last)
            ids += clipped.astype(np.int32) * (start.stride // width)
            inside &= lookup.clips or clipped == index
        terms = windows.reshape(-1, width).astype(wide)
        return how.add_rows(terms, jnp.where(inside, ids, -1).ravel(), table.aval.size // width).reshape(
            table.shape
        )

    values = [lookup.windows, *(start.indices for start in lookup.starts)]
    if lookup.windows not in batch.analysis.bulky:
        return add(list(map(batch.unmasked, values)), batch.destinations >= 0)
    return _in_batches(batch, values, add, table)


def _in_batches(batch: Batch, values: list[Value], add: Callable[..., Array], like: Value) -> Array:
    """Sums `add(rows of values, which edges exist)` over batches of edges. The first value is bulky.

    Each batch passes over the whole result, so it is at least as large.
    """
    batch.defer(values)
    function, arrays = batch.for_one_edge(values)
    [num_edges] = batch.destinations.shape
    size = max(max(BULKY_AT_ONCE, like.aval.size) // values[0].aval.size, 1)
    size = num_edges if is_symbolic(num_edges) else min(size, num_edges)

    def step(number: Array, held: Array) -> Array:
        # The last batch ends with the last edge, and takes the edges that it repeats for padding.
        start = jnp.minimum(number * size, num_edges - size)
        rows = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        exists = (rows(batch.destinations) >= 0) & (start + lax.iota(np.int32, size) >= number * size)
        return held + add(jax.vmap(function, axis_size=size)(list(map(rows, arrays))), exists)

    count = 1 if is_symbolic(num_edges) else -(-num_edges // size)
    return lax.fori_loop(
        np.int32(0), np.int32(count), step, jnp.zeros(like.shape, accumulator(like.aval.dtype))
    )
