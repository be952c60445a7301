"""`knn_graph`. It compares each query with every point of its system, a block at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jgs import _backends
from jgs._graph import Graph, prepare
from jgs._graph.indices import as_count
from jgs._neighbors.points import as_points, as_systems
from jgs._neighbors.search import OVERREAD, Run, Search
from jgs._structure import MAX_COUNT

_MOST_NEIGHBORS = 1024
_TILE = 4  # kQueries in include/nearest.h
_TILES_IN_JAX = 64  # Plain JAX compares this many tiles of queries at once with `OVERREAD` points.


def knn_graph(
    x: ArrayLike,
    k: int,
    *,
    queries: ArrayLike | None = None,
    batch: ArrayLike | None = None,
    query_batch: ArrayLike | None = None,
    loop: bool = False,
    backend: str = "auto",
) -> Graph:
    """The edges to each point from the `k` nearest ones in its system. Works under `jit`, `vmap` and `scan`.

    Destination `i` has the edges from `i * k` on, nearest first, and ties go to the lower index. The rest are
    padding if there are fewer than `k` points at a finite distance. The search is exact: its time follows
    the pairs within each system, and its memory the points and the edges.

    Args:
        x: `[N, D]`, in any number of dimensions. Distances are in float32, or in float64 if `x` is.
        k: at most 1,024.
        queries: `[M, D]`, the destinations of a bipartite graph. By default they are `x`.
        batch: `[N]`, each point's system in any order, with -1 for padding.
        query_batch: the same for `queries`.
        loop: whether a point is its own neighbour. Other points at the same place always are.
        backend: "auto", or one of `available_backends()`.

    >>> jgs.knn_graph(jnp.array([[0.0], [1.0], [3.0]]), 1).senders.tolist()
    [1, 0, 1]
    """
    _backends.check_name(backend)
    points, k = as_points(x, "x"), as_count(k, "k")
    if k > _MOST_NEIGHBORS:
        raise ValueError(f"k must be at most {_MOST_NEIGHBORS}, got {k}.")
    if (query_batch is None) == (queries is not None and batch is not None):
        raise ValueError("Pass query_batch if and only if you pass both queries and batch.")
    sources, destinations = (points, as_systems(batch, len(points), "batch")), None
    if queries is not None:
        asked = as_points(queries, "queries")
        if asked.shape[1] != points.shape[1]:
            raise ValueError(f"queries has {asked.shape[1]} dimensions, but x has {points.shape[1]}.")
        destinations = asked, as_systems(query_batch, len(asked), "query_batch")
    as_count(k * len((destinations or sources)[0]), "The number of edges")
    return _knn_graph(*lax.stop_gradient((sources, destinations)), k, bool(loop), backend)


class _Clouds(NamedTuple):
    """`Clouds` in `include/nearest.h` starts with the same fields. The queries are padded to whole tiles."""

    points: Array  # `[D, N + OVERREAD]`, sorted by system.
    queries: Array  # `[tiles, D, _TILE]`
    begin: Array  # The first point of each query's system.
    end: Array  # One past its last point.
    excluded: Array  # The point that is the query itself and does not count, or -1.


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _knn_graph(sources: tuple[Array, Array], destinations: Any, k: int, loop: bool, backend: str) -> Graph:
    def by_system(points: Array, systems: Array) -> tuple[Array, Array, Array]:
        keys = jnp.where(systems < 0, MAX_COUNT, systems)
        keys, index = lax.sort((keys, lax.iota(jnp.int32, len(keys))), num_keys=1, is_stable=True)
        return points[index].astype(dtype), keys, index

    dtype = max(sources[0].dtype, (destinations or sources)[0].dtype)
    points, systems, index = ordered = by_system(*sources)
    queries, query_systems, query_index = by_system(*destinations) if destinations else ordered
    count, spare = len(queries), (0, -len(queries) % (_TILE * _TILES_IN_JAX))
    rows = jnp.full((count, k), -1, jnp.int32)
    if rows.size and points.size:
        begin, end = (
            jnp.searchsorted(systems, query_systems, side, method="scan_unrolled").astype(jnp.int32)
            for side in ("left", "right")
        )
        end = jnp.where(query_systems == MAX_COUNT, begin, end)
        excluded = jnp.full_like(end, -1) if loop or destinations else lax.iota(jnp.int32, count)
        tiles = jnp.pad(queries, (spare, (0, 0))).reshape(-1, _TILE, queries.shape[1]).mT
        ranges = (jnp.pad(each, spare) for each in (begin, end, excluded))
        [found] = _Nearest(k)(_Clouds(jnp.pad(points.T, ((0, 0), (0, OVERREAD))), tiles, *ranges), backend)
        ranks = query_index.at[query_index].set(lax.iota(jnp.int32, count), unique_indices=True)
        rows = jnp.where(found[ranks] < 0, -1, index[jnp.maximum(found[ranks], 0)])
    ends = rows.ravel(), lax.broadcasted_iota(jnp.int32, rows.shape, 0).ravel()
    return prepare(ends, (len(points), count), sorted=True)


@dataclasses.dataclass(frozen=True)
class _Nearest(Search):
    k: int

    def shapes(self, operands: _Clouds) -> list[tuple[int, ...]]:
        return [(operands.begin.shape[-1], self.k)]

    def in_kernels(self, operands: _Clouds, run: Run, is_gpu: bool) -> Sequence[Array]:
        _, features, stride = operands.points.shape
        code = "nearest.h", "Clouds", f"Nearest<{features}, {self.k}>"
        return run("jgs_nearest", code, operands.queries.shape[1], operands, self.shapes(operands), [stride])

    def in_jax(self, operands: _Clouds) -> Sequence[Array]:
        points, tiles, *ranges = operands
        size = _TILE * _TILES_IN_JAX

        def search(block: list[Array]) -> Array:
            queries, begin, end, excluded = block
            lowest = jnp.where(begin < end, begin, MAX_COUNT).min()

            def merge(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                first, best, found = state
                candidates = first + lax.broadcasted_iota(jnp.int32, (size, OVERREAD), 1)
                apart = lax.dynamic_slice_in_dim(points, first, OVERREAD, 1)[None] - queries[..., None]
                distances = (apart**2).sum(1)
                is_eligible = (candidates >= begin) & (candidates < end) & (candidates != excluded)
                scores = jnp.where(is_eligible & (distances < jnp.inf), -distances, -jnp.inf)
                best, kept = lax.top_k(jnp.hstack([best, scores]), self.k)
                return first + OVERREAD, best, jnp.take_along_axis(jnp.hstack([found, candidates]), kept, 1)

            empty = jnp.full((size, self.k), -jnp.inf, points.dtype), jnp.full((size, self.k), -1, jnp.int32)
            return lax.while_loop(lambda state: state[0] < end.max(), merge, (lowest, *empty))[2]

        blocks = [tiles.mT.reshape(-1, size, len(points)), *(each.reshape(-1, size, 1) for each in ranges)]
        return [lax.map(search, blocks).reshape(-1, self.k)]
