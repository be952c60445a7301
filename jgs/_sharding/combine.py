"""Reductions over edges that are split between devices, each of which holds all the nodes.

Each device reduces its own edges, and all-reduces of node-sized arrays combine the results. The softmax is
composed from these reductions, so it needs nothing more.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._sharding import mesh
from jgs._structure import Edges, Ordering, nan_where
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.reductions import Reduce, finish, identity


def local(edges: Edges) -> Edges:
    """This device's edges, as if there were no others."""
    return dataclasses.replace(edges, split_over=())


def widen(array: Any) -> Any:
    """Half types as float32, so that values and gradients are rounded only after their all-reduce."""
    return array if array is None else array.astype(accumulator(array.dtype))


def in_degree(edges: Edges) -> Array:
    """Counts the edges of all devices, inside `shard_map` or outside. A false `sorted=True` gives -1."""
    degree, count = edges.in_degree, edges.num_destinations
    if not edges.split_over or not count:
        return degree
    mapped = tuple(filter(mesh.is_mapped, edges.split_over))

    def total(counts: Array) -> Array:
        if len(mapped) < len(edges.split_over):
            counts = counts.reshape(*counts.shape[:-1], -1, count).sum(-2, dtype=jnp.int32)
        return lax.psum(counts, mapped)

    if not edges.promised:
        return total(degree)
    return jnp.where(total((degree < 0).astype(jnp.int32)) > 0, -1, total(degree))


def aggregate(
    kernel: Callable[..., list[Array]],
    sum_of_winners: Callable[..., Array],
    edges: Edges,
    x: Array | None,
    weight: Array | None,
    *,
    reduce: Reduce,
    empty_value: float,
    dtype: np.dtype,
) -> Array:
    """`Backend.aggregate` over the edges of all devices. `kernel` is its differentiable form for one device.

    A max or a min is differentiated as the mean of the messages, on any device, that equal the result.
    """
    axes, wide = edges.split_over, accumulator(dtype)
    x, weight = widen(x), widen(weight)
    degree = in_degree(edges)[:, None, None]

    if reduce in ("sum", "mean"):
        total = lax.psum(kernel(local(edges), x, weight, dtype=wide)[0], axes)
        return finish(reduce, total, degree, 0).astype(dtype)

    fixed = lax.stop_gradient((x, weight))
    neutral = identity(reduce, wide)
    local_best, *local_ties = kernel(
        local(edges),
        *fixed,
        reduce=reduce,
        empty_value=neutral.item(),
        count_ties=is_float(wide),
        dtype=wide,
    )
    best = extremum(reduce, local_best, axes)
    if is_float(wide):
        holds_best = (local_best == best) & (edges.in_degree > 0)[:, None, None]
        ties = lax.psum(jnp.where(holds_best, local_ties[0], 0), axes)
        if weight is not None and edges.promised:
            # After a false `sorted=True` no message equals the result, and a gradient of 0 would look valid.
            weight = weight * nan_where(jnp.any(edges.in_degree < 0), wide)
        best = with_derivatives_of(
            best, lax.psum(sum_of_winners(wide, best, x, weight), axes) / jnp.maximum(ties, 1)
        )
    return finish(reduce, best, degree, np.asarray(empty_value, wide)).astype(dtype)


def extremum(reduce: Reduce, local_best: Array, axes: Any) -> Array:
    """The max or the min over the devices on these mesh axes."""
    best = (lax.pmax if reduce == "max" else lax.pmin)(local_best, axes)
    if not is_float(local_best.dtype):
        return best
    # Not every collective library keeps NaN in a max, so NaNs are reduced separately.
    return best * nan_where(lax.pmax(jnp.isnan(local_best).astype(jnp.uint8), axes) > 0, local_best.dtype)


@jax.custom_jvp
def with_derivatives_of(value: Array, stand_in: Array) -> Array:
    """`value`, differentiated as `stand_in`, whose own value is never read and so never computed."""
    return value


with_derivatives_of.defjvp(lambda primals, tangents: (with_derivatives_of(*primals), tangents[1]))


def twinned(array: Array, dtype: np.dtype) -> tuple[Array, ...]:
    """An operand that a message reads with `untwinned`, as `dtype`.

    A cast in the message would round each edge's term of the gradient. So a half type comes with a wide twin,
    which gets the gradient and is never computed.
    """
    is_narrow = is_float(array.dtype) and array.dtype != dtype
    return (lax.stop_gradient(array), array.astype(dtype)) if is_narrow else (array,)


def untwinned(rows: tuple[Array, ...], dtype: np.dtype) -> Array:
    return with_derivatives_of(rows[0].astype(dtype), rows[1]) if len(rows) > 1 else rows[0].astype(dtype)


def keep_loops_once(edges: Edges) -> Edges:
    """Every device has appended a loop for each node. This turns all but the first device's into padding."""
    if not edges.split_over:
        return edges
    assert edges.sources is not None and edges.out_degree is not None
    is_copy = lax.axis_index(edges.split_over) > 0
    first_loop = edges.num_edges - edges.num_destinations
    dropped = is_copy & (lax.iota(jnp.int32, edges.num_edges) >= first_loop)

    def drop(ordering: Ordering | None) -> Ordering | None:
        if ordering is None:
            return None
        assert ordering.edge is not None and ordering.source is not None
        return ordering.with_sources(jnp.where(is_copy & (ordering.edge >= first_loop), -1, ordering.source))

    def recount(degree: Array) -> Array:
        return jnp.where(is_copy & (degree > 0), degree - 1, degree)

    return dataclasses.replace(
        edges,
        sources=jnp.where(dropped, -1, edges.sources),
        destinations=jnp.where(dropped, -1, edges.destinations),
        in_degree=recount(edges.in_degree),
        out_degree=recount(edges.out_degree),
        ordering=drop(edges.ordering),
        reverse_ordering=drop(edges.reverse_ordering),
    )
