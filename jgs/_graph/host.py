"""Builds a `Graph` in NumPy, for loaders. It has the leaves that `build` gives `prepare`, value for value."""

import numpy as np

from jgs._backends.gpu import schedule
from jgs._backends.gpu.schedule import order_on_host
from jgs._graph.graph import Graph
from jgs._structure import Edges


def prepare_on_host(edge_index: np.ndarray, num_nodes: int) -> Graph:
    """`jgs.prepare` for an int32 `[2, E]` array that is in range, apart from padding with -1 at both ends."""
    sources, destinations = edge_index
    forward, reverse = (
        order_on_host(destinations, sources, num_nodes),
        order_on_host(sources, destinations, num_nodes),
    )
    if num_nodes and len(sources) and schedule.fits(forward):
        forward = forward._replace(schedule=schedule.make(forward, order_on_host, np))
        # A schedule depends only on the rows' lengths, which an undirected graph has the same both ways.
        is_same = np.array_equal(forward.stop, reverse.stop)
        reverse = reverse._replace(
            schedule=forward.schedule if is_same else schedule.make(reverse, order_on_host, np)
        )
    edges = Edges(
        sources=sources,
        destinations=destinations,
        in_degree=forward.stop - forward.start,
        out_degree=reverse.stop - reverse.start,
        ordering=forward,
        reverse_ordering=reverse,
        num_sources=num_nodes,
        num_destinations=num_nodes,
        prepared=True,
    )
    return Graph(edges)._packed()
