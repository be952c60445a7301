"""`to_undirected`, which runs in NumPy because the size of its result depends on the edges."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jgs._graph import EdgeIndex, Graph
from jgs._graph.indices import as_ends, is_concrete, narrow
from jgs._ops.arguments import as_reduce
from jgs._structure.dtypes import is_float
from jgs._structure.tensors import from_torch

_MERGE: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}


def to_undirected(edge_index: EdgeIndex, edge: ArrayLike | None = None, reduce: str = "sum") -> Any:
    """Adds the reversed edges and merges repeated ones, as PyG's function does. Not for `jit`.

    A self-loop is its own reverse, so a sum doubles its value. Edges with a negative end are left out.

    Args:
        edge_index: as for `gather_segment_reduce`.
        edge: `[E, ...]` weights or features.
        reduce: how to merge those: "sum" (or "add"), "mean", "max" or "min".

    Returns:
        An int32 NumPy `edge_index`, sorted by source and then destination. With `edge`, a pair of that and
        the merged values.

    >>> edge_index, weight = jgs.to_undirected([[0, 1, 1], [1, 0, 2]], [1.0, 2.0, 4.0])
    >>> edge_index.tolist(), weight.tolist()
    ([[0, 1, 1, 2], [1, 0, 2, 1]], [3.0, 3.0, 4.0, 4.0])
    """
    reduce = as_reduce(reduce)
    ends = as_ends(
        (edge_index.senders, edge_index.receivers) if isinstance(edge_index, Graph) else edge_index
    )
    if not all(map(is_concrete, jax.tree.leaves((ends, edge)))):
        raise TypeError("to_undirected reads values, but its arguments are traced. Call it outside jit.")
    given = narrow(np.asarray(ends), "edge_index")
    [real] = np.nonzero((given >= 0).all(0))
    both = np.hstack([given[:, real], given[::-1, real]])
    keys = both[0].astype(np.int64) << 32 | both[1]
    order = keys.argsort(kind="stable")
    [starts] = np.nonzero(np.diff(keys[order], prepend=-1))
    merged = both.take(order[starts], axis=1)
    if edge is None:
        return merged
    values = np.asarray(from_torch(edge))
    if values.shape[:1] != given.shape[1:]:
        raise ValueError(
            f"edge must have a row for each of {given.shape[1]} edges, got shape {values.shape}."
        )
    dtype = np.float32 if reduce == "mean" and not is_float(values.dtype) else values.dtype
    wide = np.float64 if is_float(dtype) else dtype
    totals = _MERGE[reduce].reduceat(values[np.tile(real, 2)[order]].astype(wide), starts)
    if reduce == "mean":
        totals = (totals.T / np.diff(starts, append=len(order))).T
    return merged, totals.astype(dtype)
