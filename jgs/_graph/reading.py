"""Checks what users pass as edges or as segment ids, and makes a `Graph` of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, overload

import jax
import numpy as np

from jgs._graph.build import build, running_count
from jgs._graph.graph import EdgeIndex, Graph, Partitioned
from jgs._graph.indices import (
    as_count,
    as_ends,
    as_indices,
    as_node_counts,
    check_sorted,
    count_segments,
    is_concrete,
    matrix_ends,
    narrow,
    warn_of_lost_ids,
)
from jgs._graph.packing import PackedEdges
from jgs._graph.typed import Relation, as_dictionary, as_relations, naming, node_types
from jgs._sharding import explicit, mesh
from jgs._structure import Edges, RawEdges


@functools.partial(jax.jit, static_argnames="packs")
def _build(raw: RawEdges, *, packs: bool = False) -> Graph:
    """Edges that are split between devices are sorted where they lie."""
    edges = explicit.on_each_device(build, raw)
    graph = Graph(edges)
    if edges.promised and edges.ordering is not None and not edges.split_over:
        graph = Graph(edges, (running_count(edges.ordering), None))
    return graph._packed() if packs else graph


@overload
def prepare(
    edge_index: EdgeIndex,
    num_nodes: int | tuple[int, int] | None = None,
    *,
    sorted: bool = ...,
    axis_name: Any = ...,
) -> Graph: ...
@overload
def prepare(
    edge_index: EdgeIndex, num_nodes: Mapping[str, int], *, sorted: bool = ..., axis_name: Any = ...
) -> dict[Relation, Graph]: ...
def prepare(
    edge_index: EdgeIndex,
    num_nodes: int | tuple[int, int] | Mapping[str, int] | None = None,
    *,
    sorted: bool = False,
    axis_name: Any = None,
) -> Any:
    """Sorts edges once, so that later calls need not. Works under `jit` and `vmap`.

    For several types of nodes and edges, `edge_index` is a dictionary with keys such as
    `("author", "writes", "paper")`, and `num_nodes` one by node type. The result is then a dictionary too.

    Args:
        edge_index: a `[2, E]` integer array or PyTorch tensor (row 0 sources, row 1 destinations), a pair
            `(senders, receivers)`, or a SciPy, `BCOO` or `BCSR` matrix. A matrix's stored entry
            `[i, j]` is an edge from `i` to `j`, in the order of its COO form. Its value is no weight. The
            zeros of SciPy's BSR, DIA and boolean matrices are not edges.
        num_nodes: `n`, or `(sources, destinations)`. Optional for a matrix.
        sorted: promises that destinations never decrease, which saves one of the two sorts.
        axis_name: inside `shard_map`, the mesh axis, or axes, over which the edges of one graph are split.
            Every operation on the `Graph` then covers the edges of all devices.

    >>> jgs.prepare(jnp.array([[0, 1, 2], [1, 1, 0]]), 3).in_degree.tolist()
    [1, 2, 0]
    """
    if isinstance(edge_index, Mapping):
        relations, graphs = as_relations(edge_index, "edge_index"), {}
        counts = as_dictionary(num_nodes, "num_nodes", needed=node_types(relations))
        for relation in relations:
            with naming(relation):
                sizes = counts[relation[0]], counts[relation[2]]
                graphs[relation] = prepare(edge_index[relation], sizes, sorted=sorted, axis_name=axis_name)
        return graphs
    if ends := matrix_ends(edge_index):
        if num_nodes is not None and as_node_counts(num_nodes) != edge_index.shape:
            raise ValueError(
                f"num_nodes is {num_nodes}, but the matrix has shape {edge_index.shape}. Leave it out."
            )
        edge_index, num_nodes = ends, edge_index.shape
    if num_nodes is None:
        raise TypeError("prepare needs num_nodes, as an integer or a pair (sources, destinations).")
    edges = read_edges(edge_index, *as_node_counts(num_nodes), sorted=sorted)
    graph = edge_index
    if isinstance(edges, RawEdges):
        graph = _build(dataclasses.replace(edges, prepared=True), packs=axis_name is None)
    if isinstance(graph._stored, PackedEdges) and axis_name is None:
        return graph
    split_over = tuple(dict.fromkeys(mesh.mapped_axes(axis_name) + graph._edges.split_over))
    edges = dataclasses.replace(graph._edges, prepared=True, split_over=split_over)
    return Graph(edges) if split_over else Graph(edges, graph._running_counts)._packed()


def as_graph(
    edge_index: EdgeIndex,
    num_sources: int,
    num_destinations: int | None,
    *,
    backend: str,
    atomic: bool = False,
) -> Graph:
    """For layers, which make several calls on one graph. Sorts only if the kernels of `backend` need it.

    With `atomic`, the result has no orderings, so that every operation on it scatters.
    """
    edges = read_edges(edge_index, num_sources, num_destinations, backend=backend, atomic=atomic)
    return _build(edges) if isinstance(edges, RawEdges) else Graph(edges, edge_index._running_counts)


def check_edges(
    edge_index: EdgeIndex, num_nodes: int | tuple[int, int], *, allow_padding: bool = False
) -> None:
    """Raises `ValueError` for the first edge that is out of range, which jgs would take as padding.

    Args:
        edge_index: as for `gather_segment_reduce`, but not traced.
        num_nodes: `n`, or `(sources, destinations)`.
        allow_padding: lets -1 and the node count pass.

    >>> jgs.check_edges(jnp.array([[0, -1], [1, -1]]), 2, allow_padding=True)
    """
    counts = as_node_counts(num_nodes)
    if isinstance(edge_index, Graph):
        edge_index = edge_index.senders, edge_index.receivers
    ends = as_ends(edge_index)
    if not all(map(is_concrete, jax.tree.leaves(ends))):
        raise TypeError("check_edges reads values, but edge_index is traced. Call it outside jit.")
    sources, destinations = jax.device_get(ends)
    slack = int(allow_padding)
    outside = [
        (end < -slack) | (end >= count + slack)
        for end, count in zip((sources, destinations), counts, strict=True)
    ]
    if len(bad := np.flatnonzero(outside[0] | outside[1])):
        first = bad[0]
        side = 0 if outside[0][first] else 1
        raise ValueError(
            f"Edge {first} ({sources[first]} -> {destinations[first]}) has a "
            f"{('source', 'destination')[side]} out of range for {counts[side]} nodes. "
            f"{len(bad)} of {len(sources)} edges are out of range."
        )


def read_edges(
    edge_index: EdgeIndex,
    num_sources: int,
    num_destinations: int | None,
    *,
    sorted: bool = False,
    backend: str = "auto",
    atomic: bool = False,
    reads_edge: bool = True,
) -> Edges | RawEdges:
    """Checks `edge_index`. The destinations default to the Graph's, else to as many as the sources."""
    num_sources = as_count(num_sources, "The number of source rows")
    if num_destinations is not None:
        num_destinations = as_count(num_destinations, "num_segments")
    if isinstance(edge_index, Graph):
        edges = edge_index._single("edge_index")
        if num_sources != edges.num_sources or num_destinations not in (None, edges.num_destinations):
            wanted = "" if num_destinations is None else f" and {num_destinations} destinations"
            remedy = "Call jgs.prepare with the matching num_nodes."
            if edges.num_sources != edges.num_destinations:
                remedy = (
                    "A bipartite Graph needs a row for each node of each side. Sampled blocks go in the "
                    "order of sample.blocks, starting with a row for each of sample.nodes."
                )
            raise ValueError(
                f"edge_index is a {edge_index}, but the other arguments have {num_sources} sources{wanted}. "
                + remedy
            )
        return dataclasses.replace(edges, ordering=None, reverse_ordering=None) if atomic else edges

    refuse_partitioned(edge_index, "edge_index")
    num_destinations = num_sources if num_destinations is None else num_destinations
    ends = jax.tree.map(lambda end: narrow(end, "edge_index"), as_ends(edge_index))
    warn_of_lost_ids(ends, (num_sources, num_destinations), "edge_index")
    last = ends[1] if isinstance(ends, tuple) else ends
    if sorted and is_concrete(last):
        check_sorted(np.atleast_2d(np.asarray(last))[-1], num_destinations, "edge_index")
    return RawEdges(
        ends,
        num_sources,
        num_destinations,
        bool(sorted),
        ordered=not atomic and backend != "xla",
        reads_edge=reads_edge,
    )


def read_segments(
    segment_ids: Any, num_segments: int | None, name: str, *, sorted: bool = False, backend: str
) -> Edges | RawEdges:
    """Checks a `Graph`, or 1-D ids that name one end of each edge."""
    if num_segments is not None:
        num_segments = as_count(num_segments, "num_segments")
    if isinstance(segment_ids, Graph):
        edges = segment_ids._single(name)
        if num_segments not in (None, edges.num_destinations):
            raise ValueError(
                f"{name} is a {segment_ids} and stands for its destinations, but the other arguments have "
                f"{num_segments} rows. Use graph.T for the sources."
            )
        return edges

    refuse_partitioned(segment_ids, name)
    ids = narrow(as_indices(segment_ids, name), name)
    if num_segments is None:
        num_segments = count_segments(ids, name)
    else:
        warn_of_lost_ids((ids,), (num_segments,), name)
    if sorted and is_concrete(ids):
        check_sorted(np.asarray(ids), num_segments, name)
    return RawEdges((None, ids), 0, num_segments, bool(sorted), ordered=backend != "xla")


def refuse_partitioned(edges: Any, name: str) -> None:
    if isinstance(edges, Partitioned):
        raise TypeError(
            f"{name} is a {edges}, which only gather_segment_reduce, propagate, GCNConv, SAGEConv and APPNP "
            "take. Pass the edges themselves here; they may be split between devices."
        )
