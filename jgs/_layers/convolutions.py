"""The layers without attention."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jgs._dtypes import accumulator
from jgs._graph import Graph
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
from jgs._layers.propagation import Adjacency, aggregate, normalized_adjacency, on_narrower_side
from jgs._ops.arguments import as_constant

# Rows shorter than this are divided by it instead, as in PyTorch's `normalize`.
_SHORTEST_NORM = 1e-12


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _Normalizing(Layer):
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

    def _adjacency(self, graph: Graph, weight: Array | None, dtype: jnp.dtype, loop_weight: int) -> Adjacency:
        if weight is not None and weight.shape != (graph.num_edges,):
            raise ValueError(
                f"edge_weight must have shape ({graph.num_edges},), one for each edge, got {weight.shape}."
            )
        if not self.normalize:
            return Adjacency(graph, weight, None, None, self.backend)
        add_loops = self.add_self_loops is None or self.add_self_loops
        return normalized_adjacency(graph, weight, loop_weight if add_loops else None, dtype, self.backend)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class GCN(_Normalizing, LayerWithKernels):
    improved: bool = False

    def _shapes(self, widths: Widths) -> Shapes:
        shapes: Shapes = {"kernel": (widths.source, self.out_features)}
        return shapes | ({"bias": (self.out_features,)} if self.use_bias else {})

    def _forward(self, inputs: Inputs) -> Array:
        parameters, x, _, graph, weight, _ = inputs
        adjacency = self._adjacency(graph, weight, x.dtype, loop_weight=2 if self.improved else 1)
        return add_bias(on_narrower_side(adjacency.multiply, x, parameters["kernel"]), parameters.get("bias"))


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
        adjacency = self._adjacency(graph, weight, x.dtype, loop_weight=1)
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
        out = on_narrower_side(reduce, source, kernel) if self._is_linear else reduce(source) @ kernel
        if self.root_weight and destination is not None:
            out += dense(parameters, "root", destination)
        out = add_bias(out, parameters.get("bias"))
        return _unit_rows(out) if self.normalize else out


def _unit_rows(x: Array) -> Array:
    wide = x.astype(accumulator(x.dtype))
    squares = jnp.sum(wide * wide, axis=1, keepdims=True)
    return (wide / jnp.sqrt(jnp.maximum(squares, _SHORTEST_NORM**2))).astype(x.dtype)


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
        return self.nn(out)
