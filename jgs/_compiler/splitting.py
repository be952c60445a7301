"""Splits the product of a concatenation, so that `hoisting` can move the parts that read one end.

    concatenate([e, x[s], x[d]]) @ W        becomes   e @ W1 + x[s] @ W2 + x[d] @ W3
    concatenate([x[d], x[s] - x[d]]) @ W    becomes   x[d] @ (W1 - W2) + x[s] @ W2

A difference is split only beside one of its own operands, as in the second line. By itself it may be far
smaller than they are, and would then lose its accuracy.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._compiler.message import ENDS, Place, places_of, varies
from jgs._compiler.parameters import unknown_parameters
from jgs._compiler.program import Program, Step, Value, bind, evaluate, flatten
from jgs._structure.dtypes import accumulator, is_float, is_half


def split_products(program: Program, places: Sequence[Place]) -> Program:
    depends = places_of(program, places)

    def is_of_one_end(value: Value) -> bool:
        return any(depends[value] - {"shared"} == {end} for end in ENDS)

    def difference(value: Value, beside: list[Value]) -> Step | None:
        step = value.made_by("sub")
        if not step or is_of_one_end(value) or unknown_parameters(step) or not is_float(value.aval.dtype):
            return None
        fits = all(is_of_one_end(each) and each.shape == value.shape for each in step.inputs)
        return step if fits and any(each in beside for each in step.inputs) else None

    def parts_of(step: Step) -> tuple[int, list[tuple[Step | None, list[Value]]]] | None:
        """Which operand is the concatenation, and its parts, each with its `sub` step if that is split.

        Neighbours that are read at the same places stay in one part.
        """
        for side in (0, 1) if step.name == "dot_general" else ():
            contracted, batch = step.params["dimension_numbers"]
            operand = step.inputs[side]
            joined = operand.unshaped().made_by("concatenate")
            if (
                joined
                and len(contracted[side]) == 1
                and not batch[0]
                and not (unknown_parameters(step) or unknown_parameters(joined))
                and not varies(depends[step.inputs[1 - side]])
                and operand.shape[contracted[side][0] :]
                == joined.outputs[0].shape[joined.params["dimension"] :]
            ):
                keys = [
                    (difference(each, joined.inputs), depends[each] - {"shared"}, index)
                    for index, each in enumerate(joined.inputs)
                ]
                groups = itertools.groupby(keys, lambda key: key if key[0] else key[:2])
                parts = [(key[0], [joined.inputs[index] for *_, index in group]) for key, group in groups]
                if len(parts) > 1 and any(is_of_one_end(values[0]) for _, values in parts):
                    return side, parts
        return None

    def rewritten(*rows: Any) -> list[Any]:
        known = dict(zip(program.inputs, rows, strict=True))

        def run(step: Step, operands: list[Any]) -> Sequence[Any]:
            if not (found := parts_of(step)):
                return bind(step, operands)
            (side, parts), dtype = found, step.outputs[0].aval.dtype
            row_axis, matrix_axis = (
                step.params["dimension_numbers"][0][each][0] for each in (side, 1 - side)
            )

            def joined(values: Sequence[Value]) -> Array:
                shape = [-1 if axis == row_axis else size for axis, size in enumerate(operands[side].shape)]
                return lax.concatenate(
                    [jnp.reshape(each, shape) for each in evaluate(program, values, known)], row_axis
                )

            # A value that stands in two parts is multiplied once, unless its matrix would round as a half.
            start, blocks = 0, collections.defaultdict[Any, list[Array]](list)
            for sub, values in parts:
                stop = start + joined(values).shape[row_axis]
                block = lax.slice_in_dim(operands[1 - side], start, stop, axis=matrix_axis)
                factors = [(sub.inputs[:1], block), (sub.inputs[1:], -block)] if sub else [(values, block)]
                for row, signed in factors:
                    blocks[tuple(row), start * is_half(block.dtype)].append(signed)
                start = stop
            pairs = ([joined(row), sum(more, first)] for (row, _), (first, *more) in blocks.items())
            terms = [
                bind(step, pair[:: 1 - 2 * side], preferred_element_type=accumulator(dtype))[0]
                for pair in pairs
            ]
            return [sum(terms[1:], terms[0]).astype(dtype)]

        return evaluate(program, program.outputs, known, run)

    if not any(map(parts_of, program.steps)):
        return program
    return flatten(jax.make_jaxpr(rewritten)(*(value.aval for value in program.inputs)))
