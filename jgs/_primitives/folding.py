"""Turns a batch of problems into one problem, so that `vmap` costs one launch.

A batch of graphs becomes their disjoint union. If the members share the operands on their sources, or on
their destinations, the union shares those nodes too, so that no table is copied. A batch of operands on one
graph becomes more heads, or more features, unless repeating the graph copies less.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jgs._backends.base import Backend
from jgs._primitives import tables
from jgs._primitives.base import broadcast, map_members
from jgs._primitives.order import count_rows, order
from jgs._structure import MAX_COUNT, Edges, Ordering, exceeds, is_tall

# A union holds about this many int32 for each edge: both ends, and two orderings of three arrays.
_INDICES_PER_EDGE = 8


class Problem(NamedTuple):
    """A graph with its operands, as a pytree for each place where they live."""

    edges: Edges
    on_sources: Any
    on_destinations: Any
    on_edges: Any

    @property
    def T(self) -> "Problem":
        return Problem(self.edges.T, self.on_destinations, self.on_sources, self.on_edges)


def any_batched(batched: Any) -> bool:
    return any(jax.tree.leaves(batched))


def all_batched(batched: Any) -> bool:
    return all(jax.tree.leaves(batched))


def merge(
    backend: Backend | None,
    problem: Problem,
    batched: Problem,
    size: int,
    *,
    results: tuple[bool, bool],
    as_features: bool = False,
) -> tuple[Problem, int]:
    """The merged problem, and the axis of the results that holds the batch.

    Args:
        backend: gathers rows, under any transform, where only some operands at one end are batched.
        problem: with the batch axis in front of the leaves that are True in `batched`.
        results: whether a result lives on the sources, and whether one lives on the destinations.
        as_features: on one graph, the batch becomes features and not heads. `on_edges` is then not copied,
            and must have no batch.
    """
    counts = problem.edges.num_sources, problem.edges.num_destinations
    tall = [
        not result and is_tall(count, problem.edges.num_edges)
        for result, count in zip(results, counts, strict=True)
    ]
    for side in (0, 1):
        is_mixed = any_batched(batched[1 + side]) and not all_batched(batched[1 + side])
        if tall[side] and is_mixed and problem.edges.sources is not None:
            assert backend is not None
            problem, batched = _with_touched_rows(backend, problem, batched, side)

    edges, batched_edges = problem.edges, batched.edges
    shared = (not (results[0] or any_batched(batched[1])), not (results[1] or any_batched(batched[2])))
    if not any_batched(batched_edges) and not exceeds(size * _largest(edges, shared), MAX_COUNT):
        # More heads would copy a shared table for each member, and transpose a batched one.
        copied = (sum(table.size for table in jax.tree.leaves(side)) for side in problem[1:3])
        if any(
            exceeds(elements, _INDICES_PER_EDGE * edges.num_edges) if is_shared else is_tall_table
            for elements, is_shared, is_tall_table in zip(copied, shared, tall, strict=True)
        ):
            edges, batched_edges = broadcast(edges, batched_edges, size), jax.tree.map(lambda _: True, edges)

    edges, axis = fold_edges(edges, batched_edges, size, shared)
    axis = 2 if axis and as_features else axis
    kept = (*shared, False) if axis == 0 else (False, False, axis == 2)
    operands = zip(problem[1:], batched[1:], kept, strict=True)
    folded = (tree if keep else fold(tree, has, size, axis) for tree, has, keep in operands)
    return Problem(edges, *folded), axis


def _with_touched_rows(
    backend: Backend, problem: Problem, batched: Problem, side: int
) -> tuple[Problem, Problem]:
    """Gives the sources (side 0) or the destinations (side 1) a row for each edge of each member."""
    if side:
        problem, batched = _with_touched_rows(backend, problem.T, batched.T, 0)
        return problem.T, batched.T
    cut = map_members(lambda member: tables.touched_rows(backend, *member), problem[:2], batched[:2])
    edges, rows = cut
    has_edges, has_rows = jax.tree.map(lambda _: True, cut)
    problem = problem._replace(edges=edges, on_sources=rows)
    return problem, batched._replace(edges=has_edges, on_sources=has_rows)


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


def fold_edges(
    edges: Edges, batched: Edges, size: int, shared: tuple[bool, bool] = (False, False)
) -> tuple[Edges, int]:
    """The graph of the merged problem, and the axis that the operands' batch goes into.

    If that axis is 0, the members have the same sources if `shared[0]`, and the same destinations if
    `shared[1]`. Operands on such nodes must be left as they are, and no result can live there.
    """
    if not any_batched(batched):
        return edges, 1
    edges = broadcast(edges, batched, size)
    if exceeds(size * (largest := _largest(edges, shared)), MAX_COUNT):
        raise ValueError(
            f"vmap over {size} graphs of {largest} nodes or edges passes the limit of 2**31 - 1 in all. "
            "Split the batch, with jax.lax.map(..., batch_size=...) for instance."
        )
    member = jnp.arange(size, dtype=jnp.int32)[:, None]
    counts = edges.num_sources, edges.num_destinations

    def renumber(ids: Array | None, count: int, is_shared: bool = False) -> Any:
        if ids is None:
            return None
        return jnp.where((ids >= 0) & (ids < count), ids if is_shared else ids + member * count, -1).ravel()

    ends = [renumber(*end) for end in zip((edges.sources, edges.destinations), counts, shared, strict=True)]

    def join(side: int, ordering: Ordering | None, degree: Array | None) -> tuple[Ordering | None, Any]:
        """The ordering by one side of the union, and the degrees of that side."""
        if degree is None:
            return None, None
        if shared[side]:
            # The members' rows interleave, which takes a new sort. Only a gradient reads it.
            broken = edges.promised and jnp.any(degree < 0)
            if ordering is None:
                return None, jnp.where(broken, -1, count_rows(ends[side], counts[side]))
            ordering = order(ends[side], ends[1 - side], counts[side]).marked(jnp.asarray(broken))
            return ordering, ordering.stop - ordering.start
        if ordering is None:
            return None, degree.ravel()
        unmoved = jnp.arange(edges.num_edges, dtype=jnp.int32)
        return Ordering(
            start=(ordering.start + member * edges.num_edges).ravel(),
            stop=(ordering.stop + member * edges.num_edges).ravel(),
            row=renumber(ordering.row, counts[side]),
            source=renumber(ordering.source, counts[1 - side], shared[1 - side]),
            edge=renumber(unmoved if ordering.edge is None else ordering.edge, edges.num_edges),
        ), degree.ravel()

    reverse_ordering, out_degree = join(0, edges.reverse_ordering, edges.out_degree)
    ordering, in_degree = join(1, edges.ordering, edges.in_degree)
    union = dataclasses.replace(
        edges,
        sources=ends[0],
        destinations=ends[1],
        in_degree=in_degree,
        out_degree=out_degree,
        ordering=ordering,
        reverse_ordering=reverse_ordering,
        num_sources=counts[0] * (1 if shared[0] else size),
        num_destinations=counts[1] * (1 if shared[1] else size),
        # Each graph's padding now stands between rows, so `row` no longer ascends as XLA would assume.
        prepared=False,
    )
    return union, 0


def _largest(edges: Edges, shared: tuple[bool, bool]) -> int:
    """The largest count that a union repeats for each member."""
    counts = edges.num_sources, edges.num_destinations
    repeated = (count for count, is_shared in zip(counts, shared, strict=True) if not is_shared)
    return functools.reduce(jax.core.max_dim, repeated, edges.num_edges)
