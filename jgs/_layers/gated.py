"""The residual gated convolution of Bresson and Laurent."""

import dataclasses
from typing import ClassVar

from jax import Array

from jgs import propagate
from jgs._graph.indices import as_count
from jgs._layers.activations import Activation, LayerWithActivation
from jgs._layers.arguments import check_reduction, read_edge_attr
from jgs._layers.base import Inputs, Widths
from jgs._layers.parameters import Shapes, add_bias, dense, dense_shapes


@dataclasses.dataclass(eq=False, repr=False)
class ResGated(LayerWithActivation):
    act: Activation = "sigmoid"
    edge_dim: int | None = None
    root_weight: bool = True
    aggr: str = dataclasses.field(default="sum", kw_only=True)

    _needs_destinations: ClassVar[bool] = True

    def _check_options(self) -> None:
        super()._check_options()
        check_reduction(self.aggr, "aggr")

    def _shapes(self, widths: Widths) -> Shapes:
        edge_dim = 0 if self.edge_dim is None else as_count(self.edge_dim, "edge_dim")
        shapes: Shapes = {}
        for name, width in (("key", widths.destination), ("query", widths.source), ("value", widths.source)):
            shapes |= dense_shapes(name, width + edge_dim, self.out_features, bias=True)
        if self.root_weight:
            shapes |= dense_shapes("root", widths.destination, self.out_features)
        return shapes | ({"bias": (self.out_features,)} if self.use_bias else {})

    def _forward(self, inputs: Inputs) -> Array:
        parameters, source, destination, graph, edge_attr, *_ = inputs
        assert destination is not None
        act, on_edges = self._activation(inputs), {}

        def on_nodes(name: str, x: Array) -> Array:
            """A kernel's first rows are for the node's features, and its last rows for the edge's."""
            kernel = parameters[f"{name}/kernel"]
            width = len(kernel) - (self.edge_dim or 0)
            on_edges[name] = kernel[width:]
            return add_bias(x @ kernel[:width], parameters[f"{name}/bias"])

        def message(source: tuple[Array, Array], key: Array, edge: Array | None) -> Array:
            query, value = source
            if edge is None:
                return act(key + query) * value
            gate = key + query + edge @ (on_edges["key"] + on_edges["query"])
            return act(gate) * (value + edge @ on_edges["value"])

        out = propagate(
            message,
            graph,
            self.aggr,
            source=(on_nodes("query", source), on_nodes("value", source)),
            destination=on_nodes("key", destination),
            edge=read_edge_attr(edge_attr, self.edge_dim, graph),
            backend=self.backend,
        )
        if self.root_weight:
            out += dense(parameters, "root", destination)
        return add_bias(out, parameters.get("bias"))
