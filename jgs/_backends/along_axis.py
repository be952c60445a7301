"""Shapes and indices of the array functions, which index one axis of operands of any rank."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

Shape = tuple[int, ...]

# On an H100, gathering within a tile is 1.5 to 1.8 times as fast as XLA on an axis of these lengths, with at
# least this many elements after it. On shorter axes and on the last one, XLA is as fast as a copy.
_PAYING_LENGTHS, _PAYING_INNER = range(64, 129), 64


def taken_shape(source: Shape, indices: Shape, axis: int) -> Shape:
    return tuple(
        of_indices if each == axis or of_source == 1 else of_source
        for each, (of_source, of_indices) in enumerate(zip(source, indices, strict=True))
    )


def take_pays(source: Shape, indices: Shape, axis: int) -> bool:
    """Whether a kernel beats XLA's gather, which can also fuse into what reads its result."""
    return (
        source == indices
        and source[axis] in _PAYING_LENGTHS
        and math.prod(source[axis + 1 :]) >= _PAYING_INNER
    )


def scatter(
    operation: Callable[..., Array], operand: Array, indices: Array, updates: Array, axis: int
) -> Array:
    """One of `lax.scatter_*` along an axis. Axes on which the indices do not vary move as whole windows."""
    others = [each for each in range(operand.ndim) if each != axis]
    windows = tuple(each for each in others if indices.shape[each] == 1)
    indexed = [each for each in range(operand.ndim) if each not in windows]
    batch = tuple(each for each in indexed if each != axis and operand.shape[each] > 1)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=windows,
        inserted_window_dims=tuple(each for each in indexed if each not in batch),
        scatter_dims_to_operand_dims=(axis,),
        operand_batching_dims=batch,
        scatter_indices_batching_dims=tuple(map(indexed.index, batch)),
    )
    starts = wrap(indices, operand.shape[axis]).squeeze(windows)[..., None]
    return operation(operand, starts, updates, numbers, mode="drop")


def wrap(indices: Array, length: int) -> Array:
    return jnp.where(indices < 0, indices + length, indices)
