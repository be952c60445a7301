"""Draws edges on the host, from an `edge_index` that may be a memory map larger than the memory.

The edges are read a chunk at a time, and a large index of them is kept in a temporary file.
"""

import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jgs._graph.indices import narrow, warn_of_lost_ids
from jgs._sampling.arguments import ALL

_CHUNK = 1 << 18
# Floyd's algorithm compares all pairs of a node's draws. Past this fanout, one call for each node is faster.
_ALL_PAIRS = 256
_THRESHOLDS = np.r_[0, 1 << np.arange(31, dtype=np.int64)]


def chunks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK, length)) for start in range(0, length, _CHUNK))


def _joined(parts: Iterable[np.ndarray], length: int, dtype: Any) -> np.ndarray:
    """Joins chunks, in a file unless there is only one. The file goes when the array does."""
    if length <= _CHUNK:
        return np.concatenate(list(parts), dtype=dtype)
    with tempfile.TemporaryFile() as file:
        file.writelines(part.astype(dtype).data for part in parts)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+"))


class IncomingOnHost:
    """Each node's incoming edges, without padding. It keeps the caller's sources, and copies no edges."""

    def __init__(self, ends: tuple[np.ndarray, np.ndarray], counts: tuple[int, int]) -> None:
        self._sources, num_edges, num_rows = ends[0], len(ends[0]), counts[1]

        def rows_of(chunk: slice) -> np.ndarray:
            """The destinations, with `num_rows` for padding."""
            sources, rows = (narrow(end[chunk], "edge_index") for end in ends)
            exists = (sources >= 0) & (sources < counts[0]) & (rows >= 0) & (rows < num_rows)
            return np.where(exists, rows, num_rows).astype(np.int64)

        zeros = (np.zeros(chunk.stop - chunk.start, np.int32) for chunk in chunks(num_rows + 2))
        self._start = _joined(zeros, num_rows + 2, np.int32)
        is_sorted, last = True, 0
        for chunk in chunks(num_edges):
            rows = rows_of(chunk)
            warn_of_lost_ids((ends[0][chunk], ends[1][chunk]), counts, "edge_index")
            np.add.at(self._start, rows + 1, np.int32(1))
            is_sorted, last = is_sorted and np.diff(rows, prepend=last).min() >= 0, rows[-1]

        # The degrees become row pointers. `_excess[i]` is the sum of `max(degree - _THRESHOLDS[i], 0)`.
        self._excess, before = np.zeros_like(_THRESHOLDS), 0
        for chunk in chunks(num_rows):
            degrees = self._start[1:][chunk]
            self._excess += [(degrees[degrees > bound] - bound).sum() for bound in _THRESHOLDS]
            degrees[:] = before + degrees.cumsum()
            before = degrees[-1]

        # Each key has a destination in its upper half, and an edge's id in the lower.
        self._keys = None
        if not is_sorted:
            keys = (rows_of(chunk) << 32 | np.arange(chunk.start, chunk.stop) for chunk in chunks(num_edges))
            self._keys = _joined(keys, num_edges, np.int64)
            self._keys.sort()

    def most_edges(self, rows: int, fanout: int, repeats: int) -> int:
        """A bound on the edges that `rows` nodes draw, if none occurs more than `repeats` times.

        For any threshold, they have at most that many edges each, plus the excess of all nodes over it.
        """
        most = int((rows * _THRESHOLDS + repeats * self._excess).min())
        return most if fanout == ALL else min(most, rows * fanout)

    def draw(self, random: np.random.Generator, nodes: np.ndarray, fanout: int) -> tuple[np.ndarray, ...]:
        """For each edge that is drawn: its source, the position of its destination in `nodes`, and its id."""
        start = self._start[nodes]
        degree = np.where(nodes >= 0, self._start[nodes + 1] - start, 0)
        taken = degree if fanout == ALL else np.minimum(degree, fanout)
        rows, first = np.arange(len(nodes), dtype=np.int32).repeat(taken), taken.cumsum() - taken
        positions = (start - first).take(rows) + np.arange(len(rows))
        [crowded] = np.nonzero(taken < degree)
        if len(crowded) and fanout:
            draws = first[crowded] + np.arange(fanout)[:, None]
            positions[draws] = start[crowded] + _subsets(random, degree[crowded], fanout)
        ids = positions if self._keys is None else self._keys.take(positions) & 0xFFFFFFFF
        return self._sources[ids].astype(np.int32, copy=False), rows, ids


def _subsets(random: np.random.Generator, sizes: np.ndarray, k: int) -> np.ndarray:
    """`[k, len(sizes)]`: distinct numbers below each size, by Floyd's algorithm as in `drawing._subsets`."""
    if k > _ALL_PAIRS:
        return np.stack([random.choice(size, k, replace=False, shuffle=False) for size in sizes], 1)
    highest = sizes - np.arange(k, 0, -1, dtype=np.int32)[:, None]
    drawn = (random.random(highest.shape) * (highest + 1)).astype(np.int32)
    for step in range(1, k):
        drawn[step] = np.where((drawn[:step] == drawn[step]).any(0), highest[step], drawn[step])
    return drawn
