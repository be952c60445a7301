"""Brings the operands of the array functions, of any rank, into the shapes that the GPU kernels take."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jgs._backends.along_axis import Shape, taken_shape, wrap
from jgs._structure import MAX_COUNT, Ordering
from pallas_kernels.routes.base import Route
from pallas_kernels.scatter import atomic


def take(kernel: Callable[[Array, Array], Array], x: Array, indices: Array, axis: int) -> Array:
    """`kernel` takes along the middle one of three axes."""
    shape = taken_shape(x.shape, indices.shape, axis)

    def to_three_axes(array: Array) -> Array:
        """The axes on each side become one. A side that is broadcast only in part is copied."""
        before, after = (
            array.shape[side] if math.prod(array.shape[side]) == 1 else shape[side]
            for side in (slice(axis), slice(axis + 1, None))
        )
        whole = jnp.broadcast_to(array, (*before, array.shape[axis], *after))
        return whole.reshape(_counted(before), array.shape[axis], _counted(after))

    return kernel(to_three_axes(x), to_three_axes(indices)).reshape(shape)


def add(route: Route, operand: Array, indices: Array, updates: Array, axis: int) -> Array:
    # The last axes, on which the indices do not vary, are the features of a row.
    rank = max(each + 1 for each, size in enumerate(indices.shape) if size > 1 or each == axis)
    indices = jnp.broadcast_to(indices.reshape(indices.shape[:rank]), updates.shape[:rank])
    rows, width = _flat_indices(operand.shape[:rank], indices, axis), _counted(operand.shape[rank:])
    start, terms = operand.reshape(-1, 1, width), updates.reshape(-1, 1, width)
    total = atomic.scatter(start, None, rows, None, terms, accumulator=operand.dtype, route=route)
    return total.reshape(operand.shape)


def last_writer(order: Callable[..., Ordering], indices: Array, shape: Shape, axis: int) -> Array:
    # The sort is stable, so the last update of an element ends its row.
    ordering = order(_flat_indices(shape, indices, axis), None, math.prod(shape))
    assert ordering.edge is not None
    last = ordering.edge.at[ordering.stop - 1].get(mode="clip", wrap_negative_indices=False)
    position = last // math.prod(shape[axis + 1 :]) % indices.shape[axis]
    return jnp.where(ordering.stop > ordering.start, position, -1).reshape(shape)


def _flat_indices(shape: Shape, indices: Array, axis: int) -> Array:
    """Where each index points in a flattened array of `shape`; -1 if it is out of range."""
    _counted(shape), _counted(indices.shape)
    indices = wrap(indices, shape[axis])
    flat = jnp.zeros_like(indices)
    for each, size in enumerate(shape):
        if size > 1:
            coordinate = indices if each == axis else lax.broadcasted_iota(jnp.int32, indices.shape, each)
            flat = flat * size + coordinate
    return jnp.where((indices >= 0) & (indices < shape[axis]), flat, -1).ravel()


def _counted(shape: Shape) -> int:
    if math.prod(shape) > MAX_COUNT:
        raise ValueError(
            f"Axes of sizes {shape} hold more than the 2**31 - 1 elements that the GPU kernels can number. "
            "Use backend='xla', or split the arrays."
        )
    return math.prod(shape)
