"""`Graph`, and the ways from what users pass as edges to what the primitives take."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jgs import _indices
from jgs._edges import RawEdges
from jgs._sharding import combine, explicit, mesh
from jgs._structure import Edges

# A [2, E] integer array, a pair (senders, receivers), or a Graph.
EdgeIndex = Any


class Partitioned:
    """What the functions know of `jgs.distributed.PartitionedGraph`, which is built on them."""

    def _gather_segment_reduce(
        self, x: Any, reduce: str, weight: Any, num_segments: int | None, empty_value: float, backend: str
    ) -> Array:
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Edges that are sorted once, both ways, for use wherever `edge_index` goes. Made by `jgs.prepare`.

    It is a pytree, so it passes through `jit`, `vmap` and `scan`. Which leaves it has is private. As
    `segment_ids` or as `gather`'s indices it stands for its destinations, and `graph.T` for its sources.
    """

    _edges: Edges

    @property
    def senders(self) -> Array:
        """`[E]` sources in the caller's order, with -1 for padding."""
        assert self._edges.senders is not None
        return self._edges.senders

    @property
    def receivers(self) -> Array:
        """`[E]` destinations in the caller's order, with -1 for padding."""
        return self._edges.receivers

    @property
    def num_sources(self) -> int:
        return self._edges.num_sources

    @property
    def num_destinations(self) -> int:
        return self._edges.num_destinations

    @property
    def num_edges(self) -> int:
        """E, padding included."""
        return self._edges.num_edges

    @property
    def in_degree(self) -> Array:
        """`[num_destinations]` counts of edges, without padding."""
        return combine.in_degree(self._edges)

    @property
    def out_degree(self) -> Array:
        """`[num_sources]` counts of edges, without padding."""
        return combine.in_degree(self._edges.T)

    @property
    def T(self) -> Graph:
        """The same edges, reversed. Costs nothing."""
        return Graph(self._edges.T)

    def with_self_loops(self) -> Graph:
        """Turns existing loops into padding and appends the N edges `(i, i)`, with no new sort."""
        if self.num_sources != self.num_destinations:
            raise ValueError(f"Self-loops need as many sources as destinations, but this is {self}.")
        return Graph(_with_self_loops(_single(self, "The Graph")))

    def __repr__(self) -> str:
        shape = getattr(self._edges.receivers, "shape", ())
        edges = " x ".join(map(str, shape)) or "?"
        return f"Graph({self.num_sources} sources, {self.num_destinations} destinations, {edges} edges)"


_with_self_loops = jax.jit(explicit.with_self_loops)
_build = jax.jit(explicit.build)


def prepare(
    edge_index: EdgeIndex,
    num_nodes: int | tuple[int, int] | None = None,
    *,
    sorted: bool = False,
    axis_name: Any = None,
) -> Graph:
    """Sorts edges once, so that later calls need not. Works under `jit` and `vmap`.

    Args:
        edge_index: a `[2, E]` integer array or PyTorch tensor (row 0 sources, row 1 destinations), a pair
            `(senders, receivers)`, or a SciPy, `BCOO` or `BCSR` matrix. A matrix's stored entry
            `[i, j]` is an edge from `i` to `j`, in the order of its COO form; the values are not read.
        num_nodes: `n`, or `(sources, destinations)`. Optional for a matrix.
        sorted: promises that destinations never decrease, which saves one of the two sorts.
        axis_name: inside `shard_map`, the mesh axis, or axes, over which the edges of one graph are split.
            Every operation on the `Graph` then covers the edges of all devices.

    >>> jgs.prepare(jnp.array([[0, 1, 2], [1, 1, 0]]), 3).in_degree.tolist()
    [1, 2, 0]
    """
    if ends := _indices.matrix_ends(edge_index):
        if num_nodes is not None and _indices.as_node_counts(num_nodes) != edge_index.shape:
            raise ValueError(
                f"num_nodes is {num_nodes}, but the matrix has shape {edge_index.shape}. Leave it out."
            )
        edge_index, num_nodes = ends, edge_index.shape
    if num_nodes is None:
        raise TypeError("prepare needs num_nodes, as an integer or a pair (sources, destinations).")
    edges = read_edges(edge_index, *_indices.as_node_counts(num_nodes), sorted=sorted)
    if isinstance(edges, RawEdges):
        edges = _build(dataclasses.replace(edges, prepared=True))
    split_over = tuple(dict.fromkeys(mesh.mapped_axes(axis_name) + edges.split_over))
    return Graph(dataclasses.replace(edges, prepared=True, split_over=split_over))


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
    return Graph(_build(edges) if isinstance(edges, RawEdges) else edges)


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
    counts = _indices.as_node_counts(num_nodes)
    if isinstance(edge_index, Graph):
        edge_index = edge_index.senders, edge_index.receivers
    ends = _indices.as_ends(edge_index)
    if not all(map(_indices.is_concrete, jax.tree.leaves(ends))):
        raise TypeError("check_edges reads values, but edge_index is traced. Call it outside jit.")
    senders, receivers = jax.device_get(ends)
    slack = int(allow_padding)
    outside = [
        (end < -slack) | (end >= count + slack)
        for end, count in zip((senders, receivers), counts, strict=True)
    ]
    if len(bad := np.flatnonzero(outside[0] | outside[1])):
        first = bad[0]
        side = 0 if outside[0][first] else 1
        raise ValueError(
            f"Edge {first} ({senders[first]} -> {receivers[first]}) has a {('source', 'destination')[side]} "
            f"out of range for {counts[side]} nodes. {len(bad)} of {len(senders)} edges are out of range."
        )


def read_edges(
    edge_index: EdgeIndex,
    num_sources: int,
    num_destinations: int | None,
    *,
    sorted: bool = False,
    backend: str = "auto",
    atomic: bool = False,
) -> Edges | RawEdges:
    """Checks `edge_index`. The destinations default to the Graph's, else to as many as the sources."""
    num_sources = _indices.as_count(num_sources, "The number of source rows")
    if num_destinations is not None:
        num_destinations = _indices.as_count(num_destinations, "num_segments")
    if isinstance(edge_index, Graph):
        edges = _single(edge_index, "edge_index")
        if num_sources != edges.num_sources or num_destinations not in (None, edges.num_destinations):
            wanted = "" if num_destinations is None else f" and {num_destinations} destinations"
            raise ValueError(
                f"edge_index is a {edge_index}, but the other arguments have {num_sources} sources{wanted}. "
                "Call jgs.prepare with the matching num_nodes."
            )
        return dataclasses.replace(edges, by_destination=None, by_source=None) if atomic else edges

    refuse_partitioned(edge_index, "edge_index")
    num_destinations = num_sources if num_destinations is None else num_destinations
    ends = _indices.as_ends(edge_index)
    if isinstance(ends, tuple):
        senders, receivers = ends
        ends = (
            _indices.narrow(senders, num_sources, "edge_index"),
            _indices.narrow(receivers, num_destinations, "edge_index"),
        )
    else:
        ends = _indices.narrow(ends, None, "edge_index")
    destinations = ends[1] if isinstance(ends, tuple) else ends
    if sorted and _indices.is_concrete(destinations):
        _indices.check_sorted(np.atleast_2d(np.asarray(destinations))[-1], num_destinations, "edge_index")
    return RawEdges(
        ends,
        num_sources,
        num_destinations,
        bool(sorted),
        ordered=not atomic and backend != "xla",
    )


def read_segments(
    segment_ids: Any, num_segments: int | None, name: str, *, sorted: bool = False, backend: str
) -> Edges | RawEdges:
    """Checks ids that name one end of each edge."""
    if num_segments is not None:
        num_segments = _indices.as_count(num_segments, "num_segments")
    if isinstance(segment_ids, Graph):
        edges = _single(segment_ids, name)
        if num_segments not in (None, edges.num_destinations):
            raise ValueError(
                f"{name} is a {segment_ids} and stands for its destinations, but the other arguments have "
                f"{num_segments} rows. Use graph.T for the sources."
            )
        return edges

    refuse_partitioned(segment_ids, name)
    ids = _indices.as_indices(segment_ids, name)
    if ids.ndim != 1:
        raise ValueError(
            f"{name} must be 1-D, got shape {ids.shape}. Flatten it, or use jax.vmap for a batch."
        )
    ids = _indices.narrow(ids, num_segments, name)
    if num_segments is None:
        if not _indices.is_concrete(ids):
            raise TypeError(f"{name} is traced, so num_segments cannot be read from it. Pass num_segments.")
        largest = int(np.asarray(ids).max()) if len(ids) else -1
        num_segments = _indices.as_count(max(largest + 1, 0), "num_segments")
    if sorted and _indices.is_concrete(ids):
        _indices.check_sorted(np.asarray(ids), num_segments, name)
    return RawEdges((None, ids), 0, num_segments, bool(sorted), ordered=backend != "xla")


def refuse_partitioned(edges: Any, name: str) -> None:
    if isinstance(edges, Partitioned):
        raise TypeError(
            f"{name} is a {edges}, which only gather_segment_reduce, GCNConv, SAGEConv and APPNP take. "
            "Pass the edges themselves here; they may be split between devices."
        )


def _single(graph: Graph, name: str) -> Edges:
    if graph.receivers.ndim != 1:
        raise ValueError(f"{name} is a batch of graphs, {graph}. Map over it with jax.vmap.")
    return graph._edges
