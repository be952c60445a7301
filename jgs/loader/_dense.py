"""`to_dense`, which pads each graph's nodes to one length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs._graph import read_segments
from jgs._graph.build import build
from jgs._graph.indices import as_count, as_indices, is_concrete
from jgs._structure import Edges, RawEdges, nan_where


def to_dense(
    x: ArrayLike, batch: ArrayLike, num_graphs: int, max_nodes: int, *, sorted: bool = False
) -> tuple[Array, Array]:
    """Returns `dense`, `[num_graphs, max_nodes, ...]`, and the mask of its rows that are nodes.

    Each graph's nodes come first, in their order, and zeros follow. This is PyG's `to_dense_batch`.

    Args:
        x: `[N, ...]`.
        batch: `[N]`, each node's graph, in any order; out of range for padding.
        num_graphs: the number of graphs, padding included.
        max_nodes: the rows for each graph. A larger graph is refused if `batch` is concrete, and loses its
            last nodes if `batch` is traced.
        sorted: promises that `batch` never decreases, as that of a `Batch` does, which saves the sort. A
            false promise is an error if `batch` is concrete. Otherwise the mask is False and floats are NaN.

    >>> to_dense(jnp.array([1, 2, 3, 4]), jnp.array([0, 1, 1, -1]), 2, 2)[0].tolist()
    [[1, 0], [2, 3]]
    """
    num_graphs, max_nodes = as_count(num_graphs, "num_graphs"), as_count(max_nodes, "max_nodes")
    x, ids = jnp.asarray(x), as_indices(batch, "batch")
    if ids.ndim != 1 or ids.shape != x.shape[:1]:
        raise ValueError(
            f"batch must have one graph for each row of x, got shapes {ids.shape} and {x.shape}."
        )
    segments = read_segments(ids, num_graphs, "batch", sorted=sorted, backend="auto")
    if is_concrete(ids):
        values = np.asarray(ids)
        counts = np.bincount(values[(values >= 0) & (values < num_graphs)], minlength=1)
        if counts.max() > max_nodes:
            raise ValueError(
                f"Graph {counts.argmax()} has {counts.max()} nodes, but max_nodes is {max_nodes}. Raise it."
            )
    return _to_dense(x, segments, max_nodes)


@functools.partial(jax.jit, static_argnums=2)
def _to_dense(x: Array, segments: Edges | RawEdges, max_nodes: int) -> tuple[Array, Array]:
    shape = segments.num_destinations, max_nodes
    if not len(x) or not shape[0]:
        return jnp.zeros((*shape, *x.shape[1:]), x.dtype), jnp.zeros(shape, bool)
    ordering = build(segments).ordering
    assert ordering is not None
    start, stop, _, _, nodes, *_ = ordering
    places = start[:, None] + jnp.arange(max_nodes, dtype=jnp.int32)[None]
    mask = places < stop[:, None]
    # No node is taken twice, so the gradient's scatter has nothing to add up and is deterministic.
    rows = jnp.where(mask, places if nodes is None else jnp.take(nodes, places, mode="clip"), len(x))
    dense = jnp.take(x, rows, axis=0, mode="fill", fill_value=0)
    if nodes is None and jnp.issubdtype(x.dtype, jnp.floating):
        dense *= nan_where(stop[0] < start[0], x.dtype)  # A false `sorted=True` leaves negative row lengths.
    return dense, mask
