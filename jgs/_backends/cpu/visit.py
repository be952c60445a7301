"""`Backend.optimize` on a CPU, which visits the rows in an order that keeps their sources in the cache."""

import dataclasses
from typing import Any

import numpy as np

from jgs._structure import Edges, Ordering, Visit

# With fewer sources, a table of 128 features fits the second-level cache in any order.
_FEWEST_SOURCES = 1 << 12


def optimize(edges: Edges) -> Edges:
    from jgs._backends import locality  # It imports SciPy's graph algorithms, which takes a while.

    if max(edges.num_sources, edges.num_destinations) < _FEWEST_SOURCES:
        return edges
    forward, reverse = locality.better_orders(locality.adjacency(edges), locality.adjacency(edges.T))
    return dataclasses.replace(
        edges,
        ordering=_with_visit(edges.ordering, forward),
        reverse_ordering=_with_visit(edges.reverse_ordering, reverse),
    )


def _with_visit(ordering: Any, order: np.ndarray | None) -> Ordering:
    """Each row keeps the order of its edges, and so its bits."""
    if order is None:
        return ordering
    length = (ordering.stop - ordering.start)[order]
    stop = np.cumsum(length, dtype=np.int32)
    start = stop - length
    # The positions after the last row belong to none, and may hold anything.
    old = np.arange(len(ordering.row), dtype=np.int32)
    old[: stop[-1]] += np.repeat(ordering.start[order] - start, length)
    edge = old if ordering.edge is None else ordering.edge[old]
    parts: list[Any] = [start, stop, ordering.source[old], edge, order.astype(np.int32)]
    return ordering._replace(visit=Visit(*parts))
