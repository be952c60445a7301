"""Moves rows between shards, and between the caller's order and shard order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._sharding import mesh
from jgs._sharding.mesh import Axes


def send(rows: Array, axes: Axes, pairs: Sequence[tuple[int, int]], sent_type: np.dtype) -> Array:
    """Sends `rows` from the first shard of each pair to the second.

    The values travel as `sent_type`, which must hold them exactly. Their derivatives keep the type of `rows`.
    """
    # Shards are numbered along `axes`, but `ppermute` numbers devices along the axes in the mesh's order.
    mesh_order = tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)
    grid = np.arange(lax.axis_size(axes)).reshape([lax.axis_size(axis) for axis in mesh_order])
    device = grid.transpose([mesh_order.index(axis) for axis in axes]).ravel().tolist()
    permute = functools.partial(
        lax.ppermute, axis_name=mesh_order, perm=[(device[start], device[end]) for start, end in pairs]
    )
    if sent_type == rows.dtype:
        return permute(rows)
    narrowed = jax.custom_jvp(lambda rows: permute(rows.astype(sent_type)).astype(rows.dtype))
    narrowed.defjvp(lambda primals, tangents: (narrowed(*primals), permute(*tangents)))
    return narrowed(rows)


@functools.partial(jax.jit, static_argnames="axes")
def take_rows(array: Array, ids: Array, axes: Axes) -> Array:
    def take(array: Array, ids: Array) -> Array:
        return array.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    features = feature_axes(array, axes)
    specs = mesh.spec([(), *features]), jax.P(axes)
    return map_shards(take, (array, ids), specs, mesh.spec([axes, *features]), axes)


@functools.partial(jax.jit, static_argnames=("axes", "count"))
def put_rows_back(array: Array, ids: Array, axes: Axes, count: int) -> Array:
    def put(array: Array, ids: Array) -> Array:
        blank = jnp.zeros((count, *array.shape[1:]), array.dtype)
        filled = blank.at[ids].set(array, mode="drop", wrap_negative_indices=False)
        return lax.psum(filled, axes).astype(array.dtype)

    features = feature_axes(array, axes)
    specs = mesh.spec([axes, *features]), jax.P(axes)
    return map_shards(put, (array, ids), specs, mesh.spec([(), *features]), axes)


def take_rows_on_host(array: np.ndarray, ids: Array) -> Array:
    """`take_rows` that reads only the rows of this process's devices."""
    ids_by_start = {shard.index[0].start: np.asarray(shard.data) for shard in ids.addressable_shards}

    def rows(index: Any) -> np.ndarray:
        wanted = ids_by_start[index[0].start]
        taken = np.zeros((len(wanted), *array.shape[1:]), array.dtype)
        exists = wanted >= 0
        taken[exists] = array[wanted[exists]]
        return taken

    return jax.make_array_from_callback((len(ids), *array.shape[1:]), ids.sharding, rows)


def is_on_one_device(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array, np.ndarray) or (array.is_fully_addressable and len(array.devices()) == 1)


def zero_rows(array: Array, rows: int) -> Array:
    """Stands in where an operand or a result is empty, because JAX does not split empty arrays reliably."""
    return jnp.zeros((rows, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))


def feature_axes(array: Array, axes: Axes) -> list[Axes]:
    """How the trailing axes are split, which they may be over the mesh axes that the nodes leave free."""
    features = mesh.split_axes(array)[1:]
    if any(axis in axes for split in features for axis in split):
        raise ValueError(
            f"An array of type {jax.typeof(array)} has features split over the graph's own mesh axes, "
            f"{axes}. Give partition another axis_name, or use jax.reshard."
        )
    return features


def map_shards(
    function: Callable[..., Any], operands: Sequence[Any], specs: Sequence[Any], out: jax.P, axes: Axes
) -> Any:
    if all(map(mesh.is_mapped, axes)):  # the caller's own shard_map has done this
        return function(*operands)
    return mesh.per_shard(function, operands, specs, out)
