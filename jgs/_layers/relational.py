"""The relational convolution of Schlichtkrull et al., which has a kernel for each type of edge."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jgs import Graph, gather, gather_segment_reduce, propagate
from jgs._compiler import modules
from jgs._graph.build import in_range
from jgs._graph.indices import as_indices, narrow
from jgs._layers.arguments import check_positive, check_reduction
from jgs._layers.base import Inputs, LayerWithKernels, Widths, voided
from jgs._layers.edge_checks import check_edge_types
from jgs._layers.parameters import Shapes, add_bias, dense, dense_shapes
from jgs._sharding import mesh
from jgs._structure import MAX_COUNT, exceeds

# A *pair* is a node and a relation. Aggregating a row for each pair is faster than grouping the edges by
# relation if there are at most this many pairs for each edge,
_PAIRS_PER_EDGE = 4
# or if those rows have at most this many elements in all, since grouping takes more launches.
_FEW_ELEMENTS = 1 << 25


@dataclasses.dataclass(eq=False, repr=False)
class RGCN(LayerWithKernels):
    num_relations: int
    num_bases: int | None = None
    num_blocks: int | None = None
    aggr: str = "mean"
    root_weight: bool = True
    is_sorted: bool = False

    _needs_destinations: ClassVar[bool] = True
    _keeps_sparse: ClassVar[bool] = False

    def _check_options(self) -> None:
        super()._check_options()
        check_reduction(self.aggr, "aggr")
        check_positive(self.num_relations, "num_relations")
        for name in ("num_bases", "num_blocks"):
            if getattr(self, name) is not None:
                check_positive(getattr(self, name), name)
        if self.num_bases and self.num_blocks:
            raise ValueError("num_bases and num_blocks are two ways to share parameters. Pass only one.")

    def _shapes(self, widths: Widths) -> Shapes:
        shapes: Shapes = {"kernel": (self.num_bases or self.num_relations, widths.source, self.out_features)}
        if self.num_bases:
            shapes["coefficients"] = (self.num_relations, self.num_bases)
        if blocks := self.num_blocks:
            if widths.source % blocks or self.out_features % blocks:
                raise ValueError(
                    f"num_blocks={blocks} must divide both widths, {widths.source} and {self.out_features}."
                )
            block_shape = widths.source // blocks, self.out_features // blocks
            shapes["kernel"] = (self.num_relations, blocks, *block_shape)
        if self.root_weight:
            shapes |= dense_shapes("root", widths.destination, self.out_features)
        return shapes | ({"bias": (self.out_features,)} if self.use_bias else {})

    def _read_edge_data(self, edge_data: ArrayLike, dtype: DTypeLike) -> Any:
        return narrow(as_indices(edge_data, "edge_type"), "edge_type")

    def _cast_edge_data(self, edge_data: Array, dtype: DTypeLike) -> Array:
        return in_range(edge_data, self.num_relations)

    def _check_edge_data(self, edges: Any, edge_data: ArrayLike, dtype: DTypeLike) -> None:
        check_edge_types(edges, as_indices(edge_data, "edge_type"), self.num_relations)

    def _forward(self, inputs: Inputs) -> Array:
        parameters, x, destination, graph, edge_type, *_ = inputs
        assert destination is not None
        if edge_type is None or edge_type.shape != (graph.num_edges,):
            raise ValueError(
                f"edge_type must have shape ({graph.num_edges},), a relation for each edge, "
                f"got {None if edge_type is None else edge_type.shape}."
            )
        kernel, count = parameters["kernel"], graph.num_destinations
        if self.num_bases and self.num_bases < self.num_relations and self.aggr not in ("max", "min"):
            out = jnp.tensordot(self._by_basis(x, graph, edge_type, parameters["coefficients"]), kernel, 2)
        else:
            if self.num_bases:
                kernel = jnp.tensordot(parameters["coefficients"], kernel, 1)
            size = count * self.num_relations
            if exceeds(size, _PAIRS_PER_EDGE * graph.num_edges) and exceeds(size * x.shape[1], _FEW_ELEMENTS):
                out = self._by_edge(x, graph, edge_type, kernel)
            else:
                pairs = self._pairs(graph, edge_type, atomic=False)
                rows = gather_segment_reduce(x, pairs, self.aggr, backend=self.backend)
                rows = rows.reshape(count, *kernel.shape[:-1])
                out = jnp.einsum("nrbi,rbio->nbo" if self.num_blocks else "nri,rio->no", rows, kernel)
        out = voided(out.reshape(count, self.out_features), graph)
        if self.root_weight:
            out += dense(parameters, "root", destination)
        return add_bias(out, parameters.get("bias"))

    def _pairs(self, graph: Graph, edge_type: Array, *, atomic: bool) -> Graph:
        """The same edges, with a destination `d * num_relations + r` for each node d and relation r."""
        count = graph.num_destinations * self.num_relations
        if exceeds(count, MAX_COUNT):
            raise ValueError(
                f"{graph.num_destinations} nodes times {self.num_relations} relations must be below 2**31."
            )
        ends = jnp.where(edge_type >= 0, graph.senders, -1), graph.receivers * self.num_relations + edge_type
        return self._relinked(graph, ends, graph.num_sources, count, atomic=atomic)

    def _shares(self, pairs: Graph, dtype: DTypeLike) -> Array:
        """Each edge's weight in the mean over its node and relation."""
        return 1 / jnp.maximum(gather(pairs.in_degree, pairs, backend="xla"), 1).astype(dtype)

    def _by_edge(self, x: Array, graph: Graph, edge_type: Array, kernel: Array) -> Array:
        """Multiplies a row for each edge, which `propagate` groups by relation."""
        senders = jnp.where(edge_type >= 0, graph.senders, -1)
        pairs = None if self.aggr in ("sum", "add") else self._pairs(graph, edge_type, atomic=True)
        if pairs and self.aggr != "mean":
            # A max or a min comes first, into a row for each pair that has edges. Those then average it.
            ids = gather(jnp.cumsum(pairs.in_degree > 0, dtype=jnp.int32), pairs, backend="xla") - 1
            most = graph.num_edges * lax.axis_size(tuple(filter(mesh.is_mapped, graph._edges.split_over)))
            to_rows = self._relinked(graph, (senders, ids), x.shape[0], most)
            x, senders = gather_segment_reduce(x, to_rows, self.aggr, backend=self.backend), ids

        def message(source: Array, destination: None, edge: tuple[Array, Array | None]) -> Array:
            relation, share = edge
            out = jnp.einsum("...i,...io->...o", source.reshape(kernel.shape[1:-1]), kernel[relation])
            return out if share is None else share * out

        ends, edge = (senders, graph.receivers), (edge_type, pairs and self._shares(pairs, x.dtype))
        typed = self._relinked(graph, ends, x.shape[0], graph.num_destinations)
        with modules.without_modules():
            return propagate(message, typed, source=x, edge=edge, backend=self.backend)

    def _by_basis(self, x: Array, graph: Graph, edge_type: Array, coefficients: Array) -> Array:
        """Aggregates into `[N, num_bases, F]`. That is smaller than a row per relation, and needs no sort."""
        weights = gather(coefficients, edge_type, backend="xla" if self._scatters else self.backend)
        if self.aggr == "mean":
            weights *= self._shares(self._pairs(graph, edge_type, atomic=True), x.dtype)[:, None]

        def message(source: Array, destination: None, edge: tuple[Array, Array]) -> Array:
            weight, has_type = edge
            return weight[:, None] * jnp.where(has_type, source, 0)[None]

        with modules.without_modules():
            return propagate(message, graph, source=x, edge=(weights, edge_type >= 0), backend=self.backend)
