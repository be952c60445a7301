"""Assigns a row of the sample to each source that a hop drew, and makes the hop's `Graph`."""

import jax.numpy as jnp
from jax import Array, lax

from jgs._graph import Graph
from jgs._graph.lookup import first_positions, take
from jgs._graph.typed import Relation
from jgs._primitives import arrays
from jgs._primitives.order import order
from jgs._structure import Edges, Ordering, Schedule

# Up to this fanout, a GPU kernel sums each destination's edges in one go, and has no partial sums to merge.
_LONGEST_RUN = 32


def add_rows(
    nodes: Array, drawn: dict[Relation, Array], room: int, num_nodes: int
) -> tuple[Array, dict[Relation, Array]]:
    """Appends `room` rows to `nodes`, for the new ones among those that the relations have drawn.

    Returns the longer `nodes`, and each drawn node's row, which is -1 if it is padding or found no room. New
    nodes get their rows in the order in which they were drawn.
    """
    known, ids = len(nodes), jnp.concatenate([sources.ravel() for sources in drawn.values()])
    first = first_positions(jnp.concatenate([nodes, ids]), num_nodes)[known:] - known  # negative if known
    is_new = (ids >= 0) & (first == lax.iota(jnp.int32, len(ids)))
    number = jnp.cumsum(is_new, dtype=jnp.int32) - 1
    added = arrays.add(
        jnp.full(room, -1, jnp.int32), jnp.where(is_new, number, room), ids + 1, axis=0, backend="xla"
    )
    flat = known + jnp.where(first < 0, first, take(number, first))
    rows, start = {}, 0
    for relation, sources in drawn.items():
        found, start = flat[start : start + sources.size].reshape(sources.shape), start + sources.size
        # A seed that is repeated has several rows, and its self-loop must not join two of them.
        if relation[0] == relation[2]:
            destinations = lax.broadcasted_iota(jnp.int32, sources.shape, 0)
            found = jnp.where(sources == nodes[:, None], destinations, found)
        rows[relation] = jnp.where((sources >= 0) & (found < known + room), found, -1)
    return jnp.concatenate([nodes, added]), rows


def as_block(rows: Array, num_sources: int, sampled: Graph) -> Graph:
    """The `Graph` with an edge from `rows[d, j]` to `d` for each draw `j`.

    The draws are already in the order of their destinations, so the forward ordering needs no sort. The
    reverse ordering does, but under `jit` that runs only if a gradient reads it.

    If the `sampled` graph was prepared with a false `sorted=True`, the block is marked in the same way.
    """
    (num_destinations, fanout), sources = rows.shape, rows.ravel()
    row = lax.broadcasted_iota(jnp.int32, rows.shape, 0).ravel()
    destinations = jnp.where(sources >= 0, row, -1)
    nodes = lax.iota(jnp.int32, num_destinations)
    forward = Ordering(nodes * fanout, (nodes + 1) * fanout, row, sources, None)
    reverse = order(sources, destinations, num_sources)
    in_degree = jnp.sum(rows >= 0, axis=1, dtype=jnp.int32)
    if sampled._edges.promised:
        is_broken = jnp.any(sampled.in_degree[:1] < 0)
        forward, reverse = forward.marked(is_broken), reverse.marked(is_broken)
        in_degree = jnp.where(is_broken, -1, in_degree)
    if fanout <= _LONGEST_RUN:
        runs = Schedule(forward.start, forward.stop - forward.start, nodes, None, None, None)
        forward = forward._replace(schedule=runs)
    edges = Edges(
        sources=sources,
        destinations=destinations,
        in_degree=in_degree,
        out_degree=reverse.stop - reverse.start,
        ordering=forward,
        reverse_ordering=reverse,
        num_sources=num_sources,
        num_destinations=num_destinations,
        prepared=False,
        promised=sampled._edges.promised,
    )
    return Graph(edges)
