"""Checks the points and the systems that users pass."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jgs._graph.indices import as_indices, narrow
from jgs._ops.arguments import as_data, common_type, floating
from jgs._structure.dtypes import accumulator


def as_points(value: Any, name: str) -> Array:
    """`[N, D]` of float32 or float64."""
    points = as_data(value, name)
    if points.ndim != 2 or not points.shape[1]:
        raise ValueError(
            f"{name} must have shape [points, dimensions], got {points.shape}. For several systems, "
            "concatenate their points and pass batch."
        )
    return jnp.asarray(points, accumulator(floating(common_type(**{name: points}))))


def as_systems(value: Any, count: int, name: str) -> Array:
    """Each point's system, with a negative number for padding."""
    if value is None:
        return jnp.zeros(count, jnp.int32)
    systems = narrow(as_indices(value, name), name)
    if systems.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), with each point's system, got {systems.shape}.")
    return jnp.asarray(systems, jnp.int32)
