"""The global pools, which reduce the nodes of a batch to one row for each graph."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs import gather_scatter, segment_reduce
from jgs._graph import read_segments
from jgs._graph.indices import Indices, as_count, as_indices, check_sorted, is_concrete
from jgs._layers.arguments import check_method
from jgs._ops.arguments import as_data


def read_batch(batch: ArrayLike | None, x: Array, size: int | None, backend: str) -> tuple[Indices, int]:
    """The graph of each row of `x`, and the number of graphs."""
    if batch is None:  # Outside `jit`, NumPy avoids a compilation.
        batch, size = (np if is_concrete(x) else jnp).zeros(x.shape[0], np.int32), 1 if size is None else size
    ids = as_indices(batch, "batch")
    if ids.shape != (x.shape[0],):
        raise ValueError(f"batch must have shape ({x.shape[0]},), one graph for each node, got {ids.shape}.")
    if size is not None:
        return ids, as_count(size, "size")
    if not is_concrete(ids):
        raise TypeError("batch is traced, so the number of graphs cannot be read from it. Pass size.")
    return ids, read_segments(ids, None, "batch", backend=backend).num_destinations


def _pool(reduce: str) -> Callable[..., Array]:
    def pool(
        x: ArrayLike,
        batch: ArrayLike | None,
        size: int | None = None,
        *,
        sorted: bool = False,
        method: str = "segment",
        backend: str = "auto",
    ) -> Array:
        check_method(method, backend)
        x = as_data(x, "x")
        if x.ndim > 2:
            raise ValueError(
                f"x must have shape [nodes] or [nodes, features], got {x.shape}. Use jax.vmap for a batch."
            )
        ids, size = read_batch(batch, x, size, backend)
        if method == "segment":
            return segment_reduce(x, ids, size, reduce, sorted=sorted, backend=backend)
        if sorted and is_concrete(ids):
            check_sorted(np.asarray(ids), size, "batch")
        edges = (np if is_concrete(x) else jnp).arange(x.shape[0], dtype=np.int32), ids
        return gather_scatter(x, edges, reduce, num_segments=size, backend=backend)

    pool.__name__ = pool.__qualname__ = f"global_{reduce}_pool"
    pool.__doc__ = f"""The {reduce} over each graph's nodes, as `[size, F]`; 0 for a graph without nodes.

    Args:
        x: `[N, F]` or `[N]`.
        batch: `[N]`, each node's graph, in any order; out of range for padding. None means one graph.
        size: the number of graphs. Outside `jit` it defaults to the largest in `batch` plus one.
        sorted: promises that `batch` never decreases, padding at either end apart, which saves the sort. A
            batch from `jgs.loader` is sorted.
        method: "segment" or "scatter".
        backend: "auto", or one of `jgs.available_backends()`.
    """
    return pool


global_sum_pool = _pool("sum")
global_mean_pool = _pool("mean")
global_max_pool = _pool("max")
global_add_pool = global_sum_pool  # PyG's name
