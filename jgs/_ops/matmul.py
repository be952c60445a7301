"""The fused GNN layer: aggregation and a dense product."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs._graph import EdgeIndex
from jgs._ops import arguments
from jgs._ops.message_passing import read_messages, reduce_messages
from jgs._primitives import tables
from jgs._primitives.matmul import aggregate_matmul
from jgs._primitives.sparse import Differentiable
from jgs._sharding import layouts
from jgs._sharding.mesh import reshape
from jgs._structure import Edges, exceeds, is_symbolic, is_tall
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.reductions import Reduce

_STRATEGIES = ("auto", "fused", "aggregate_first", "transform_first")
# Aggregating one feature along one edge takes as long as this many multiply-adds of a dense product.
# Measured as 6 to 8 on two CPU cores, with 128 and 256 features.
_AGGREGATION_COST = 8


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
    """`gather_segment_reduce(x, edge_index, ...) @ kernel`, by the fastest of three strategies.

    `x` is `[N, ..., F]`, `kernel` is `[F, K]` and the result `[num_segments, ..., K]`. The product follows
    JAX's default matmul precision. The other arguments are those of `gather_segment_reduce`, and `strategy`
    is "auto" or one of these:

    - "transform_first" aggregates `x @ kernel`, which needs a sum or a mean with one weight for all F. "auto"
      takes it if it is less work, counting the rows that are multiplied and the features that are sent along
      edges. Like a dense layer it multiplies every row of `x`, unless `x` has more than two rows for each
      edge. So a NaN in a row that no edge reads reaches the gradient of `kernel`.
    - "fused" multiplies each tile of aggregated rows before it is stored. It needs floats, a 2-D `x` and one
      weight for each edge. "auto" takes it where the aggregate is too large for the cache, but not for half
      types. It runs as the two steps under `vmap`, and under a derivative, since the gradient of `kernel`
      needs the aggregate. So it does on `xla`, and on a GPU for float64 or more than 256 features.
    - "aggregate_first" is the two steps as they are written. "auto" takes it otherwise.

    With half types, every strategy keeps float32 between the two steps and rounds once. "aggregate_first"
    gathers `x` in its half type. The other two convert it first, or only the rows that are read if it has
    more than two rows for each edge.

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
    if x.ndim < 2 or kernel.ndim != 2 or kernel.shape[0] != x.shape[-1]:
        raise ValueError(f"x must be [N, ..., F] and kernel [F, K], got shapes {x.shape} and {kernel.shape}.")
    dtype = options["dtype"]
    same_type = arguments.common_type(x=x, edge_weight=weight, kernel=kernel) == dtype and is_float(dtype)
    shared_weight = weight is None or weight.ndim < x.ndim or weight.shape[-1] == 1
    commutes = options["reduce"] in ("sum", "mean") and shared_weight
    fusable = same_type and x.ndim == 2 and shared_weight

    if strategy == "auto":
        counts = edges.num_sources, edges.num_destinations, edges.num_edges
        if commutes and same_type and transforms_first(*counts, *kernel.shape):
            strategy = "transform_first"
        elif not fusable or dtype != accumulator(dtype):  # the two steps gather a half type as it is
            strategy = "aggregate_first"
    elif not {"fused": fusable, "transform_first": commutes}.get(strategy, True):
        raise ValueError(
            f"strategy={strategy!r} does not apply to reduce={reduce!r} with x of {x.dtype}{list(x.shape)}, "
            f"kernel of {kernel.dtype} and edge_weight of shape {getattr(weight, 'shape', None)}. "
            "Use strategy='auto'."
        )
    return _gather_segment_matmul(edges, x, weight, kernel, strategy=strategy, **options)


def transforms_first(
    num_sources: int, num_destinations: int, num_edges: int, width_in: int, width_out: int
) -> bool:
    """Whether `aggregate(x @ kernel)` is less work than `aggregate(x) @ kernel`.

    The first multiplies a row for each source and aggregates `width_out` features. The second multiplies a
    row for each destination and aggregates `width_in`. The backward pass repeats both steps at the same
    sizes. A tie aggregates first, because a model's first layer then has nothing to aggregate backward.
    """
    extra_products = (num_sources - num_destinations) * width_in * width_out
    saved_aggregation = num_edges * (width_in - width_out) * _AGGREGATION_COST
    if is_symbolic(extra_products - saved_aggregation):
        return exceeds(width_in, width_out)
    return extra_products < saved_aggregation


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

    # What passes between the two steps is never of a half type, which could overflow or cancel there.
    result_type = jnp.result_type(dtype, kernel)
    wide = accumulator(result_type) if is_float(result_type) else result_type
    if strategy == "transform_first" and is_tall(edges.num_sources, edges.num_edges):
        edges, x = tables.touched_rows(Differentiable(backend), edges, x)
    elif strategy == "aggregate_first":
        edges, x = arguments.only_touched(edges, x, dtype, backend)
    else:
        edges, x = tables.before_conversion(Differentiable(backend), edges, x, wide)
    # A half type that was gathered is float32 now, and stays so.
    x = x if is_float(dtype) and x.dtype == wide == accumulator(dtype) else arguments.as_operand(x, dtype)
    kernel = kernel.astype(wide)
    if strategy == "transform_first":
        return aggregate(x.astype(wide) @ kernel).astype(result_type)
    if not is_float(dtype):
        return (aggregate(x).astype(wide) @ kernel).astype(result_type)
    weight = None if weight is None else weight.astype(dtype)
    if strategy == "aggregate_first":
        rows, weight = arguments.split_heads(x, weight)
        [rows] = Differentiable(backend).aggregate(
            edges, rows, weight, reduce=reduce, dtype=accumulator(dtype)
        )
        return (reshape(rows, rows.shape[0], *x.shape[1:]).astype(wide) @ kernel).astype(result_type)
    rows, weight = arguments.split_heads(x.astype(wide), None if weight is None else weight.astype(wide))
    out = aggregate_matmul(
        edges, rows, weight, kernel, reduce=reduce, always=strategy == "fused", backend=backend
    )
    return out.astype(result_type)
