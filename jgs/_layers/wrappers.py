"""The layers that wrap a module: GIN, GINE and EdgeConv."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jgs import gather_segment_reduce, propagate, segment_reduce
from jgs._graph.indices import as_count
from jgs._layers.arguments import check_reduction, read_edge_attr
from jgs._layers.base import Inputs, Layer, LayerWithKernels, Widths
from jgs._layers.parameters import Shapes, dense, dense_shapes
from jgs._ops.arguments import as_constant


@dataclasses.dataclass(eq=False, repr=False)
class _Wrapper(Layer):
    nn: Callable[[Array], Array]

    if TYPE_CHECKING:  # each layer gives it its own default
        aggr: str = dataclasses.field(init=False)

    def _check_options(self) -> None:
        super()._check_options()
        if not callable(self.nn):
            raise TypeError(f"nn must be a module or a function of the node features, got {self.nn!r}.")
        check_reduction(self.aggr, "aggr")

    @property
    def _network(self) -> Callable[..., Any]:
        return self.nn


def _check_one_width(source: Array, destination: Array | None) -> None:
    if destination is not None and destination.shape[1] != source.shape[1]:
        raise ValueError(
            f"The layer combines sources with destinations, but x has {source.shape[1]} and "
            f"{destination.shape[1]} features. Project them to one width."
        )


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class GIN(_Wrapper):
    eps: float = 0.0
    train_eps: bool = False
    aggr: str = "sum"
    param_dtype: DTypeLike = jnp.float32

    _ends_with_network: ClassVar[bool] = True

    def _check_options(self) -> None:
        super()._check_options()
        as_constant(self.eps, "eps")

    def _shapes(self, widths: Widths) -> Shapes:
        return {"epsilon": ()} if self.train_eps else {}

    def _initial_value(self, path: str, key: Array, shape: tuple[int, ...]) -> Any:
        if path == "epsilon":
            return jnp.full(shape, self.eps, self.param_dtype)
        return super()._initial_value(path, key, shape)

    def _neighbors(self, inputs: Inputs) -> Array:
        return gather_segment_reduce(inputs.source, inputs.graph, self.aggr, backend=self.backend)

    def _forward(self, inputs: Inputs) -> Array:
        parameters, source, destination, *_ = inputs
        _check_one_width(source, destination)
        out = self._neighbors(inputs)
        if destination is None:
            return out
        if inputs.mask is not None:  # A NaN in a padded row would reach the gradients of the parameters.
            destination = jnp.where(inputs.mask[:, None] | jnp.isfinite(destination), destination, 0)
        return out + (1 + parameters.get("epsilon", float(self.eps))) * destination


@dataclasses.dataclass(eq=False, repr=False)
class GINE(GIN, LayerWithKernels):
    eps: float = 0.0
    train_eps: bool = False
    edge_dim: int | None = None

    _keeps_sparse: ClassVar[bool] = False

    def _shapes(self, widths: Widths) -> Shapes:
        if self.edge_dim is None:
            return super()._shapes(widths)
        edge_dim = as_count(self.edge_dim, "edge_dim")
        return super()._shapes(widths) | dense_shapes("edge", edge_dim, widths.source, bias=self.use_bias)

    def _neighbors(self, inputs: Inputs) -> Array:
        parameters, x, _, graph, edge_attr, *_ = inputs
        if edge_attr is None:
            raise ValueError("GINEConv needs edge_attr. Use GINConv for a graph without edge features.")
        width = edge_attr.shape[-1] if edge_attr.ndim > 1 else 1
        if self.edge_dim is None and width != x.shape[1]:
            raise ValueError(f"edge_attr has {width} features and x has {x.shape[1]}. Pass edge_dim={width}.")
        edge_attr = read_edge_attr(edge_attr, width if self.edge_dim is None else self.edge_dim, graph)

        def message(source: Array, destination: None, edge: Array) -> Array:
            return jax.nn.relu(source + (edge if self.edge_dim is None else dense(parameters, "edge", edge)))

        return propagate(message, graph, self.aggr, source=x, edge=edge_attr, backend=self.backend)


@dataclasses.dataclass(eq=False, repr=False)
class EdgeConv(_Wrapper):
    aggr: str = "max"

    _needs_destinations: ClassVar[bool] = True

    def _forward(self, inputs: Inputs) -> Array:
        _, source, destination, graph, *_ = inputs
        network, mask = inputs.network, inputs.mask
        assert network is not None
        _check_one_width(source, destination)
        operands: dict[str, Any] = {"source": source, "destination": destination, "backend": self.backend}

        def joined(source: Array, destination: Array, edge: None) -> Array:
            return jnp.concatenate([destination, source - destination])

        if network.is_row_wise:
            return propagate(lambda *rows: network.call(joined(*rows), None), graph, self.aggr, **operands)
        # Batch statistics and dropout need the rows of all edges at once. Padding repeats the row of a real
        # edge, since the module might make NaN of zeros, and that would reach its gradient.
        rows, exists = propagate(joined, graph, "none", **operands), graph.receivers >= 0
        first = exists & (jnp.arange(graph.num_edges) == jnp.argmax(exists) if graph.num_edges else True)
        rows = jnp.where(
            exists[:, None], rows, jax.lax.stop_gradient(rows).sum(0, where=first[:, None])[None]
        )
        messages = network.call(rows, exists if mask is None else exists & mask)
        return segment_reduce(messages, graph, reduce=self.aggr, backend=self.backend)
