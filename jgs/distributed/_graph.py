"""`PartitionedGraph`, and message passing on it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs import Graph, _backends, gather, gather_segment_reduce
from jgs._graph import Partitioned
from jgs._graph.indices import as_count
from jgs._ops import arguments
from jgs._sharding import mesh
from jgs._structure import Edges, serializable, static
from jgs._structure.dtypes import accumulator, is_float
from jgs.distributed import _transfers as transfers
from jgs.distributed._exchange import Round


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PartitionedGraph(Partitioned):
    """A graph whose nodes are split between devices. Made by `partition`. Pass it to `jit` as an argument.

    It goes where a `Graph` does in `gather_segment_reduce`, `propagate`, `GCNConv`, `SAGEConv` and `APPNP`.
    These take arrays in *shard order*: each shard's rows in turn, padded to one length. They also take the
    caller's order, but then every device holds the whole array.

    An aggregation sends each shard the rows that it lacks, its *halo*, once each, and then runs the usual
    kernel on the shard. The exchange is one `ppermute` for each distance between shards that share an edge,
    padded to the longest message at that distance. Each device sends and receives at most `halo_rows` rows,
    and as many again for the gradient. A half type's gradient travels in float32, so that it is rounded only
    once, and so do the rows of a layer. `GCNConv`, and `SAGEConv` with a sum or a mean, exchange the narrower
    of their input and output.

    On a device, the graph takes about 37 bytes for each edge, 64 for each row and 24 for each halo row.

    Attributes:
        node_ids: the caller's index of each row in shard order, with -1 for padding.
        edge_ids: the same for each edge.
        num_nodes: N.
        num_shards: the number of shards.
    """

    node_ids: Array
    edge_ids: Array
    _local: Edges  # each shard's edges, from its own rows and the received ones to its own rows
    _sent: Edges | None  # the rows that each shard sends
    num_nodes: int = static()  # without padding
    num_shards: int = static()
    _given_edges: int = static()  # the length of the caller's edge list
    _axes: tuple[Any, ...] = static()
    _rounds: tuple[Round, ...] = static()

    @property
    def num_rows(self) -> int:
        """The length of a node array in shard order."""
        return len(self.node_ids)

    @property
    def num_edges(self) -> int:
        """The length of an edge array in shard order."""
        return len(self.edge_ids)

    @property
    def halo_rows(self) -> int:
        """The most rows that a shard sends, and receives, in one aggregation; padding included."""
        return sum(rows for _, rows, _ in self._rounds)

    @property
    def in_degree(self) -> Array:
        """Counts of incoming edges, in shard order."""
        return self._local.in_degree

    def shard_nodes(self, x: ArrayLike) -> Array:
        """Returns `x`, of `[N, ...]`, in shard order, with zeros for padding.

        Of a NumPy array, memory-mapped or not, a process reads only its own rows.
        """
        return self._shard(x, self.node_ids, self.num_nodes, "node")

    def shard_edges(self, data: ArrayLike) -> Array:
        """As `shard_nodes`, for `[E, ...]`."""
        return self._shard(data, self.edge_ids, self._given_edges, "edge")

    def unshard_nodes(self, x: ArrayLike) -> Array:
        """From shard order to the caller's `[N, ...]`, whole on every device."""
        return self._unshard(x, self.node_ids, self.num_nodes, "node")

    def unshard_edges(self, data: ArrayLike) -> Array:
        """From shard order to the caller's `[E, ...]`, whole on every device; 0 for padding."""
        return self._unshard(data, self.edge_ids, self._given_edges, "edge")

    def __repr__(self) -> str:
        return (
            f"PartitionedGraph({self.num_nodes} nodes, {self._given_edges} edges, {self.num_shards} shards)"
        )

    def _shard(self, value: ArrayLike, ids: Array, count: int, kind: str) -> Array:
        array = arguments.as_data(value, f"The {kind} array")
        if len(array) != count:
            raise ValueError(
                f"shard_{kind}s needs a row for each of {count} {kind}s, got shape {array.shape}."
            )
        if len(ids) and not isinstance(ids, jax.core.Tracer) and transfers.is_on_one_device(array):
            return transfers.take_rows_on_host(np.asarray(array), ids)
        if not array.size:
            return transfers.zero_rows(array, len(ids))
        return transfers.take_rows(array, ids, self._axes)

    def _unshard(self, value: ArrayLike, ids: Array, count: int, kind: str) -> Array:
        array = arguments.as_data(value, f"The {kind} array")
        if len(array) != len(ids):
            raise ValueError(
                f"unshard_{kind}s needs the {len(ids)} rows of shard order, got shape {array.shape}."
            )
        if not array.size or not count:
            return transfers.zero_rows(array, count)
        return transfers.put_rows_back(array, ids, self._axes, count)

    def _in_shard_order(self, function: Callable[..., Array], x: Array, weight: Array | None) -> Array:
        """Calls `function(x, weight)` in shard order. The result is in the order that `x` came in."""
        if weight is not None and self._is_in_callers_order(weight, "edge_weight", "edge"):
            weight = self.shard_edges(weight)
        if self._is_in_callers_order(x, "x", "node"):
            return self.unshard_nodes(function(self.shard_nodes(x), weight))
        return function(x, weight)

    def _is_in_callers_order(self, array: Array, name: str, kind: str) -> bool:
        """Whether an array of nodes or of edges is in the caller's order, and not in shard order."""
        rows, count = (
            (self.num_rows, self.num_nodes) if kind == "node" else (self.num_edges, self._given_edges)
        )
        # Inside `shard_map`, arrays have one shard's length, which could equal the caller's by chance.
        whole = not any(map(mesh.is_mapped, self._axes))
        if len(array) != rows and not (whole and len(array) == count):
            raise ValueError(
                f"{name} has {len(array)} rows, but edge_index is a {self}. Pass the {rows} rows "
                f"that graph.shard_{kind}s gives{f', or all {count}' * whole}."
            )
        return len(array) != rows

    def _propagate(
        self,
        run: Callable[..., Any],
        reduce: Any,
        operands: Any,
        shared: list[Any],
        num_segments: int | None,
        backend: str,
    ) -> Any:
        """The results are in the caller's order if any operand is, and otherwise in shard order."""
        counts = self.num_nodes, self.num_rows
        if num_segments is not None and as_count(num_segments, "num_segments") not in counts:
            raise ValueError(f"num_segments is {num_segments}, but edge_index is a {self}. Leave it out.")
        unshards = False

        def in_shard_order(place: str, path: Any, array: Array) -> Array:
            nonlocal unshards
            kind = "edge" if place == "edge" else "node"
            if not self._is_in_callers_order(array, place + jax.tree_util.keystr(path), kind):
                return array
            unshards = True
            return self.shard_edges(array) if kind == "edge" else self.shard_nodes(array)

        def on_shard(shared: list[Any], local: Edges, sent: Edges | None, source: Any, *others: Any) -> Any:
            source = jax.tree.map(lambda x: _with_halo(self, sent, x, x.dtype, backend), source)
            return run(local, (source, *others), shared)

        def in_callers_order(name: str, results: Any) -> Any:
            return jax.tree.map(self.unshard_edges if name == "none" else self.unshard_nodes, results)

        pairs = zip(("source", "destination", "edge"), operands, strict=True)
        sharded = [
            jax.tree.map_with_path(functools.partial(in_shard_order, place), operand)
            for place, operand in pairs
        ]
        given = self._local, self._sent, *sharded
        specs = [jax.P()] * len(shared), *jax.tree.map(lambda _: jax.P(self._axes), given)
        out = transfers.map_shards(on_shard, (shared, *given), specs, jax.P(self._axes), self._axes)
        return jax.tree.map(in_callers_order, reduce, out) if unshards else out

    def _gather_segment_reduce(
        self, x: Any, reduce: str, weight: Any, num_segments: int | None, empty_value: float, backend: str
    ) -> Array:
        _backends.check_name(backend, atomic=self._local.ordering is None)
        x = arguments.as_data(x, "x")
        weight = None if weight is None else arguments.as_data(weight, "edge_weight")
        if weight is not None:
            arguments.check_weight(weight, x.shape, len(weight))
        if num_segments is not None and as_count(num_segments, "num_segments") != len(x):
            raise ValueError(
                f"num_segments is {num_segments}, but x has {len(x)} rows on a {self}. Leave it out."
            )
        aggregate = functools.partial(
            _aggregate,
            self,
            reduce=arguments.as_reduce(reduce),
            empty_value=arguments.as_constant(empty_value, "empty_value"),
            backend=backend,
        )
        out = self._in_shard_order(aggregate, x, weight)
        return out if out.size else transfers.zero_rows(out, len(out))

    def _on_shards(self, function: Callable[..., Any], *arrays: Array | None) -> Any:
        """Calls `function(graph, *arrays)` with each shard's own edges and its part of each 1-D array."""
        operands = (Graph(self._local), *arrays)
        specs = jax.tree.map(lambda _: jax.P(self._axes), operands)
        return transfers.map_shards(function, operands, specs, jax.P(self._axes), self._axes)

    def _edges_on_host(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each edge's destination in the caller's numbering, whether it is a loop, and its weight."""
        local = Graph(self._local)
        sources, destinations, edge_ids = map(np.asarray, (local.senders, local.receivers, self.edge_ids))
        [real] = np.nonzero(edge_ids >= 0)
        shards = real // (self.num_edges // self.num_shards)
        nodes = np.asarray(self.node_ids).reshape(self.num_shards, -1)[shards, destinations[real]]
        weight = weight[real if len(weight) == self.num_edges else edge_ids[real]]
        return nodes, (sources == destinations)[real], weight

    def _unordered(self) -> PartitionedGraph:
        """The same graph without its sorted edge lists, so that aggregations use atomic scatter."""
        local = dataclasses.replace(self._local, ordering=None, reverse_ordering=None)
        return dataclasses.replace(self, _local=local)


@functools.partial(jax.jit, static_argnames=("reduce", "empty_value", "backend"))
def _aggregate(
    graph: PartitionedGraph, x: Array, weight: Array | None, *, reduce: str, empty_value: float, backend: str
) -> Array:
    axes, x_type = graph._axes, x.dtype
    result_type = None
    if is_float(x_type) and x_type != accumulator(x_type):
        # The gradient of a row is a sum over shards, whose terms must not be rounded to a half type.
        result_type = arguments.common_type(x=x, edge_weight=weight)
        arguments.as_empty_value(empty_value, arguments.as_reduce(reduce), result_type)
        x = x.astype(accumulator(result_type))
        weight = None if weight is None else weight.astype(x.dtype)

    def on_shard(local: Edges, sent: Edges | None, x: Array, weight: Array | None) -> Array:
        return gather_segment_reduce(
            _with_halo(graph, sent, x, x_type, backend),
            Graph(local),
            reduce,
            edge_weight=weight,
            empty_value=empty_value,
            backend=backend,
        )

    features = transfers.feature_axes(x, axes)
    weight_spec = None
    if weight is not None:
        aligned = zip(features, x.shape[1:], weight.shape[1:], strict=False)
        weight_spec = mesh.spec([axes, *(split if size == full else () for split, full, size in aligned)])
    edges = graph._local, graph._sent
    rows_spec = mesh.spec([axes, *features])
    specs = (*jax.tree.map(lambda _: jax.P(axes), edges), rows_spec, weight_spec)
    out = transfers.map_shards(on_shard, (*edges, x, weight), specs, rows_spec, axes)
    return out if result_type is None else out.astype(result_type)


def _with_halo(
    graph: PartitionedGraph, sent: Edges | None, x: Array, sent_type: np.dtype, backend: str
) -> Array:
    """A shard's own rows of `x`, and then those that it receives."""
    rows = [x]
    if sent is not None:
        # This gather's gradient adds up, in a fixed order, what comes back from several shards.
        outgoing = gather(x, Graph(sent), backend=backend) if is_float(x.dtype) else x[sent.destinations]
        start = 0
        for distance, length, shards in graph._rounds:
            pairs = tuple((shard, (shard + distance) % graph.num_shards) for shard in shards)
            rows.append(transfers.send(outgoing[start : start + length], graph._axes, pairs, sent_type))
            start += length
    return jnp.concatenate(rows)
