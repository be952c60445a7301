"""Finds an order of the rows in which neighbouring rows read the same sources, so that caches hold those.

There are two candidates. Label propagation finds the communities of a social network, and the reverse
Cuthill-McKee order follows a mesh or a road network. Each is judged by how many distinct sources a stretch of
rows reads. All of this runs on the host, and depends on nothing but the edges.
"""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from jgs._structure import Edges

# Each node takes the most frequent label among this many of its neighbours, this many times.
_VOTERS, _ROUNDS = 16, 12
# The votes of this many nodes are counted at a time, which keeps them in the cache.
_CHUNK = 1 << 13
# Graphs of a higher mean degree have a small diameter, so a breadth-first order cannot help them.
_DENSEST_MESH = 48
# An order is judged on up to this many stretches of this many rows.
_STRETCHES, _STRETCH_ROWS = 64, 1024
# A new order scatters the rows of the result. It must reduce the rows read and written to this share.
_WORTHWHILE = 0.6


def adjacency(edges: Edges) -> Any:
    """A CSR matrix with a row for each destination, which lists its sources in the order of its edges."""
    assert edges.ordering is not None
    source = np.asarray(edges.ordering.source)[positions(edges)]
    bounds = np.pad(np.cumsum(edges.in_degree, dtype=np.int32), (1, 0))
    shape = edges.num_destinations, edges.num_sources
    return scipy.sparse.csr_array((np.ones(len(source), bool), source, bounds), shape)


def positions(edges: Edges) -> np.ndarray:
    """Which positions of the ordering hold an edge."""
    assert edges.ordering is not None
    row, source = np.asarray(edges.ordering.row), np.asarray(edges.ordering.source)
    return (row >= 0) & (row < edges.num_destinations) & (source >= 0) & (source < edges.num_sources)


def better_orders(forward: Any, reverse: Any) -> list[np.ndarray | None]:
    """The rows of each matrix in a better order, or None where their own order is about as good."""
    candidates = [_by_labels(forward, reverse)]
    if forward.nnz < _DENSEST_MESH * max(forward.shape):
        candidates.append(_breadth_first(forward, reverse))
    chosen: list[np.ndarray | None] = []
    for matrix, orders in zip((forward, reverse), zip(*candidates, strict=True), strict=True):
        moved = [_rows_moved(matrix, order) for order in orders]
        is_better = min(moved) < _WORTHWHILE * _rows_moved(matrix, np.arange(matrix.shape[0]))
        chosen.append(orders[np.argmin(moved)] if is_better else None)
    return chosen


def _rows_moved(matrix: Any, order: np.ndarray) -> float:
    """For each edge, how many rows are read or written if the cache holds the sources of one stretch."""
    firsts = np.arange(0, len(order), _STRETCH_ROWS)
    firsts = np.random.default_rng(0).permutation(firsts)[:_STRETCHES]
    stretches = [matrix[order[first : first + _STRETCH_ROWS]] for first in firsts]
    moved = sum(len(np.unique(rows.indices)) + rows.shape[0] for rows in stretches)
    return moved / max(sum(rows.nnz for rows in stretches), 1)


def _breadth_first(forward: Any, reverse: Any) -> tuple[np.ndarray, np.ndarray]:
    """Sources and destinations count as different nodes, so this serves any graph."""
    count = forward.shape[0]
    both = scipy.sparse.block_array([[None, forward], [reverse, None]], format="csr")
    order = csgraph.reverse_cuthill_mckee(both, symmetric_mode=True)
    return order[order < count], order[order >= count] - count


def _by_labels(forward: Any, reverse: Any) -> tuple[np.ndarray, np.ndarray]:
    """Labels go from the sources to the destinations and back, so this serves any graph."""
    of_sources = np.random.default_rng(0).permutation(reverse.shape[0]).astype(np.int32)
    forward_voters, reverse_voters = _voters(forward), _voters(reverse)
    for _ in range(_ROUNDS):
        of_destinations = _most_frequent(of_sources, forward_voters)
        of_sources = _most_frequent(of_destinations, reverse_voters)
    return np.argsort(of_destinations, kind="stable"), np.argsort(of_sources, kind="stable")


def _voters(matrix: Any) -> list[np.ndarray]:
    """For each chunk of rows, `[_VOTERS, rows]` sources that are spread evenly over each row, or -1."""
    start, length, chunks = matrix.indptr[:-1], np.diff(matrix.indptr), []
    for first in range(0, len(start), _CHUNK):
        rows = slice(first, first + _CHUNK)
        offsets = np.arange(_VOTERS)[:, None] * np.maximum(length[rows], _VOTERS) // _VOTERS
        sources = matrix.indices.take(start[rows] + offsets, mode="clip")
        chunks.append(np.where(offsets < length[rows], sources, -1))
    return chunks


def _most_frequent(labels: np.ndarray, voters: list[np.ndarray]) -> np.ndarray:
    """A tie goes to the highest label, and a row without edges gets -1."""
    labels, winners = np.append(labels, np.int32(-1)), []
    for chunk in voters:
        votes = labels[chunk]
        counts = sum((votes == one).view(np.uint8) for one in votes) * (votes >= 0)
        winners.append(np.where(counts == counts.max(0), votes, -1).max(0))
    return np.concatenate(winners)
