"""`Graph`: edges that are sorted once, for many calls."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
from jax import Array

from jgs._graph import build, links
from jgs._graph.indices import as_ends, narrow
from jgs._graph.packing import PackedEdges, RunningCounts, pack
from jgs._sharding import combine, explicit
from jgs._structure import Edges, serializable

# A [2, E] integer array, a pair (senders, receivers), or a Graph.
EdgeIndex = Any


class Partitioned:
    """The base of `jgs.distributed.PartitionedGraph`, which the operations cannot import: it imports them."""

    def _gather_segment_reduce(
        self, x: Any, reduce: str, weight: Any, num_segments: int | None, empty_value: float, backend: str
    ) -> Array:
        raise NotImplementedError

    def _propagate(
        self, run: Any, reduce: Any, operands: Any, shared: list[Any], num_segments: int | None, backend: str
    ) -> Any:
        """`run(edges, operands, shared)` is `propagate` on one shard."""
        raise NotImplementedError


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Edges that are sorted once, both ways, for use wherever `edge_index` goes. Made by `jgs.prepare`.

    It is a pytree, so it passes through `jit`, `vmap` and `scan`. Which leaves it has is private. As
    `segment_ids` or as `gather`'s indices it stands for its destinations, and `graph.T` for its sources.

    Graphs can be stacked, or chosen by `lax.cond`, if `prepare` made them with the same sizes and `sorted`.
    """

    _stored: Edges | PackedEdges
    _stored_counts: RunningCounts = (None, None)

    def _unpacked(self) -> tuple[Edges, RunningCounts]:
        if isinstance(self._stored, Edges):
            return self._stored, self._stored_counts
        unpacked = vars(self).get("_cache") or self._stored.unpack()
        if not isinstance(unpacked[0].destinations, jax.core.Tracer):
            vars(self)["_cache"] = unpacked  # Outside `jit`, each call would copy the slices again.
        return unpacked

    def _packed(self) -> Graph:
        """The same graph in few leaves (see `packing`), or this one if it cannot be packed."""
        packed = pack(*self._unpacked())
        return self if packed is None else Graph(packed)

    @property
    def _edges(self) -> Edges:
        return self._unpacked()[0]

    @property
    def _running_counts(self) -> RunningCounts:
        """`build.running_count` of each ordering that may have padding inside its rows.

        `sorted=True` and `with_self_loops` leave such padding. The counts let a sampler skip it.
        """
        return self._unpacked()[1]

    @property
    def senders(self) -> Array:
        """`[E]` sources in the caller's order, with -1 for padding."""
        assert self._edges.sources is not None
        return self._edges.sources

    @property
    def receivers(self) -> Array:
        """`[E]` destinations in the caller's order, with -1 for padding."""
        return self._edges.destinations

    @property
    def num_sources(self) -> int:
        return self._stored.num_sources

    @property
    def num_destinations(self) -> int:
        return self._stored.num_destinations

    @property
    def num_edges(self) -> int:
        """E, padding included."""
        return self._edge_shape[-1]

    @property
    def _edge_shape(self) -> tuple[int, ...]:
        stored = self._stored
        return getattr(
            stored.destinations if isinstance(stored, Edges) else stored.forward.source, "shape", ()
        )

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
        return Graph(self._stored.T, self._stored_counts[::-1])

    def with_self_loops(self) -> Graph:
        """Turns existing loops into padding and appends the N edges `(i, i)`, with no new sort."""
        if self.num_sources != self.num_destinations:
            raise ValueError(f"Self-loops need as many sources as destinations, but this is {self}.")
        return _with_self_loops(self._single("The Graph"), packs=isinstance(self._stored, PackedEdges))

    def find_edges(self, pairs: EdgeIndex) -> Array:
        """`[L]`: the first column of `edge_index` that holds each of the `[2, L]` pairs, or -1.

        Each pair costs the lesser degree of its ends. Where that would be more than all edges, and under
        `vmap`, a call sorts the edges instead.

        >>> jgs.prepare(jnp.array([[0, 1, 1], [1, 2, 2]]), 3).find_edges([[1, 2], [2, 1]]).tolist()
        [1, -1]
        """
        links.check_whole(self._single("The Graph"))
        return links.find(self, *(narrow(end, "pairs") for end in as_ends(pairs, "pairs")))

    def _single(self, name: str) -> Edges:
        """Returns the edges, and refuses a batch of graphs outside `vmap`."""
        if len(self._edge_shape) != 1:
            raise ValueError(f"{name} is a batch of graphs, {self}. Map over it with jax.vmap.")
        return self._edges

    def __repr__(self) -> str:
        edges = " x ".join(map(str, self._edge_shape)) or "?"
        return f"Graph({self.num_sources} sources, {self.num_destinations} destinations, {edges} edges)"


@functools.partial(jax.jit, static_argnames="packs")
def _with_self_loops(edges: Edges, *, packs: bool) -> Graph:
    """Each device appends N edges to its own. They are the loops on the first, and padding on the others."""

    def append(local: Edges) -> Edges:
        return combine.keep_loops_once(build.with_self_loops(build.build(local)))

    looped = explicit.on_each_device(append, edges)
    if looped.split_over or looped.ordering is None or looped.reverse_ordering is None:
        return Graph(looped)
    graph = Graph(
        looped, (build.running_count(looped.ordering), build.running_count(looped.reverse_ordering))
    )
    return graph._packed() if packs else graph
