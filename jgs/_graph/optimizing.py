"""`optimize`: a search, on the host, for the fastest way to go through one graph's edges."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np

from jgs import _backends
from jgs._graph.graph import Graph
from jgs._graph.indices import is_concrete
from jgs._graph.reading import prepare
from jgs._structure import Window, as_array

# On an optimised graph, GCN sums a node's self-loops and subtracts them again. More would cost it precision.
_MOST_REPEATED_LOOPS = 16


def optimize(graph: Graph, *, backend: str = "auto") -> Graph:
    """Makes aggregation faster on a graph that stays the same for many steps. Call it once, outside `jit`.

    It looks for an order of the rows in which the caches hold the sources that they read, which helps large
    graphs with communities, and meshes whose nodes are numbered at random. On a GPU it also looks for rows
    with many sources in common, as dense graphs have, and gives their unweighted sums and means to the
    tensor cores. Where neither pays, little changes. The search can take tens of seconds on tens of
    millions of edges, and the result can hold up to two more indices for each edge in each direction.

    Nodes and edges keep their numbers. Results are the same up to rounding, and have the same bits in every
    run. A NaN or an infinity still reaches only its own neighbours.

    The shapes of the result depend on the edges, so each optimised graph compiles anew and cannot be stacked
    with others. `with_self_loops` drops most of the gain, so call that first. A graph in which a node has
    over 16 self-loops, as when `(0, 0)` pads the edges, is returned as it is.

    Args:
        graph: from `prepare`, and not split between devices.
        backend: the back end to optimise for. The result works on all of them.

    >>> graph = jgs.optimize(jgs.prepare(jnp.array([[0, 1, 2], [1, 1, 0]]), 3))
    >>> jgs.gather_segment_reduce(jnp.array([1.0, 2.0, 4.0]), graph).tolist()
    [4.0, 3.0, 0.0]
    """
    _backends.check_name(backend)
    if not isinstance(graph, Graph):
        raise TypeError(f"optimize takes a Graph from jgs.prepare, but got a {type(graph).__name__}.")
    leaves = jax.tree.leaves(graph)
    if not all(map(is_concrete, leaves)):
        raise TypeError("optimize reads the edges, but the Graph is traced. Call it outside jit and vmap.")
    if graph._single("graph").split_over:
        raise ValueError("optimize needs all edges on one device, but the Graph is split between devices.")
    sharding, platform = getattr(leaves[0], "sharding", None), _backends.default_platform()
    if sharding is not None and next(iter(sharding.device_set)).platform == "cpu":
        platform = "cpu"
    on_host = jax.device_get(prepare(graph, (graph.num_sources, graph.num_destinations)))
    edges, counts = jax.tree.map(as_array, on_host._unpacked(), is_leaf=lambda node: isinstance(node, Window))
    # A false `sorted=True` leaves every degree at -1.
    if edges.ordering is None or edges.reverse_ordering is None or edges.in_degree.sum() <= 0:
        return graph
    loops = edges.sources[(edges.sources == edges.destinations) & edges.exists]
    if np.bincount(loops, minlength=1).max() > _MOST_REPEATED_LOOPS:
        return graph
    # This drops what an earlier call has added.
    forward, reverse = (each.with_sources(each.source) for each in (edges.ordering, edges.reverse_ordering))
    edges = dataclasses.replace(edges, ordering=forward, reverse_ordering=reverse)
    chosen = _backends.preferred(platform) if backend == "auto" else _backends.load(backend)
    optimized = Graph(chosen.optimize(edges), counts)._packed()
    return jax.device_put(optimized, sharding if getattr(leaves[0], "committed", False) else None)
