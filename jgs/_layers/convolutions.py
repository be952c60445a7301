"""The layers without attention."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jgs import Graph
from jgs._dtypes import accumulator
from jgs._graph import EdgeIndex
from jgs._graph.indices import as_count
from jgs._layers.base import (
    Inputs,
    Layer,
    LayerWithKernels,
    Shapes,
    Widths,
    add_bias,
    check_fraction,
    check_reduction,
    dense,
    dense_shapes,
)
from jgs._layers.degrees import check_degrees
from jgs._layers.propagation import Adjacency, aggregate, in_cheaper_order, normalized_adjacency
from jgs._ops.arguments import as_constant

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

    def _check_edge_data(
        self, edge_index: EdgeIndex, edge_data: ArrayLike, num_nodes: int, dtype: DTypeLike
    ) -> None:
        if self.normalize:
            check_degrees(edge_index, edge_data, num_nodes, self._loop_weight, dtype)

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
        parameters, x, _, graph, weight, _ = inputs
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

    def _forward(self, inputs: Inputs) -> Array:
        _, x, _, graph, weight, dropout = inputs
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
    def _multiplies_first(self) -> bool:
        return self._is_linear or self.project

    def _shapes(self, widths: Widths) -> Shapes:
        shapes = dense_shapes("neighbors", widths.source, self.out_features)
        if self.root_weight:
            shapes |= dense_shapes("root", widths.destination, self.out_features)
        if self.project:
            shapes |= dense_shapes("projection", widths.source, widths.source, bias=True)
        return shapes | ({"bias": (self.out_features,)} if self.use_bias else {})

    def _forward(self, inputs: Inputs) -> Array:
        parameters, source, destination, graph, _, _ = inputs

        def reduce(rows: Array) -> Array:
            return aggregate(rows, graph, self.aggr, self.backend)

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


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class GIN(Layer):
    nn: Callable[[Array], Array]
    eps: float = 0.0
    train_eps: bool = False
    aggr: str = "sum"
    param_dtype: DTypeLike = jnp.float32

    def _check_options(self) -> None:
        super()._check_options()
        if not callable(self.nn):
            raise TypeError(f"nn must be a module or a function of the node features, got {self.nn!r}.")
        as_constant(self.eps, "eps")
        check_reduction(self.aggr, "aggr")

    def _shapes(self, widths: Widths) -> Shapes:
        return {"epsilon": ()} if self.train_eps else {}

    def _initial_value(self, path: str, key: Array, shape: tuple[int, ...]) -> Any:
        return jnp.full(shape, self.eps, self.param_dtype)

    def _forward(self, inputs: Inputs) -> Array:
        parameters, source, destination, graph, _, _ = inputs
        if destination is not None and destination.shape[1] != source.shape[1]:
            raise ValueError(
                f"GINConv adds sources to destinations, but x has {source.shape[1]} and "
                f"{destination.shape[1]} features. Project them to one width."
            )
        out = aggregate(source, graph, self.aggr, self.backend)
        if destination is not None:
            out += (1 + parameters.get("epsilon", float(self.eps))) * destination
        return out

    def _nn_parameters(self) -> list[Array]:
        """The parameters of `nn` if it is a Flax module, and otherwise none."""
        raise NotImplementedError

    def _finish(self, out: Array, dtype: DTypeLike) -> Array:
        if accumulator(dtype) == dtype:
            return self.nn(out)
        # The sum may not fit a half type although its image does, so `nn` gets it in float32. The result is
        # then rounded to the type that `nn` would have returned for an input of `dtype`.
        with jax.numpy_dtype_promotion("standard"):
            result = self.nn(out)
            dtype = jnp.result_type(dtype, *self._nn_parameters())
        return jax.tree.map(
            lambda leaf: leaf.astype(dtype) if getattr(leaf, "dtype", None) == out.dtype else leaf, result
        )
