"""Assigns a row of the sample to each source that a hop drew, and makes the hop's `Graph`."""

import jax.numpy as jnp
from jax import Array, lax

from jgs._graph import Graph
from jgs._primitives import arrays
from jgs._primitives.order import order
from jgs._sampling.lookup import first_places, take
from jgs._structure import Edges, Ordering, Schedule

# Up to this fanout, a GPU kernel sums each destination's edges in one go, and has no partial sums to merge.
_LONGEST_RUN = 32


def add_rows(nodes: Array, drawn: Array, room: int, num_nodes: int) -> tuple[Array, Array]:
    """Appends `room` rows to `nodes`, for the new ones among the `[len(nodes), fanout]` nodes that are drawn.

    Returns the longer `nodes`, and each drawn node's row, which is -1 if it is padding or found no room. New
    nodes get their rows in the order in which they were drawn.
    """
    known, ids = len(nodes), drawn.ravel()
    first = first_places(jnp.concatenate([nodes, ids]), num_nodes)[known:] - known  # negative if known
    is_new = (ids >= 0) & (first == lax.iota(jnp.int32, len(ids)))
    number = jnp.cumsum(is_new, dtype=jnp.int32) - 1
    added = arrays.add(
        jnp.full(room, -1, jnp.int32), jnp.where(is_new, number, room), ids + 1, axis=0, backend="xla"
    )
    rows = known + jnp.where(first < 0, first, take(number, first)).reshape(drawn.shape)
    # A seed that is repeated has several rows, and its self-loop must not join two of them.
    rows = jnp.where(drawn == nodes[:, None], lax.broadcasted_iota(jnp.int32, drawn.shape, 0), rows)
    return jnp.concatenate([nodes, added]), jnp.where((drawn >= 0) & (rows < known + room), rows, -1)


def as_block(rows: Array, num_sources: int, is_broken: Array | None) -> Graph:
    """The `Graph` with an edge from `rows[d, j]` to `d` in each slot.

    The slots are already in the order of their destinations, so the forward ordering needs no sort. The
    reverse ordering does, but under `jit` that runs only if a gradient reads it.

    `is_broken` is None unless the sampled graph was prepared with `sorted=True`. It is True if that promise
    was false, and the block is then marked in the same way.
    """
    (num_destinations, fanout), sources = rows.shape, rows.ravel()
    row = lax.broadcasted_iota(jnp.int32, rows.shape, 0).ravel()
    destinations = jnp.where(sources >= 0, row, -1)
    each = lax.iota(jnp.int32, num_destinations)
    forward = Ordering(each * fanout, (each + 1) * fanout, row, sources, None)
    reverse = order(sources, destinations, num_sources)
    in_degree = jnp.sum(rows >= 0, axis=1, dtype=jnp.int32)
    if is_broken is not None:
        forward, reverse = forward.marked(is_broken), reverse.marked(is_broken)
        in_degree = jnp.where(is_broken, -1, in_degree)
    if fanout <= _LONGEST_RUN:
        runs = Schedule(forward.start, forward.stop - forward.start, each, None, None, None)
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
        promised=is_broken is not None,
    )
    return Graph(edges)
