"""Refuses edge weights that give a node a negative degree, whose square root would be NaN.

The check runs in NumPy, so it also sees the arrays that a function under `jit` or `shard_map` closes over.
"""

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jgs import Graph
from jgs._graph import EdgeIndex
from jgs._graph.indices import as_ends, is_concrete
from jgs.distributed import PartitionedGraph


def check_degrees(
    edge_index: EdgeIndex, edge_weight: ArrayLike, num_nodes: int, loop_weight: int | None, dtype: DTypeLike
) -> None:
    """Checks the degrees of `propagation.normalized_adjacency`, unless the edges or weights are traced."""
    if not all(map(is_concrete, jax.tree.leaves((edge_index, edge_weight)))):
        return
    weight = np.asarray(edge_weight, dtype)
    if not (weight < 0).any():
        return
    if isinstance(edge_index, PartitionedGraph):
        num_nodes = edge_index.num_nodes
        destinations, loop, weight = edge_index._edges_on_host(weight)
    else:
        ends = (edge_index.senders, edge_index.receivers) if isinstance(edge_index, Graph) else edge_index
        both = np.asarray(jax.device_get(as_ends(ends)))
        exists = ((both >= 0) & (both < num_nodes)).all(axis=0)
        destinations, loop, weight = both[1, exists], (both[0] == both[1])[exists], weight[exists]

    degree = np.full(num_nodes, loop_weight or 0, dtype)
    if loop_weight is not None:
        degree[destinations[loop]] = weight[loop]  # of a node's loops, the last one counts
        destinations, weight = destinations[~loop], weight[~loop]
    np.add.at(degree, destinations, weight)
    if len(negative := np.flatnonzero(degree < 0)):
        raise ValueError(
            f"edge_weight gives node {negative[0]} a degree of {degree[negative[0]]:g}, but the layer "
            "takes its square root. Pass normalize=False, or weights whose sums are not negative."
        )
