"""The layers that reduce the sources' rows as they are: GCN, APPNP and GraphSAGE."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jgs import Graph, gather_segment_reduce
from jgs._graph.indices import as_count
from jgs._layers.arguments import check_fraction, check_reduction
from jgs._layers.base import Inputs, Layer, LayerWithKernels, Widths
from jgs._layers.edge_checks import check_degrees
from jgs._layers.parameters import Shapes, add_bias, dense, dense_shapes
from jgs._layers.propagation import Adjacency, in_cheaper_order, normalized_adjacency

# Rows shorter than this are divided by it instead, as in PyTorch's `normalize`.
_SHORTEST_NORM = 1e-12


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _Normalizing(Layer):
    """What GCN and APPNP have in common: the adjacency matrix, normalised by the square roots of degrees."""

    add_self_loops: bool | None = None
    normalize: bool = True

    _takes_pairs: ClassVar[bool] = False
    _takes_partitions: ClassVar[bool] = True

    def _check_options(self) -> None:
        super()._check_options()
        if self.add_self_loops and not self.normalize:
            raise ValueError(
                "add_self_loops=True needs normalize=True. Pass graph.with_self_loops() instead."
            )

    @property
    def _loop_weight(self) -> int | None:
        """The weight of the loops that the layer adds; None if it adds none."""
        return 1 if self.add_self_loops is None or self.add_self_loops else None

    def _check_edge_data(self, edges: Any, edge_data: ArrayLike, dtype: DTypeLike) -> None:
        if self.normalize:
            check_degrees(edges, edge_data, self._loop_weight, dtype)

    def _adjacency(self, graph: Graph, weight: Array | None, dtype: jnp.dtype) -> Adjacency:
        if weight is not None and weight.shape != (graph.num_edges,):
            raise ValueError(
                f"edge_weight must have shape ({graph.num_edges},), one for each edge, got {weight.shape}."
            )
        if not self.normalize:
            return Adjacency(graph, weight, None, None, self.backend)
        return normalized_adjacency(graph, weight, self._loop_weight, dtype, self.backend)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class GCN(_Normalizing, LayerWithKernels):
    improved: bool = False

    @property
    def _loop_weight(self) -> int | None:
        return 2 if self.improved and super()._loop_weight else super()._loop_weight

    def _shapes(self, widths: Widths) -> Shapes:
        shapes: Shapes = {"kernel": (widths.source, self.out_features)}
        return shapes | ({"bias": (self.out_features,)} if self.use_bias else {})

    def _forward(self, inputs: Inputs) -> Array:
        parameters, x, _, graph, weight, *_ = inputs
        adjacency = self._adjacency(graph, weight, x.dtype)
        out = in_cheaper_order(adjacency.multiply, graph, x, parameters["kernel"])
        return add_bias(out, parameters.get("bias"))


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class APPNP(_Normalizing):
    K: int
    alpha: float
    dropout: float = 0.0

    def _check_options(self) -> None:
        super()._check_options()
        as_count(self.K, "K")
        check_fraction(self.alpha, "alpha")
        check_fraction(self.dropout, "dropout")

    @property
    def _num_dropouts(self) -> int:
        return self.K * (2 if self.normalize and self._loop_weight else 1)

    def _forward(self, inputs: Inputs) -> Array:
        _, x, _, graph, weight, dropout, *_ = inputs
        if dropout is not None and weight is None:
            weight = jnp.ones(graph.num_edges, x.dtype)
        adjacency = self._adjacency(graph, weight, x.dtype)
        out, alpha = x, float(self.alpha)
        for _ in range(self.K):
            out = (1 - alpha) * adjacency.dropped(dropout).multiply(out) + alpha * x
        return out


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class SAGE(LayerWithKernels):
    aggr: str = "mean"
    normalize: bool = False
    root_weight: bool = True
    project: bool = False

    _takes_partitions: ClassVar[bool] = True

    def _check_options(self) -> None:
        super()._check_options()
        check_reduction(self.aggr, "aggr")

    @property
    def _is_linear(self) -> bool:
        return self.aggr not in ("max", "min")

    @property
    def _keeps_sparse(self) -> bool:  # type: ignore[override]
        return self._is_linear or self.project

    def _shapes(self, widths: Widths) -> Shapes:
        shapes = dense_shapes("neighbors", widths.source, self.out_features)
        if self.root_weight:
            shapes |= dense_shapes("root", widths.destination, self.out_features)
        if self.project:
            shapes |= dense_shapes("projection", widths.source, widths.source, bias=True)
        return shapes | ({"bias": (self.out_features,)} if self.use_bias else {})

    def _forward(self, inputs: Inputs) -> Array:
        parameters, source, destination, graph, *_ = inputs

        def reduce(rows: Array) -> Array:
            return gather_segment_reduce(rows, graph, self.aggr, backend=self.backend)

        if self.project:
            source = jax.nn.relu(dense(parameters, "projection", source))
        kernel = parameters["neighbors/kernel"]
        out = in_cheaper_order(reduce, graph, source, kernel) if self._is_linear else reduce(source) @ kernel
        if self.root_weight and destination is not None:
            out += dense(parameters, "root", destination)
        out = add_bias(out, parameters.get("bias"))
        return _unit_rows(out) if self.normalize else out


def _unit_rows(x: Array) -> Array:
    """Scales each row to length 1. A row of zeros has no direction: it stays 0, and its gradient is 0."""
    # Dividing a row by its largest entry changes no result, and keeps the squares from overflowing.
    largest = jnp.max(jnp.abs(jax.lax.stop_gradient(x)), axis=1, keepdims=True, initial=0)
    x = x / jnp.clip(largest, _SHORTEST_NORM, 1 / jnp.finfo(x.dtype).tiny)
    squares = jnp.sum(x * x, axis=1, keepdims=True)
    is_short = (largest < _SHORTEST_NORM) & (squares < 1)
    return jnp.where(largest == 0, 0, x / jnp.sqrt(jnp.where(is_short, 1, squares)))
