"""Reads and checks the index arrays that users pass."""

import operator
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jgs._structure import MAX_COUNT, exceeds, is_symbolic
from jgs._structure.tensors import from_torch

# A NumPy array, a JAX array or a tracer.
Indices = Any


def as_count(value: Any, name: str) -> int:
    """A number of nodes or segments, which must be known while tracing."""
    if is_symbolic(value):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but sets a shape. Pass a Python int, static under jit.")
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool) or np.ndim(value):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if not 0 <= count <= MAX_COUNT:
        raise ValueError(f"{name} must be at least 0 and below 2**31, got {count}.")
    return count


def as_node_counts(num_nodes: Any) -> tuple[int, int]:
    counts = tuple(num_nodes) if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
    if len(counts) != 2:
        raise ValueError(
            f"num_nodes must be an integer or a pair (sources, destinations), got {num_nodes!r}."
        )
    return as_count(counts[0], "num_nodes"), as_count(counts[1], "num_nodes")


def as_indices(value: Any, name: str) -> Indices:
    """An integer array of any shape. What is not a JAX array becomes a NumPy array, of unchanged width."""
    if not isinstance(value, jax.Array):
        value = from_torch(value)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            value = jax.numpy.asarray(value)
        else:
            is_sequence = isinstance(value, (list, tuple))
            value = np.asarray(value)
            value = value.astype(np.int32) if is_sequence and value.size == 0 else value
    if not np.issubdtype(value.dtype, np.integer):
        raise TypeError(f"{name} must hold integers, got {value.dtype}. Convert it with .astype('int32').")
    if any(exceeds(size, MAX_COUNT) for size in value.shape):
        raise ValueError(f"{name} has shape {value.shape}, but there must be fewer than 2**31 edges.")
    return value


def as_ends(edge_index: Any, name: str = "edge_index") -> Indices | tuple[Indices, Indices]:
    """`edge_index` as a `[2, E]` array, or as a pair of `[E]` arrays."""
    if isinstance(edge_index, (tuple, list)) and len(edge_index) == 2:
        sources, destinations = (as_indices(end, name) for end in edge_index)
        if sources.ndim != 1 or sources.shape != destinations.shape:
            raise ValueError(
                f"{name} as (senders, receivers) needs two 1-D arrays of equal length, "
                f"got shapes {sources.shape} and {destinations.shape}."
            )
        return sources, destinations
    if matrix_ends(edge_index):
        raise TypeError(f"{name} is a sparse matrix. Pass jgs.prepare(matrix) in its place.")
    array = as_indices(edge_index, name)
    if array.ndim != 2 or array.shape[0] != 2:
        remedy = f"Pass {name}.T." if array.ndim == 2 and array.shape[1] == 2 else "Use jax.vmap for a batch."
        raise ValueError(
            f"{name} must have shape [2, E] (sources, destinations), got {array.shape}. {remedy}"
        )
    return tuple(array) if isinstance(array, np.ndarray) else array


def matrix_ends(matrix: Any) -> tuple[Indices, Indices] | None:
    """The rows and columns of a SciPy or JAX sparse matrix's stored entries; None for anything else."""
    scipy_sparse, jax_sparse = sys.modules.get("scipy.sparse"), sys.modules.get("jax.experimental.sparse")
    is_scipy = scipy_sparse is not None and scipy_sparse.issparse(matrix)
    if not is_scipy and not (jax_sparse and isinstance(matrix, (jax_sparse.BCOO, jax_sparse.BCSR))):
        return None
    if matrix.ndim != 2 or (not is_scipy and (matrix.n_batch or matrix.n_dense)):
        raise ValueError(f"A sparse edge_index must have two sparse axes and no others, got {matrix!r}.")
    if is_scipy:
        return true_entries(matrix)[:2]
    indices = (matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix).indices
    return indices[:, 0], indices[:, 1]


def true_entries(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and values of the entries of a SciPy matrix that are edges, in COO order.

    A stored zero is an edge of weight 0, except in BSR and DIA, which pad their blocks and diagonals with
    zeros, and in a boolean matrix, where it says that there is no edge.
    """
    entries = matrix.tocoo()
    padded = matrix.format == "dia" or (matrix.format == "bsr" and matrix.blocksize != (1, 1))
    kept = entries.data != 0 if padded or matrix.dtype == bool else slice(None)
    return entries.row[kept], entries.col[kept], entries.data[kept]


def count_segments(ids: Indices, name: str) -> int:
    """The largest id plus one."""
    if not is_concrete(ids):
        raise TypeError(f"{name} is traced, so num_segments cannot be read from it. Pass num_segments.")
    largest = int(np.asarray(ids).max()) if ids.size else -1
    return as_count(max(largest + 1, 0), "num_segments")


def is_concrete(indices: Indices) -> bool:
    return not isinstance(indices, jax.core.Tracer) and getattr(indices, "is_fully_addressable", True)


def narrow(indices: Indices, name: str) -> Indices:
    """Refuses concrete values that int32 would wrap, and makes a NumPy array int32."""
    on_host = isinstance(indices, np.ndarray)
    if is_concrete(indices) and not np.can_cast(indices.dtype, np.int32):
        values = np.asarray(indices)
        lowest, highest = int(values.min(initial=0)), int(values.max(initial=0))
        if lowest < -MAX_COUNT - 1 or highest > MAX_COUNT:
            raise ValueError(
                f"{name} holds {highest if highest > MAX_COUNT else lowest}, which does not fit int32. "
                "Number the nodes from 0, and mark padding with -1."
            )
    return indices.astype(np.int32, copy=False) if on_host else indices


def warn_of_lost_ids(ends: Indices | tuple[Indices, ...], counts: Sequence[int], name: str) -> None:
    """Warns of concrete ids that are taken as padding, but do not look like it.

    `ends` has a row of ids for each of the one or two `counts`.
    """
    leaves = jax.tree.leaves(ends)
    if is_symbolic(*counts) or not all(is_concrete(leaf) and leaf.size for leaf in leaves):
        return
    if any(map(_is_dear_to_copy, leaves)):  # If the extremes show no fault, the ids need no copy.
        extremes = _extremes(ends)
        if is_concrete(extremes[0][0]):
            lowest, highest = np.array(jax.device_get(extremes), np.int64)
            if lowest.min() >= -1 and (highest < np.add(counts, lowest.min() != 1)).all():
                return
    ends = jax.device_get(ends)
    for end, count in zip(ends, counts, strict=True):
        if (lowest := end.min()) < -1 or end.max() > count:
            warnings.warn(
                f"{name} holds {lowest if lowest < -1 else end.max()}, out of range for {count} nodes, and "
                f"that is taken as padding. Mark padding with -1 or {count} if it is meant.",
                stacklevel=caller_level(),
            )
            return
    _warn_if_one_based(ends, counts, name)


def _is_dear_to_copy(indices: Indices) -> bool:
    """Copying up to a million ids from an accelerator is far quicker than compiling `_extremes` for them."""
    is_large = isinstance(indices, jax.Array) and indices.size > 1 << 20
    return is_large and next(iter(indices.devices())).platform != "cpu"  # type: ignore[union-attr]


@jax.jit
def _extremes(ends: Any) -> tuple[list[Any], list[Any]]:
    return [end.min() for end in ends], [end.max() for end in ends]


def _warn_if_one_based(ends: Sequence[np.ndarray], counts: Sequence[int], name: str) -> None:
    """Warns of ids, none of them above its count, that run from 1 to the count and not from 0.

    The count is also the usual padding. So the lowest id must be 1, and the count must stand where padding
    does not: at only one end of an edge, or among ids with one end, before a real one or as the successor of
    the last node.
    """
    if min(end.min() for end in ends) != 1:
        return
    at_count = [end == count for end, count in zip(ends, counts, strict=True)]
    if len(ends) == 2:
        is_node = at_count[0] != at_count[1]
    else:
        is_node = at_count[0] & ((ends[0] == counts[0] - 1).any() | np.append(~at_count[0][1:], False))
    if is_node.any():
        count = counts[0] if at_count[0][is_node].any() else counts[-1]
        warnings.warn(
            f"{name} holds {count}, out of range for {count} nodes, and that is taken as padding. Its lowest "
            "id is 1, so subtract 1 if the nodes are numbered from 1. Mark padding with -1 if it is meant.",
            stacklevel=caller_level(),
        )


def caller_level() -> int:
    """The `stacklevel` of the nearest caller outside jgs."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "jgs":
        frame, level = frame.f_back, level + 1
    return level


def check_sorted(destinations: np.ndarray, count: int, name: str) -> None:
    """Checks the promise `sorted=True`. Padding may stand before the first edge and after the last."""
    if is_symbolic(count):
        return
    [inside] = np.nonzero((destinations >= 0) & (destinations < count))
    middle = destinations[inside[0] : inside[-1] + 1] if len(inside) else destinations[:0]
    [drops] = np.nonzero(middle[1:] < middle[:-1])
    if len(drops):
        at = inside[0] + drops[0]
        raise ValueError(
            f"{name} is said to be sorted, but destination {destinations[at]} at position {at} is followed "
            f"by {destinations[at + 1]}. Sort by destination, or leave the promise out."
        )
