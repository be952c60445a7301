"""The scatter family on a GPU, from the one atomic kernel that the Pallas and the Triton route each have."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._backends.gpu import View
from jgs._dtypes import accumulator, is_float
from jgs._structure import Edges, Reduce, Winners
from pallas_kernels import keys, scatter_plan
from pallas_kernels.messages import Winners as WinnerTiles

Kernel = Callable[..., Array]  # as `pallas_kernels.atomic.scatter`


def aggregate(
    kernel: Kernel,
    edges: Edges,
    x: Array | None,
    weight: Array | None,
    winners: Winners | None,
    *,
    reduce: Reduce,
    empty_value: float,
    count_ties: bool,
    dtype: np.dtype,
) -> tuple[Array, Array | None]:
    """`Backend.aggregate` for edges without an ordering. Ties take a second pass, once the best is known."""
    view, wide = View(x, weight, winners), accumulator(dtype)
    shape = (edges.num_destinations, *view.shape)
    factors = view.nodes(x), view.edges(weight)
    degree = edges.in_degree[:, None, None]

    flipped = bool(winners and winners.flipped)
    scatter = functools.partial(_scatter, kernel, edges.senders, edges.receivers, wide=wide, flipped=flipped)

    ties = None
    if reduce in ("sum", "mean"):
        out = scatter(jnp.zeros(shape, wide), *factors, view.winners(winners))
        out = out / jnp.maximum(degree, 1).astype(wide) if reduce == "mean" else out
    else:
        worst = keys.worst(wide, reduce)
        found = scatter(jnp.full(shape, worst), *factors, WinnerTiles(), combine=reduce)
        is_empty = found == worst if is_float(wide) else degree == 0
        out = jnp.where(is_empty, np.asarray(empty_value, wide), keys.decode(found, wide))
        if count_ties:
            ties = scatter(jnp.zeros(shape, wide), None, None, WinnerTiles(*factors, out))
    if edges.promised and is_float(wide):
        out = jnp.where(degree < 0, jnp.nan, out)
    given = (edges.num_destinations, *view.given_shape)
    return out.astype(dtype).reshape(given), None if ties is None else ties.reshape(given)


def add_rows(kernel: Kernel, operand: Array, rows: Array, updates: Array) -> Array:
    """See `HasArrayKernels.add_rows`."""
    return _scatter(
        kernel, None, rows, operand[:, None], None, updates[:, None], WinnerTiles(), wide=operand.dtype
    )[:, 0]


def _scatter(
    kernel: Kernel,
    columns: Array | None,
    rows: Array,
    start: Array,
    x: Array | None,
    weight: Array | None,
    winners: WinnerTiles,
    *,
    wide: np.dtype,
    combine: str = "add",
    flipped: bool = False,
) -> Array:
    num_rows, heads, width = start.shape
    # Only sums of float32 have wide atomics, and those take no mask for single elements.
    packs = combine == "add" and wide == np.float32 and winners.best is None
    nodes = max(num_rows, 0 if x is None else len(x))
    tiling = scatter_plan.for_atomics(nodes, len(rows), heads, width, wide.itemsize, packs=packs)
    options = {"combine": combine, "flipped": flipped, "accumulator": wide, "tiling": tiling}
    return kernel(start, columns, rows, x, weight, winners, **options)
