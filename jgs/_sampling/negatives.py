"""`sample_negatives`: destinations that a source has no edge to."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jgs._graph import Graph
from jgs._graph.build import in_range
from jgs._graph.indices import as_count
from jgs._graph.links import distinct_neighbors
from jgs._graph.lookup import search, take
from jgs._sampling.arguments import as_ids, check_graph, check_key


def sample_negatives(key: Array, graph: Graph, sources: ArrayLike, count: int) -> Array:
    """Draws destinations uniformly from those that each source has no edge to. Works under `jit` and `vmap`.

    The draws are independent, so they may repeat. A node without a self-loop may draw itself. A call passes
    over the edges as `Graph.find_edges` does, so on a large graph, draw for many steps at once.

    Args:
        key: a JAX random key.
        graph: from `jgs.prepare`, and whole on each device. It may be bipartite.
        sources: `[B]` node ids, which may repeat. One out of range is padding.
        count: how many to draw for each.

    Returns:
        int32 `[B, count]`, with -1 for padding and for a source that has an edge to every destination.

    >>> graph = jgs.prepare(jnp.array([[0, 1, 1], [0, 0, 1]]), 2)
    >>> jgs.sample_negatives(jax.random.key(0), graph, jnp.array([0, 1]), 3).tolist()
    [[1, 1, 1], [-1, -1, -1]]
    """
    check_key(key)
    check_graph(graph)
    return _draw(key, graph, as_ids(sources, graph.num_sources, "sources"), as_count(count, "count"))


@functools.partial(jax.jit, static_argnames="count")
def _draw(key: Array, graph: Graph, sources: Array, count: int) -> Array:
    start, stop, ends, _ = distinct_neighbors(graph._edges)
    sources = in_range(sources, graph.num_sources)[:, None]
    low, high = take(start, sources), take(stop, sources)
    eligible = jnp.where(sources >= 0, graph.num_destinations - (high - low), 0)
    rank = jax.random.randint(key, (len(sources), count), 0, eligible, jnp.int32)
    # A draw moves up by one for each neighbour that has no more eligible nodes before it than the draw.
    skipped = search(ends - lax.iota(jnp.int32, len(ends)), low, high, rank - low + 1) - low
    return jnp.where(eligible > 0, rank + skipped, -1)
