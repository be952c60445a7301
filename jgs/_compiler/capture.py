"""Traces the user's function, and recognises `weight * source`, which the fixed kernels compute."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jgs._compiler import snapshots
from jgs._compiler.message import Message, Place
from jgs._compiler.parameters import unknown_parameters
from jgs._compiler.program import Value, ancestors, keeps_order
from jgs._sharding import mesh

# A closed-over array of at most this many elements, at least half of them 0, stays a constant, so that its
# zeros cost nothing. Clebsch-Gordan coefficients are like that.
_LARGEST_BUILT_IN = 1 << 14
# So does an array of at most this many integers or booleans, so that a kernel can unroll `x[indices]`.
_MOST_INDICES = 1 << 12


def trace(
    function: Callable[..., Any], rows: Sequence[Any], places: Sequence[Place]
) -> tuple[Message, list[Array], Any]:
    """The message, the arrays that it closes over, which are its last inputs, and its outputs' shapes."""
    closed, shapes = snapshots.trace(lambda *given: function(given), *rows)
    arrays = closed.consts
    lengths = {length for each in arrays if _is_indices(each) and each.dtype != bool for length in each.shape}

    def is_constant(array: Any) -> bool:
        """A NumPy array with a number for each index has coefficients, as in `x[indices] * coefficients`."""
        has_coefficients = isinstance(array, np.ndarray) and array.size in lengths
        return is_mostly_zero(array) or _is_indices(array) or has_coefficients

    shared = {index: array for index, array in enumerate(arrays) if not is_constant(array)}

    def with_shared(*given: Any) -> list[Any]:
        constants = dict(enumerate(arrays)) | dict(zip(shared, given[len(rows) :], strict=True))
        return jax.core.eval_jaxpr(closed.jaxpr, list(constants.values()), *given[: len(rows)])

    types = [*rows, *map(jax.typeof, shared.values())]
    inputs: list[Place] = [*places, *["shared" for _ in shared]]  # type: ignore[list-item]
    message = Message.trace(with_shared, types, inputs, ["edge"] * len(closed.out_avals))
    return message, list(shared.values()), shapes


def is_readable(array: Any) -> bool:
    """Whether the values are known while tracing, and are not split between devices."""
    if isinstance(array, (jax.core.Tracer, jax.Ref)) or not isinstance(array.dtype, np.dtype):
        return False
    return getattr(array, "is_fully_addressable", True) and not mesh.is_split(array)


def is_mostly_zero(array: Any) -> bool:
    if not is_readable(array) or not jax.numpy.issubdtype(array.dtype, np.number):
        return False
    return array.size <= _LARGEST_BUILT_IN and 2 * np.count_nonzero(np.asarray(array)) <= array.size


def _is_indices(array: Any) -> bool:
    """A scalar, or a JAX array of uint32, is likely a counter or a key, and new in every call."""
    if not is_readable(array) or not array.ndim or (isinstance(array, Array) and array.dtype == np.uint32):
        return False
    return array.dtype.kind in "iub" and array.size <= _MOST_INDICES


def weighted_source(
    message: Message, output: int, arrays: Sequence[Array]
) -> tuple[Array, Array | None] | None:
    """The arguments `x` and `edge_weight` of `gather_segment_reduce`, if that computes this output."""
    program = message.program
    given = dict(zip(program.inputs, zip(message.inputs.values(), arrays, strict=True), strict=True))
    result = program.outputs[output]
    if any(map(unknown_parameters, ancestors(program, [result]))):
        return None

    def operand(value: Value, place: Place) -> Array | None:
        """The operand at that place, with axes of size 1 where `value` repeats it."""
        shape = value.shape
        if (step := value.made_by("broadcast_in_dim")) and keeps_order(step):
            value = step.inputs[0]
            sizes = dict(zip(step.params["broadcast_dimensions"], value.shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        while (step := value.made_by("reshape", "squeeze", "pvary")) and keeps_order(step):
            value = step.inputs[0]
        read_at, array = given.get(value, (None, None))
        return array.reshape(array.shape[0], *shape) if read_at == place and array is not None else None

    step = result.made_by("mul")
    for source, edge in (step.inputs, step.inputs[::-1]) if step else [(result, None)]:
        x, weight = operand(source, "source"), operand(edge, "edge") if edge else None
        if x is None or x.shape[1:] != result.shape or jax.numpy.iscomplexobj(x):
            continue
        if edge is None:
            return x, None
        # The weight has to cover whole leading axes. The fixed kernels would have to expand any other.
        varying = len(np.trim_zeros(np.array(weight.shape[1:]) - 1, "b")) if weight is not None else 0
        if weight is not None and weight.shape[1 : 1 + varying] == result.shape[:varying]:
            return x, weight
    return None
