"""`sample_negatives`: destinations that a source has no edge to.

If the draws are few, each is repeated until it hits no edge (rejection sampling). Otherwise, and for a draw
that keeps hitting one, it picks the k-th destination without an edge, which takes a sort of all edges.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jgs._graph import Graph, links
from jgs._graph.build import in_range
from jgs._graph.indices import as_count
from jgs._graph.lookup import search, take
from jgs._sampling.arguments import as_ids, check_graph, check_key
from jgs._sharding.mesh import vary_alike
from jgs._structure import Edges

_MOST_TRIES = 16


def sample_negatives(key: Array, graph: Graph, sources: ArrayLike, count: int) -> Array:
    """Draws destinations uniformly from those that each source has no edge to. Works under `jit` and `vmap`.

    The draws are independent, so they may repeat. A node without a self-loop may draw itself. Outside `vmap`,
    the time follows the draws, unless a source has edges to most destinations.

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
    edges, shape = graph._edges, (len(sources), count)
    sources = in_range(sources, graph.num_sources)[:, None]
    reads = len(sources) * count * max(links.BLOCK, edges.num_edges // max(graph.num_destinations, 1))
    if not 0 < reads < edges.num_edges:
        return _by_rank(key, edges, sources, count)

    def is_open(kept: Array) -> Array:
        return (sources >= 0) & (kept < 0)

    def draw_again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tries, kept = state
        drawn = jax.random.randint(jax.random.fold_in(key, tries), shape, 0, edges.num_destinations, "i4")
        found = links.scan(graph._edges, jnp.where(is_open(kept), sources, -1).ravel(), drawn.ravel())
        return tries + 1, jnp.where(is_open(kept) & (found.reshape(shape) < 0), drawn, kept)

    def finish(kept: Array) -> Array:
        ranked = _by_rank(jax.random.fold_in(key, _MOST_TRIES), graph._edges, sources, count)
        return jnp.where(is_open(kept), ranked, kept)

    kept = jnp.full(shape, -1, jnp.int32)
    tries, kept, *_ = vary_alike([jnp.int32(0), kept, key, sources, edges.destinations])
    _, kept = lax.while_loop(
        lambda state: is_open(state[1]).any() & (state[0] < _MOST_TRIES), draw_again, (tries, kept)
    )
    return lax.cond(is_open(kept).any(), finish, lambda kept: kept, kept)


def _by_rank(key: Array, edges: Edges, sources: Array, count: int) -> Array:
    start, stop, ends, _ = links.distinct_neighbors(edges)
    low, high = take(start, sources), take(stop, sources)
    eligible = jnp.where(sources >= 0, edges.num_destinations - (high - low), 0)
    rank = jax.random.randint(key, (len(sources), count), 0, eligible, jnp.int32)
    # A draw moves up by one for each neighbour that has no more eligible nodes before it than the draw.
    skipped = search(ends - lax.iota(jnp.int32, len(ends)), low, high, rank - low + 1) - low
    return jnp.where(eligible > 0, rank + skipped, -1)
