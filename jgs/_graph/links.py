"""Finds pairs of nodes among the edges, by binary search in each source's ascending destinations."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._graph.build import in_range
from jgs._graph.lookup import search, take
from jgs._primitives.order import order
from jgs._sharding import explicit
from jgs._structure import Edges

# Each source's start and stop, and the destination and the edge's id at each position.
Neighbors = tuple[Array, Array, Array, Array]


def check_whole(edges: Edges) -> None:
    if explicit.edge_axes(edges) or edges.split_over:
        raise ValueError(
            "The edges of graph are split between devices, but all of a node's edges are needed. Give each "
            "device the whole graph, and split the seeds."
        )


def distinct_neighbors(edges: Edges) -> Neighbors:
    """Each source's destinations in ascending order, with the first of any repeated edges."""
    forward, reverse = edges.ordering, edges.reverse_ordering
    assert forward and reverse and forward.source is not None and reverse.source is not None

    def as_they_are() -> Neighbors:
        ids = lax.iota(jnp.int32, edges.num_edges) if reverse.edge is None else reverse.edge
        return reverse.start, reverse.stop, ends, ids

    def by_sorting() -> Neighbors:
        # The edges are in the order of their destinations, and the sort is stable.
        _, _, rows, ends, first, *_ = order(sources, forward.row, edges.num_sources)
        assert ends is not None and first is not None
        rows = jnp.where((jnp.diff(rows, prepend=-1) == 0) & (jnp.diff(ends, prepend=-1) == 0), -1, rows)
        start, stop, _, ends, second, *_ = order(rows, ends, edges.num_sources)
        assert ends is not None and second is not None
        ids = take(first, second)
        return start, stop, ends, ids if forward.edge is None else take(forward.edge, ids)

    sources, rows, ends = forward.source, reverse.row, reverse.source
    is_amiss = (rows[1:] == rows[:-1]) & (ends[1:] <= ends[:-1]) & (rows[1:] < edges.num_sources)
    has_holes = jnp.any(reverse.stop - reverse.start != edges.out_degree)
    return lax.cond(has_holes | jnp.any(is_amiss), by_sorting, as_they_are)


@jax.jit
def find(edges: Edges, sources: Array, destinations: Array) -> Array:
    start, stop, ends, ids = distinct_neighbors(edges)
    sources, destinations = (
        in_range(sources, edges.num_sources),
        in_range(destinations, edges.num_destinations),
    )
    low = take(start, sources)
    high = jnp.where(sources >= 0, take(stop, sources), low)
    position = search(ends, low, high, destinations)
    return jnp.where((position < high) & (take(ends, position) == destinations), take(ids, position), -1)
