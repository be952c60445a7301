"""Rewrites a message so that it computes half types in float32, alike on every back end.

With `s`, `e` and `W` in float16, `(e @ W) * s` becomes `dot(e, W, float32) * float32(s)`. A value is rounded
only where the user casts it, where it enters a large matrix product, and in the result.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgs._compiler import moves
from jgs._compiler.message import Message
from jgs._compiler.program import Program, Step, ancestors, bind, evaluate, flatten
from jgs._structure.dtypes import is_half

# From this size of an operand or of the result on, a product is worth the tensor cores' half types.
_LARGE_MATRIX = 1024


@functools.lru_cache(256)
def widened(message: Message) -> Program:
    """The steps to compute. A half-type output that is summed comes as float32."""
    program = message.opened
    values = [*program.inputs, *program.outputs, *(each for step in program.steps for each in step.outputs)]
    if not any(is_half(value.aval.dtype) for value in values):
        return program

    def function(*rows: Any) -> list[Any]:
        results = evaluate(program, program.outputs, dict(zip(program.inputs, rows, strict=True)), _bind)
        return [
            _cast(result, value.aval.dtype if place == "edge" else np.float32)
            if is_half(value.aval.dtype)
            else result
            for result, value, place in zip(results, program.outputs, message.outputs.values(), strict=True)
        ]

    rows = [jax.core.ShapedArray(value.shape, value.aval.dtype) for value in program.inputs]
    whole = flatten(jax.make_jaxpr(function)(*rows))
    return Program(whole.inputs, ancestors(whole, whole.outputs), whole.outputs)


def _cast(array: Any, dtype: Any) -> Any:
    return jnp.asarray(array).astype(dtype)


def _bind(step: Step, operands: list[Any]) -> Sequence[Any]:
    """A value of a half type is held in that type while that is exact, and else in float32."""
    types = [value.aval.dtype for value in step.inputs]
    if not any(is_half(value.aval.dtype) for value in (*step.inputs, *step.outputs)):
        return bind(step, operands)
    if step.name == "convert_element_type":
        return operands if types[0] == step.params["new_dtype"] else bind(step, operands)

    def halves_as(dtype: Any) -> list[Any]:
        return [
            _cast(each, dtype or traced) if is_half(traced) else each
            for each, traced in zip(operands, types, strict=True)
        ]

    as_traced = all(jax.typeof(each).dtype == traced for each, traced in zip(operands, types, strict=True))
    if as_traced and step.name in (*moves.MOVES, *moves.READS):
        return bind(step, operands)
    if step.name in ("scatter", "scatter-add"):  # Its function, which is typed, has to be made again.
        options = {name: step.params[name] for name in ("dimension_numbers", "unique_indices", "mode")}
        return [
            (lax.scatter if step.name == "scatter" else lax.scatter_add)(*halves_as(np.float32), **options)
        ]
    if step.name == "bitcast_convert_type" or step.has_body:
        return bind(step, halves_as(None))
    changes = {
        name: np.dtype(np.float32)
        for name, value in step.params.items()
        if isinstance(value, np.dtype) and is_half(value)
    }
    if step.name == "dot_general" and _is_large(step):
        return bind(step, halves_as(None), **changes | {"preferred_element_type": np.dtype(np.float32)})
    return bind(step, halves_as(np.float32), **changes)


def _is_large(step: Step) -> bool:
    if any(value.constant is not None or not is_half(value.aval.dtype) for value in step.inputs):
        return False
    return any(
        len(value.shape) == 2 and value.aval.size >= _LARGE_MATRIX for value in (*step.inputs, *step.outputs)
    )
