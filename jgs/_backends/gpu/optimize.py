"""`Backend.optimize` on a GPU, which reuses sources in the L2 cache or on the tensor cores."""

import dataclasses
from typing import Any

import numpy as np

from jgs._backends import locality
from jgs._backends.gpu import rescheduling, sharing
from jgs._structure import Edges, Ordering

# With fewer sources, a slab of the features fits the L2 cache of an H100 in any order.
_FEWEST_SOURCES = 1 << 18


def optimize(edges: Edges) -> Edges:
    matrices = locality.adjacency(edges), locality.adjacency(edges.T)
    is_small = max(edges.num_sources, edges.num_destinations) <= sharing.CANDIDATES
    orders = [None, None] if is_small else locality.better_orders(*matrices)
    forward, reverse = map(_improved, (edges.ordering, edges.reverse_ordering), matrices, orders)
    return dataclasses.replace(edges, ordering=forward, reverse_ordering=reverse)


def _improved(ordering: Any, matrix: Any, order: np.ndarray | None) -> Ordering:
    if ordering.schedule is None:
        return ordering
    runs = rescheduling.trimmed(ordering.schedule)
    if order is not None and matrix.shape[1] >= _FEWEST_SOURCES:
        runs = rescheduling.reordered(runs, order)
    return ordering._replace(schedule=runs, shared=sharing.plan(matrix, order))
