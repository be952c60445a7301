"""The messages that stand in for an SpMM in its derivatives, where no second SpMM would do.

`x` is `[sources, H, D]` and `weight` `[E, H]`. Either may be None, as for `Backend.aggregate`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jgs._compiler.message import Message
from jgs._primitives import tables
from jgs._primitives.base import partial_jvp
from jgs._primitives.propagate import propagate, row_types
from jgs._sharding.combine import twinned, untwinned
from jgs._sharding.mesh import vary_alike
from jgs._structure import Edges


def weighted_sum(kernels: Any, edges: Edges, dtype: Any, x: Array, weight: Array) -> Array:
    """Its transpose finds the gradients of both operands in one pass. `kernels` is a `Differentiable`."""
    edges, x = tables.before_conversion(kernels, edges, x, dtype)
    return _summed(lambda x, weight: x * weight[:, None], edges, kernels.name, dtype, source=x, edge=weight)


def sum_of_winners(
    kernels: Any, edges: Edges, dtype: Any, best: Array, x: Array | None, weight: Array | None
) -> Array:
    """Sums the terms that equal a max or a min, `best`. The others are left out, not multiplied by zero."""

    def term(best: Array, *rows: Array) -> Array:
        factors = [each if each.ndim == 2 else each[:, None] for each in rows]
        has_won = functools.reduce(jnp.multiply, factors) == best
        return functools.reduce(jnp.multiply, (jnp.where(has_won, each, 0) for each in factors))

    edges, x = tables.before_conversion(kernels, edges, x, dtype)
    edges = tables.with_own_sources(edges) if edges.sources is None else edges
    return _summed(
        term, edges, kernels.name, dtype, destination=lax.stop_gradient(best), source=x, edge=weight
    )


def tangent_of(function: Callable[..., Array], primals: Any, tangents: Any) -> Array | None:
    """That of `function(*primals)`, where a tangent of None is zero."""
    if all(tangent is None for tangent in tangents):
        return None
    return partial_jvp(lambda factors: function(*factors), primals, tangents)[1]


def _summed(term: Callable[..., Array], edges: Edges, backend: str, dtype: Any, **operands: Any) -> Array:
    """`term` gets a row of each operand that is not None, as `dtype`."""
    twins = [(place, twinned(array, dtype)) for place, array in operands.items() if array is not None]
    places: list[Any] = [place for place, copies in twins for _ in copies]
    arrays = vary_alike([edges.destinations, *(array for _, copies in twins for array in copies)])[1:]

    def function(*rows: Array) -> list[Array]:
        given = iter(rows)
        return [term(*(untwinned(tuple(next(given) for _ in copies), dtype) for _, copies in twins))]

    message = Message.trace(function, row_types(arrays, places), places, ["destination"])
    return propagate(edges, message, arrays, backend=backend)[0]
