"""`Backend.aggregate` for edges without an ordering, from the one atomic kernel."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._backends.gpu.operands import View
from jgs._backends.xla import count_winners
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.reductions import Reduce, finish
from pallas_kernels.routes.base import Route
from pallas_kernels.scatter import atomic, keys


def aggregate(
    route: Route,
    edges: Edges,
    x: Array | None,
    weight: Array | None,
    *,
    dtype: np.dtype,
    reduce: Reduce = "sum",
    empty_value: float = 0,
    count_ties: bool = False,
) -> list[Array]:
    """XLA counts the ties, once the best is known."""
    view, wide = View(x, weight), accumulator(dtype)
    shape, factors = (edges.num_destinations, *view.shape), (view.nodes(x), view.edges(weight))
    degree, ends = edges.in_degree[:, None, None], (edges.sources, edges.destinations)
    scatter = functools.partial(atomic.scatter, accumulator=wide, route=route)

    if reduce in ("sum", "mean"):
        total, count = scatter(jnp.zeros(shape, wide), *ends, *factors), degree
    else:
        worst = keys.worst(wide, reduce)
        found = scatter(jnp.full(shape, worst), *ends, *factors, combine=reduce)
        total = keys.decode(found, wide)
        # A float's key shows whether its row is empty, which saves counting the degrees.
        count = (found != worst).astype(np.int32) if is_float(wide) else degree
    out = finish(reduce, total, count, np.asarray(empty_value, wide))
    ties = [count_winners(edges, x, weight, view.restore(out))] if count_ties else []
    if edges.promised and is_float(wide):
        out = jnp.where(degree < 0, jnp.nan, out)
    return [view.restore(result) for result in (out.astype(dtype), *ties)]
