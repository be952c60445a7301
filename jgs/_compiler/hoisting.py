"""Moves steps out of a message: those that all edges share, and costly ones that read one end only.

This happens once, before any derivative is taken. JAX then differentiates the moved steps as ordinary code.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler.message import ENDS, Message, Place, places_of, varies
from jgs._compiler.program import Program, Step, Value, ancestors, bind, evaluate, flatten
from jgs._structure.dtypes import accumulator

# These cost more than reading their result back for each edge does.
_COSTLY = {"dot_general", "conv_general_dilated", "sort", "top_k", "scan", "while", "cumsum", "fft"}
_COSTLY |= {"reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"}


def hoist(
    message: Message, arrays: Sequence[Array], degrees: dict[Place, Array]
) -> tuple[Message, list[Array]]:
    """An equal message with less to do for each edge, and its operands.

    `degrees` has an entry for each end at which steps are worth moving to the nodes.
    """
    places = list(message.inputs.values())
    program = _split_products(message.program, places)
    depends = places_of(program, places)
    given = dict(zip(program.inputs, arrays, strict=True))
    shared = {index: array for index, array in enumerate(arrays) if places[index] == "shared"}
    moved: dict[Value, Place] = dict(zip(program.inputs, places, strict=True))
    for step in program.steps:
        own = depends[step.outputs[0]]
        if own == {"shared"}:
            moved.update(dict.fromkeys(step.outputs, "shared"))
        for end in degrees:
            if own - {"shared"} == {end} and step.name in _COSTLY and not _grows(step):
                moved.update(dict.fromkeys(step.outputs, end))

    read = [value for step in ancestors(program, program.outputs, moved) for value in step.inputs]
    inputs = [value for value in dict.fromkeys(read + program.outputs) if value in moved]
    new = {
        place: [value for value in inputs if moved[value] == place and value not in given]
        for place in {*places}
    }
    new_shared = new.get("shared", [])
    found = given | dict(zip(new_shared, _from_inputs(program, new_shared, {}, shared), strict=True))
    for end in ENDS:
        if wanted := new.get(end):
            tables = {index: array for index, array in enumerate(arrays) if places[index] == end}
            results = on_rows_in_use(
                functools.partial(_from_inputs, program, wanted), degrees[end] != 0, tables, shared
            )
            found |= dict(zip(wanted, results, strict=True))

    def rest(*rows: Any) -> list[Any]:
        return evaluate(program, program.outputs, dict(zip(inputs, rows, strict=True)))

    rows = [value.aval for value in inputs]
    rest_message = Message.trace(rest, rows, [moved[value] for value in inputs], [*message.outputs.values()])
    return rest_message, [found[value] for value in inputs]


def _from_inputs(
    program: Program, wanted: list[Value], rows: dict[int, Any], shared: dict[int, Any]
) -> list[Any]:
    """Computes `wanted` from some of the inputs, which are given by their indices."""
    return evaluate(
        program, wanted, {program.inputs[index]: array for index, array in (rows | shared).items()}
    )


def on_rows_in_use(function: Callable[[Any, Any], Any], in_use: Array, rows: Any, shared: Any) -> Any:
    """Maps `function(row, shared)` over rows, of which only those `in_use` reach a gradient.

    The cotangent of another row's result is 0, but that row may hold NaN, or be 0 where the function divides
    by it, and 0 times NaN is NaN. So it borrows the values of a row that is in use.
    """
    first = lax.argmax(in_use, 0, np.int32) if in_use.size != 0 else None

    def borrow(array: Array) -> Array:
        if first is None:
            return array
        lent = lax.stop_gradient(lax.dynamic_slice_in_dim(array, first, 1))
        return jnp.where(lax.expand_dims(in_use, range(1, array.ndim)), array, lent)

    # Where no row is in use there is none to borrow, and the shared arrays must get no gradient at all.
    shared = jax.tree.map(lambda array: jnp.where(in_use.any(), array, lax.stop_gradient(array)), shared)
    return jax.vmap(function, (0, None), axis_size=in_use.shape[0])(jax.tree.map(borrow, rows), shared)


def _grows(step: Step) -> bool:
    """Whether an outer product would be gathered for each edge in place of its far smaller factors."""
    return sum(value.aval.size for value in step.outputs) > sum(value.aval.size for value in step.inputs)


def _split_products(program: Program, places: Sequence[Place]) -> Program:
    """Turns `concatenate([e, x[s], x[d]]) @ W` into a sum of three products, of which two can be hoisted."""
    depends = places_of(program, places)

    def parts_of(step: Step) -> list[tuple[list[Value], int]] | None:
        """Neighbouring parts of the same places stay together."""
        for side in (0, 1) if step.name == "dot_general" else ():
            contracted, batch = step.params["dimension_numbers"]
            joined = step.inputs[side].made_by("concatenate")
            if (
                joined
                and not batch[0]
                and not varies(depends[step.inputs[1 - side]])
                and tuple(contracted[side]) == (joined.params["dimension"],)
            ):
                groups = itertools.groupby(joined.inputs, lambda value: depends[value] - {"shared"})
                parts = [(own, list(values)) for own, values in groups]
                if len(parts) > 1 and any(own in ({"source"}, {"destination"}) for own, _ in parts):
                    return [(values, side) for _, values in parts]
        return None

    def rewritten(*rows: Any) -> list[Any]:
        known = dict(zip(program.inputs, rows, strict=True))

        def run(step: Step, operands: list[Any]) -> Sequence[Any]:
            if not (parts := parts_of(step)):
                return bind(step, operands)
            side, dtype = parts[0][1], step.outputs[0].aval.dtype
            own_axis, other_axis = (step.params["dimension_numbers"][0][each][0] for each in (side, 1 - side))
            start, terms = 0, list[Array]()
            for values, _ in parts:
                part = lax.concatenate(evaluate(program, values, known), own_axis)
                stop = start + part.shape[own_axis]
                block, start = lax.slice_in_dim(operands[1 - side], start, stop, axis=other_axis), stop
                terms += bind(
                    step, [block, part] if side else [part, block], preferred_element_type=accumulator(dtype)
                )
            return [sum(terms[1:], terms[0]).astype(dtype)]

        return evaluate(program, program.outputs, known, run)

    if not any(map(parts_of, program.steps)):
        return program
    return flatten(jax.make_jaxpr(rewritten)(*(value.aval for value in program.inputs)))
