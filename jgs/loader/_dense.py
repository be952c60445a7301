"""`to_dense`, which pads each graph's nodes to one length, and its inverse."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs._graph import read_segments
from jgs._graph.build import build
from jgs._graph.indices import Indices, as_count, as_indices, is_concrete
from jgs._structure import Edges, RawEdges, nan_where
from jgs._structure.tensors import from_torch


def to_dense(
    x: ArrayLike, batch: ArrayLike, num_graphs: int, max_nodes: int, *, sorted: bool = False
) -> tuple[Array, Array]:
    """Returns `dense`, `[num_graphs, max_nodes, ...]`, and the mask of its rows that are nodes.

    Each graph's nodes come first, in their order, and zeros follow. This is PyG's `to_dense_batch`.

    Args:
        x: `[N, ...]`.
        batch: `[N]`, each node's graph, in any order; out of range for padding.
        num_graphs: the number of graphs, padding included.
        max_nodes: the rows for each graph. A larger graph is refused if `batch` is concrete. If it is
            traced, all rows of that graph are NaN. Integers have no NaN, so for them its mask is False.
        sorted: promises that `batch` never decreases, as that of a `Batch` does, which saves the sort. A
            false promise is an error if `batch` is concrete. Otherwise the mask is False and floats are NaN.

    >>> to_dense(jnp.array([1, 2, 3, 4]), jnp.array([0, 1, 1, -1]), 2, 2)[0].tolist()
    [[1, 0], [2, 3]]
    """
    num_graphs, max_nodes = as_count(num_graphs, "num_graphs"), as_count(max_nodes, "max_nodes")
    x, ids = jnp.asarray(from_torch(x)), as_indices(batch, "batch")
    if ids.ndim != 1 or ids.shape != x.shape[:1]:
        raise ValueError(
            f"batch must have one graph for each row of x, got shapes {ids.shape} and {x.shape}."
        )
    return _to_dense(x, _read_batch(ids, num_graphs, max_nodes, sorted), max_nodes)


def from_dense(dense: ArrayLike, batch: ArrayLike, *, sorted: bool = False) -> Array:
    """The inverse of `to_dense`: returns `[N, ...]`, each node's row of `dense`, and zeros for padding.

    `batch` and `sorted` are as for `to_dense`. So is a graph with more nodes than `dense` has rows for it: it
    is refused, or if `batch` is traced, its rows are NaN, or 0 for integers.

    >>> from_dense(jnp.array([[1, 0], [2, 3]]), jnp.array([0, 1, 1, -1])).tolist()
    [1, 2, 3, 0]
    """
    dense, ids = jnp.asarray(from_torch(dense)), as_indices(batch, "batch")
    if dense.ndim < 2 or ids.ndim != 1:
        raise ValueError(
            f"dense must be [num_graphs, max_nodes, ...] and batch [N], got {dense.shape} and {ids.shape}."
        )
    return _from_dense(dense, _read_batch(ids, dense.shape[0], dense.shape[1], sorted))


def _read_batch(ids: Indices, num_graphs: int, max_nodes: int, sorted: bool) -> Edges | RawEdges:
    segments = read_segments(ids, num_graphs, "batch", sorted=sorted, backend="auto")
    if is_concrete(ids):
        values = np.asarray(ids)
        counts = np.bincount(values[(values >= 0) & (values < num_graphs)], minlength=1)
        if counts.max() > max_nodes:
            raise ValueError(
                f"Graph {counts.argmax()} has {counts.max()} nodes, but max_nodes is {max_nodes}. Raise it."
            )
    return segments


@functools.partial(jax.jit, static_argnums=2)
def _to_dense(x: Array, segments: Edges | RawEdges, max_nodes: int) -> tuple[Array, Array]:
    shape = segments.num_destinations, max_nodes
    if not len(x) or not shape[0]:
        return jnp.zeros((*shape, *x.shape[1:]), x.dtype), jnp.zeros(shape, bool)
    nodes, is_faulty = _nodes_of_rows(build(segments), max_nodes)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        nodes = jnp.where(is_faulty[:, None], len(x), nodes)
    # No node is taken twice, so the gradient's scatter has nothing to add up and is deterministic.
    return _with_nan(jnp.take(x, nodes, axis=0, mode="fill", fill_value=0), is_faulty), nodes < len(x)


@jax.jit
def _from_dense(dense: Array, segments: Edges | RawEdges) -> Array:
    x = jnp.zeros((segments.num_edges, *dense.shape[2:]), dense.dtype)
    if not len(x) or not len(dense):
        return x
    edges = build(segments)
    nodes, is_faulty = _nodes_of_rows(edges, dense.shape[1])
    x = x.at[jnp.where(is_faulty[:, None], len(x), nodes)].set(dense, mode="drop")
    return _with_nan(x, is_faulty[edges.destinations] & (edges.destinations >= 0))


def _nodes_of_rows(edges: Edges, max_nodes: int) -> tuple[Array, Array]:
    """The node in each row of `dense`, or N for none, and the graphs that `dense` cannot hold.

    It cannot hold a graph that is too large, nor any after a false `sorted=True`, which makes `stop < start`.
    """
    assert edges.ordering is not None
    start, stop, _, _, nodes, *_ = edges.ordering
    positions = start[:, None] + jnp.arange(max_nodes, dtype=jnp.int32)[None]
    found = positions if nodes is None else jnp.take(nodes, positions, mode="clip")
    is_faulty = (stop < start) | (stop - start > max_nodes)
    return jnp.where(positions < stop[:, None], found, edges.num_edges), is_faulty


def _with_nan(array: Array, is_faulty: Array) -> Array:
    """Makes floats NaN where `is_faulty` holds along the first axis."""
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    factor = nan_where(is_faulty, np.float32).astype(array.dtype)
    return array * jnp.expand_dims(factor, range(1, array.ndim))
