"""Turns a SciPy sparse matrix into a graph: rows are sources and columns destinations."""

from pathlib import Path
from typing import Any

import numpy as np

from jgs.datasets._dataset import Dataset, check_count, pack_edges, unpack_edges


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
    """Makes an edge of each stored entry, sorted by destination, then source.

    A stored zero is an edge of weight 0, except in BSR and DIA, which pad their blocks and
    diagonals with zeros, and in a boolean matrix, where it says that there is no edge.
    """
    entries = matrix.tocoo()
    padded = matrix.format == "dia" or (matrix.format == "bsr" and matrix.blocksize != (1, 1))
    if padded or matrix.dtype == bool:
        entries.eliminate_zeros()
    check_count(entries.nnz, f"{path}: the number of edges")
    keys = pack_edges(entries.row, entries.col)
    if not weighted:
        return Dataset(edge_index=unpack_edges(np.sort(keys)), num_nodes=int(entries.shape[0]))
    order = np.argsort(keys, kind="stable")
    return Dataset(
        edge_index=unpack_edges(keys[order]), num_nodes=int(entries.shape[0]), edge_weight=entries.data[order]
    )
