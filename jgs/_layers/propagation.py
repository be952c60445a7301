"""The normalised adjacency matrix of GCN and APPNP, and the order of an aggregation and a dense product."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jgs import Graph, gather, gather_segment_reduce, segment_max, segment_sum
from jgs._graph.build import without_self_loops
from jgs._layers.evaluation import Dropout
from jgs._layers.sparse_features import SparseFeatures
from jgs._ops.matmul import transforms_first
from jgs._sharding import explicit
from jgs.distributed import PartitionedGraph


def in_cheaper_order(aggregation: Callable[[Array], Array], graph: Graph, x: Array, kernel: Array) -> Array:
    """`aggregation(x) @ kernel` for a linear aggregation over `graph`, in the order that is less work."""
    if isinstance(graph, PartitionedGraph):
        rows = graph.num_rows, graph.num_rows
    else:
        rows = graph.num_sources, graph.num_destinations
    if isinstance(x, SparseFeatures) or transforms_first(*rows, graph.num_edges, *kernel.shape):
        return aggregation(x @ kernel)
    return aggregation(x) @ kernel


class Adjacency(NamedTuple):
    """The matrix `diag(scale) (A + diag(diagonal)) diag(scale)`, where A holds the graph's edges.

    In this form, loops and normalisation cost work for each node rather than for each edge, and an unweighted
    graph needs no array of weights. A field that is None is left out of the formula.
    """

    graph: Graph
    weight: Array | None  # [E]
    diagonal: Array | None  # [N]
    scale: Array | None  # [N]
    backend: str

    def multiply(self, x: Array) -> Array:
        def times(factors: Array | None, rows: Array) -> Array:
            return rows if factors is None else factors.astype(rows.dtype)[:, None] * rows

        x = times(self.scale, x)
        total = gather_segment_reduce(x, self.graph, edge_weight=self.weight, backend=self.backend)
        return times(self.scale, total if self.diagonal is None else total + times(self.diagonal, x))

    def dropped(self, dropout: Dropout) -> "Adjacency":
        """Applies dropout to the edges and loops, which must have weights, and keeps the normalisation."""
        if dropout is None:
            return self
        assert self.weight is not None
        diagonal = None if self.diagonal is None else dropout(self.diagonal)
        return self._replace(weight=dropout(self.weight), diagonal=diagonal)


def normalized_adjacency(
    graph: Graph, weight: Array | None, loop_weight: int | None, dtype: jnp.dtype, backend: str
) -> Adjacency:
    """GCN's matrix. With a `loop_weight`, each node has exactly one loop: its own, or a new one."""
    if isinstance(graph, PartitionedGraph):
        # A shard has all incoming edges of its nodes, so this needs no other shard.
        def on_shard(shard: Graph, weight: Array | None) -> tuple[Array | None, ...]:
            if weight is None and loop_weight is not None:  # Only weights can take the loops out of a shard.
                weight = jnp.ones_like(shard.receivers, dtype)
            return normalized_adjacency(shard, weight, loop_weight, dtype, backend)[1:4]

        weight, diagonal, scale = graph._on_shards(on_shard, weight)
        return Adjacency(graph, weight, diagonal, scale, backend)
    diagonal = None
    if weight is None:
        degree = graph.in_degree
        if loop_weight is not None:
            loops = segment_sum(is_loop(graph).astype(jnp.int32), graph, backend=backend)
            diagonal, edges = jnp.where(loops > 0, 1, loop_weight), graph._edges
            orderings = edges.ordering, edges.reverse_ordering
            if any(ordering and (ordering.visit or ordering.shared) for ordering in orderings):
                # Taking the loops out would discard the work of `optimize`. So they stay in the sum and are
                # subtracted on the diagonal, which is accurate because `optimize` checks that they are few.
                diagonal -= loops
            else:
                graph, degree = Graph(explicit.on_each_device(without_self_loops, edges)), degree - loops
    else:
        if loop_weight is not None:
            weight, diagonal = _take_out_loops(graph, weight, loop_weight, backend)
        degree = segment_sum(weight, graph, backend=backend)
    degree = (degree if diagonal is None else degree + diagonal.astype(degree.dtype)).astype(dtype)
    isolated = degree == 0
    # The derivative of `rsqrt` overflows float32 for degrees near 1e-26, and that of this quotient does not.
    scale = jnp.where(isolated, 0, 1 / jnp.sqrt(jnp.where(isolated, 1, degree)))
    return Adjacency(graph, weight, diagonal, scale, backend)


def is_loop(graph: Graph) -> Array:
    """Returns a mask of shape `[E]` that is True for self-loops and for padding."""
    # Without the barrier, XLA would constant-fold over all edges of a graph that `jit` closes over.
    sources, destinations = lax.optimization_barrier((graph.senders, graph.receivers))
    return sources == destinations


def _take_out_loops(graph: Graph, weight: Array, default: int, backend: str) -> tuple[Array, Array]:
    """The weights with 0 for loops, and the weight of each node's last loop."""
    loop = is_loop(graph)
    edge_ids = explicit.positions(graph._edges)
    last = segment_max(jnp.where(loop, edge_ids, -1), graph, backend=backend)
    if graph._edges.split_over:  # the node's last loop may be on another device
        is_last = edge_ids == gather(last, graph, backend=backend)
        last_weight = segment_sum(jnp.where(is_last, weight, 0), graph, backend=backend)
    else:
        # No two nodes read the same weight, so the gradient is deterministic without a sort.
        last_weight = gather(weight, last, backend="xla")
    return jnp.where(loop, 0, weight), jnp.where(last >= 0, last_weight, default)
