"""The array primitives of any rank, in plain JAX or brought into the shapes that the GPU kernels take."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jgs._backends.protocol import Backend, HasArrayKernels
from jgs._structure import MAX_COUNT

Shape = tuple[int, ...]

# On an H100, gathering within a tile is 1.5 to 1.8 times as fast as XLA for such an axis with such rows after
# it. On shorter axes and on the last one, XLA already runs at the speed of a copy.
_PAYING_LENGTHS, _PAYING_INNER = range(64, 129), 64


def taken_shape(source: Shape, indices: Shape, axis: int) -> Shape:
    return tuple(
        own if place == axis or other == 1 else other
        for place, (other, own) in enumerate(zip(source, indices, strict=True))
    )


def take_pays(source: Shape, indices: Shape, axis: int) -> bool:
    """Whether a kernel beats XLA's gather, which can also fuse into what reads its result."""
    return (
        source == indices
        and source[axis] in _PAYING_LENGTHS
        and math.prod(source[axis + 1 :]) >= _PAYING_INNER
    )


def take(kernels: Backend, x: Array, indices: Array, axis: int) -> Array:
    if not isinstance(kernels, HasArrayKernels):
        return jnp.take_along_axis(x, indices, axis, mode="fill", fill_value=0)
    shape = taken_shape(x.shape, indices.shape, axis)

    def to_three_axes(array: Array) -> Array:
        """The axes on each side become one. A side that is broadcast only in part is copied."""
        before, after = (
            array.shape[side] if math.prod(array.shape[side]) == 1 else shape[side]
            for side in (slice(axis), slice(axis + 1, None))
        )
        whole = jnp.broadcast_to(array, (*before, array.shape[axis], *after))
        return whole.reshape(_counted(before), array.shape[axis], _counted(after))

    return kernels.take(to_three_axes(x), to_three_axes(indices)).reshape(shape)


def add(kernels: Backend, operand: Array, indices: Array, updates: Array, axis: int) -> Array:
    if not isinstance(kernels, HasArrayKernels):
        return scatter_with_xla(lax.scatter_add, operand, indices, updates, axis)
    # The last axes, on which the indices do not vary, are the features of a row.
    rank = max(place + 1 for place, size in enumerate(indices.shape) if size > 1 or place == axis)
    indices = jnp.broadcast_to(indices.reshape(indices.shape[:rank]), updates.shape[:rank])
    rows, width = flat_places(operand.shape[:rank], indices, axis), _counted(operand.shape[rank:])
    total = kernels.add_rows(operand.reshape(-1, width), rows, updates.reshape(-1, width))
    return total.reshape(operand.shape)


def flat_places(shape: Shape, indices: Array, axis: int) -> Array:
    """Where each index points in a flattened array of `shape`; -1 if it is out of range."""
    _counted(shape), _counted(indices.shape)
    indices = _wrap(indices, shape[axis])
    places = jnp.zeros_like(indices)
    for place, size in enumerate(shape):
        if size > 1:
            coordinate = indices if place == axis else lax.broadcasted_iota(jnp.int32, indices.shape, place)
            places = places * size + coordinate
    return jnp.where((indices >= 0) & (indices < shape[axis]), places, -1).ravel()


def scatter_with_xla(
    scatter: Callable[..., Array], operand: Array, indices: Array, updates: Array, axis: int
) -> Array:
    """One of `lax.scatter_*` along an axis. Axes on which the indices do not vary move as whole windows."""
    others = [place for place in range(operand.ndim) if place != axis]
    windows = tuple(place for place in others if indices.shape[place] == 1)
    indexed = [place for place in range(operand.ndim) if place not in windows]
    batch = tuple(place for place in indexed if place != axis and operand.shape[place] > 1)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=windows,
        inserted_window_dims=tuple(place for place in indexed if place not in batch),
        scatter_dims_to_operand_dims=(axis,),
        operand_batching_dims=batch,
        scatter_indices_batching_dims=tuple(map(indexed.index, batch)),
    )
    starts = _wrap(indices, operand.shape[axis]).squeeze(windows)[..., None]
    return scatter(operand, starts, updates, numbers, mode="drop")


def _wrap(indices: Array, length: int) -> Array:
    return jnp.where(indices < 0, indices + length, indices)


def _counted(shape: Shape) -> int:
    if math.prod(shape) > MAX_COUNT:
        raise ValueError(
            f"Axes of sizes {shape} hold more than the 2**31 - 1 places that the GPU kernels can number. "
            "Use backend='xla', or split the arrays."
        )
    return math.prod(shape)
