"""Checks the points, systems and cells that users pass."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._graph.indices import as_indices, narrow
from jgs._ops.arguments import as_data, common_type, floating
from jgs._structure.dtypes import accumulator
from jgs._structure.tensors import from_torch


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


def as_cells(cell: Any, points: Array) -> Array:
    is_array = isinstance(cell, (jax.Array, list, tuple))  # JAX cannot convert ASE's Cell.
    cells, size = jnp.asarray(cell if is_array else np.asarray(from_torch(cell))), points.shape[1]
    if cells.ndim not in (2, 3) or cells.shape[-2:] != (size, size) or not cells.size:
        raise ValueError(
            f"cell must have shape [{size}, {size}] with a lattice vector in each row, or [systems, {size}, "
            f"{size}], got {cells.shape}. For the sides of a box, pass jnp.diag(sides)."
        )
    return cells.reshape(-1, size, size)


def as_lattice(cell: Any, pbc: Any, points: Array) -> tuple[Array, Array]:
    """`[cells, D, D]` and `[cells, D]`."""
    if isinstance(pbc, str):
        raise TypeError(f"pbc must be one flag or a sequence of flags, got the string {pbc!r}.")
    size, flags = points.shape[1], jnp.asarray(cell is not None if pbc is None else from_torch(pbc), bool)
    if cell is None and pbc is not None and (isinstance(pbc, jax.core.Tracer) or np.any(from_torch(pbc))):
        raise ValueError("A periodic axis needs a cell. Pass cell, or leave pbc out.")
    cells = (jnp.zeros((1, size, size)) if cell is None else as_cells(cell, points)).astype(points.dtype)
    periodic = flags[:, None] if flags.shape == (len(cells),) != (size,) else flags
    try:
        count, _ = np.broadcast_shapes(periodic.shape, (len(cells), size))
    except ValueError:
        got = f"shape {flags.shape} for {len(cells)} cells"
        raise ValueError(f"pbc must be one flag, {size} flags or [systems, {size}], got {got}.") from None
    return jnp.broadcast_to(cells, (count, size, size)), jnp.broadcast_to(periodic, (count, size))
