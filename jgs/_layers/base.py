"""The options that all layers have, and the reading of their inputs."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jgs import _backends
from jgs._dtypes import accumulator, is_float
from jgs._graph import EdgeIndex, Graph, as_graph
from jgs._graph.indices import as_count
from jgs._layers.sparse_features import SparseFeatures, is_sparse
from jgs._ops.arguments import as_constant, as_data, as_reduce
from jgs.distributed import PartitionedGraph

# `[N, F]`, dense or BCOO, or a pair (sources, destinations) for a bipartite graph.
NodeFeatures = ArrayLike | tuple[ArrayLike, ArrayLike | None]
Initializer = Callable[..., Any]
# Both are keyed by the path in the parameter tree, such as "root/kernel". The paths are a stored format.
Shapes = dict[str, tuple[int, ...]]
Parameters = dict[str, Array]
# Flax's dropout with its random keys bound; None where nothing is to be dropped.
Dropout = Callable[[Array], Array] | None

_METHODS = ("segment", "scatter")
_GLOROT = jax.nn.initializers.glorot_uniform()


class Widths(NamedTuple):
    """The numbers of input features."""

    source: int
    destination: int
    paired: bool  # whether the two were given separately, as a pair


class Inputs(NamedTuple):
    """One call's checked operands. The arrays are all float32 or all float64, never of a half type."""

    parameters: Parameters
    source: Array
    destination: Array | None  # `source` itself unless `x` is a pair
    graph: Graph
    edge_data: Array | None  # weights or features
    dropout: Dropout


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Layer:
    """A layer's options as dataclass fields. A subclass that is also a Flax module holds the parameters.

    A layer defines `_shapes`, for its parameters, and `_forward`, for its formula. `_run` converts half types
    to float32 before `_forward` and rounds once after it, so no formula has to guard against their range.
    """

    method: str = "segment"
    backend: str = "auto"
    dtype: DTypeLike | None = None

    _takes_pairs: ClassVar[bool] = True
    _takes_partitions: ClassVar[bool] = False
    _needs_destinations: ClassVar[bool] = False

    def _check_options(self) -> None:
        check_method(self.method, self.backend)
        if self.dtype is not None and not is_float(self.dtype):
            raise TypeError(f"dtype must be a floating type or None, got {self.dtype!r}.")

    @property
    def _multiplies_first(self) -> bool:
        """Whether the layer can start by multiplying the features by kernels, so that they stay sparse."""
        return False

    def _shapes(self, widths: Widths) -> Shapes:
        return {}

    def _initial_value(self, path: str, key: Array, shape: tuple[int, ...]) -> Any:
        raise NotImplementedError

    def _forward(self, inputs: Inputs) -> Array:
        raise NotImplementedError

    def _check_edge_data(
        self, edge_index: EdgeIndex, edge_data: ArrayLike, num_nodes: int, dtype: DTypeLike
    ) -> None:
        """Refuses values that the formula cannot take. It gets the caller's own arrays, before tracing."""

    def _finish(self, out: Array, dtype: DTypeLike) -> Array:
        """Turns what `_forward` returned into the result of a layer whose type is `dtype`."""
        return out.astype(dtype)

    def _read_nodes(self, x: NodeFeatures) -> tuple[Array, Array | None, Widths]:
        name = type(self).__name__
        if not isinstance(x, tuple):
            nodes = as_matrix(x, "x")
            return nodes, nodes, Widths(nodes.shape[1], nodes.shape[1], paired=False)
        if not self._takes_pairs:
            raise TypeError(f"x is a tuple, but {name} takes no bipartite input. Use SAGEConv or GATConv.")
        if len(x) != 2:
            raise ValueError(f"x as a tuple must be (sources, destinations), got {len(x)} items.")
        source = as_matrix(x[0], "x[0]")
        if x[1] is None:
            if self._needs_destinations:
                raise ValueError(f"x[1] is None, but {name} needs the features of the destinations.")
            return source, None, Widths(source.shape[1], source.shape[1], paired=False)
        destination = as_matrix(x[1], "x[1]")
        return source, destination, Widths(source.shape[1], destination.shape[1], paired=True)

    def _run(
        self,
        parameters: Parameters,
        source: Array,
        destination: Array | None,
        edge_index: EdgeIndex,
        edge_data: ArrayLike | None,
        dropout: Dropout,
    ) -> Array:
        self._check_options()  # again, as the attributes of an NNX module can be set at any time
        nodes = [source] if destination is None else [source, destination]
        types = [array.dtype for array in (*nodes, *parameters.values())]
        dtype = jnp.result_type(*types) if self.dtype is None else self.dtype
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"x and the parameters must be real, got {dtype}. Split off the imaginary parts.")
        dtype = dtype if is_float(dtype) else np.float32
        # Each operand is converted exactly once, so that its gradient is also summed before it is rounded.
        wide = accumulator(dtype)
        cast_source = self._cast(source, wide)
        num_destinations = None if destination is None else destination.shape[0]
        if destination is not None:
            destination = cast_source if destination is source else self._cast(destination, wide)
        forward = self._forward_partitioned if isinstance(edge_index, PartitionedGraph) else self._forward
        out = forward(
            Inputs(
                {path: value.astype(wide) for path, value in parameters.items()},
                cast_source,
                destination,
                self._read_graph(edge_index, source.shape[0], num_destinations),
                None if edge_data is None else jnp.asarray(edge_data, wide),
                dropout,
            )
        )
        if edge_data is not None:  # only now, when `_forward` has checked the shapes
            self._check_edge_data(edge_index, edge_data, source.shape[0], wide)
        return self._finish(out, dtype)

    def _forward_partitioned(self, inputs: Inputs) -> Array:
        graph: Any = inputs.graph
        if any(isinstance(x, SparseFeatures) for x in (inputs.source, inputs.destination)):
            raise TypeError("x is sparse, but a partitioned graph needs dense rows. Pass x.todense().")

        def forward(source: Array, weight: Array | None) -> Array:
            destination = source if inputs.destination is inputs.source else inputs.destination
            if destination is not None and len(destination) != len(source):
                destination = graph.shard_nodes(destination)
            if weight is not None and weight.shape == (0,):  # JAX splits no empty array outside `set_mesh`
                weight = None
            return self._forward(inputs._replace(source=source, destination=destination, edge_data=weight))

        return graph._in_shard_order(forward, inputs.source, inputs.edge_data)

    def _cast(self, x: Any, dtype: DTypeLike) -> Any:
        if not is_sparse(x):
            return jnp.asarray(x, dtype)
        if not self._multiplies_first or x.n_batch or x.n_dense:
            return x.astype(dtype).todense()
        entries = self._read_graph((x.indices[:, 1], x.indices[:, 0]), x.shape[1], x.shape[0])
        return SparseFeatures(entries, x.data.astype(dtype), self.backend)

    def _read_graph(self, edge_index: EdgeIndex, num_sources: int, num_destinations: int | None) -> Graph:
        if self._takes_partitions and isinstance(edge_index, PartitionedGraph):
            return edge_index._unordered() if self.method == "scatter" else edge_index  # type: ignore[return-value]
        if num_destinations is None and not isinstance(edge_index, (Graph, PartitionedGraph)):
            raise ValueError(
                "x[1] is None, so the number of destinations is unknown. "
                "Pass jgs.prepare(edge_index, (sources, destinations)) as edge_index."
            )
        atomic = self.method == "scatter"
        return as_graph(edge_index, num_sources, num_destinations, backend=self.backend, atomic=atomic)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LayerWithKernels(Layer):
    if TYPE_CHECKING:  # NNX and Linen give it different places among the arguments
        out_features: int
    use_bias: bool = True
    kernel_init: Initializer = _GLOROT
    bias_init: Initializer = jax.nn.initializers.zeros
    param_dtype: DTypeLike = jnp.float32

    def _check_options(self) -> None:
        super()._check_options()
        as_count(self.out_features, "out_features")

    @property
    def _multiplies_first(self) -> bool:
        return True

    def _initial_value(self, path: str, key: Array, shape: tuple[int, ...]) -> Any:
        return (self.bias_init if path.endswith("bias") else self.kernel_init)(key, shape, self.param_dtype)


def check_method(method: str, backend: str) -> None:
    if method not in _METHODS:
        raise ValueError(f"Unknown method {method!r}. Use 'segment' or 'scatter'.")
    _backends.check_name(backend)
    if method == "scatter" and backend == "cpu":
        raise ValueError(
            "backend='cpu' has no scatter kernels. Use method='segment', or backend='auto' or 'xla'."
        )


def check_parameter(path: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Refuses a parameter of another shape, which might otherwise broadcast."""
    mesh = jax.sharding.get_abstract_mesh()
    devices = math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
    # Inside `shard_map`, a device may hold only its share of the output features.
    shares = [
        (*expected[:-1], expected[-1] / n) for n in range(2, devices + 1) if expected and devices % n == 0
    ]
    if shape != expected and shape not in shares:
        raise ValueError(
            f"The parameter {path} must have shape {expected}, got {shape}. If it comes from PyG, "
            "transpose a weight, and drop the leading axis of an attention vector or of eps."
        )


def check_reduction(value: Any, name: str) -> None:
    try:
        as_reduce(value)
    except ValueError as error:
        raise ValueError(str(error).replace("reduce", name, 1)) from None


def check_fraction(value: float, name: str) -> None:
    if not 0 <= as_constant(value, name) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value!r}.")


def as_matrix(x: ArrayLike, name: str) -> Array:
    array: Any = x if is_sparse(x) else as_data(x, name)
    if array.ndim != 2:
        remedy = f"Pass {name}[:, None]." if array.ndim == 1 else "Use jax.vmap for a batch."
        raise ValueError(f"{name} must have shape [nodes, features], got {array.shape}. {remedy}")
    return array


def dense_shapes(name: str, width_in: int, width_out: int, *, bias: bool = False) -> Shapes:
    return {f"{name}/kernel": (width_in, width_out)} | ({f"{name}/bias": (width_out,)} if bias else {})


def dense(parameters: Parameters, name: str, x: Array) -> Array:
    return add_bias(x @ parameters[f"{name}/kernel"], parameters.get(f"{name}/bias"))


def add_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias[None]
