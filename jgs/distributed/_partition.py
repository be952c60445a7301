"""Checks a graph, plans its split on the host, and puts each shard on its device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from jgs._graph import EdgeIndex, Graph
from jgs._graph.build import build
from jgs._graph.indices import as_count, as_ends, as_indices, is_concrete, narrow, warn_of_lost_ids
from jgs._sharding import combine, explicit
from jgs._sharding.mesh import Axes, as_axes
from jgs._structure import Edges, RawEdges
from jgs.distributed._exchange import Plan, default_plan
from jgs.distributed._graph import PartitionedGraph


def partition(
    edge_index: EdgeIndex,
    num_nodes: int,
    mesh: Mesh,
    *,
    assignment: ArrayLike | None = None,
    axis_name: Any = None,
) -> PartitionedGraph:
    """Splits nodes, each with its incoming edges, between the devices of a mesh. Call it outside `jit`.

    With several processes, each calls this with the same arguments, and keeps only its own devices' shards.

    By default the shards are ranges of consecutive nodes with equal numbers of edges, which suits graphs
    whose numbering has locality. If round robin, with node `i` on shard `i % shards`, leaves each device
    fewer rows (its own and those that it receives), that is taken instead.

    Every host reads the whole edge list, and needs about 25 further bytes for each edge while it plans.

    Args:
        edge_index: as for `jgs.gather_segment_reduce`. It is read on the host, so NumPy arrays are best.
        num_nodes: N.
        mesh: a `jax.sharding.Mesh`.
        assignment: `[N]`, each node's shard, from METIS for instance.
        axis_name: the mesh axis, or axes, to split over, in any order; by default all. The others stay
            free, for splitting features.

    >>> mesh = jax.make_mesh((1,), ("nodes",))
    >>> graph = jgs.distributed.partition(jnp.array([[0, 1, 2], [1, 0, 0]]), 3, mesh)
    >>> x = graph.shard_nodes(jnp.array([1.0, 2.0, 4.0]))
    >>> graph.unshard_nodes(jgs.gather_segment_reduce(x, graph)).tolist()
    [6.0, 1.0, 0.0]
    """
    num_nodes = as_count(num_nodes, "num_nodes")
    axes = _read_axes(mesh, axis_name)
    num_shards = int(np.prod([mesh.shape[axis] for axis in axes]))
    owners = None if assignment is None else _read_assignment(assignment, num_nodes, num_shards)
    ends = _read_ends(edge_index, num_nodes)
    plan = default_plan(*ends, num_nodes, num_shards) if owners is None else Plan(*ends, num_shards, owners)
    rows, edges = plan.nodes.length, plan.edges.length

    def distribute(part: Callable[[int], np.ndarray], *shape: int) -> Array:
        """Puts `part(shard)`, which has `shape`, on each shard's device. They join on the last axis."""
        *leading, length = shape

        def part_at(index: Any) -> np.ndarray:
            return part((index[-1].start or 0) // max(length, 1))

        return jax.make_array_from_callback(
            (*leading, num_shards * length),
            NamedSharding(mesh, jax.P(*[None] * len(leading), axes)),
            part_at,
        )

    with jax.set_mesh(mesh):
        local = _sort(distribute(plan.local_ends, 2, edges), rows + plan.halo_rows, rows, axes)
        sent = None
        if plan.rounds:
            sent = _sort((None, distribute(plan.sent_rows, plan.halo_rows)), 0, rows, axes)
        return PartitionedGraph(
            node_ids=distribute(plan.node_ids, rows),
            edge_ids=distribute(plan.edge_ids, edges),
            _local=local,
            _sent=sent,
            num_nodes=num_nodes,
            num_shards=num_shards,
            _given_edges=len(plan.edges.order),
            _axes=axes,
            _rounds=plan.rounds,
        )


@functools.partial(jax.jit, static_argnames=("num_sources", "num_destinations", "axes"))
def _sort(ends: Any, num_sources: int, num_destinations: int, axes: Axes) -> Edges:
    """Sorts each shard's edges. A shard has all edges of its rows, so it needs no all-reduce."""
    raw = RawEdges(ends, num_sources, num_destinations, sorted=False, ordered=True, prepared=True)
    return explicit.per_shard(lambda part: combine.local(build(part)), raw, axes, [], [], jax.P(axes))


def _read_axes(mesh: Mesh, axis_name: Any) -> Axes:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh gives, got {mesh!r}.")
    axes = tuple(mesh.axis_names) if axis_name is None else as_axes(axis_name)
    if not axes or len(set(axes) & set(mesh.axis_names)) != len(axes):
        raise ValueError(f"axis_name must name axes of the mesh, {mesh.axis_names}, got {axis_name!r}.")
    return axes


def _read_ends(edge_index: EdgeIndex, num_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(edge_index, Graph):
        if (edge_index.num_sources, edge_index.num_destinations) != (num_nodes, num_nodes):
            raise ValueError(f"edge_index is a {edge_index}, but num_nodes is {num_nodes}. They must match.")
        edge_index = edge_index.senders, edge_index.receivers
    ends = as_ends(edge_index)
    _check_readable(ends, "edge_index")
    sources, destinations = (narrow(end, "edge_index") for end in jax.device_get(ends))
    warn_of_lost_ids((sources, destinations), (num_nodes, num_nodes), "edge_index")
    return sources, destinations


def _read_assignment(assignment: ArrayLike, num_nodes: int, num_shards: int) -> np.ndarray:
    owners = as_indices(assignment, "assignment")
    _check_readable(owners, "assignment")
    owners = np.asarray(owners)
    if owners.shape != (num_nodes,):
        raise ValueError(
            f"assignment must have shape ({num_nodes},), a shard for each node, got {owners.shape}."
        )
    if len(bad := np.flatnonzero((owners < 0) | (owners >= num_shards))):
        raise ValueError(
            f"assignment gives node {bad[0]} to shard {owners[bad[0]]}, but there are {num_shards} shards. "
            f"Number them from 0 to {num_shards - 1}."
        )
    return owners


def _check_readable(arrays: Any, name: str) -> None:
    if not all(map(is_concrete, jax.tree.leaves(arrays))):
        raise TypeError(
            f"partition reads values, but {name} is traced or spread over processes. Call it outside jit, "
            "with the whole array in each process."
        )
