"""Functions of per-edge arrays and ids that name one end of each edge."""

import functools
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs import _backends
from jgs._dtypes import accumulator
from jgs._graph import Graph, read_segments, refuse_partitioned
from jgs._graph.indices import as_indices
from jgs._ops import arguments
from jgs._primitives.softmax import softmax
from jgs._primitives.sparse import Differentiable
from jgs._reductions import Reduce, identity
from jgs._sharding import layouts
from jgs._sharding.mesh import reshape
from jgs._structure import Edges

SegmentIds = ArrayLike | Graph


def segment_reduce(
    data: ArrayLike,
    segment_ids: SegmentIds,
    num_segments: int | None = None,
    reduce: str = "sum",
    *,
    sorted: bool = False,
    empty_value: float = 0,
    backend: str = "auto",
) -> Array:
    """Reduces the rows of `data` that share an id: `out[i] = reduce(data[segment_ids == i])`.

    Args:
        data: `[E, ...]`.
        segment_ids: `[E]` integers, where one out of range is padding; or a `Graph`, for its destinations.
        num_segments: by default the `Graph`'s, else the largest id plus one (outside `jit` only).
        reduce: "sum" (or "add"), "mean", "max" or "min".
        sorted: promises that the ids never decrease, which saves the sort.
        empty_value: the max or min of an empty segment. Its sum and mean are 0.
        backend: "auto", or one of `available_backends()`.

    Returns:
        `[num_segments, ...]`, of `data`'s type; float32 for the mean of integers.

    >>> jgs.segment_reduce(jnp.array([1, 5, 2]), jnp.array([2, 0, 2]), reduce="max").tolist()
    [5, 0, 2]
    """
    reduce = arguments.as_reduce(reduce)
    edges, data, dtype = _read(data, segment_ids, num_segments, sorted, backend)
    if reduce == "mean":
        dtype = arguments.floating(dtype)
    empty_value = arguments.as_empty_value(empty_value, reduce, dtype)
    return _segment_reduce(edges, data, reduce=reduce, empty_value=empty_value, dtype=dtype, backend=backend)


def _drop_in(reduce: Reduce, summary: str) -> Any:
    """A function with the arguments and the identities of `jax.ops.segment_*`."""

    def function(
        data: ArrayLike,
        segment_ids: SegmentIds,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        *,
        backend: str = "auto",
    ) -> Array:
        data = arguments.as_data(data, "data")
        empty = identity(reduce, arguments.common_type(data=data)).item()
        return segment_reduce(
            data,
            segment_ids,
            num_segments,
            reduce,
            sorted=indices_are_sorted,
            empty_value=empty,
            backend=backend,
        )

    function.__name__ = function.__qualname__ = f"segment_{reduce}"
    function.__doc__ = f"""{summary}

    This is `segment_reduce` with the arguments of `jax.ops.segment_sum`. `unique_indices` has no effect.
    """
    return function


segment_sum = _drop_in("sum", "The sum of each segment; 0 for an empty one.")
segment_mean = _drop_in("mean", "The mean of each segment; 0 for an empty one.")
segment_max = _drop_in("max", "The max of each segment; -inf, or the lowest integer, for an empty one.")
segment_min = _drop_in("min", "The min of each segment; inf, or the highest integer, for an empty one.")


def segment_softmax(
    data: ArrayLike,
    segment_ids: SegmentIds,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    backend: str = "auto",
) -> Array:
    """The softmax over the rows of `data` that share an id, for each trailing position. Same shape as `data`.

    Padding gets 0, and so does a segment of only -inf. A segment with NaN or +inf is NaN. The arguments are
    those of `segment_sum`.

    >>> jgs.segment_softmax(jnp.zeros(3), jnp.array([0, 1, 0])).tolist()
    [0.5, 1.0, 0.5]
    """
    edges, data, dtype = _read(data, segment_ids, num_segments, indices_are_sorted, backend)
    return _segment_softmax(edges, data, dtype=arguments.floating(dtype), backend=backend)


def gather(x: ArrayLike, indices: SegmentIds, *, backend: str = "auto") -> Array:
    """`x[indices]`, with zero rows for indices out of range, and a deterministic gradient.

    Args:
        x: `[N, ...]`.
        indices: integers of any shape, where negative ones are padding; or a `Graph`, for its destinations.
        backend: "auto", or one of `available_backends()`.

    >>> jgs.gather(jnp.array([10, 20]), jnp.array([1, -1, 0])).tolist()
    [20, 0, 10]
    """
    _backends.check_name(backend)
    x = arguments.as_data(x, "x")
    refuse_partitioned(indices, "indices")
    if isinstance(indices, Graph):
        ids, shape = indices, (indices.num_edges,)
    else:
        array = as_indices(indices, "indices")
        ids, shape = array.reshape(-1), array.shape
    edges = read_segments(ids, len(x), "indices", backend=backend)
    rows = _gather(edges, x, dtype=arguments.common_type(x=x), backend=backend)
    return rows if len(shape) == 1 else rows.reshape((*shape, *x.shape[1:]))


def _read(
    data: ArrayLike, segment_ids: SegmentIds, num_segments: int | None, sorted: bool, backend: str
) -> tuple[Any, Array, np.dtype]:
    _backends.check_name(backend)
    data = arguments.as_data(data, "data")
    edges = read_segments(segment_ids, num_segments, "segment_ids", sorted=sorted, backend=backend)
    if len(data) != edges.num_edges:
        raise ValueError(
            f"data has {len(data)} rows, but there are {edges.num_edges} segment_ids. Pass one for each."
        )
    return edges, data, arguments.common_type(data=data)


@functools.partial(arguments.on_edges, layout=layouts.segment_reduce)
def _segment_reduce(
    edges: Edges, data: Array, *, reduce: Reduce, empty_value: float, dtype: np.dtype, backend: str
) -> Array:
    types = arguments.Widening(dtype)
    rows = arguments.flatten_rows(types.lift(data))
    empty_value = types.lift_constant(empty_value)
    [out] = Differentiable(backend).aggregate(
        edges, None, rows, reduce=reduce, empty_value=empty_value, dtype=types.wide
    )
    return reshape(types.lower(out), len(out), *data.shape[1:])


@functools.partial(arguments.on_edges, layout=layouts.segment_softmax)
def _segment_softmax(edges: Edges, data: Array, *, dtype: np.dtype, backend: str) -> Array:
    scores = arguments.flatten_rows(data.astype(accumulator(dtype)))
    return reshape(softmax(edges, scores, backend).astype(dtype), *data.shape)


@functools.partial(arguments.on_edges, layout=layouts.gather)
def _gather(edges: Edges, x: Array, *, dtype: np.dtype, backend: str) -> Array:
    types = arguments.Widening(dtype)
    return types.lower(Differentiable(backend).gather(edges, types.lift(x)))
