"""Sorts points into the bins of a cell list.

Each axis of the reduced cell is cut into bins, and a point's neighbours lie within `reach` bins of its own,
counting on into the periodic images. An open axis is periodic with a zero vector and 2**28 bins. The bins
are hashed into about as many *buckets* as there are points, so vacuum is free and no bin has a capacity.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._neighbors import lattice
from jgs._neighbors.lattice import times
from jgs._neighbors.search import OVERREAD
from jgs._primitives.order import order

_MOST_IMAGES = 1_000_000
# The bins within a radius, on each axis. Bins along x are searched together, so thin ones cost no more steps.
_BINS_PER_RADIUS = (4, 1, 1)
_MOST_BINS = 1 << 28
# What can be wrong with a point, by its number from `sort_points`.
PROBLEMS = (
    None,
    "its position is not finite",
    "its entry in batch is not below the number of cells",
    "its cell is singular or not finite on the periodic axes. Set pbc to False on the open ones",
    f"its cell is so thin that the search would visit more than {_MOST_IMAGES:,} periodic images. Check the "
    "units of the cell and the cutoff",
    "it lies tens of millions of cutoffs or cells from the origin, on a periodic axis. Wrap it into the cell",
)


class Points(NamedTuple):
    positions: Array  # `[N, D]`
    cell: Array  # `[cells, D, D]`: one for each system, or one for all.
    periodic: Array  # `[cells, D]`
    system: Array  # `[N]`, negative for padding.


jax.export.register_namedtuple_serialization(Points, serialized_name="jgs.Points")


class Grid(NamedTuple):
    """`Search` in `include/radius.h` starts with the same fields. The points are sorted by bucket."""

    coordinates: Array  # `[3, N + OVERREAD]`, wrapped into a cell around the origin.
    # `[8, N + OVERREAD]`: the bin on each axis, the system (-1 for padding), the index, and the wraps, which
    # are the given cell's vectors that wrapping has subtracted.
    labels: Array
    first: Array  # `[buckets]`
    last: Array  # `[buckets]`: one past the bucket's last point.
    basis: Array  # `[cells, 3, 3]`
    squared_radius: Array
    transform: Array  # `[cells, 3, 3]`
    num_bins: Array  # `[cells, 3]`
    reach: Array  # `[cells, 3]`


def bucket_of(system: Array, bins: Array, num_buckets: int) -> Array:
    """Hashes a bin, as `include/radius.h` does. Consecutive bins along x get consecutive buckets."""
    # The factors are the powers of an irrational number, which spreads a regular grid evenly.
    terms = zip((system, bins[..., 1], bins[..., 2]), (0xD1B54A33, 0xABC98389, 0x8CB92BA7), strict=True)
    hashed = jnp.asarray(sum(each.astype(jnp.uint32) * np.uint32(factor) for each, factor in terms))
    return ((hashed >> (33 - num_buckets.bit_length())).astype(jnp.int32) + bins[..., 0]) & (num_buckets - 1)


def of_system(table: Array, system: Array) -> Array:
    """Each point's entry, or the only one."""
    return table if len(table) == 1 else table[jnp.clip(system, 0, len(table) - 1)]


def _materialized(arrays: list[Array]) -> list[Array]:
    """Stops XLA on a CPU, which would fuse a gather with its neighbours and reread a row for each number."""
    return lax.platform_dependent(arrays, cpu=lax.optimization_barrier, default=lambda same: same)


@jax.jit
def sort_points(points: Points, radius: Array) -> tuple[Grid, Array, Array]:
    """The grid, each point's number in `PROBLEMS`, and the inverse of each cell.

    Points that have a problem are left out.
    """
    positions, cell, periodic, system = points
    (num_points, dimensions), dtype = positions.shape, positions.dtype
    to_3d = (0, 3 - dimensions)
    positions, periodic = jnp.pad(positions, ((0, 0), to_3d)), jnp.pad(periodic, ((0, 0), to_3d))
    basis, dual, transform, is_singular = lattice.reduce(jnp.pad(cell, ((0, 0), to_3d, to_3d)), periodic)

    cells_per_radius = radius * jnp.sqrt((dual * dual).sum(-1))
    images = jnp.where(periodic, 2 * jnp.ceil(cells_per_radius) + 1, 1).prod(-1)
    finest = np.array([_BINS_PER_RADIUS], dtype)
    wanted = finest / cells_per_radius
    density = jnp.where(periodic, jnp.clip(jnp.floor(wanted), 1, _MOST_BINS // 2), wanted)
    reach = jnp.ceil(density * cells_per_radius)
    reach = jnp.where(density <= wanted, jnp.minimum(reach, finest), reach)
    reach = jnp.where(dual[..., :dimensions].any(-1), reach, 0)  # Points in a plane share one bin across it.
    num_bins = jnp.where(periodic, density.astype(jnp.int32), _MOST_BINS)

    inverses = times(dual.mT, transform[:, None])[:, :dimensions, :dimensions]
    basis, integer_transform = (
        jnp.where(periodic[..., None], each, 0) for each in (basis, transform.astype(jnp.int32))
    )

    unwrapped = jnp.floor(times(positions, of_system((dual * density[..., None]).mT, system)))
    unwrapped = lax.optimization_barrier(unwrapped)  # XLA might compute it twice, with different roundings.
    is_far = (of_system(periodic, system) & ~(jnp.abs(unwrapped) < _MOST_BINS)).any(-1)
    checks = [
        ~jnp.isfinite(positions).all(-1),
        (system >= len(cell)) & (len(cell) > 1),
        of_system(is_singular, system),
        of_system(~(images <= _MOST_IMAGES), system),
        is_far,
    ]
    problem = jnp.zeros_like(system)
    for number, check in reversed(list(enumerate(checks, 1))):
        problem = jnp.where(check & (system >= 0), number, problem)
    system = jnp.where(problem == 0, system, -1)
    bin_counts = of_system(num_bins, system)
    wraps, bins = jnp.divmod(jnp.fmod(unwrapped, _MOST_BINS).astype(jnp.int32) + bin_counts // 2, bin_counts)
    wrapped = positions - times(wraps.astype(dtype), of_system(basis, system))
    index = lax.iota(jnp.int32, num_points)
    labels = jnp.column_stack([bins, system, index, times(wraps, of_system(integer_transform, system))])

    num_buckets = 1 << min(max(num_points - 1, 63).bit_length(), 30)
    buckets = order(jnp.where(system >= 0, bucket_of(system, bins, num_buckets), -1), None, num_buckets)
    rows = _materialized([table[buckets.edge] for table in _materialized([wrapped, labels])])
    coordinates, labels = (jnp.pad(table.T, ((0, 0), (0, OVERREAD))) for table in rows)
    tables = basis, radius**2, integer_transform, num_bins, reach.astype(jnp.int32)
    return Grid(coordinates, labels, buckets.start, buckets.stop, *tables), problem, inverses
