"""Builds a `Graph` in NumPy, for loaders. It has the leaves that `build` gives `prepare`, value for value."""

from typing import Any

import numpy as np

from jgs._backends.gpu.schedule import bounds_on_host, order_on_host
from jgs._graph.build import scheduled
from jgs._graph.graph import Graph
from jgs._graph.indices import as_node_counts
from jgs._structure import Edges, Ordering


def prepare_on_host(edge_index: Any, num_nodes: int | tuple[int, int]) -> Graph:
    """`jgs.prepare` for int32 `[2, E]` edges that are in range, apart from padding with -1 at both ends."""
    (sources, destinations), (num_sources, num_destinations) = edge_index, as_node_counts(num_nodes)
    forward = scheduled(order_on_host(destinations, sources, num_destinations), order_on_host, np)
    reverse = order_on_host(sources, destinations, num_sources)
    # A schedule depends only on the rows' lengths, which an undirected graph has the same both ways.
    if np.array_equal(forward.stop, reverse.stop):
        reverse = reverse._replace(schedule=forward.schedule)
    else:
        reverse = scheduled(reverse, order_on_host, np)
    return _as_graph(sources, destinations, forward, reverse, prepared=True)._packed()


def block_on_host(sources: Any, destinations: Any, num_nodes: tuple[int, int]) -> Graph:
    """A `Graph` for a sampled block, whose edges are sorted by destination with the padding last.

    It serves one step, so it gets no schedules: a GPU makes those far sooner than NumPy would.
    """
    rows: Any = np.where(destinations < 0, np.int32(num_nodes[1]), destinations)
    forward = Ordering(*bounds_on_host(rows, num_nodes[1]), rows, sources, None)
    reverse = order_on_host(sources, destinations, num_nodes[0])
    return _as_graph(sources, destinations, forward, reverse, prepared=False)


def _as_graph(
    sources: Any, destinations: Any, forward: Ordering, reverse: Ordering, *, prepared: bool
) -> Graph:
    degrees = forward.stop - forward.start, reverse.stop - reverse.start
    counts = len(reverse.start), len(forward.start)
    return Graph(Edges(sources, destinations, *degrees, forward, reverse, *counts, prepared=prepared))
