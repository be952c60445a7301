"""The base classes of all layers, which take a call from the caller's arguments to `_forward`."""

import dataclasses
from collections.abc import Callable, KeysView, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jgs._graph import EdgeIndex, Graph, as_graph, read_edges
from jgs._graph.build import build
from jgs._graph.indices import as_count
from jgs._layers.arguments import as_matrix, check_method
from jgs._layers.evaluation import Dropout, DropoutKeys, Operands, Settings, evaluate
from jgs._layers.networks import Network
from jgs._layers.parameters import Parameters, Shapes
from jgs._layers.signatures import Constructor
from jgs._layers.sparse_features import SparseFeatures, is_sparse
from jgs._sharding import explicit
from jgs._structure import Edges, RawEdges, nan_where
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.tensors import from_torch
from jgs.distributed import PartitionedGraph

# `[N, F]`, dense or BCOO, or a pair (sources, destinations) for a bipartite graph.
NodeFeatures = ArrayLike | tuple[ArrayLike, ArrayLike | None]
Initializer = Callable[..., Any]

_GLOROT = jax.nn.initializers.glorot_uniform()
_GLOROT.__name__ = "glorot_uniform()"  # type: ignore[attr-defined]
# No formula reads these fields, and as functions they would make equal layers compile separately.
_INITIALIZERS = ("kernel_init", "bias_init")
_BIPARTITE_LAYERS = (
    "Use a layer that takes x as a pair (sources, destinations), such as SAGEConv or GATConv. On a sampled "
    "block, call it as layer((h, h[: block.num_destinations]), block)."
)


class Widths(NamedTuple):
    """The numbers of input features."""

    source: int
    destination: int
    paired: bool  # whether the two were given separately, as a pair


class OneType(NamedTuple):
    """A pair `x` whose two sides are one type of node, so that Linen gives them no separate kernels."""

    sources: Array
    destinations: Array


class Inputs(NamedTuple):
    """One call's checked operands. The arrays are all float32 or all float64, never of a half type."""

    parameters: Parameters
    source: Array
    destination: Array | None  # `source` itself unless `x` is a pair
    graph: Graph
    edge_data: Array | None  # edge weights, edge features or integer edge types
    dropout: Dropout
    network: Network | None
    mask: Array | None  # False for the padded rows of the input to `network`
    with_weights: bool  # whether to return the attention weights too


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Layer:
    """A layer's options as dataclass fields. A subclass that is also a Flax module holds the parameters.

    A layer defines `_shapes`, for its parameters, and `_forward`, for its formula. `_run` checks the caller's
    arrays, and `_apply`, which is compiled, converts half types to float32 before `_forward` and rounds once
    after it. So no formula has to guard against their range. `_forward` sees the options, but no Flax module.
    """

    method: str = "segment"
    backend: str = "auto"
    dtype: DTypeLike | None = None

    __signature__ = Constructor()
    _takes_pairs: ClassVar[bool] = True
    _takes_partitions: ClassVar[bool] = False
    _needs_destinations: ClassVar[bool] = False
    # Whether `_forward` only multiplies the node features by kernels, so that sparse ones can stay sparse.
    _keeps_sparse: ClassVar[bool] = False
    # Whether the network is applied to what `_forward` returns, and not by `_forward`.
    _ends_with_network: ClassVar[bool] = False
    # The options that come as lists, arrays or dicts, and that a Flax module keeps as tuples.
    _collections: ClassVar[tuple[str, ...]] = ()

    def _check_options(self) -> None:
        check_method(self.method, self.backend)
        if self.dtype is not None and not is_float(self.dtype):
            raise TypeError(f"dtype must be a floating type or None, got {self.dtype!r}.")

    @property
    def _network(self) -> Callable[..., Any] | None:
        """The module or function that the layer wraps."""
        return None

    @property
    def _num_dropouts(self) -> int:
        """How often `_forward` calls its dropout."""
        return 1

    @property
    def _scatters(self) -> bool:
        return self.method == "scatter"

    def _shapes(self, widths: Widths) -> Shapes:
        return {}

    def _initial_value(self, path: str, key: Array, shape: tuple[int, ...]) -> Any:
        raise NotImplementedError

    def _forward(self, inputs: Inputs) -> Any:
        raise NotImplementedError

    def _read_edge_data(self, edge_data: ArrayLike, dtype: DTypeLike) -> Any:
        return cast_on_host(edge_data, dtype)

    def _check_edge_data(self, edges: Any, edge_data: ArrayLike, dtype: DTypeLike) -> None:
        """Refuses values that the formula cannot take. It gets the caller's own arrays, before tracing."""

    def _read_nodes(self, x: NodeFeatures) -> tuple[Array, Array | None, Widths]:
        name = type(self).__name__
        if not isinstance(x, tuple):
            nodes = as_matrix(x, "x")
            return nodes, nodes, Widths(nodes.shape[1], nodes.shape[1], paired=False)
        if not self._takes_pairs:
            raise TypeError(f"x is a tuple, but {name} takes no bipartite input. {_BIPARTITE_LAYERS}")
        if len(x) != 2:
            raise ValueError(f"x as a tuple must be (sources, destinations), got {len(x)} items.")
        source = as_matrix(x[0], "x[0]")
        if x[1] is None:
            if self._needs_destinations:
                raise ValueError(f"x[1] is None, but {name} needs the features of the destinations.")
            return source, None, Widths(source.shape[1], source.shape[1], paired=False)
        destination = as_matrix(x[1], "x[1]")
        return source, destination, Widths(source.shape[1], destination.shape[1], not isinstance(x, OneType))

    def _run(
        self,
        parameters: Parameters,
        source: Array,
        destination: Array | None,
        edge_index: EdgeIndex,
        edge_data: ArrayLike | None = None,
        *,
        dropout: DropoutKeys | None = None,
        mask: ArrayLike | None = None,
        with_weights: bool = False,
        is_initializing: bool = False,
    ) -> Any:
        nodes = [source] if destination is None else [source, destination]
        is_bipartite = destination is not source
        settings = self._settings([*nodes, *parameters.values()])._replace(
            is_bipartite=is_bipartite, with_weights=bool(with_weights), is_initializing=is_initializing
        )
        wide, edges = accumulator(settings.dtype), self._read_edges(edge_index, source, destination)
        operands = Operands(
            parameters,
            cast_on_host(source, wide),
            cast_on_host(destination, wide) if is_bipartite and destination is not None else None,
            edges,
            None if edge_data is None else self._read_edge_data(edge_data, wide),
            dropout,
            None if mask is None else self._read_mask(mask, edges),
        )
        out = (evaluate if self._network is None else self._with_network)(settings, operands)
        if edge_data is not None:  # This comes last because it relies on the shape checks in `_forward`.
            self._check_edge_data(edges, edge_data, wide)
        return out

    def _settings(self, arrays: list[Array]) -> Settings:
        """`arrays` are the node features and the parameters, which decide the result's type."""
        self._check_options()  # again, as the attributes of an NNX module can be set at any time
        types = [jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays]
        dtype = jnp.result_type(*types) if self.dtype is None else self.dtype
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"x and the parameters must be real, got {dtype}. Split off the imaginary parts.")
        formula = next(base for base in type(self).__mro__ if _is_formula(base))
        out_features = as_static(getattr(self, "out_features", None))
        return Settings(
            formula, self._options(formula), out_features, np.dtype(dtype if is_float(dtype) else np.float32)
        )

    def _with_network(self, settings: Settings, operands: Operands) -> Any:
        """Calls `evaluate` with the wrapped module as a `Network`. NNX and Linen each implement this."""
        raise NotImplementedError

    def _options(self, formula: type) -> tuple[tuple[str, Any], ...]:
        """The formula's fields in hashable form. A wrapped module is passed separately, so it is None."""
        names = [field.name for field in dataclasses.fields(formula) if field.name not in _INITIALIZERS]
        values = (getattr(self, name) for name in names)
        hashable = (None if value is self._network else as_static(value) for value in values)
        return tuple(zip(names, hashable, strict=True))

    def _read_mask(self, mask: ArrayLike, edges: Any) -> Any:
        array: Any = mask if isinstance(mask, jax.Array) else np.asarray(mask)
        count = edges.num_destinations if self._ends_with_network else edges.num_edges
        row = "node" if self._ends_with_network else "edge"
        if array.dtype != bool or array.shape != (count,):
            raise ValueError(
                f"mask must be boolean and have shape ({count},), an entry for each {row} that nn gets, "
                f"got {array.dtype} of shape {array.shape}."
            )
        return array

    def _apply(self, settings: Settings, operands: Operands, network: Network | None) -> Any:
        parameters, source, destination, edges, edge_data, dropout, mask = operands
        wide = accumulator(settings.dtype)

        # Each operand is converted exactly once, so that its gradient is also summed before it is rounded.
        source = self._cast(source, wide)
        if destination is not None:
            destination = self._cast(destination, wide)
        is_partitioned = isinstance(edges, PartitionedGraph)
        graph = edges if is_partitioned else built(edges)
        inputs = Inputs(
            {path: value.astype(wide) for path, value in parameters.items()},
            source,
            destination if settings.is_bipartite else source,
            graph,
            None if edge_data is None else self._cast_edge_data(edge_data, wide),
            None if dropout is None else dropout.as_function(),
            network,
            mask,
            settings.with_weights,
        )
        out = self._forward_partitioned(inputs) if is_partitioned else self._forward(inputs)
        return jax.tree.map(lambda leaf: leaf.astype(settings.dtype) if is_float(leaf.dtype) else leaf, out)

    def _cast_edge_data(self, edge_data: Array, dtype: DTypeLike) -> Array:
        return jnp.asarray(edge_data, dtype)

    def _forward_partitioned(self, inputs: Inputs) -> Array:
        """Calls `_forward` with the nodes and the edge weights in the order of the graph's shards."""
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
        if not self._keeps_sparse or x.n_batch or x.n_dense:
            return x.astype(dtype).todense()
        ends = x.indices[:, 1], x.indices[:, 0]
        entries = as_graph(ends, x.shape[1], x.shape[0], backend=self.backend, atomic=self._scatters)
        return SparseFeatures(entries, x.data.astype(dtype), self.backend)

    def _relinked(self, graph: Graph, ends: EdgeIndex, *counts: int, atomic: bool = False) -> Graph:
        """A graph of new `ends`, split between devices as `graph` is. With `atomic` it is never sorted."""
        new = as_graph(ends, *counts, backend=self.backend, atomic=atomic or self._scatters)
        return Graph(explicit.split_as(new._edges, graph._edges))

    def _read_edges(self, edge_index: EdgeIndex, source: Array, destination: Array | None) -> Any:
        if self._takes_partitions and isinstance(edge_index, PartitionedGraph):
            return edge_index._unordered() if self._scatters else edge_index
        if destination is None and not isinstance(edge_index, (Graph, PartitionedGraph)):
            raise ValueError(
                "x[1] is None, so the number of destinations is unknown. "
                "Pass jgs.prepare(edge_index, (sources, destinations)) as edge_index."
            )
        if isinstance(edge_index, Graph) and edge_index.num_sources != edge_index.num_destinations:
            if not self._takes_pairs:
                raise ValueError(
                    f"edge_index is a {edge_index}, but {type(self).__name__} takes no bipartite graph, such "
                    f"as a sampled block. {_BIPARTITE_LAYERS}"
                )
            if destination is source and source.shape[0] == edge_index.num_sources:
                raise ValueError(
                    f"edge_index is a {edge_index}, so x must be a pair (sources, destinations). On a "
                    "sampled block, pass (h, h[: block.num_destinations])."
                )
        counts = source.shape[0], None if destination is None else destination.shape[0]
        return read_edges(edge_index, *counts, backend=self.backend, atomic=self._scatters)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LayerWithKernels(Layer):
    if TYPE_CHECKING:  # NNX and Linen each declare it, at different positions among the arguments
        out_features: int
    use_bias: bool = True
    kernel_init: Initializer = _GLOROT
    bias_init: Initializer = jax.nn.initializers.zeros
    param_dtype: DTypeLike = jnp.float32

    _keeps_sparse: ClassVar[bool] = True

    def _check_options(self) -> None:
        super()._check_options()
        as_count(getattr(self, "out_features", 0), "out_features")  # GINE has none

    def _initial_value(self, path: str, key: Array, shape: tuple[int, ...]) -> Any:
        if path.endswith("bias"):
            return self.bias_init(key, shape, self.param_dtype)
        if len(shape) > 2:  # a stack of kernels, each with its own fan-in and fan-out
            keys = jax.random.split(key, shape[0])
            return jax.vmap(lambda key: self._initial_value(path, key, shape[1:]))(keys)
        return self.kernel_init(key, shape, self.param_dtype)


def _is_formula(base: type) -> bool:
    """Whether a class is a layer without a Flax part."""
    return issubclass(base, Layer) and not any(each.__module__.startswith("flax.") for each in base.__mro__)


def built(edges: Edges | RawEdges) -> Graph:
    return Graph(explicit.on_each_device(build, edges) if isinstance(edges, RawEdges) else edges)


def voided(x: Array, graph: Graph) -> Array:
    """`x`, or NaN if `graph` is *void*: a neighbour list that overflowed, or a false `sorted=True`.

    The kernels read that from the graph's orderings and degrees, which `_relinked` replaces.
    """
    return x * nan_where(jnp.any(graph.in_degree[:1] < 0), x.dtype) if graph._edges.promised else x


def as_static(value: Any) -> Any:
    """Returns an option in a form that can be hashed: lists, arrays and dicts become tuples."""
    if isinstance(value, Mapping):
        return tuple((key, as_static(entry)) for key, entry in value.items())
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    is_sequence = isinstance(value, list | KeysView) or type(value) is tuple
    return tuple(map(as_static, value)) if is_sequence else value


def cast_on_host(value: Any, dtype: DTypeLike) -> Any:
    """Converts host data to `dtype` in NumPy, which compiles nothing. `jit` would truncate int64 first."""
    value = from_torch(value)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value, dtype) if isinstance(value, (list, tuple)) else value
    return value if is_sparse(value) else np.asarray(value, dtype)
