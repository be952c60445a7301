"""Builds a `Graph` in NumPy, for loaders. It has the leaves that `build` gives `prepare`, value for value."""

from typing import Any

import numpy as np

from jgs._backends.gpu import schedule
from jgs._graph.graph import Graph
from jgs._structure import Edges, Ordering


def prepare_on_host(edge_index: np.ndarray, num_nodes: int) -> Graph:
    """`jgs.prepare` for an int32 `[2, E]` array that is in range, apart from padding with -1 at both ends."""
    sources, destinations = edge_index
    forward, reverse = _order(destinations, sources, num_nodes), _order(sources, destinations, num_nodes)
    if num_nodes and len(sources) and schedule.fits(forward):
        forward = forward._replace(schedule=schedule.make(forward, _order, prepared=True, xp=np))
        # A schedule depends only on the rows' lengths, which an undirected graph has the same both ways.
        is_same = np.array_equal(forward.stop, reverse.stop)
        reverse = reverse._replace(
            schedule=forward.schedule if is_same else schedule.make(reverse, _order, prepared=True, xp=np)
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
    return Graph(edges)


def _order(rows: Any, sources: Any, num_rows: int) -> Ordering:
    """`Backend.order` in NumPy, whose stable sort is a radix sort for keys of up to 16 bits."""
    keys: Any = np.where(rows < 0, num_rows, rows)
    edge: Any = keys.astype(np.min_scalar_type(num_rows)).argsort(kind="stable")
    bounds: Any = np.zeros(num_rows + 1, np.int32)
    np.bincount(keys, minlength=num_rows)[:num_rows].cumsum(out=bounds[1:])
    source = None if sources is None else sources.take(edge)
    return Ordering(bounds[:-1], bounds[1:], keys.take(edge), source, edge.astype(np.int32))
