"""Functions that index one axis of an array. Unlike edges, their negative indices count from the end."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgs import _backends
from jgs._backends.along_axis import taken_shape
from jgs._graph.indices import as_count, as_indices, narrow
from jgs._ops import arguments
from jgs._primitives import arrays
from jgs._sharding import mesh
from jgs._structure import MAX_COUNT
from jgs._structure.dtypes import accumulator


def scatter_add(
    operand: ArrayLike, indices: ArrayLike, updates: ArrayLike, axis: int = 0, *, backend: str = "auto"
) -> Array:
    """`operand[..., indices[i], ...] += updates[..., i, ...]`, by atomics: GPU rounding differs between runs.

    This is not torch_scatter's `scatter_add(src, index, dim)`, which is `segment_sum` here. That
    function is also the deterministic way to add rows.

    The axes other than `axis` must match or have size 1, so nothing is silently sliced. Data may be floats or
    integers. Half types are added in float32 and rounded once, and integer sums wrap. Under explicit
    sharding, any axis but `axis` may be split.

    `backend="auto"` takes `xla`, whose scatter measures faster than jgs's kernels. Those kernels refuse more
    than 2^31 - 1 indexed places.

    Args:
        operand: what is added to. It is not changed.
        indices: places on `axis`. Either `[K]`, for whole slices, or of the operand's rank, for single
            elements. Negative ones count from the end, and the updates of those out of range are dropped.
        updates: a scalar, or of the operand's rank with K on `axis`. Axes of size 1 broadcast, as do those
            of `indices`.
        axis: the axis that `indices` point into.
        backend: "auto", or one of `available_backends()` other than "cpu".

    Returns:
        An array of the operand's shape, and of the type of `operand + updates`.

    >>> jgs.scatter_add(jnp.zeros(3, int), jnp.array([0, -1, 0, 7]), 1).tolist()
    [2, 0, 1]
    """
    return _update(_scatter_add, operand, indices, updates, axis, backend)


def scatter(
    operand: ArrayLike, indices: ArrayLike, updates: ArrayLike, axis: int = 0, *, backend: str = "auto"
) -> Array:
    """`operand[..., indices[i], ...] = updates[..., i, ...]`, with the arguments of `scatter_add`.

    Of several updates to one place the last wins, on every run, and only it gets a gradient. This is not the
    `scatter(src, index, dim)` of torch_scatter and PyG, which is `segment_reduce` here.

    `backend="auto"` takes `xla`, which finds each place's last update by an integer maximum of positions. The
    GPU kernels find it by a stable sort, and are slower.

    >>> jgs.scatter(jnp.zeros(3, int), jnp.array([0, -1, 0]), jnp.array([4, 5, 6])).tolist()
    [6, 0, 5]
    """
    return _update(_scatter, operand, indices, updates, axis, backend)


def take_along_axis(x: ArrayLike, indices: ArrayLike, axis: int | None, *, backend: str = "auto") -> Array:
    """`numpy.take_along_axis`, with 0 for indices out of range. Its gradient is a `scatter_add`.

    Negative indices count from the end. On a GPU the gradient's rounding differs between runs; `gather` is
    the deterministic way to read rows. Types, sharding and limits are as for `scatter_add`.

    `backend="auto"` takes XLA's gather, except where the `triton` back end is installed and measures faster.
    That is on a GPU, if `indices` has the shape of `x`, the axis has 64 to 128 elements, and the axes after
    it hold at least 64.

    Args:
        x: what is read.
        indices: places on `axis`, of the rank of `x`. The other axes of the two match or broadcast.
        axis: the axis that `indices` point into; None for the flattened `x`.
        backend: "auto", or one of `available_backends()` other than "cpu".

    >>> jgs.take_along_axis(jnp.array([[1, 2], [3, 4]]), jnp.array([[-1, 0], [0, 2]]), 1).tolist()
    [[2, 1], [3, 0]]
    """
    _backends.check_name(backend, atomic=True)
    x, indices = arguments.as_data(x, "x"), _as_indices(indices)
    if axis is None:
        x, axis = x.reshape(x.size), 0
    axis = _as_axis(axis, x, "x")
    if indices.ndim != x.ndim:
        raise ValueError(
            f"indices has shape {indices.shape}, but must have the rank of x, of shape {x.shape}. "
            "Give it axes of size 1 where it is the same throughout."
        )
    if any(
        size not in (1, full)
        for size, full in zip(indices.shape, taken_shape(x.shape, indices.shape, axis), strict=True)
    ):
        raise ValueError(
            f"indices has shape {indices.shape} and x has {x.shape}, but apart from axis {axis} they must "
            "match or be 1. Slice x if only a part of it is meant."
        )
    return _run(arrays.take, x, indices, axis=axis, dtype=arguments.common_type(x=x), backend=backend)


def _update(
    function: Callable[..., Array], operand: Any, indices: Any, updates: Any, axis: int, backend: str
) -> Array:
    _backends.check_name(backend, atomic=True)
    operand, indices = arguments.as_data(operand, "operand"), _as_indices(indices)
    axis = _as_axis(axis, operand, "operand")
    if type(updates) is int and updates == axis == 0 and indices.shape[:1] == operand.shape[:1]:
        raise ValueError(
            "This looks like torch_scatter's call (src, index, 0), in which 0 is the axis. Here it would be "
            "the update. Call jgs.segment_sum(src, index, num_segments) or jgs.segment_reduce, or if an "
            "update of zero is meant, pass jnp.zeros((), operand.dtype)."
        )
    dtype, updates = _read_updates(operand, updates)
    given = indices.shape
    if indices.ndim == 1:
        indices = indices.reshape([indices.shape[0] if each == axis else 1 for each in range(operand.ndim)])
    if indices.ndim != operand.ndim:
        raise ValueError(
            f"indices has shape {given}, but must have one axis or as many as operand, of shape "
            f"{operand.shape}. Flatten it, or give it axes of size 1."
        )
    shape = (*operand.shape[:axis], indices.shape[axis], *operand.shape[axis + 1 :])
    for name, array in (("indices", indices), ("updates", updates)):
        if array.ndim != len(shape) or any(
            size not in (1, full) for size, full in zip(array.shape, shape, strict=True)
        ):
            raise ValueError(
                f"{name} has shape {array.shape}, which does not fit {shape[axis]} indices into axis {axis} "
                f"of operand, of shape {operand.shape}. Pass shape {shape}, with 1 for any axis to broadcast."
            )
    return _run(function, operand, indices, updates, axis=axis, dtype=dtype, backend=backend)


def _read_updates(operand: Array, updates: Any) -> tuple[np.dtype, Array]:
    """The result's type, and the updates as an array. A scalar gets the operand's rank."""
    is_scalar = isinstance(updates, (int, float, np.generic)) or getattr(updates, "ndim", None) == 0
    if not is_scalar:
        updates = arguments.as_data(updates, "updates")
        return arguments.common_type(operand=operand, updates=updates), updates
    dtype = arguments.common_type(
        operand=operand, updates=jnp.asarray(0 if type(updates) is int else updates)
    )
    if (
        type(updates) is int
        and dtype.kind in "iu"
        and not np.iinfo(dtype).min <= updates <= np.iinfo(dtype).max
    ):
        raise ValueError(f"updates={updates} does not fit {dtype}, the operand's type. Widen the operand.")
    return dtype, jnp.asarray(updates, dtype).reshape((1,) * operand.ndim)


def _as_indices(indices: Any) -> Array:
    return narrow(as_indices(indices, "indices"), "indices")


def _as_axis(axis: Any, array: Array, name: str) -> int:
    if isinstance(axis, (bool, jax.core.Tracer)) or not isinstance(axis, (int, np.integer)):
        raise TypeError(f"axis must be a Python int, static under jit, got {axis!r}.")
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(
            f"axis={axis} is not an axis of {name}, of shape {array.shape}. "
            f"Use {-array.ndim} to {array.ndim - 1}."
        )
    as_count(array.shape[axis], f"The length of axis {axis} of {name}")
    return operator.index(axis) % array.ndim


@functools.partial(jax.jit, static_argnums=0, static_argnames=("axis", "dtype", "backend"))
def _run(function: Callable[..., Array], *operands: Array, axis: int, dtype: np.dtype, backend: str) -> Array:
    """Calls `function` with int32 indices, on each device's part of operands that are split."""

    def local(array: Array, indices: Array, *updates: Array) -> Array:
        if not np.can_cast(indices.dtype, np.int32):  # what int32 cannot hold stays out of range
            lowest = np.asarray(0 if indices.dtype.kind == "u" else -MAX_COUNT - 1, indices.dtype)
            indices = jnp.clip(indices, lowest, np.asarray(MAX_COUNT, indices.dtype))
        # Without the barrier, XLA works through closed-over indices at compile time.
        indices = lax.optimization_barrier(indices.astype(jnp.int32))
        values = (each.astype(dtype) for each in updates)
        return function(array.astype(dtype), indices, *values, axis=axis, backend=backend)

    if not mesh.is_split(operands):
        return local(*operands)
    split = [set(filter(None, axes)) for axes in zip(*map(mesh.split_axes, operands), strict=True)]
    if split[axis] or any(len(choices) > 1 for choices in split):
        raise ValueError(
            f"The operands have types {', '.join(str(jax.typeof(each)) for each in operands)}, but "
            f"axis {axis} must be whole and the others split alike. Use jax.reshard."
        )
    axes = [next(iter(choices), ()) for choices in split]
    sizes = [
        functools.reduce(jax.core.max_dim, sizes)
        for sizes in zip(*(each.shape for each in operands), strict=True)
    ]
    specs = [
        mesh.spec(
            names if size == full else () for names, size, full in zip(axes, each.shape, sizes, strict=True)
        )
        for each in operands
    ]
    return mesh.per_shard(local, operands, specs, mesh.spec(axes))


def _scatter_add(operand: Array, indices: Array, updates: Array, *, axis: int, backend: str) -> Array:
    wide = accumulator(operand.dtype)
    updates = jnp.broadcast_to(updates.astype(wide), taken_shape(operand.shape, indices.shape, axis))
    total = arrays.add(operand.astype(wide), indices, updates, axis=axis, backend=backend)
    return total.astype(operand.dtype)


def _scatter(operand: Array, indices: Array, updates: Array, *, axis: int, backend: str) -> Array:
    shape = taken_shape(operand.shape, indices.shape, axis)
    if updates.shape != shape:
        # The gradient of a broadcast is a sum, so it is made in the accumulator's type.
        updates = jnp.broadcast_to(updates.astype(accumulator(operand.dtype)), shape).astype(operand.dtype)
    writer = arrays.last_writer(indices, operand.shape[axis], axis=axis, backend=backend)
    written = arrays.take(updates, jnp.where(writer < 0, shape[axis], writer), axis=axis, backend=backend)
    return jnp.where(writer < 0, operand, written)
