"""Turns a batch of problems into one problem, so that `vmap` costs one launch.

A batch of graphs becomes their disjoint union. A batch of operands on one graph becomes more heads, or more
features.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jgs._structure import MAX_COUNT, Edges, Ordering


def any_batched(batched: Any) -> bool:
    return any(jax.tree.leaves(batched))


def broadcast(tree: Any, batched: Any, size: int) -> Any:
    """Gives every leaf the batch axis."""
    return jax.tree.map(
        lambda leaf, has: leaf if has else jnp.broadcast_to(leaf, (size, *leaf.shape)), tree, batched
    )


def fold(tree: Any, batched: Any, size: int, axis: int) -> Any:
    """Merges each leaf's batch axis into its own `axis`, as the slower index."""

    def fold_leaf(leaf: Array) -> Array:
        shape = leaf.shape[1:]
        return jnp.moveaxis(leaf, 0, axis).reshape(*shape[:axis], size * shape[axis], *shape[axis + 1 :])

    return jax.tree.map(fold_leaf, broadcast(tree, batched, size))


def unfold(result: Array, size: int, axis: int, length: int) -> Array:
    """Undoes `fold`. `length` is that of `axis` in one problem."""
    return jnp.moveaxis(
        result.reshape(*result.shape[:axis], size, length, *result.shape[axis + 1 :]), axis, 0
    )


def fold_edges(edges: Edges, batched: Edges, size: int) -> tuple[Edges, int]:
    """The graph of the merged problem, and the axis that the operands' batch goes into."""
    if not any_batched(batched):
        return edges, 1
    edges = broadcast(edges, batched, size)
    largest = max(edges.num_edges, edges.num_sources, edges.num_destinations)
    if size * largest > MAX_COUNT:
        raise ValueError(
            f"vmap over {size} graphs of {largest} nodes or edges passes the limit of 2**31 - 1 in all. "
            "Split the batch, with jax.lax.map(..., batch_size=...) for instance."
        )

    def renumber(ids: Array | None, count: int) -> Any:
        if ids is None:
            return None
        offsets = jnp.arange(size, dtype=jnp.int32)[:, None] * count
        return jnp.where((ids >= 0) & (ids < count), ids + offsets, -1).ravel()

    def join(ordering: Ordering | None, rows: int, sources: int) -> Ordering | None:
        if ordering is None:
            return None
        offsets = jnp.arange(size, dtype=jnp.int32)[:, None] * edges.num_edges
        in_place = jnp.arange(edges.num_edges, dtype=jnp.int32)
        return Ordering(
            start=(ordering.start + offsets).ravel(),
            stop=(ordering.stop + offsets).ravel(),
            row=renumber(ordering.row, rows),
            source=renumber(ordering.source, sources),
            edge=renumber(in_place if ordering.edge is None else ordering.edge, edges.num_edges),
        )

    union = dataclasses.replace(
        edges,
        sources=renumber(edges.sources, edges.num_sources),
        destinations=renumber(edges.destinations, edges.num_destinations),
        in_degree=edges.in_degree.ravel(),
        out_degree=None if edges.out_degree is None else edges.out_degree.ravel(),
        ordering=join(edges.ordering, edges.num_destinations, edges.num_sources),
        reverse_ordering=join(edges.reverse_ordering, edges.num_sources, edges.num_destinations),
        num_sources=size * edges.num_sources,
        num_destinations=size * edges.num_destinations,
        # Each graph's padding now stands between rows, so `row` no longer ascends as XLA would assume.
        prepared=False,
    )
    return union, 0
