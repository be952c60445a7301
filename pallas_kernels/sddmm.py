"""SDDMM: the dot product of each edge's ends, for each head.

Edges are independent, so a program takes a tile of consecutive edges whatever rows they are in, and the
load is balanced by construction. It adds up the products of a few slabs of features element by element and
reduces across threads only once. Where edges are sorted by row, the row's features come from the L1 cache.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.routes.base import Route
from pallas_kernels.tile import Tile, launch, per_lane, product
from pallas_kernels.tiling import Tiling, divide_up


def sddmm(
    sources: Array,
    rows: Array,
    edges: Array | None,
    a: Array,
    b: Array,
    *,
    accumulator: np.dtype,
    dtype: np.dtype,
    tiling: Tiling,
    route: Route,
) -> Array:
    """`out[edges[k], h] = sum(a[sources[k], h] * b[rows[k], h])`, and 0 if either index is out of range."""
    num_edges, (_, heads, width) = len(rows), a.shape

    def body(tile: Tile, refs: Any, out: Any) -> None:
        sources, rows, edges, a, b = refs
        position = tile.assigned(num_edges)
        edge = position if edges is None else position.follow(edges, num_edges)
        source = position.follow(sources, a.shape[0])
        row = position.follow(rows, b.shape[0]).where(source.live & edge.live)
        source = source.where(row.live)

        def add_slab(total: Array, block: Array | int) -> Array:
            slab = tile.at_width_block(block)
            return total + product(accumulator, slab.load(a, source), slab.load(b, row))

        def step(number: Array, total: Array) -> Array:
            for offset in range(tiling.unroll):
                total = add_slab(total, number * tiling.unroll + offset)
            return total

        blocks = divide_up(width, tiling.width)
        steps = (blocks - 1) // tiling.unroll
        total = jnp.zeros(tile.shape_of(a), accumulator)
        if steps:
            total = lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, total)
        for block in range(steps * tiling.unroll, blocks):
            total = add_slab(total, block)
        total = total.sum(2, keepdims=True, dtype=accumulator) if width > 1 else total
        tile.store(out, edge, jnp.where(per_lane(row.live), total, 0))

    return launch(
        "jgs_sddmm",
        body,
        (sources, rows, edges, a, b),
        jax.ShapeDtypeStruct((num_edges, heads, 1), dtype),
        programs=divide_up(num_edges, tiling.lanes),
        shape=(heads, 1),
        tiling=tiling,
        route=route,
    )[..., 0]
