"""Principal neighbourhood aggregation, of Corso et al. Its towers are stacked on one axis of each array."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs import Graph, propagate, segment_reduce
from jgs._graph.indices import as_count
from jgs._layers.activations import Activation, LayerWithActivation
from jgs._layers.arguments import check_positive, read_edge_attr
from jgs._layers.base import Inputs, Widths
from jgs._layers.parameters import Parameters, Shapes, add_bias, dense, dense_shapes

_AGGREGATORS = ("sum", "add", "mean", "max", "min", "var", "std")
# Each is a function of a node's degree, and of the training set's means of `degree` and `log(degree + 1)`.
_SCALERS: dict[str, Callable[[Array, Any, Any], Array]] = {
    "identity": lambda degree, linear, log: jnp.ones_like(degree),
    "amplification": lambda degree, linear, log: jnp.log1p(degree) / log,
    "attenuation": lambda degree, linear, log: log / jnp.log1p(jnp.maximum(degree, 1)),
    "linear": lambda degree, linear, log: degree / linear,
    "inverse_linear": lambda degree, linear, log: linear / jnp.maximum(degree, 1),
}
# Up to this variance the standard deviation is 0, as in PyG, since its derivative grows without bound.
_LEAST_VARIANCE = 1e-5


@dataclasses.dataclass(eq=False, repr=False)
class PNA(LayerWithActivation):
    aggregators: Sequence[str]
    scalers: Sequence[str]
    deg: Any
    edge_dim: int | None = None
    towers: int = 1
    pre_layers: int = 1
    post_layers: int = 1
    divide_input: bool = False
    act: Activation = "relu"
    act_kwargs: Mapping[str, Any] | None = None
    train_norm: bool = False

    _needs_destinations: ClassVar[bool] = True
    _keeps_sparse: ClassVar[bool] = False
    _collections: ClassVar[tuple[str, ...]] = ("aggregators", "scalers", "deg", "act_kwargs")

    def _check_options(self) -> None:
        super()._check_options()
        for name, known in (("aggregators", _AGGREGATORS), ("scalers", tuple(_SCALERS))):
            given = getattr(self, name)
            if not isinstance(given, (tuple, list)) or not given or any(each not in known for each in given):
                raise ValueError(f"{name} must be a list of some of {', '.join(known)}, got {given!r}.")
        for name in ("towers", "pre_layers", "post_layers"):
            check_positive(getattr(self, name), name)
        if self.out_features % self.towers:
            raise ValueError(f"out_features={self.out_features} must be a multiple of towers={self.towers}.")
        if self.act_kwargs and callable(self.act):
            raise ValueError(
                "act_kwargs needs the name of an activation. Bind a function's arguments yourself."
            )
        counts = np.asarray(self.deg, float)
        if counts.ndim != 1 or not (counts >= 0).all() or not counts[1:].any():
            raise ValueError(
                "deg must be a histogram of in-degrees with at least one edge, as numpy.bincount gives, "
                f"got {self.deg!r}."
            )

    @property
    def _mean_degrees(self) -> dict[str, float]:
        degrees = np.arange(len(self.deg))
        means = {"avg_deg_lin": degrees, "avg_deg_log": np.log1p(degrees)}
        return {path: float(np.average(values, weights=self.deg)) for path, values in means.items()}

    def _shapes(self, widths: Widths) -> Shapes:
        if widths.source != widths.destination:
            raise ValueError(f"PNAConv needs one width for sources and destinations, got {widths[:2]}.")
        if self.divide_input and widths.source % self.towers:
            raise ValueError(
                f"divide_input=True cannot divide {widths.source} features among {self.towers} towers."
            )
        width = widths.source // self.towers if self.divide_input else widths.source
        shapes: Shapes = {}
        if self.edge_dim is not None:
            shapes = dense_shapes("edge", as_count(self.edge_dim, "edge_dim"), width, bias=self.use_bias)
        # Each MLP starts from a concatenation of this many arrays of `width` features.
        pre_parts = 2 if self.edge_dim is None else 3
        post_parts = len(self.aggregators) * len(self.scalers) + 1
        for name, depth, parts, width_out in (
            ("pre", self.pre_layers, pre_parts, width),
            ("post", self.post_layers, post_parts, self.out_features // self.towers),
        ):
            for index in range(depth):
                width_in = width_out if index else parts * width
                one_tower = dense_shapes(f"{name}_{index}", width_in, width_out, bias=self.use_bias)
                shapes |= {path: (self.towers, *shape) for path, shape in one_tower.items()}
        shapes |= dense_shapes("output", self.out_features, self.out_features, bias=self.use_bias)
        return shapes | (dict.fromkeys(self._mean_degrees, ()) if self.train_norm else {})

    def _initial_value(self, path: str, key: Array, shape: tuple[int, ...]) -> Any:
        if path in self._mean_degrees:
            return jnp.full(shape, self._mean_degrees[path], self.param_dtype)
        return super()._initial_value(path, key, shape)

    def _forward(self, inputs: Inputs) -> Array:
        parameters, source, destination, graph, edge_attr, *_ = inputs
        assert destination is not None
        act = self._activation(inputs, **dict(self.act_kwargs or ()))
        source, destination = self._to_towers(source), self._to_towers(destination)
        edge_attr = read_edge_attr(edge_attr, self.edge_dim, graph)

        # The first dense layer acts on [destination, source, edge], so two terms are computed on the nodes.
        kernels = jnp.split(parameters["pre_0/kernel"], 2 if edge_attr is None else 3, axis=1)
        at_source, at_destination = _by_tower(source, kernels[1]), _by_tower(destination, kernels[0])
        at_destination = add_bias(at_destination, parameters.get("pre_0/bias"))

        def message(source: Array, destination: Array, edge: Array | None) -> Array:
            first = source + destination
            if edge is not None:
                first += jnp.einsum("i,tio->to", dense(parameters, "edge", edge), kernels[2])
            return _rest_of_mlp(parameters, "pre", self.pre_layers, act, first)

        # A max or a min stores the messages anyway, so all aggregators read that one copy.
        messages = propagate(
            message,
            graph,
            "none",
            source=at_source,
            destination=at_destination,
            edge=edge_attr,
            backend=self.backend,
        )
        reduced = jnp.concatenate(
            [self._aggregate(messages, graph, name) for name in self.aggregators], axis=-1
        )
        degree = graph.in_degree.astype(reduced.dtype)[:, None, None]
        means = [parameters.get(path, value) for path, value in self._mean_degrees.items()]
        scaled = [reduced * _SCALERS[name](degree, *means) for name in self.scalers]
        out = _dense_by_tower(parameters, "post_0", jnp.concatenate([destination, *scaled], axis=-1))
        out = _rest_of_mlp(parameters, "post", self.post_layers, act, out)
        return dense(parameters, "output", out.reshape(out.shape[0], self.out_features))

    def _to_towers(self, x: Array) -> Array:
        if self.divide_input:
            return x.reshape(x.shape[0], self.towers, x.shape[1] // self.towers)
        return jnp.broadcast_to(x[:, None], (x.shape[0], self.towers, x.shape[1]))

    def _aggregate(self, messages: Array, graph: Graph, name: str) -> Array:
        if name not in ("var", "std"):
            return segment_reduce(messages, graph, reduce=name, backend=self.backend)
        mean = self._aggregate(messages, graph, "mean")
        variance = propagate(
            lambda _, mean, message: jnp.square(message - mean),
            graph,
            "mean",
            destination=mean,
            edge=messages,
            backend=self.backend,
        )
        if name == "var":
            return variance
        return jnp.where(variance <= _LEAST_VARIANCE, 0, jnp.sqrt(jnp.maximum(variance, _LEAST_VARIANCE)))


def _by_tower(x: Array, kernels: Array) -> Array:
    return jnp.einsum("...ti,tio->...to", x, kernels)


def _dense_by_tower(parameters: Parameters, name: str, x: Array) -> Array:
    return add_bias(_by_tower(x, parameters[f"{name}/kernel"]), parameters.get(f"{name}/bias"))


def _rest_of_mlp(parameters: Parameters, name: str, depth: int, act: Callable[..., Array], x: Array) -> Array:
    for index in range(1, depth):
        x = _dense_by_tower(parameters, f"{name}_{index}", act(x))
    return x
