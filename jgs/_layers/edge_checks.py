"""Refuses edge weights that give a node a negative degree, and edge types that are out of range.

The checks run in NumPy, so they also see the arrays that a function under `jit` or `shard_map` closes over.
"""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jgs._graph.indices import is_concrete
from jgs._structure import Edges, RawEdges
from jgs.distributed import PartitionedGraph


def _all_concrete(tree: Any) -> bool:
    return all(map(is_concrete, jax.tree.leaves(tree)))


def _on_host(edges: Edges | RawEdges) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sources, the destinations, and a mask of the edges that are not padding."""
    ends: Any = edges.ends if isinstance(edges, RawEdges) else (edges.sources, edges.destinations)
    sources, destinations = jax.device_get(ends)
    exists = (sources >= 0) & (sources < edges.num_sources)
    return sources, destinations, exists & (destinations >= 0) & (destinations < edges.num_destinations)


def check_edge_types(edges: Edges | RawEdges, edge_type: Any, num_relations: int) -> None:
    """Padding may have any type. Where the edges are traced, -1 is taken to mark it."""
    if not is_concrete(edge_type):
        return
    types = np.asarray(edge_type)
    outside = (types < 0) | (types >= num_relations)
    if outside.any():
        outside &= _on_host(edges)[2] if _all_concrete(edges) else types != -1
    if len(bad := np.flatnonzero(outside)):
        raise ValueError(
            f"edge_type is {types[bad[0]]} at edge {bad[0]}, out of range for num_relations={num_relations}. "
            "Number the relations from 0, and mark padding in edge_index."
        )


def check_degrees(edges: Any, edge_weight: ArrayLike, loop_weight: int | None, dtype: DTypeLike) -> None:
    """Checks the degrees of `propagation.normalized_adjacency`, unless the edges or weights are traced."""
    if not _all_concrete((edges, edge_weight)):
        return
    weight = np.asarray(edge_weight, dtype)
    if not (weight < 0).any():
        return
    if isinstance(edges, PartitionedGraph):
        num_nodes = edges.num_nodes
        destinations, loop, weight = edges._edges_on_host(weight)
    else:
        num_nodes = edges.num_destinations
        sources, destinations, exists = _on_host(edges)
        destinations, loop, weight = destinations[exists], (sources == destinations)[exists], weight[exists]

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
