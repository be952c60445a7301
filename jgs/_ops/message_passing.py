"""Functions of node arrays and edges with two ends."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgs import _backends
from jgs._graph import EdgeIndex, Partitioned, read_edges
from jgs._ops import arguments
from jgs._primitives import tables
from jgs._primitives.sparse import Differentiable
from jgs._sharding import layouts
from jgs._sharding.mesh import reshape
from jgs._structure import Edges, is_tall
from jgs._structure.reductions import Reduce


def gather_segment_reduce(
    x: ArrayLike,
    edge_index: EdgeIndex,
    reduce: str = "sum",
    *,
    edge_weight: ArrayLike | None = None,
    num_segments: int | None = None,
    sorted: bool = False,
    empty_value: float = 0,
    backend: str = "auto",
) -> Array:
    """Reduces each node's incoming messages: `out[d] = reduce(x[s] * edge_weight[e] for e = (s, d))`.

    The kernels never store the messages, and give the same bits on every run. `backend="xla"` may store them,
    and on a GPU its rounding differs from run to run.

    Args:
        x: `[N, ...]` source features.
        edge_index: `[2, E]` (row 0 sources, row 1 destinations), a pair `(senders, receivers)`, or a `Graph`.
            An edge with either end out of range is padding.
        reduce: "sum" (or "add"), "mean", "max" or "min".
        edge_weight: aligned on the leading axes of the messages: `[E]`, `[E, H]` for `x` of `[N, H, D]`, or
            the whole `[E, ...]`.
        num_segments: the number of destinations; by default the `Graph`'s, else `len(x)`.
        sorted: promises that destinations never decrease, which saves the sort.
        empty_value: the max or min of a node without edges. Its sum and mean are 0.
        backend: "auto", or one of `available_backends()`.

    Returns:
        `[num_segments, ...]`, of the type of `x * edge_weight`; float32 for the mean of integers.

    >>> x = jnp.array([1.0, 2.0, 4.0])
    >>> jgs.gather_segment_reduce(x, jnp.array([[0, 1, 2], [1, 0, 0]])).tolist()
    [6.0, 1.0, 0.0]
    """
    if isinstance(edge_index, Partitioned):
        return edge_index._gather_segment_reduce(x, reduce, edge_weight, num_segments, empty_value, backend)
    *operands, options = read_messages(
        x, edge_index, reduce, edge_weight, num_segments, empty_value, backend, sorted
    )
    return _reduce_messages(*operands, **options)


def gather_scatter(
    x: ArrayLike,
    edge_index: EdgeIndex,
    reduce: str = "sum",
    *,
    edge_weight: ArrayLike | None = None,
    num_segments: int | None = None,
    empty_value: float = 0,
    backend: str = "auto",
) -> Array:
    """`gather_segment_reduce` by atomic scatter: no sort, but on a GPU the rounding differs from run to run.

    Use it on a GPU for shuffled edges that serve only one call, with narrow features. docs/atomics.md
    compares the two. `backend="auto"` takes XLA's scatter, and `backend="cpu"` is refused, since it has no
    such kernel.

    >>> x = jnp.array([1.0, 2.0, 4.0])
    >>> jgs.gather_scatter(x, jnp.array([[0, 1, 2], [1, 0, 0]]), "max").tolist()
    [4.0, 1.0, 0.0]
    """
    *operands, options = read_messages(
        x, edge_index, reduce, edge_weight, num_segments, empty_value, backend, atomic=True
    )
    return _reduce_messages(*operands, **options)


def read_messages(
    x: ArrayLike,
    edge_index: EdgeIndex,
    reduce: str,
    edge_weight: ArrayLike | None,
    num_segments: int | None,
    empty_value: float,
    backend: str,
    sorted: bool = False,
    atomic: bool = False,
) -> tuple[Any, Array, Array | None, dict[str, Any]]:
    """Checks the arguments, and returns those of `reduce_messages`."""
    _backends.check_name(backend, atomic=atomic)
    reduce = arguments.as_reduce(reduce)
    x = arguments.as_data(x, "x")
    edges = read_edges(
        edge_index,
        x.shape[0],
        num_segments,
        sorted=sorted,
        backend=backend,
        atomic=atomic,
        reads_edge=edge_weight is not None,
    )
    weight = None if edge_weight is None else arguments.as_data(edge_weight, "edge_weight")
    if weight is not None:
        arguments.check_weight(weight, x.shape, edges.num_edges)
    dtype = arguments.common_type(x=x, edge_weight=weight)
    if reduce == "mean":
        dtype = arguments.floating(dtype)
    empty_value = arguments.as_empty_value(empty_value, reduce, dtype)
    options = {"reduce": reduce, "empty_value": empty_value, "dtype": dtype, "backend": backend}
    return edges, x, weight, options


def reduce_messages(
    edges: Edges,
    x: Array,
    weight: Array | None,
    *,
    reduce: Reduce,
    empty_value: float,
    dtype: np.dtype,
    backend: str,
) -> Array:
    if weight is not None and (order := arguments.weighted_axes_first(x, weight)):
        if is_tall(edges.num_sources, edges.num_edges):
            edges, x = tables.touched_rows(Differentiable(backend), edges, x)
        weight = lax.expand_dims(weight, range(weight.ndim, x.ndim))
        x, weight = x.transpose(order), weight.transpose(order)
        out = reduce_messages(
            edges, x, weight, reduce=reduce, empty_value=empty_value, dtype=dtype, backend=backend
        )
        return out.transpose(np.argsort(order))
    edges, x = arguments.only_touched(edges, x, dtype, backend)
    types = arguments.Widening(dtype)
    [out] = Differentiable(backend).aggregate(
        edges,
        *arguments.split_heads(types.lift(x), types.factor(weight)),
        reduce=reduce,
        empty_value=types.lift_constant(empty_value),
        dtype=types.wide,
    )
    return reshape(types.lower(out), out.shape[0], *x.shape[1:])


_reduce_messages = arguments.on_edges(reduce_messages, layouts.messages)


def edge_dot(a: ArrayLike, b: ArrayLike, edge_index: EdgeIndex, *, backend: str = "auto") -> Array:
    """The dot product of each edge's ends (SDDMM): `sum(a[source] * b[destination], -1)`.

    Args:
        a: `[sources, ..., D]`.
        b: `[destinations, ..., D]`.
        edge_index: as for `gather_segment_reduce`.
        backend: "auto", or one of `available_backends()`.

    Returns:
        `[E, ...]` in the caller's edge order, with 0 for padding.

    >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    >>> jgs.edge_dot(x, x, jnp.array([[0, 1], [1, 1]])).tolist()
    [11.0, 25.0]
    """
    _backends.check_name(backend)
    a, b = arguments.as_data(a, "a"), arguments.as_data(b, "b")
    if a.ndim < 2 or a.shape[1:] != b.shape[1:]:
        raise ValueError(
            f"a and b must be [nodes, ..., D] with equal trailing axes, got shapes {a.shape} and {b.shape}."
        )
    edges = read_edges(edge_index, a.shape[0], b.shape[0], backend=backend)
    return _edge_dot(edges, a, b, dtype=arguments.common_type(a=a, b=b), backend=backend)


@functools.partial(arguments.on_edges, layout=layouts.edge_dot)
def _edge_dot(edges: Edges, a: Array, b: Array, *, dtype: np.dtype, backend: str) -> Array:
    given, (*heads, width) = edges, a.shape[1:]
    edges, a = arguments.only_touched(edges, a, dtype, backend)
    reverse, b = arguments.only_touched(edges.T, b, dtype, backend)
    types = arguments.Widening(dtype)
    a, b = (
        reshape(array, array.shape[0], math.prod(heads), width) for array in (types.lift(a), types.factor(b))
    )
    out = Differentiable(backend).edge_dot(reverse.T, a, b, dtype=types.wide)
    return reshape(given.voided(types.lower(out)), edges.num_edges, *heads)
