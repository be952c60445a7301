"""Keeps the cost of converting a node table in proportion to the edges that read it.

Most kernels take their operands in the accumulator's type, and attention takes them padded. Where a table has
far more rows than there are edges, each edge gets its own copy of its row, and only those are converted.
`jgs._primitives.tables` does the same for the conversions that every back end needs.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jgs._backends.cpu.calls import edge_dot
from jgs._structure import Edges, is_tall

Tables = Sequence[Array | None]


def touched_rows(ids: Array | None, count: int, tables: Tables) -> tuple[Array | None, int, Tables]:
    """New `ids`, a new `count` of rows and new `tables`, in which each id finds the same row as before."""
    if ids is None or not is_tall(count, len(ids)):
        return ids, count, tables

    def gather(table: Array) -> Array:
        rows = edge_dot((None, ids, None), (0, count), None, table.reshape(count, -1, 1))
        return rows.reshape(len(ids), *table.shape[1:])

    own_rows = jnp.where((ids >= 0) & (ids < count), jnp.arange(len(ids), dtype=ids.dtype), -1)
    return own_rows, len(ids), [None if table is None else gather(table) for table in tables]


def touched_sources(edges: Edges, tables: Tables) -> tuple[Edges, Tables]:
    """`touched_rows` for a kernel that reads only the ordering of `edges`."""
    assert edges.ordering is not None
    source, count, tables = touched_rows(edges.ordering.source, edges.num_sources, tables)
    ordering = edges.ordering.with_sources(source)
    return dataclasses.replace(edges, ordering=ordering, num_sources=count), tables
