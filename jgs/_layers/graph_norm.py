"""The normalisation of each graph's nodes, of Cai et al."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jgs import gather, segment_reduce
from jgs._graph import read_segments
from jgs._layers.base import Inputs, Layer, Widths
from jgs._layers.parameters import Shapes
from jgs._layers.pooling import read_batch
from jgs._ops.arguments import as_constant
from jgs._structure import RawEdges


@dataclasses.dataclass(eq=False, repr=False)
class GraphNorm(Layer):
    """The layer reads `batch` as a `Graph` with one edge for each node, into the graph that it belongs to."""

    eps: float = 1e-5
    param_dtype: DTypeLike = dataclasses.field(default=jnp.float32, kw_only=True)

    _takes_pairs: ClassVar[bool] = False

    def _check_options(self) -> None:
        super()._check_options()
        if not as_constant(self.eps, "eps") >= 0:
            raise ValueError(f"eps must not be negative, got {self.eps!r}.")

    def _shapes(self, widths: Widths) -> Shapes:
        return dict.fromkeys(("scale", "bias", "mean_scale"), (widths.source,))

    def _initial_value(self, path: str, key: Array, shape: tuple[int, ...]) -> Any:
        return jnp.full(shape, path != "bias", self.param_dtype)

    def _read_edges(self, edge_index: Any, source: Array, destination: Array | None) -> Any:
        batch, size, is_sorted = edge_index  # `__call__` passes these three instead of edges.
        ids, size = read_batch(batch, source, size, self.backend)
        edges = read_segments(ids, size, "batch", sorted=is_sorted, backend=self.backend)
        assert isinstance(edges, RawEdges)
        return dataclasses.replace(edges, ordered=edges.ordered and not self._scatters)

    def _forward(self, inputs: Inputs) -> Array:
        parameters, x, _, graphs, *_ = inputs
        exists = graphs.receivers[:, None] >= 0

        def mean(rows: Array) -> Array:
            return segment_reduce(rows, graphs, reduce="mean", backend=self.backend)

        def at_nodes(rows: Array) -> Array:
            return gather(rows, graphs, backend=self.backend)

        centred = jnp.where(exists, x, 0) - at_nodes(mean(x) * parameters["mean_scale"][None])
        variance = jnp.where(graphs.in_degree[:, None] == 0, 1, mean(jnp.square(centred)))
        out = centred * at_nodes(parameters["scale"][None] * jax.lax.rsqrt(variance + self.eps))
        return jnp.where(exists, out + parameters["bias"][None], 0)
