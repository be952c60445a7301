"""Evaluates a message on a batch of edges with XLA's own operations.

Nothing here is ever differentiated. So a padding edge may compute anything, NaN included, as long as it is
masked wherever it would leave its own row.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler.message import Message, Place, places_of, varies
from jgs._compiler.program import Step, Value, bind, evaluate
from jgs._structure.dtypes import accumulator, is_half

# Sums `[edges, ...]` by row ids, of which -1 is dropped, into a number of rows.
AddRows = Callable[[Array, Array, int], Array]

# The sum over the edges of such a step's result is that step applied to the sums of its operands.
_LINEAR = {"add_any", "add", "sub", "neg", "transpose", "reshape", "squeeze", "convert_element_type"}


class Batch:
    """The values of a message on some edges, computed when they are first asked for.

    A value that differs from edge to edge has a leading axis for the edges. With `widens`, half types are
    computed in float32.
    """

    def __init__(
        self, message: Message, arrays: Sequence[Array], sources: Array, destinations: Array, *, widens: bool
    ) -> None:
        self._program, self._widens, self._size = message.opened, widens, destinations.shape[0]
        self._depends = places_of(self._program, message.inputs.values())
        self._exists, self._masked = destinations >= 0, set[Value]()
        self._known: dict[Value, Any] = {}
        self._stored: dict[Value, tuple[Place, Array]] = {}
        for value, place, array in zip(self._program.inputs, message.inputs.values(), arrays, strict=True):
            self._stored[value] = place, array
            if place in ("source", "destination"):
                ids = sources if place == "source" else destinations
                array = array.at[ids].get(mode="clip", wrap_negative_indices=False)
            self._known[value] = self._widen(array)

    def __getitem__(self, value: Value) -> Array:
        return evaluate(self._program, [value], self._known, self._run)[0]

    def in_memory(self, value: Value) -> tuple[Place, Array]:
        """The place at which a kernel finds the value, and the array as `[rows, elements]`."""
        place: Place = "edge" if varies(self._depends[value]) else "shared"
        place, array = self._stored.get(value) or (place, jnp.asarray(self[value]))
        return place, array.reshape(-1, value.aval.size)

    def provide(self, value: Value, array: Array) -> None:
        """Takes a value from a kernel, with zeros for padding and in any rows after the last edge."""
        self._stored[value], self._known[value] = ("edge", array), array[: self._size]
        self._masked.add(value)

    def unmasked(self, value: Value) -> Array:
        """`[edges, ...]`, with anything for padding."""
        array = jnp.asarray(self[value])
        return array if varies(self._depends[value]) else lax.broadcast(array, (self._size,))

    def per_edge(self, value: Value) -> Array:
        """`[edges, ...]`, with zeros for padding."""
        array = self.unmasked(value)
        if value in self._masked:
            return array
        mask = lax.expand_dims(self._exists, range(1, array.ndim))
        return jnp.where(mask, array, jnp.zeros((), array.dtype))

    def total(self, value: Value, add_rows: AddRows) -> Array:
        """The sum over the edges, in at least 32 bits.

        The gradient of a shared matrix is an outer product for each edge, and that of an embedding table is a
        whole table with one row set. Neither is ever formed.
        """
        wide, step = accumulator(value.aval.dtype), value.step
        terms = [self.per_edge(each) for each in summed_from(value)] if not _is_linear(value) else []
        if step is None or summed_from(value) == [value]:
            return terms[0].sum(0, dtype=wide)
        if _is_linear(value):
            totals = [self.total(each, add_rows) for each in step.inputs]
            return (totals[0] if step.name == "convert_element_type" else bind(step, totals)[0]).astype(wide)
        if step.name == "dot_general":
            longer = {each: self._stored[each][1] for each in step.inputs if each in self._masked}
            if longer:
                rows = max(map(len, longer.values()))
                terms = [longer.get(each, term) for each, term in zip(step.inputs, terms, strict=True)]
                terms = [
                    jnp.pad(term, [(0, rows - len(term))] + [(0, 0)] * (term.ndim - 1)) for term in terms
                ]
            contracted, batch = jax.tree.map(lambda axis: axis + 1, step.params["dimension_numbers"])
            numbers = tuple((0, *axes) for axes in contracted), batch
            return bind(step, terms, dimension_numbers=numbers, preferred_element_type=wide)[0]
        updates, ids, rows = (
            terms[0].astype(wide),
            self.per_edge(_row_set_by(step)[1]).reshape(-1),
            value.shape[0],
        )
        if step.name == "dynamic_update_slice" or step.params["mode"] == lax.GatherScatterMode.CLIP:
            ids = jnp.clip(ids, 0, rows - 1)
        ids = jnp.where((ids >= 0) & (ids < rows), ids.astype(jnp.int32), -1)
        return add_rows(updates.reshape(self._size, *value.shape[1:]), ids, rows)

    def _run(self, step: Step, operands: list[Any]) -> Sequence[Any]:
        axes = [0 if varies(self._depends[value]) else None for value in step.inputs]
        function = functools.partial(_bind_widened if self._widens else bind, step)
        return (
            jax.vmap(lambda *rows: function(list(rows)), axes)(*operands) if 0 in axes else function(operands)
        )

    def _widen(self, array: Array) -> Array:
        return array.astype(np.float32) if self._widens and is_half(array.dtype) else array


def summed_from(value: Value) -> list[Value]:
    """The values of which `Batch.total` needs a row for each edge, to sum `value`."""
    step = value.step
    if step is None:
        return [value]
    if _is_linear(value):
        return [each for operand in step.inputs for each in summed_from(operand)]
    return step.inputs if step.name == "dot_general" else _row_set_by(step)[:1] or [value]


def _is_linear(value: Value) -> bool:
    """Whether the sum is best taken before this step, because a product or a table lies behind it."""
    step = value.step
    if (
        step is None
        or step.name not in _LINEAR
        or any(each.aval.size != value.aval.size for each in step.inputs)
    ):
        return False
    is_float = all(jnp.issubdtype(each.aval.dtype, jnp.floating) for each in (value, *step.inputs))
    return is_float and any(summed_from(each) != [each] for each in step.inputs)


def _row_set_by(step: Step) -> list[Value]:
    """The row and its index, if the step writes one row into a table of zeros, or else nothing."""
    if step.name not in ("dynamic_update_slice", "scatter-add"):
        return []
    table, shape = step.inputs[0], step.inputs[0].shape
    while filled := table.made_by("broadcast_in_dim", "pvary"):
        table = filled.inputs[0]
    if table.constant is None or np.any(table.constant):
        return []
    if step.name == "dynamic_update_slice":
        return step.inputs[1:3] if step.inputs[1].shape == (1, *shape[1:]) else []
    _, index, row = step.inputs
    is_row = (
        index.aval.size == 1
        and row.aval.size == np.prod(shape[1:])
        and row.shape[len(row.shape) + 1 - len(shape) :] == shape[1:]
    )
    return (
        [row, index]
        if is_row and step.params["dimension_numbers"].scatter_dims_to_operand_dims == (0,)
        else []
    )


def _bind_widened(step: Step, operands: list[Any]) -> Sequence[Any]:
    """Takes and gives float32 in place of each half type."""
    if not any(is_half(value.aval.dtype) for value in (*step.inputs, *step.outputs)):
        return bind(step, operands)
    if step.name == "convert_element_type":  # It rounds as it was written to.
        result = (
            jnp.asarray(operands[0]).astype(step.params["new_dtype"])
            if step.inputs[0].aval.dtype != step.params["new_dtype"]
            else operands[0]
        )
        return [result.astype(np.float32) if is_half(result.dtype) else result]
    as_written = step.name == "bitcast_convert_type" or step.has_body
    pairs = zip(operands, step.inputs, strict=True)
    operands = [
        jnp.asarray(operand, value.aval.dtype if as_written else np.float32)
        if is_half(value.aval.dtype)
        else operand
        for operand, value in pairs
    ]
    halves = {
        name: np.dtype(np.float32)
        for name, value in step.params.items()
        if isinstance(value, np.dtype) and is_half(value)
    }
    results = bind(step, operands, **({} if as_written else halves))
    return [result.astype(np.float32) if is_half(result.dtype) else result for result in results]
