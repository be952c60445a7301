"""Finds pairs of nodes among the edges.

A few pairs each *scan* the edges of one end. For many, it is quicker to sort each source's destinations once.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._graph.build import in_range
from jgs._graph.lookup import search, take
from jgs._primitives.order import order
from jgs._sharding import explicit
from jgs._sharding.mesh import vary_alike
from jgs._structure import MAX_COUNT, Edges

# A scan reads rows in blocks of this many edges.
BLOCK = 32


def check_whole(edges: Edges) -> None:
    if explicit.edge_axes(edges) or edges.split_over:
        raise ValueError(
            "The edges of graph are split between devices, but all of a node's edges are needed. Give each "
            "device the whole graph, and split the seeds."
        )


def distinct_neighbors(edges: Edges) -> tuple[Array, Array, Array, Array]:
    """Sorts each source's destinations, and keeps the first of any repeated edges.

    Returns each source's start and stop, and the destination and the edge's id at each position.
    """
    forward = edges.ordering
    assert forward and forward.source is not None
    # The edges are in the order of their destinations, and the sort is stable.
    _, _, rows, ends, first, *_ = order(forward.source, forward.row, edges.num_sources)
    assert ends is not None and first is not None
    rows = jnp.where((jnp.diff(rows, prepend=-1) == 0) & (jnp.diff(ends, prepend=-1) == 0), -1, rows)
    start, stop, _, ends, second, *_ = order(rows, ends, edges.num_sources)
    assert ends is not None and second is not None
    ids = take(first, second)
    return start, stop, ends, ids if forward.edge is None else take(forward.edge, ids)


def scan(edges: Edges, sources: Array, destinations: Array) -> Array:
    """`find` for pairs that are in range or -1. Its time follows the lesser degree of each pair."""
    forward, reverse = edges.ordering, edges.reverse_ordering
    assert forward and reverse
    is_forward, start, length = _shorter_rows(edges, sources, destinations)
    blocks = -(-length // BLOCK)
    stops, lanes = jnp.cumsum(blocks, dtype=jnp.int32), lax.iota(jnp.int32, 2 * len(sources))

    def read(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """The blocks of all pairs are numbered consecutively, and this reads the next ones."""
        block = state[0] + lanes
        pair = jnp.minimum(jnp.searchsorted(stops, block, "right", method="scan_unrolled"), len(stops) - 1)
        offsets = ((block - take(stops - blocks, pair)) * BLOCK)[:, None] + lax.iota(jnp.int32, BLOCK)[None]
        positions, first = take(start, pair)[:, None] + offsets, state[1]
        for rows, wanted, is_shorter in (forward, sources, is_forward), (reverse, destinations, ~is_forward):
            assert rows.source is not None
            is_read = offsets < take(jnp.where(is_shorter, length, 0), pair)[:, None]
            hit = is_read & (
                take(rows.source, jnp.where(is_read, positions, 0)) == take(wanted, pair)[:, None]
            )
            ids = positions if rows.edge is None else take(rows.edge, jnp.where(hit, positions, 0))
            first = first.at[pair].min(jnp.where(hit, ids, MAX_COUNT).min(1))
        return state[0] + len(lanes), first

    number, none, _ = vary_alike([jnp.int32(0), jnp.full_like(stops, MAX_COUNT), stops])
    _, first = lax.while_loop(lambda state: state[0] < stops[-1], read, (number, none))
    return jnp.where(first < MAX_COUNT, first, -1)


def _shorter_rows(edges: Edges, sources: Array, destinations: Array) -> tuple[Array, Array, Array]:
    """For each pair: whether its destination's row is the shorter, and the shorter one's start and length."""
    forward, reverse = edges.ordering, edges.reverse_ordering
    assert forward and reverse
    starts = take(forward.start, destinations), take(reverse.start, sources)
    lengths = take(forward.stop, destinations) - starts[0], take(reverse.stop, sources) - starts[1]
    is_forward, exists = lengths[0] <= lengths[1], (sources >= 0) & (destinations >= 0)
    return is_forward, jnp.where(is_forward, *starts), jnp.where(exists, jnp.minimum(*lengths).clip(0), 0)


@jax.jit
def find(graph: Any, sources: Array, destinations: Array) -> Array:
    """`Graph.find_edges`."""
    edges = graph._edges
    pairs = in_range(sources, edges.num_sources), in_range(destinations, edges.num_destinations)
    if not 0 < len(sources) * BLOCK < edges.num_edges:
        return _bisect(edges, *pairs)
    reads = _shorter_rows(edges, *pairs)[2].sum(dtype=jnp.float32)
    # Each branch unpacks the graph, since XLA would copy the slices that a branch is given.
    return lax.cond(
        reads < edges.num_edges, lambda: scan(graph._edges, *pairs), lambda: _bisect(graph._edges, *pairs)
    )


def _bisect(edges: Edges, sources: Array, destinations: Array) -> Array:
    start, stop, ends, ids = distinct_neighbors(edges)
    low = take(start, sources)
    high = jnp.where(sources >= 0, take(stop, sources), low)
    position = search(ends, low, high, destinations)
    return jnp.where((position < high) & (take(ends, position) == destinations), take(ids, position), -1)
