"""`radius_graph`, and the `Neighbors` that it returns."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgs import _backends
from jgs._graph import Graph
from jgs._graph.build import scheduled
from jgs._graph.indices import as_count, is_concrete
from jgs._neighbors.bins import PROBLEMS, Grid, of_system, sort_points
from jgs._neighbors.lattice import times
from jgs._neighbors.pairs import PairSearch
from jgs._neighbors.points import as_points, as_systems
from jgs._ops.arguments import as_constant
from jgs._ops.segments import gather
from jgs._sharding.mesh import vary_alike
from jgs._structure import MAX_COUNT, Edges, Ordering, Schedule, nan_where, serializable, static
from jgs._structure.tensors import from_torch


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Neighbors:
    """A neighbour list, made by `radius_graph`. It is a pytree, so it can be carried through `scan`.

    Attributes:
        shifts: int32 `[E, D]`. An edge's vector is `positions[source] + shifts @ cell - positions[destination]`.
        count: the number of edges, without padding. After an overflow, it is the `max_edges` that was needed.
        overflow: whether the edges did not fit, or the input was one that a concrete call refuses. `vectors`
            and the floating-point results on `graph` are then NaN, and `update` changes nothing about that.
    """

    shifts: Array
    count: Array
    overflow: Array
    # The list is symmetric, so these few arrays give the Graph's orderings by both ends.
    _rows: tuple[Array, Array, Schedule | None]
    _ends: tuple[Array, Array, Array]
    _built_for: tuple[Array, Array, Array]  # The positions, the cells, and their inverses.
    _cell: Array  # The cells that were given last, as `[cells, D, D]`.
    _periodic: Array
    _systems: Array
    _radius: float = static()
    _skin: float = static()
    _backend: str = static()

    @property
    def graph(self) -> Graph:
        """The edges, grouped by destination, with the padding last."""
        (start, stop, schedule), (sources, destinations, reverse) = self._rows, self._ends
        size, degree = start.shape[-1], stop - start
        rows = Ordering(start, stop, jnp.where(destinations < 0, size, destinations), sources, None, schedule)
        orderings = rows, rows._replace(edge=reverse)
        return Graph(
            Edges(sources, destinations, degree, degree, *orderings, size, size, True, promised=True)
        )

    def vectors(self, positions: ArrayLike, cell: ArrayLike | None = None) -> Array:
        """`[E, D]`: from each edge's destination to its source, differentiable in both arguments.

        Padding gets a constant vector of length `cutoff + skin`. `cell` defaults to the one given last.
        """
        return _vectors(self, *self._read(positions, cell))

    def update(self, positions: ArrayLike, cell: ArrayLike | None = None) -> Neighbors:
        """The list for new positions, with the same `max_edges`.

        It is built again only if the points' movement and the cell's deformation may have used up the skin.
        `cell` defaults to the one given last.
        """
        points, cells = (each.astype(self._cell.dtype) for each in self._read(positions, cell))
        leaves, tree = jax.tree.flatten(self)
        points, cells, *leaves = vary_alike([points, cells, *leaves])
        old, *given = lax.stop_gradient((jax.tree.unflatten(tree, leaves), points, cells))
        is_stale = _is_stale(old, *given)

        def rebuilt(periodic: Array, systems: Array) -> Neighbors:
            return _build(*given, periodic, systems, len(old.shifts), old._radius, old._skin, old._backend)

        def once(state: tuple[Array, Neighbors]) -> tuple[Array, Neighbors]:
            # XLA would move whatever does not depend on the state out of the loop, and always compute it.
            return ~state[0], rebuilt(old._periodic & state[0], jnp.where(state[0], old._systems, -1))

        if is_concrete(is_stale):
            new = rebuilt(old._periodic, old._systems) if is_stale else old
        else:
            # Unlike `cond`, a loop leaves its arrays in place, and under `vmap` runs only if a member needs it.
            _, new = lax.while_loop(lambda state: state[0], once, (is_stale, old))
        return dataclasses.replace(new, _cell=cells)

    def _read(self, positions: Any, cell: Any) -> tuple[Array, Array]:
        if self.count.ndim:
            raise ValueError("These are the Neighbors of a batch. Map over them with jax.vmap.")
        points = as_points(positions, "positions")
        if points.shape != (shape := self._built_for[0].shape):
            raise ValueError(f"positions has shape {points.shape}, but the list was made for {shape}.")
        cells = self._cell if cell is None else _as_cells(cell, points)
        if len(cells) not in (1, len(self._cell)):
            raise ValueError(f"cell has {len(cells)} cells, but the list was made for {len(self._cell)}.")
        return points, jnp.broadcast_to(cells, self._cell.shape)

    def __repr__(self) -> str:
        return f"Neighbors({self._systems.shape[-1]} points, max_edges={self.shifts.shape[-2]})"


def radius_graph(
    positions: ArrayLike,
    cutoff: float,
    *,
    max_edges: int | None = None,
    cell: ArrayLike | None = None,
    pbc: Any = None,
    batch: ArrayLike | None = None,
    skin: float = 0.0,
    backend: str = "auto",
) -> Neighbors:
    """An edge for every ordered pair of points, and every periodic image, closer than `cutoff + skin`.

    The cell may be skewed or smaller than the cutoff, and points may lie outside it. Time and memory follow
    the points and the edges. The order of the edges depends only on the input.

    Args:
        positions: Cartesian, `[N, 2]` or `[N, 3]`. The search is in float32, or in float64 if they are.
        cutoff: a positive number that is known while tracing.
        max_edges: the length of the list, which is padded with -1. `jit`, `vmap` and `scan` need it. Without
            it the list has its exact size, and each new size is compiled.
        cell: `[D, D]` with a lattice vector in each row, or `[systems, D, D]`. Open axes' rows are ignored.
        pbc: one flag, one for each axis, or `[systems, D]`. It is true by default if there is a cell.
        batch: `[N]`, each point's system in any order, with -1 for padding. No edge joins two systems.
        skin: the margin that lets `Neighbors.update` keep the list while the points move.
        backend: "auto", or one of `available_backends()`.

    Raises:
        ValueError: the edges do not fit, and the message has the size needed. Or a position is not finite, a
            periodic cell is singular, or it is so thin that a search would visit over 1,000,000 images, as in
            a cube with a side of 1/50 of the cutoff. Under `jit` these set `Neighbors.overflow` instead.

    >>> neighbors = jgs.radius_graph(jnp.array([[0.5, 0.0], [3.5, 0.0]]), 1.5, cell=4 * jnp.eye(2))
    >>> neighbors.graph.senders.tolist(), neighbors.shifts.tolist()
    ([1, 0], [[-1, 0], [1, 0]])
    """
    _backends.check_name(backend)
    cutoff, skin = as_constant(cutoff, "cutoff"), as_constant(skin, "skin")
    if not (0 < cutoff < math.inf and 0 <= skin < math.inf):
        raise ValueError(
            f"cutoff must be positive and skin at least 0, both finite, got {cutoff} and {skin}."
        )
    points = as_points(positions, "positions")
    if points.shape[1] not in (2, 3):
        raise ValueError(f"positions must have shape [N, 2] or [N, 3], got {points.shape}.")
    cells, periodic = _as_lattice(cell, pbc, points)
    if batch is None and len(cells) > 1:
        raise ValueError(f"cell and pbc describe {len(cells)} systems. Pass batch, with each point's system.")
    systems = as_systems(batch, len(points), "batch")
    points, cells, periodic, systems = vary_alike([points, cells.astype(points.dtype), periodic, systems])
    max_edges = None if max_edges is None else as_count(max_edges, "max_edges")
    given = lax.stop_gradient((points, cells))
    built = _build(*given, periodic, systems, max_edges, float(cutoff + skin), float(skin), backend)
    return dataclasses.replace(built, _cell=cells)


def _as_cells(cell: Any, points: Array) -> Array:
    is_array = isinstance(cell, (jax.Array, list, tuple))  # JAX cannot convert ASE's Cell.
    cells, size = jnp.asarray(cell if is_array else np.asarray(from_torch(cell))), points.shape[1]
    if cells.ndim not in (2, 3) or cells.shape[-2:] != (size, size) or not cells.size:
        raise ValueError(
            f"cell must have shape [{size}, {size}] with a lattice vector in each row, or [systems, {size}, "
            f"{size}], got {cells.shape}. For the sides of a box, pass jnp.diag(sides)."
        )
    return cells.reshape(-1, size, size)


def _as_lattice(cell: Any, pbc: Any, points: Array) -> tuple[Array, Array]:
    """`[cells, D, D]` and `[cells, D]`."""
    size, flags = points.shape[1], jnp.asarray(cell is not None if pbc is None else from_torch(pbc), bool)
    if cell is None and pbc is not None and (isinstance(pbc, jax.core.Tracer) or np.any(from_torch(pbc))):
        raise ValueError("A periodic axis needs a cell. Pass cell, or leave pbc out.")
    cells = np.zeros((1, size, size), points.dtype) if cell is None else _as_cells(cell, points)
    is_per_system = flags.shape == (len(cells),) != (size,)
    try:
        periodic = flags[:, None] if is_per_system else flags
        count, _ = np.broadcast_shapes(periodic.shape, (len(cells), size))
    except ValueError:
        raise ValueError(
            f"pbc must be one flag, {size} flags or [systems, {size}], got {flags.shape} for {len(cells)} cells."
        ) from None
    return jnp.broadcast_to(cells, (count, size, size)), jnp.broadcast_to(periodic, (count, size))


def _build(
    points: Array,
    cells: Array,
    periodic: Array,
    systems: Array,
    max_edges: int | None,
    radius: float,
    skin: float,
    backend: str,
) -> Neighbors:
    """Where the values are concrete, it refuses what would be an overflow."""
    grid, problems, inverses = sort_points(points, cells, periodic, systems, np.array(radius, points.dtype))
    if is_concrete(problems) and len(bad := np.flatnonzero(problems)):
        raise ValueError(f"Cannot find the neighbours of point {bad[0]}: {PROBLEMS[int(problems[bad[0]])]}.")
    if max_edges is None:
        if not is_concrete(problems):
            raise TypeError("Under jit, vmap or scan, radius_graph needs max_edges, since it sets a shape.")
        max_edges = int(_list_edges(grid, problems, 0, points.shape[1], backend)[1])
        if max_edges == MAX_COUNT:
            raise ValueError("The list would pass the limit of 2**31 - 1 edges. Check the cutoff's units.")
    shifts, count, overflow, rows, ends = _list_edges(grid, problems, max_edges, points.shape[1], backend)
    if is_concrete(overflow) and overflow:
        raise ValueError(f"max_edges is {max_edges}, but the list needs {count}.")
    built_for = points, cells, inverses
    return Neighbors(
        shifts, count, overflow, rows, ends, built_for, cells, periodic, systems, radius, skin, backend
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _list_edges(grid: Grid, problems: Array, max_edges: int, dimensions: int, backend: str) -> Any:
    """The first five fields of `Neighbors`."""
    size, has_problem = len(problems), (problems != 0).any()
    start, degree, count, *per_edge = PairSearch(max(max_edges, 1), dimensions)((grid, has_problem), backend)
    sources, destinations, shifts, reverse = (each[:max_edges] for each in per_edge)
    if not size:
        sources = destinations = jnp.full_like(sources, -1)
    overflow = has_problem | (count > max_edges) | (count == MAX_COUNT)
    # The schedule takes the padding's -1 for no row, as it does N.
    rows = scheduled(Ordering(start, start + degree, destinations, sources, None).marked(overflow))
    return shifts, count, overflow, (rows.start, rows.stop, rows.schedule), (sources, destinations, reverse)


@jax.jit
def _is_stale(neighbors: Neighbors, points: Array, cells: Array) -> Array:
    """Whether a pair that is not listed may have come within the cutoff.

    A strain takes the old cell to the new one, and shortens no vector by more than its norm. What each of a
    pair's points has moved besides that comes on top.
    """
    (old_points, old_cells, inverses), systems = neighbors._built_for, neighbors._systems
    strain = times(inverses, jnp.where(neighbors._periodic[..., None], cells - old_cells, 0)[:, None])
    moved = jnp.linalg.norm(points - old_points - times(old_points, of_system(strain, systems)), axis=-1)
    used = 2 * moved + neighbors._radius * of_system(jnp.linalg.norm(strain, axis=(1, 2)), systems)
    return (~(used <= neighbors._skin) & (systems >= 0)).any() & ~neighbors.overflow


@jax.jit
def _vectors(neighbors: Neighbors, points: Array, cells: Array) -> Array:
    graph, backend = neighbors.graph, neighbors._backend
    cells = jnp.where(neighbors._periodic[..., None], cells.astype(points.dtype), 0)
    if len(cells) > 1:
        cells = gather(gather(cells, neighbors._systems, backend=backend), graph, backend=backend)
    apart = gather(points, graph.T, backend=backend) - gather(points, graph, backend=backend)
    vectors = apart + times(neighbors.shifts.astype(points.dtype), cells)
    padding = np.eye(1, points.shape[1], dtype=points.dtype) * neighbors._radius
    return jnp.where(graph.receivers[:, None] >= 0, vectors, padding) * nan_where(
        neighbors.overflow, points.dtype
    )
