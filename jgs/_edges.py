"""Builds `Edges` from index arrays: marks padding, counts degrees and finds both orderings.

Everything here is traced. Under `jit`, whatever no kernel reads is never computed.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs import _schedule
from jgs._primitives.order import order, row_bounds
from jgs._structure import MAX_COUNT, Edges, Ordering, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RawEdges:
    """Checked index arrays that have not been sorted yet."""

    ends: Array | tuple[Array | None, Array]  # [2, E], or (senders, receivers); segment ids have no senders
    num_sources: int = static()
    num_destinations: int = static()
    sorted: bool = static()
    ordered: bool = static()  # whether to sort at all
    prepared: bool = static(default=False)  # whether the result is meant for many calls

    @property
    def num_edges(self) -> int:
        return (self.ends[1] if isinstance(self.ends, tuple) else self.ends).shape[-1]


def build(raw: RawEdges | Edges) -> Edges:
    if isinstance(raw, Edges):
        return raw
    # Without the barrier, XLA sorts closed-over indices at compile time, in its slow interpreter.
    given_senders, given_receivers = lax.optimization_barrier(raw.ends)
    destinations = receivers = _in_range(given_receivers, raw.num_destinations)
    senders = None
    if given_senders is not None:
        senders = _in_range(given_senders, raw.num_sources)
        exists = (senders >= 0) & (receivers >= 0)
        senders, receivers = jnp.where(exists, senders, -1), jnp.where(exists, receivers, -1)
    is_sorted = raw.sorted and raw.num_edges > 0
    if not raw.ordered:
        edges = _unordered(senders, receivers, raw.num_sources, raw.num_destinations)
        if not is_sorted:
            return edges
        ordering, broken = _promised(destinations, senders, raw.num_destinations, plain=True)
        in_degree = _degree(ordering, has_holes=senders is not None)
        out_degree = None if edges.out_degree is None else jnp.where(broken, -1, edges.out_degree)
        return dataclasses.replace(
            edges, by_destination=ordering, in_degree=in_degree, out_degree=out_degree, promised=True
        )

    by_source = None if senders is None else order(senders, receivers, raw.num_sources)
    if is_sorted:
        by_destination, broken = _promised(destinations, senders, raw.num_destinations)
        by_source = by_source and _spoil(by_source, broken)
    else:
        by_destination = order(receivers, senders, raw.num_destinations)
    if raw.prepared and by_source:
        by_destination, by_source = _scheduled(by_destination), _scheduled(by_source)
    return Edges(
        senders=senders,
        receivers=receivers,
        in_degree=_degree(by_destination, has_holes=is_sorted and senders is not None),
        out_degree=None if by_source is None else _degree(by_source, has_holes=False),
        by_destination=by_destination,
        by_source=by_source,
        num_sources=raw.num_sources,
        num_destinations=raw.num_destinations,
        prepared=raw.prepared,
        promised=is_sorted,
    )


def _scheduled(ordering: Ordering) -> Ordering:
    if not len(ordering.start) or not len(ordering.row) or not _schedule.fits(ordering):
        return ordering
    return ordering._replace(schedule=_schedule.make(ordering, prepared=True))


def _in_range(indices: Array, count: int) -> Array:
    """As int32, with -1 for whatever is out of range. The comparison is made before narrowing."""
    if indices.dtype.itemsize < 4:
        indices = indices.astype(jnp.int32)
    return jnp.where((indices >= 0) & (indices < count), indices.astype(jnp.int32), -1)


def _unordered(senders: Array | None, receivers: Array, num_sources: int, num_destinations: int) -> Edges:
    def count(ids: Array, length: int) -> Array:
        return jax.ops.segment_sum(jnp.ones_like(ids), ids, length)

    return Edges(
        senders=senders,
        receivers=receivers,
        in_degree=count(receivers, num_destinations),
        out_degree=None if senders is None else count(senders, num_sources),
        by_destination=None,
        by_source=None,
        num_sources=num_sources,
        num_destinations=num_destinations,
        prepared=False,
    )


def _promised(
    rows: Array, columns: Array | None, num_rows: int, *, plain: bool = False
) -> tuple[Ordering, Array]:
    """The ordering of edges that are said to be sorted already, and whether that was false."""
    leading = lax.iota(jnp.int32, len(rows)) < lax.argmax(rows >= 0, 0, np.int32)
    rows = jnp.where((rows >= 0) | leading, rows, num_rows)
    broken = jnp.any(rows[1:] < rows[:-1])
    return _spoil(Ordering(*row_bounds(rows, num_rows, plain=plain), rows, columns, None), broken), broken


def _spoil(ordering: Ordering, broken: Array) -> Ordering:
    return ordering._replace(
        start=jnp.where(broken, 0, ordering.start), stop=jnp.where(broken, -1, ordering.stop)
    )


def _degree(ordering: Ordering, *, has_holes: bool) -> Array:
    """Edges in each row. `has_holes` says that there may be padding inside rows."""
    start, stop, _, column, *_ = ordering
    if not has_holes or column is None:
        return stop - start
    before = jnp.pad(jnp.cumsum(column >= 0, dtype=jnp.int32), (1, 0))
    return jnp.where(stop < start, -1, before[stop] - before[start])


def with_self_loops(edges: Edges) -> Edges:
    """Turns loops into padding and appends one for each node, shifting the orderings instead of sorting."""
    count = edges.num_destinations
    if edges.num_edges + count > MAX_COUNT:
        raise ValueError(f"{edges.num_edges} edges and {count} self-loops pass the limit of 2**31 - 1 edges.")
    nodes = jnp.arange(count, dtype=jnp.int32)
    old_senders, old_receivers = lax.optimization_barrier((edges.senders, edges.receivers))
    senders, receivers = (
        jnp.concatenate([jnp.where(old_senders == old_receivers, -1, end), nodes])
        for end in (old_senders, old_receivers)
    )
    if edges.by_destination is None or edges.by_source is None:
        return _unordered(senders, receivers, count, count)
    by_destination, by_source = _insert_loops(edges.by_destination), _insert_loops(edges.by_source)
    return dataclasses.replace(
        edges,
        senders=senders,
        receivers=receivers,
        in_degree=_degree(by_destination, has_holes=True),
        out_degree=_degree(by_source, has_holes=True),
        by_destination=by_destination,
        by_source=by_source,
    )


def _insert_loops(ordering: Ordering) -> Ordering:
    """Puts each node's loop at the end of its row. An old edge moves up by the loops of earlier rows."""
    start, stop, row, column, edge, _ = ordering = lax.optimization_barrier(ordering)
    nodes, positions = lax.iota(jnp.int32, len(start)), lax.iota(jnp.int32, len(row))
    appended = len(row) + nodes
    broken = jnp.any(stop < start)
    moved = positions + jnp.where(broken, 0, jnp.clip(row, 0, len(nodes)))
    loops = jnp.where(broken, appended, stop + nodes)

    def merge(old: Array, new: Array) -> Array:
        merged = jnp.zeros(len(row) + len(nodes), jnp.int32)
        for places, values in ((moved, old), (loops, new)):
            merged = merged.at[places].set(values, indices_are_sorted=True, unique_indices=True, mode="drop")
        return merged

    merged = Ordering(
        start=start + nodes,
        stop=stop + nodes + 1,
        row=merge(row, nodes),
        column=merge(jnp.where(column == row, -1, column), nodes),
        edge=merge(positions if edge is None else edge, appended),
        schedule=_schedule.with_loops(ordering),
    )
    return _spoil(merged, broken)
