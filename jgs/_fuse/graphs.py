"""Sorts edges so that an index out of range does what it does in plain JAX, in values and in gradients.

The kernels take such an index as padding, which is right only for a scatter that drops it. The general remedy
is two *spare rows*. A table of N rows gets one more at each end, and all indices below or above the range go
there. `spare_rows` fills them for a gather, and empties them for a scatter.

That copies the table, which would be felt in a plain GCN. There, `x[i]` is served by the two orderings of the
edges instead. The one that reads has the index clipped, and the one that writes the gradient has it dropped.
This is called "clip reads".
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._compiler.program import Value
from jgs._graph.build import build
from jgs._structure import Edges, RawEdges


class End(NamedTuple):
    """How one end of the edges is numbered, and what becomes of an index out of range."""

    num_rows: int
    wraps: bool  # Whether a negative index first counts from the end.
    outside: Literal["clip", "drop", "spare", "clip reads"]
    # Above 0, this end is the row of a dense neighbour list with so many columns, and has no index array.
    neighbors: int = 0

    @property
    def all_rows(self) -> int:
        return self.num_rows + 2 * (self.outside == "spare")


class Sorting(NamedTuple):
    """The edges that a replacement needs. Replacements with equal `Sorting`s share one sort."""

    source_ids: Value | None
    destination_ids: Value
    source: End | None
    destination: End
    sorted: bool

    @property
    def ids(self) -> list[Value]:
        return [each for each in (self.source_ids, self.destination_ids) if each]


def wrapped(ids: Array, num_rows: int, wraps: bool) -> Array:
    """`[E]` int32, with -1 for an index below the range, and `num_rows` for one above it."""
    ids = jnp.ravel(ids)
    ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
    if ids.dtype.kind == "u":
        return jnp.minimum(ids, num_rows).astype(np.int32)
    return jnp.clip(jnp.where(ids < 0, ids + num_rows, ids) if wraps else ids, -1, num_rows).astype(np.int32)


@functools.partial(jax.jit, static_argnums=(2, 3, 4), static_argnames=("backend", "prepared"))
def jgs_sort(
    source_ids: Array | None,
    destination_ids: Array,
    source: End | None,
    destination: End,
    sorted: bool,
    *,
    backend: str,
    prepared: bool,
) -> Edges:
    """Takes the fields of a `Sorting`. `prepared` says that the result serves many steps of a loop."""

    def edges(*, reading: bool) -> Edges:
        sources = None if source is None or source_ids is None else _numbers(source_ids, source, reading)
        ends = sources, _numbers(destination_ids, destination, reading)
        counts = source.all_rows if source else 0, destination.all_rows
        return build(RawEdges(ends, *counts, sorted, ordered=backend != "xla", prepared=prepared))

    reads = edges(reading=True)
    if source and source.outside == "clip reads":
        writes = edges(reading=False)
        reverse: Any = {"reverse_ordering": writes.reverse_ordering, "out_degree": writes.out_degree}
        return dataclasses.replace(reads, **reverse, must_read_orderings=True)
    if destination.outside == "clip reads":  # Edges with one end are read by their ids, in no ordering.
        return dataclasses.replace(
            edges(reading=False), destinations=reads.destinations, must_read_orderings=True
        )
    return reads


def _numbers(ids: Array, end: End, reading: bool) -> Array:
    if end.neighbors:
        return jnp.arange(ids.size, dtype=np.int32) // end.neighbors
    ids = wrapped(ids, end.num_rows, end.wraps)
    if end.outside == "clip" or (end.outside == "clip reads" and reading):
        return jnp.clip(ids, 0, end.num_rows - 1)
    return ids + 1 if end.outside == "spare" else ids
