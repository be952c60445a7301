"""Cuts a table of node rows down to the rows that the edges read.

A few edges may point into a table of millions of rows, as in a look-up of embeddings. The kernels read such a
table in place. Whatever would convert or copy all of it gathers a row for each edge first, and then works on
a graph in which each edge has a source of its own.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jgs._backends.base import Backend
from jgs._primitives import arrays
from jgs._sharding.mesh import reshape
from jgs._structure import Edges, Ordering, is_tall
from jgs._structure.dtypes import accumulator, is_float


def before_conversion(backend: Backend, edges: Edges, tables: Any, dtype: DTypeLike) -> tuple[Edges, Any]:
    """For a caller that converts source `tables` to `dtype`: `touched_rows` if that saves work."""
    if is_tall(edges.num_sources, edges.num_edges) and any(
        table.dtype != dtype for table in jax.tree.leaves(tables)
    ):
        return touched_rows(backend, edges, tables)
    return edges, tables


def touched_rows(backend: Backend, edges: Edges, tables: Any) -> tuple[Edges, Any]:
    """The same problem, with a row for each edge in place of a pytree of source `tables`."""
    return with_own_sources(edges), jax.tree.map(lambda table: gather(backend, edges.T, table), tables)


def gather(backend: Backend, edges: Edges, table: Array) -> Array:
    """Each edge's destination row. Floats come in the accumulator's type, so a gradient is rounded once."""
    if is_float(table.dtype) or table.dtype == accumulator(table.dtype):
        return backend.gather(edges, table, accumulator(table.dtype))
    # No sparse kernel reads integers of 8 or 16 bits.
    ids = jnp.where(edges.exists, edges.destinations, edges.num_destinations)
    return arrays.take(table, reshape(ids, edges.num_edges, *[1] * (table.ndim - 1)), axis=0, backend="xla")


def with_own_sources(edges: Edges) -> Edges:
    """The graph in which the source of edge `e` is `e`. It needs no new sort."""
    ids = lax.iota(jnp.int32, edges.num_edges)
    ordering, reverse_ordering = edges.ordering, None
    if ordering is not None:
        exists = (ordering.row >= 0) & (ordering.row < edges.num_destinations)
        if ordering.source is not None:
            exists &= (ordering.source >= 0) & (ordering.source < edges.num_sources)
        edge_ids = ids if ordering.edge is None else ordering.edge
        ordering = ordering.with_sources(jnp.where(exists, edge_ids, -1))
        reverse_ordering = Ordering(ids, ids + 1, ids, edges.destinations, None)
    return dataclasses.replace(
        edges,
        sources=jnp.where(edges.exists, ids, -1),
        out_degree=edges.exists.astype(jnp.int32),
        ordering=ordering,
        reverse_ordering=reverse_ordering,
        num_sources=edges.num_edges,
    )
