"""Plain JAX: the two baselines, and the fallback on platforms without a kernel.

Edges whose ordering is already paid for go through `jax.ops.segment_*` with `indices_are_sorted=True`.
All others are scattered as they come.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._backends.base import Backend
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.reductions import Reduce, finish, identity

SEGMENT_OPS = {"sum": jax.ops.segment_sum, "max": jax.ops.segment_max, "min": jax.ops.segment_min}


def _take(array: Array, indices: Array) -> Array:
    # Padding reads some row or other, and is dropped by whoever uses the result.
    return array.at[indices].get(mode="clip", wrap_negative_indices=False).astype(accumulator(array.dtype))


def _terms(x: Array | None, weight: Array | None, nodes: Array | None, edge: Array | None) -> Array:
    """`x[nodes] * weight[edge]` as `[E, H, D]`."""
    factors = []
    if x is not None:
        assert nodes is not None
        factors.append(_take(x, nodes))
    if weight is not None:
        factors.append((weight if edge is None else _take(weight, edge))[..., None])
    first, *rest = (factor.astype(accumulator(factor.dtype)) for factor in factors)
    return first * rest[0] if rest else first


def count_winners(edges: Edges, x: Array | None, weight: Array | None, best: Array) -> Array:
    """How many of each row's terms equal `best`."""
    has_won = _terms(x, weight, edges.sources, None) == _take(best, edges.destinations)
    return jax.ops.segment_sum(has_won.astype(best.dtype), edges.destinations, edges.num_destinations)


class Xla(Backend):
    def aggregate(
        self,
        edges: Edges,
        x: Array | None,
        weight: Array | None,
        *,
        dtype: np.dtype,
        reduce: Reduce = "sum",
        empty_value: float = 0,
        count_ties: bool = False,
    ) -> list[Array]:
        sources, destinations, edge = edges.walk()
        is_sorted = edges.ascends

        def reduce_rows(values: Array, how: str) -> Array:
            if is_sorted and sources is not None:  # an ordering can hold padding inside a row
                values = jnp.where((sources >= 0)[:, None, None], values, identity(how, values.dtype))
            return SEGMENT_OPS[how](
                values, destinations, edges.num_destinations, indices_are_sorted=is_sorted
            )

        terms = _terms(x, weight, sources, edge)
        out = reduce_rows(terms, "sum" if reduce == "mean" else reduce)
        ties = (
            [reduce_rows((terms == _take(out, destinations)).astype(out.dtype), "sum")] if count_ties else []
        )
        degree = edges.in_degree[:, None, None]
        out = finish(reduce, out, degree, np.asarray(empty_value, out.dtype))
        if edges.promised and is_float(dtype):
            out = jnp.where(degree < 0, jnp.nan, out)
        return [out.astype(dtype), *ties]

    def edge_dot(self, edges: Edges, a: Array | None, b: Array, *, dtype: np.dtype) -> Array:
        terms = _take(b, edges.destinations)
        if a is not None:
            terms *= _terms(a, None, edges.sources, None)
        return jnp.where(edges.exists[:, None], terms.sum(-1, dtype=terms.dtype), 0).astype(dtype)
