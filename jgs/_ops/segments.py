"""Functions of per-edge arrays and ids that name one end of each edge."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgs import _backends
from jgs._graph import Graph, read_segments, refuse_partitioned
from jgs._graph.indices import as_count, as_indices, count_segments, narrow
from jgs._ops import arguments
from jgs._primitives import tables
from jgs._primitives.softmax import softmax
from jgs._primitives.sparse import Differentiable
from jgs._sharding import layouts
from jgs._sharding.mesh import reshape
from jgs._structure import Edges, is_tall
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.reductions import Reduce, identity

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
        data: `[E, ...]`. As in `jax.ops`, a scalar or a single row stands for every id.
        segment_ids: `[E]` integers, where one out of range is padding; or a `Graph`, for its destinations.
            With ids of `[..., E]`, each list of E ids takes all of `data`, and all go into one result.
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
    edges, data, dtype, _ = _read(data, segment_ids, num_segments, sorted, backend)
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
        bucket_size: int | None = None,
        mode: lax.GatherScatterMode | str | None = None,
        out_sharding: Any = None,
        *,
        backend: str = "auto",
    ) -> Array:
        data = _as_rows(data)
        if mode is not None and lax.GatherScatterMode.from_any(mode) == lax.GatherScatterMode.CLIP:
            segment_ids, num_segments = _clipped(segment_ids, num_segments)
        empty = identity(reduce, arguments.common_type(data=data)).item()
        out = segment_reduce(
            data,
            segment_ids,
            num_segments,
            reduce,
            sorted=indices_are_sorted,
            empty_value=empty,
            backend=backend,
        )
        return out if out_sharding is None else jax.reshard(out, out_sharding)

    function.__name__ = function.__qualname__ = f"segment_{reduce}"
    function.__doc__ = f"""{summary}

    This is `segment_reduce` with the arguments of `jax.ops.segment_sum`. `unique_indices` and `bucket_size`
    have no effect. Ids out of range are dropped in every `mode` but "clip". Unlike in `jax.ops`, half
    types accumulate in float32, and boolean and complex data are refused.

    The kernels sum a long segment in pieces. `backend="xla"` adds one term at a time, as `jax.ops` does by
    default, so 20 million float32 ones sum to 2^24 there.
    """
    return function


def _clipped(segment_ids: SegmentIds, num_segments: int | None) -> tuple[Any, int]:
    """The ids of `mode="clip"`, and the number of segments."""
    if isinstance(segment_ids, Graph):
        raise ValueError("mode='clip' needs an array of ids, since a Graph has dropped those out of range.")
    ids = narrow(_flat_ids(segment_ids, "segment_ids")[0], "segment_ids")
    count = (
        count_segments(ids, "segment_ids") if num_segments is None else as_count(num_segments, "num_segments")
    )
    wide = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids  # so that the bound fits
    return wide.clip(0, jax.core.max_dim(count - 1, 0)).reshape(np.shape(segment_ids)), count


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
    the first five of `segment_sum`.

    >>> jgs.segment_softmax(jnp.zeros(3), jnp.array([0, 1, 0])).tolist()
    [0.5, 1.0, 0.5]
    """
    edges, data, dtype, shape = _read(data, segment_ids, num_segments, indices_are_sorted, backend)
    return _like_ids(_segment_softmax(edges, data, dtype=arguments.floating(dtype), backend=backend), shape)


def gather(x: ArrayLike, indices: SegmentIds, *, backend: str = "auto") -> Array:
    """`x[indices]`, with zero rows for indices out of range, and a deterministic gradient.

    A zero row can make NaN further on: the gradient of `d / norm(d)` is NaN at `d = 0`. It does not reach
    `x`, but it does reach any parameter that is applied to the rows. Replace such rows before the norm,
    as in `jnp.where((indices >= 0)[:, None], d, 1)`.

    Args:
        x: `[N, ...]`.
        indices: integers of any shape, where negative ones are padding; or a `Graph`, for its destinations.
        backend: "auto", or one of `available_backends()`.

    >>> jgs.gather(jnp.array([10, 20]), jnp.array([1, -1, 0])).tolist()
    [20, 0, 10]
    """
    _backends.check_name(backend)
    x = arguments.as_data(x, "x")
    ids, shape = _flat_ids(indices, "indices")
    edges = read_segments(ids, x.shape[0], "indices", backend=backend)
    return _like_ids(_gather(edges, x, dtype=arguments.common_type(x=x), backend=backend), shape)


def _flat_ids(ids: SegmentIds, name: str) -> tuple[Any, tuple[int, ...]]:
    """The ids as a `Graph` or with one axis, and the shape that they came in."""
    refuse_partitioned(ids, name)
    if isinstance(ids, Graph):
        return ids, (ids.num_edges,)
    array = as_indices(ids, name)
    return (array if array.ndim == 1 else array.reshape(array.size)), array.shape


def _like_ids(rows: Array, shape: tuple[int, ...]) -> Array:
    """Gives a row for each id the shape that the ids came in."""
    return rows if len(shape) == 1 else rows.reshape((*shape, *rows.shape[1:]))


def _as_rows(data: ArrayLike) -> Array:
    """A scalar is one row."""
    is_scalar = isinstance(data, (int, float)) or getattr(data, "ndim", None) == 0
    return arguments.as_data(jnp.asarray(data)[None] if is_scalar else data, "data")


def _read(
    data: ArrayLike, segment_ids: SegmentIds, num_segments: int | None, sorted: bool, backend: str
) -> tuple[Any, Array, np.dtype, tuple[int, ...]]:
    """The edges, a row of data for each, the data's type, and the shape of the ids."""
    _backends.check_name(backend)
    data = _as_rows(data)
    ids, shape = _flat_ids(segment_ids, "segment_ids")
    edges = read_segments(ids, num_segments, "segment_ids", sorted=sorted, backend=backend)
    dtype = arguments.common_type(data=data)
    if data.shape[0] not in (1, *shape[-1:]):
        sizes = " x ".join(map(str, shape or (1,)))
        raise ValueError(
            f"data has {data.shape[0]} rows, but there are {sizes} segment_ids. "
            "Pass one row for each id along their last axis, or flatten both."
        )
    if data.shape[0] != edges.num_edges:
        # The gradient of a broadcast is a sum, so it is made in the accumulator's type.
        wide, row = jnp.asarray(data, accumulator(dtype) if is_float(dtype) else dtype), data.shape[1:]
        data = jnp.broadcast_to(wide, (*(shape or (1,)), *row)).reshape(edges.num_edges, *row)
    return edges, data, dtype, shape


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
    return reshape(types.lower(out), out.shape[0], *data.shape[1:])


@functools.partial(arguments.on_edges, layout=layouts.segment_softmax)
def _segment_softmax(edges: Edges, data: Array, *, dtype: np.dtype, backend: str) -> Array:
    scores = arguments.flatten_rows(data.astype(accumulator(dtype)))
    return reshape(softmax(edges, scores, backend).astype(dtype), *data.shape)


@functools.partial(arguments.on_edges, layout=layouts.gather)
def _gather(edges: Edges, x: Array, *, dtype: np.dtype, backend: str) -> Array:
    types = arguments.Widening(dtype)
    if not is_tall(edges.num_destinations, edges.num_edges):
        return types.lower(Differentiable(backend).gather(edges, types.lift(edges.voided(x))))
    if types.shift:
        return tables.gather(Differentiable(backend), edges, x)
    return edges.voided(types.lower(Differentiable(backend).gather(edges, types.lift(x))))
