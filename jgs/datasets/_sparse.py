"""Turns a SciPy sparse matrix into a graph: rows are sources and columns destinations."""

from pathlib import Path
from typing import Any

import numpy as np

from jgs._graph.indices import true_entries
from jgs.datasets._common import check_count, pack_edges, unpack_edges
from jgs.datasets._dataset import Dataset


def check_square(rows: int, columns: int, where: str) -> None:
    """Refuses a shape that is not that of an adjacency matrix within the limits."""
    check_count(rows, f"{where}: the number of rows")
    check_count(columns, f"{where}: the number of columns")
    if rows != columns:
        raise ValueError(
            f"{where}: the matrix is {rows} x {columns}, but an adjacency matrix is square. "
            "For a bipartite graph, read it with SciPy and use its row and column indices as edges."
        )


def from_matrix(matrix: Any, path: Path, *, weighted: bool) -> Dataset:
    """Makes an edge of each of the `true_entries`, sorted by destination, then source."""
    rows, columns, values = true_entries(matrix)
    check_count(len(rows), f"{path}: the number of edges")
    keys, num_nodes = pack_edges(rows, columns), int(matrix.shape[0])
    if not weighted:
        return Dataset(edge_index=unpack_edges(np.sort(keys)), num_nodes=num_nodes)
    order = np.argsort(keys, kind="stable")
    return Dataset(edge_index=unpack_edges(keys[order]), num_nodes=num_nodes, edge_weight=values[order])
