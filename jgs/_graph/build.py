"""Builds `Edges` from index arrays: marks padding, counts degrees and finds both orderings.

Under `jit`, whatever no kernel reads is never computed.
"""

import dataclasses
from collections.abc import Callable
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._backends.gpu import schedule
from jgs._primitives.order import count_rows, order, row_bounds
from jgs._sharding.explicit import SPLIT_AFTER_SORTING
from jgs._structure import MAX_COUNT, Edges, Ordering, RawEdges, exceeds, is_symbolic


def build(edges: RawEdges | Edges) -> Edges:
    """Sorts one device's edges. If they are sorted already, it checks that they are one device's."""
    if isinstance(edges, RawEdges):
        return _sort(edges)
    if edges.in_degree.shape[0] != edges.num_destinations:
        raise ValueError(SPLIT_AFTER_SORTING)
    return edges


def _sort(raw: RawEdges) -> Edges:
    # Without the barrier, XLA sorts closed-over indices at compile time, in its slow interpreter.
    given_sources, given_destinations = lax.optimization_barrier(raw.ends)
    unmasked = destinations = in_range(given_destinations, raw.num_destinations)
    sources = None
    if given_sources is not None:
        sources = in_range(given_sources, raw.num_sources)
        exists = (sources >= 0) & (destinations >= 0)
        sources, destinations = jnp.where(exists, sources, -1), jnp.where(exists, destinations, -1)
    is_sorted = raw.sorted and raw.num_edges != 0
    ordering = reverse_ordering = out_degree = None
    if raw.ordered and sources is not None:
        reverse_ordering = order(sources, destinations, raw.num_sources, raw.reads_edge)
    if is_sorted:
        backend = "auto" if raw.ordered else "xla"
        ordering, broken = _promised(unmasked, sources, raw.num_destinations, backend)
        reverse_ordering = reverse_ordering and reverse_ordering.marked(broken)
    elif raw.ordered:
        ordering = order(destinations, sources, raw.num_destinations, raw.reads_edge)
        if sources is None and given_destinations.dtype == np.int32:
            ordering = ordering._replace(given=given_destinations)
    if raw.prepared and ordering and reverse_ordering:
        ordering, reverse_ordering = scheduled(ordering), scheduled(reverse_ordering)

    if ordering:
        in_degree = _degree(ordering, has_holes=is_sorted and sources is not None)
    else:
        in_degree = count_rows(destinations, raw.num_destinations)
    if reverse_ordering:
        out_degree = _degree(reverse_ordering, has_holes=False)
    elif sources is not None:
        out_degree = count_rows(sources, raw.num_sources)
        out_degree = jnp.where(broken, -1, out_degree) if is_sorted else out_degree
    return Edges(
        sources=sources,
        destinations=destinations,
        in_degree=in_degree,
        out_degree=out_degree,
        ordering=ordering,
        reverse_ordering=reverse_ordering,
        num_sources=raw.num_sources,
        num_destinations=raw.num_destinations,
        prepared=raw.prepared and raw.ordered,
        promised=is_sorted,
        split_over=raw.split_over,
    )


def scheduled(ordering: Ordering, sort: Callable = order, xp: ModuleType = jnp) -> Ordering:
    """Adds the GPU's schedule, unless the graph is empty, too large, or of symbolic size."""
    sizes = (*ordering.start.shape, *ordering.row.shape)
    if is_symbolic(*sizes) or 0 in sizes or not schedule.fits(ordering):
        return ordering
    return ordering._replace(schedule=schedule.make(ordering, sort, xp))


def in_range(indices: Array, count: int) -> Array:
    """As int32, with -1 for whatever is out of range. The comparison is made before narrowing."""
    if indices.dtype.itemsize < 4:
        indices = indices.astype(jnp.int32)
    return jnp.where((indices >= 0) & (indices < count), indices.astype(jnp.int32), -1)


def _promised(rows: Array, sources: Array | None, num_rows: int, backend: str) -> tuple[Ordering, Array]:
    """The ordering of edges that are said to be sorted already, and whether that was false."""
    # Padding stays -1 before the first edge and becomes `num_rows` after it, so that the rows still ascend.
    leading = lax.iota(jnp.int32, rows.shape[0]) < lax.argmax(rows >= 0, 0, np.int32)
    rows = jnp.where((rows >= 0) | leading, rows, num_rows)
    broken = jnp.any(rows[1:] < rows[:-1])
    return Ordering(*row_bounds(rows, num_rows, backend=backend), rows, sources, None).marked(broken), broken


def _degree(ordering: Ordering, *, has_holes: bool) -> Array:
    """Edges in each row. `has_holes` says that there may be padding inside rows."""
    start, stop, *_ = ordering
    if not has_holes:
        return stop - start
    before = jnp.pad(running_count(ordering), (1, 0))
    return jnp.where(stop < start, -1, before[stop] - before[start])


def running_count(ordering: Ordering) -> Array:
    """`[E]`: the inclusive prefix sum of the positions that hold an edge and not padding."""
    assert ordering.source is not None
    return jnp.cumsum(ordering.source >= 0, dtype=jnp.int32)


def with_self_loops(edges: Edges) -> Edges:
    """Turns loops into padding and appends one for each node, shifting the orderings instead of sorting."""
    count = edges.num_destinations
    if exceeds(edges.num_edges + count, MAX_COUNT):
        raise ValueError(f"{edges.num_edges} edges and {count} self-loops pass the limit of 2**31 - 1 edges.")
    nodes = jnp.arange(count, dtype=jnp.int32)
    old_sources, old_destinations = lax.optimization_barrier((edges.sources, edges.destinations))
    sources, destinations = (
        jnp.concatenate([jnp.where(old_sources == old_destinations, -1, end), nodes])
        for end in (old_sources, old_destinations)
    )
    return _with_ends(edges, sources, destinations, _insert_loops)


def without_self_loops(edges: Edges) -> Edges:
    """Turns loops into padding, where they are."""
    old = lax.optimization_barrier((edges.sources, edges.destinations))
    sources, destinations = (jnp.where(old[0] == old[1], -1, end) for end in old)

    def mask_loops(ordering: Ordering) -> Ordering:
        row, source = lax.optimization_barrier((ordering.row, ordering.source))
        return ordering.with_sources(jnp.where(source == row, -1, source))._replace(windows=None)

    return _with_ends(edges, sources, destinations, mask_loops)


def _with_ends(
    edges: Edges, sources: Array, destinations: Array, update: Callable[[Ordering], Ordering]
) -> Edges:
    """Replaces the ends. `update` makes the same change to an ordering, and may leave padding in its rows."""
    ordering = reverse_ordering = None
    if edges.ordering and edges.reverse_ordering:
        ordering, reverse_ordering = update(edges.ordering), update(edges.reverse_ordering)
        degrees = [_degree(each, has_holes=True) for each in (ordering, reverse_ordering)]
    else:
        degrees = [count_rows(destinations, edges.num_destinations), count_rows(sources, edges.num_sources)]
        if edges.promised:  # Without orderings, only the degrees record that the promise was false.
            degrees = [jnp.where(jnp.any(edges.in_degree < 0), -1, degree) for degree in degrees]
    return dataclasses.replace(
        edges,
        sources=sources,
        destinations=destinations,
        in_degree=degrees[0],
        out_degree=degrees[1],
        ordering=ordering,
        reverse_ordering=reverse_ordering,
    )


def _insert_loops(ordering: Ordering) -> Ordering:
    """Puts each node's loop at the end of its row. An old edge moves up by the loops of earlier rows."""
    start, stop, row, source, edge = lax.optimization_barrier(ordering[:5])
    ordering = Ordering(start, stop, row, source, edge, lax.optimization_barrier(ordering.schedule))
    nodes, positions = lax.iota(jnp.int32, start.shape[0]), lax.iota(jnp.int32, row.shape[0])
    appended = row.shape[0] + nodes
    broken = jnp.any(stop < start)
    moved = positions + jnp.where(broken, 0, jnp.clip(row, 0, nodes.shape[0]))
    loops = jnp.where(broken, appended, stop + nodes)

    def merge(old: Array, new: Array) -> Array:
        merged = jnp.zeros(row.shape[0] + nodes.shape[0], jnp.int32)
        for targets, values in ((moved, old), (loops, new)):
            merged = merged.at[targets].set(values, indices_are_sorted=True, unique_indices=True, mode="drop")
        return merged

    merged = Ordering(
        start=start + nodes,
        stop=stop + nodes + 1,
        row=merge(row, nodes),
        source=merge(jnp.where(source == row, -1, source), nodes),
        edge=merge(positions if edge is None else edge, appended),
        schedule=schedule.with_loops(ordering),
    )
    return merged.marked(broken)
