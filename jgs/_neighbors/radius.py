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
from jgs._graph.indices import as_count, is_concrete
from jgs._neighbors.bins import PROBLEMS, Points, of_system, sort_points
from jgs._neighbors.lattice import times
from jgs._neighbors.pairs import Pairs, list_pairs
from jgs._neighbors.points import as_cells, as_lattice, as_points, as_systems
from jgs._ops.arguments import as_constant
from jgs._ops.segments import gather
from jgs._sharding.mesh import vary_alike
from jgs._structure import MAX_COUNT, Edges, Ordering, Schedule, serializable, static


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Neighbors:
    """A neighbour list, made by `radius_graph`. It is a pytree, so it can be carried through `scan`.

    Attributes:
        shifts: int32 `[E, D]`. The source's image is at `positions[source] + shifts @ cell`.
        count: the number of edges, without padding. After an overflow, it is the `max_edges` that was needed.
        overflow: whether the edges did not fit, or the input was one that a concrete call refuses. `vectors`
            and the floating-point results on `graph` are then NaN, and `update` changes nothing about that.
    """

    shifts: Array
    count: Array
    overflow: Array
    _pairs: Pairs
    _built_for: Points
    _inverses: Array  # Those of the cells that it was built for.
    _cell: Array  # The cells that were given last.
    _options: tuple[float, float, str] = static()  # `cutoff + skin`, `skin` and `backend`

    @property
    def graph(self) -> Graph:
        """The edges, grouped by destination, with the padding last."""
        start, degree, sources, destinations, reverse = self._pairs
        size = start.shape[-1]
        # Each row is one run. None is a hub, since a point with many neighbours lies among others like it.
        nodes = lax.broadcasted_iota(jnp.int32, start.shape, start.ndim - 1)
        runs = Schedule(start, degree, nodes, None, None, None)
        rows = jnp.where(destinations < 0, size, destinations)
        forward = Ordering(start, start + degree, rows, sources, None, runs)
        orderings = forward, forward._replace(edge=reverse)  # The list is symmetric.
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
        neighbors, points, cells = _alike((self, points, cells))
        old, given = lax.stop_gradient(
            (neighbors, neighbors._built_for._replace(positions=points, cell=cells))
        )
        is_stale, sizes = _is_stale(old, given), (len(self.shifts), self._options)

        def once(state: tuple[Array, Neighbors]) -> tuple[Array, Neighbors]:
            # XLA would move whatever does not depend on the state out of the loop, and always compute it.
            tied = given._replace(
                periodic=given.periodic & state[0], system=jnp.where(state[0], given.system, -1)
            )
            return ~state[0], _build(tied, *sizes)

        if is_concrete(is_stale):
            new = _build(given, *sizes) if is_stale else old
        else:  # Unlike `cond`, a loop runs under `vmap` only if a member needs it.
            _, new = lax.while_loop(lambda state: state[0], once, (is_stale, old))
        return dataclasses.replace(new, _cell=cells)

    def _read(self, positions: Any, cell: Any) -> tuple[Array, Array]:
        if self.count.ndim:
            raise ValueError("These are the Neighbors of a batch. Map over them with jax.vmap.")
        points = as_points(positions, "positions")
        if points.shape != (shape := self._built_for.positions.shape):
            raise ValueError(f"positions has shape {points.shape}, but the list was made for {shape}.")
        cells = self._cell if cell is None else as_cells(cell, points)
        if len(cells) not in (1, len(self._cell)):
            raise ValueError(f"cell has {len(cells)} cells, but the list was made for {len(self._cell)}.")
        return points, jnp.broadcast_to(cells, self._cell.shape)

    def __repr__(self) -> str:
        return f"Neighbors({self._built_for.system.shape[-1]} points, max_edges={self.shifts.shape[-2]})"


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
    cells, periodic = as_lattice(cell, pbc, points)
    if batch is None and len(cells) > 1:
        raise ValueError(f"cell and pbc describe {len(cells)} systems. Pass batch, with each point's system.")
    given = _alike(Points(points, cells, periodic, as_systems(batch, len(points), "batch")))
    max_edges = None if max_edges is None else as_count(max_edges, "max_edges")
    built = _build(lax.stop_gradient(given), max_edges, (float(cutoff + skin), float(skin), backend))
    return dataclasses.replace(built, _cell=jnp.copy(given.cell))


def _alike(tree: Any) -> Any:
    """Inside `shard_map`, a loop needs all leaves to keep the mesh axes over which they vary."""
    return jax.tree.unflatten(jax.tree.structure(tree), vary_alike(jax.tree.leaves(tree)))


def _build(given: Points, max_edges: int | None, options: tuple[float, float, str]) -> Neighbors:
    """Makes the list. With concrete values, it raises an error where a traced call would set `overflow`."""
    (radius, _, backend), dimensions = options, given.positions.shape[1]
    grid, problems, inverses = sort_points(given, np.array(radius, given.positions.dtype))
    if is_concrete(problems) and len(bad := np.flatnonzero(problems)):
        raise ValueError(f"Cannot find the neighbours of point {bad[0]}: {PROBLEMS[int(problems[bad[0]])]}.")
    if max_edges is None:
        if not is_concrete(problems):
            raise TypeError("Under jit, vmap or scan, radius_graph needs max_edges, since it sets a shape.")
        max_edges = int(list_pairs(grid, problems, 0, dimensions, backend)[1])
        if max_edges == MAX_COUNT:
            raise ValueError("The list would pass the limit of 2**31 - 1 edges. Check the cutoff's units.")
    shifts, count, overflow, pairs = list_pairs(grid, problems, max_edges, dimensions, backend)
    if is_concrete(overflow) and overflow:
        raise ValueError(f"max_edges is {max_edges}, but the list needs {count}.")
    kept = jax.tree.map(jnp.copy, given)  # A caller can then donate the list, also beside the positions.
    return Neighbors(shifts, count, overflow, pairs, kept, inverses, given.cell, options)


@jax.jit
def _is_stale(neighbors: Neighbors, new: Points) -> Array:
    """Whether a pair that is not listed may have come within the cutoff.

    The strain from the old cell to the new one shortens a vector of length `radius` by at most `radius` times
    its norm. Each of the pair's two points can shorten it further by what it has moved besides the strain.
    """
    old, (radius, skin, _) = neighbors._built_for, neighbors._options
    strain = times(neighbors._inverses, jnp.where(old.periodic[..., None], new.cell - old.cell, 0)[:, None])
    moved = new.positions - old.positions - times(old.positions, of_system(strain, old.system))
    shortened = radius * of_system(jnp.linalg.norm(strain, axis=(1, 2)), old.system)
    is_safe = (2 * jnp.linalg.norm(moved, axis=1) + shortened <= skin) | (old.system < 0)
    return ~(is_safe.all() | neighbors.overflow)


@jax.jit
def _vectors(neighbors: Neighbors, points: Array, cells: Array) -> Array:
    graph, (*_, periodic, system) = neighbors.graph, neighbors._built_for
    radius, _, backend = neighbors._options
    take = functools.partial(gather, backend=backend)
    cells = jnp.where(periodic[..., None], cells.astype(points.dtype), 0)
    cells = cells if len(cells) == 1 else take(take(cells, system), graph)
    vectors = (
        take(points, graph.T) - take(points, graph) + times(neighbors.shifts.astype(points.dtype), cells)
    )
    padding = radius * np.eye(1, points.shape[1], dtype=points.dtype)
    return graph._edges.voided(jnp.where(graph.receivers[:, None] >= 0, vectors, padding))
