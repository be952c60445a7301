"""Finds a message's products with a looked-up matrix, and makes each one step: the grouped product of a row.

    before:  x @ weights[i, j].T
    after:   table = weights.reshape(I * J, N, K).mT;   grouped_product(x, table, kind=i * J + j)

What lies between the lookup and the product moves to the table, which all edges share. `grouped` then takes
the step out of the message, unless `hoisting` has moved it to the nodes.
"""

import functools
import itertools
import math
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._backends.grouped import Factors, Form
from jgs._compiler.message import Message, places_of, varies
from jgs._compiler.moves import READS
from jgs._compiler.parameters import unknown_parameters
from jgs._compiler.program import Program, Step, Value, bind, evaluate
from jgs._primitives.grouped import Operands, product
from jgs._structure import is_symbolic
from jgs._structure.dtypes import is_float

# A kernel reads a matrix of fewer elements in place, such as a rotation. Its gradient is a short row.
_SMALLEST_MATRIX = 32
RESHAPES = "reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "pvary"
_ON_TABLE = *RESHAPES, "slice", "convert_element_type", "stop_gradient", "neg", "mul", "div"


def mark_products(message: Message, backend: str) -> Message:
    """An equal message with those steps."""
    program, places = message.program, list(message.inputs.values())
    depends = places_of(program, places)
    varying = {value for value, read_at in depends.items() if varies(read_at)}
    widths = [each.aval.size for each in {*program.inputs, *program.outputs} & varying]
    found = {}
    for step in program.steps:
        for side in (0, 1) if step.name == "dot_general" and not unknown_parameters(step) else ():
            matrix, rows = step.inputs[side], (step.inputs[1 - side], step.outputs[0])
            terms, heads = (
                math.prod(matrix.shape[axis] for axis in axes[side])
                for axes in step.params["dimension_numbers"]
            )
            if (
                (chain := _chain(matrix, varying, depends))
                and all(is_float(each.aval.dtype) for each in (matrix, *rows))
                and not is_symbolic(*widths, *(each.aval.size for each in (matrix, *rows)))
                and matrix.aval.size >= _SMALLEST_MATRIX
                and 1 < terms < matrix.aval.size // heads
                # The rows may be stored, so they must not be a matrix for each edge themselves.
                and all(0 < each.aval.size < max(matrix.aval.size, 4 * max(widths)) for each in rows)
            ):
                found[step] = side, chain
    if not found:
        return message

    def rewritten(*rows: Any) -> list[Any]:
        known = dict(zip(program.inputs, rows, strict=True))

        def run(step: Step, given: list[Any]) -> Sequence[Any]:
            if step not in found:
                return bind(step, given)
            (side, chain), out = found[step], step.outputs[0].aval
            table, kind, inside = _table(program, chain, known, varying)
            operands = Operands(None, kind, inside, Factors(given[1 - side][None], table, None, None))
            form = Form("y", (1, *out.shape), out.dtype, _labels(step, side), step.params["precision"])
            return [product.bind(operands, form=form, backend=backend)[0].reshape(out.shape)]

        return evaluate(program, program.outputs, known, run)

    types = [each.aval for each in program.inputs]
    return Message.trace(rewritten, types, places, [*message.outputs.values()])


def _chain(value: Value, varying: Container[Value], depends: dict[Value, Any]) -> list[Step]:
    """The steps that make `value` from a shared table. Empty if any cannot be applied to all of the table."""
    steps = list[Step]()
    while value in varying:
        step = value.made_by(*_ON_TABLE, *READS)
        if step is None or unknown_parameters(step):
            return []
        if step.name in READS:
            value, axes = step.inputs[0], _indexed_axes(step, varying)
            is_one_window = step.name != "gather" or step.inputs[1].aval.size == len(axes)
            if not is_one_window or any(step.params["slice_sizes"][axis] != 1 for axis in axes):
                return []
        else:
            # Other operands must be constants. A NaN in an unused matrix would reach another's gradient.
            value, *others = (each for each in step.inputs if depends[each])
            if others or (step.name == "div" and value is not step.inputs[0]):
                return []
        steps.insert(0, step)
    return steps


def _indexed_axes(lookup: Step, varying: Container[Value]) -> list[int]:
    if lookup.name == "gather":
        return list(lookup.params["dimension_numbers"].start_index_map)
    return [axis for axis, index in enumerate(lookup.inputs[1:]) if index in varying]


def _table(
    program: Program, chain: list[Step], known: dict[Value, Any], varying: Container[Value]
) -> tuple[Array, Array, Array | None]:
    """Every matrix that the steps can give, the number of this edge's, and whether that gets a gradient."""
    table = jnp.asarray(evaluate(program, chain[0].inputs[:1], known)[0])[None]
    kind, inside = jnp.zeros(1, np.int32), None
    for step in chain:
        operands = evaluate(program, step.inputs, known)
        if step.name not in READS:
            mapped = [0 if each in varying else None for each in step.inputs]
            operands = [
                operand if axis is None else table for operand, axis in zip(operands, mapped, strict=True)
            ]
            [table] = jax.vmap(functools.partial(bind, step), [mapped])(operands)
            continue
        axes, shape, mode = _indexed_axes(step, varying), step.inputs[0].shape, step.params.get("mode")
        starts = dict(zip(axes, jnp.ravel(operands[1]), strict=True) if mode else enumerate(operands[1:]))
        for axis, size in enumerate(step.params["slice_sizes"]):
            if axis not in axes and size < shape[axis]:
                start = starts.get(axis, 0)
                table = lax.dynamic_slice_in_dim(table, start, size, 1 + axis, allow_negative_indices=False)
        table = jnp.moveaxis(table, [1 + axis for axis in axes], range(1, 1 + len(axes)))
        table = table.reshape(table.shape[0], -1, *step.outputs[0].shape)
        number, fits = jnp.zeros(1, np.int32), jnp.ones(1, bool)
        for axis in axes:
            index = starts[axis] if starts[axis].dtype.itemsize >= 4 else starts[axis].astype(np.int32)
            clipped = jnp.clip(index, 0, shape[axis] - 1)
            number, fits = number * shape[axis] + clipped.astype(np.int32), fits & (clipped == index)
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            number = jnp.where(fits, number, table.shape[1])
            table = jnp.concatenate([table, jnp.full_like(table[:, :1], step.params["fill_value"])], 1)
        elif mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS:  # JAX clips, but its gradient drops.
            inside = fits if inside is None else inside & fits
        kind, table = kind * table.shape[1] + number, lax.collapse(table, 0, 2)
    return table, kind, inside


def _labels(dot: Step, side: int) -> Factors:
    """The product as an `einsum`. The matrix is its operand `side`."""
    numbers = itertools.count(2)
    left, right = sides = [[next(numbers) for _ in each.shape] for each in dot.inputs]
    contracted, batch = dot.params["dimension_numbers"]
    for on_left, on_right in zip((*contracted[0], *batch[0]), (*contracted[1], *batch[1]), strict=True):
        right[on_right] = left[on_left]
    free = [each for each in left + right if (each in left) != (each in right)]
    return Factors(
        tuple(sides[1 - side]), tuple(sides[side]), (*(left[axis] for axis in batch[0]), *free), ()
    )
