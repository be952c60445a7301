"""Draws a uniform subset of each node's incoming edges, without reading the others.

A *position* is an index into the graph's edges in CSR order. Two kinds of position cannot be drawn: padding,
which `sorted=True` and `with_self_loops` can leave inside a row, and excluded edges. So a node draws
*offsets* among its eligible edges, and a binary search for each kind turns those into positions. If its row
is `[a, padding, b, c]` and `b` is excluded, it draws from the offsets 0 and 1, which mean `a` and `c`.
"""

import jax.numpy as jnp
from jax import Array, lax

from jgs._graph import Graph
from jgs._graph.build import in_range, running_count
from jgs._graph.lookup import is_repeat, search, take
from jgs._structure import MAX_COUNT


class IncomingEdges:
    """Each node's incoming edges, without padding and without the edges whose ids are in `exclude`."""

    def __init__(self, graph: Graph, exclude: Array | None) -> None:
        # `_counts` is the running count of real edges by position, or None if no row has padding inside.
        self._edges, self._counts = graph._edges, graph._running_counts[0]
        assert self._edges.ordering is not None
        self._ordering = self._edges.ordering
        if self._counts is None and self._ordering.edge is None:  # the graph is itself a sampled block
            self._counts = running_count(self._ordering)
        self._excluded = None
        if exclude is not None and len(exclude):
            self._excluded = self._ranks_of(in_range(exclude, graph.num_edges))

    def draw(self, bits: Array, nodes: Array) -> tuple[Array, Array]:
        """The sources and the ids of edges into `nodes`, with -1 for padding.

        Both have the shape of the random `bits`, `[len(nodes), fanout]`.
        """
        if not bits.size:
            return bits.astype(jnp.int32), bits.astype(jnp.int32)
        ordering = self._ordering
        start = take(ordering.start, nodes)[:, None]
        degree = jnp.where(nodes >= 0, take(self._edges.in_degree, nodes), 0)[:, None]
        first = self._real_before(start)
        if self._excluded is None:
            offsets = _subsets(bits, degree)
        else:
            offsets = _subsets_without(bits, degree, first, self._excluded)
        positions = start + offsets
        if self._counts is not None:
            padding = take(ordering.stop, nodes)[:, None] - start - degree
            last = positions + jnp.where(offsets >= 0, padding, 0)
            positions = search(self._counts, positions, last, first + offsets + 1)
        assert ordering.source is not None
        ids = positions if ordering.edge is None else take(ordering.edge, positions)
        return jnp.where(offsets >= 0, take(ordering.source, positions), -1), jnp.where(offsets >= 0, ids, -1)

    def _real_before(self, positions: Array) -> Array:
        """How many edges that are not padding come before each position."""
        if self._counts is None:
            return positions
        return jnp.where(positions > 0, take(self._counts, positions - 1), 0)

    def _ranks_of(self, ids: Array) -> Array:
        """For each distinct edge, the number of real edges before it. Sorted and padded with `MAX_COUNT`."""
        start, stop, _, _, edge, *_ = self._ordering
        row = jnp.where(ids >= 0, take(self._edges.destinations, ids), -1)
        positions = ids
        if edge is not None:  # The ordering is stable, so the ids ascend within a row.
            low = take(start, row)
            positions = search(edge, low, jnp.where(row >= 0, take(stop, row), low), ids)
        ranks = jnp.sort(jnp.where(row >= 0, self._real_before(positions), MAX_COUNT))
        return jnp.sort(jnp.where(jnp.diff(ranks, prepend=-1) == 0, MAX_COUNT, ranks))


def _subsets_without(bits: Array, degree: Array, first: Array, excluded: Array) -> Array:
    """`_subsets`, but no row gives an offset for which `first + offset` is among the ascending `excluded`."""
    ends = jnp.concatenate([first, first + degree], axis=1)
    low, high = jnp.split(search(excluded, jnp.int32(0), jnp.int32(len(excluded)), ends), 2, axis=1)
    offsets = _subsets(bits, degree - (high - low))
    # A draw moves up by one for each excluded edge that has no more eligible edges before it than the draw.
    eligible_before = excluded - lax.iota(jnp.int32, len(excluded))
    skipped = search(eligible_before, low, high, first - low + offsets + 1) - low
    return jnp.where(offsets >= 0, offsets + skipped, -1)


def _subsets(bits: Array, size: Array) -> Array:
    """For each row of `bits`, k distinct numbers below its `size`; or all of them, followed by -1.

    This is Floyd's algorithm. With `spare = size - k`, step `j` draws a number from 0 to `spare + j`, and
    takes `spare + j` instead if the draw *collides* with what earlier steps took. Every subset is then
    equally likely.

    The steps run in parallel here. A draw collides if it repeats an earlier draw. Otherwise it collides only
    if it is `spare + i` for an earlier step `i` that collided. Such links form chains, and pointer jumping
    finds their ends in log k rounds.
    """
    k = bits.shape[1]
    step = lax.broadcasted_iota(jnp.int32, bits.shape, 1)
    spare = jnp.maximum(size - k, 0)
    drawn = lax.rem(bits, (spare + step + 1).astype(jnp.uint32)).astype(jnp.int32)
    repeats = is_repeat(drawn)
    link = jnp.where(repeats | (drawn < spare), step, drawn - spare)
    # Steps 0 and 1 need no jump to reach the end of their chain.
    for _ in range(max(k - 2, 0).bit_length()):
        link = take(link, link)
    subset = jnp.where(take(repeats, link), spare + step, drawn)
    return jnp.where(size > k, subset, jnp.where(step < size, step, -1))
