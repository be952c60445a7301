"""The fused GNN layer: aggregation and a dense product."""

import functools

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs._dtypes import is_float
from jgs._graph import EdgeIndex
from jgs._ops import arguments
from jgs._ops.message_passing import read_messages, reduce_messages
from jgs._primitives.matmul import aggregate_matmul
from jgs._reductions import Reduce
from jgs._sharding import layouts
from jgs._structure import Edges

_STRATEGIES = ("auto", "fused", "aggregate_first", "transform_first")


def gather_segment_matmul(
    x: ArrayLike,
    kernel: ArrayLike,
    edge_index: EdgeIndex,
    reduce: str = "sum",
    *,
    edge_weight: ArrayLike | None = None,
    num_segments: int | None = None,
    sorted: bool = False,
    backend: str = "auto",
    strategy: str = "auto",
) -> Array:
    """`gather_segment_reduce(x, edge_index, ...) @ kernel`, by the fastest of three routes.

    `x` is `[N, ..., F]`, `kernel` is `[F, K]` and the result `[num_segments, ..., K]`. The product follows
    JAX's default matmul precision. The other arguments are those of `gather_segment_reduce`, and:

    Args:
        strategy: "aggregate_first" is the two steps. "transform_first" aggregates `x @ kernel`, which needs
            a sum or a mean with one weight for all F. "fused" multiplies each tile of rows before it is
            stored; it needs floats, 2-D `x` and one weight for each edge, and is the two steps under
            derivatives, under `vmap` and on back ends without that kernel. "auto" chooses by the shapes.

    >>> x, kernel = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.ones((2, 1))
    >>> jgs.gather_segment_matmul(x, kernel, jnp.array([[0, 1], [1, 1]])).tolist()
    [[0.0], [10.0]]
    """
    if strategy not in _STRATEGIES:
        raise ValueError(f"Unknown strategy {strategy!r}. Use one of {', '.join(map(repr, _STRATEGIES))}.")
    edges, x, weight, options = read_messages(
        x, edge_index, reduce, edge_weight, num_segments, 0, backend, sorted
    )
    kernel = arguments.as_data(kernel, "kernel")
    if x.ndim < 2 or kernel.ndim != 2 or len(kernel) != x.shape[-1]:
        raise ValueError(f"x must be [N, ..., F] and kernel [F, K], got shapes {x.shape} and {kernel.shape}.")
    dtype = options["dtype"]
    same_type = arguments.common_type(x=x, edge_weight=weight, kernel=kernel) == dtype and is_float(dtype)
    shared_weight = weight is None or weight.ndim < x.ndim or weight.shape[-1] == 1
    commutes = options["reduce"] in ("sum", "mean") and shared_weight
    fusable = same_type and x.ndim == 2 and shared_weight

    if strategy == "auto":
        # In float16, one node's product can overflow where that of a mean does not.
        if commutes and same_type and dtype != np.float16 and _narrows(edges, *kernel.shape):
            strategy = "transform_first"
        elif not fusable:
            strategy = "aggregate_first"
    elif not {"fused": fusable, "transform_first": commutes}.get(strategy, True):
        raise ValueError(
            f"strategy={strategy!r} does not apply to reduce={reduce!r} with x of {x.dtype}{list(x.shape)}, "
            f"kernel of {kernel.dtype} and edge_weight of shape {getattr(weight, 'shape', None)}. "
            "Use strategy='auto'."
        )
    return _gather_segment_matmul(edges, x, weight, kernel, strategy=strategy, **options)


def _narrows(edges: Edges, width_in: int, width_out: int) -> bool:
    """Whether transforming first gathers fewer features, without multiplying more rows."""
    return width_out < width_in and edges.num_sources <= edges.num_destinations


@functools.partial(arguments.on_edges, layout=layouts.matmul)
def _gather_segment_matmul(
    edges: Edges,
    x: Array,
    weight: Array | None,
    kernel: Array,
    *,
    strategy: str,
    reduce: Reduce,
    empty_value: float,
    dtype: np.dtype,
    backend: str,
) -> Array:
    def aggregate(rows: Array) -> Array:
        return reduce_messages(
            edges, rows, weight, reduce=reduce, empty_value=empty_value, dtype=rows.dtype, backend=backend
        )

    x = x.astype(dtype)
    if strategy == "aggregate_first":
        return aggregate(x) @ kernel
    if strategy == "transform_first":
        return aggregate(x @ kernel)
    rows, weight = arguments.split_heads(x, None if weight is None else weight.astype(dtype))
    return aggregate_matmul(
        edges, rows, weight, kernel.astype(dtype), reduce=reduce, always=strategy == "fused", backend=backend
    )
