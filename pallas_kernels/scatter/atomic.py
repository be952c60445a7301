"""SpMM by atomics: each edge's message is combined into its row where it stands, in any edge order.

A program takes a few tiles of consecutive edges, so the load is balanced by construction, and issues all
their loads before its first atomic.

A float32 sum whose width is a multiple of 4 adds four floats with each atomic on Hopper and later GPUs. A max
or a min compares floats as integers of the same order, in which NaN wins. It skips the atomic where the row
already holds a better value.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.routes.base import Combine, Ref, Route
from pallas_kernels.scatter import keys
from pallas_kernels.scatter.tiling import for_atomics
from pallas_kernels.tile import Index, Tile, launch, product
from pallas_kernels.tiling import divide_up


def scatter(
    out: Array,
    sources: Array | None,
    rows: Array,
    x: Array | None,
    weight: Array | None,
    *,
    combine: Combine = "add",
    accumulator: np.dtype,
    route: Route,
) -> Array:
    """Combines `x[sources[e]] * weight[e]` into `out[rows[e]]` by "add", "max" or "min".

    Padding is out of range in `rows`. For the max or min of floats, `out` holds the integers of `keys`.
    """
    num_edges, num_rows = len(rows), len(out)
    # Only sums of float32 have wide atomics, and those take no mask for single elements.
    packs = combine == "add" and accumulator == np.float32
    nodes, key_type = max(num_rows, 0 if x is None else len(x)), out.dtype
    tiling = for_atomics(nodes, num_edges, out.shape[1], out.shape[2], accumulator.itemsize, packs=packs)
    # A float's atomic max and min are made of integer atomics that order all bit patterns, NaNs too, as the
    # keys do. So on a route that has no others the keys travel as floats, at no cost after fusion.
    as_floats = combine != "add" and not route.orders_integers

    def fetch(tile: Tile, refs: Any, out: Ref, edge: Index) -> tuple[Index, Array, Array | bool]:
        sources, rows, x, weight = refs
        row = edge.follow(rows, num_rows)
        source = row if sources is None else Index(edge.read(sources), row.live)
        term = product(accumulator, tile.load(x, source), tile.load(weight, edge))
        if combine == "add":
            return row, term, True
        # A row only ever improves, so even a stale value shows that a term cannot win.
        key, held = keys.encode(term, combine), tile.load(out, row)
        held = keys.from_bits(held, key_type) if as_floats else held
        return row, keys.to_bits(key) if as_floats else key, key > held if combine == "max" else key < held

    def body(tile: Tile, refs: Any, out: Ref) -> None:
        first = tile.program * (tiling.unroll * tiling.lanes)
        edges = [first + step * tiling.lanes + tile.lanes for step in range(tiling.unroll)]
        for row, term, wanted in [fetch(tile, refs, out, Index(at, at < num_edges)) for at in edges]:
            indices, mask = tile.address(out, row)
            out.update(indices, jnp.broadcast_to(term, mask.shape), mask & wanted, combine)

    result = launch(
        f"jgs_scatter_{combine}",
        body,
        (sources, rows, x, weight),
        keys.to_bits(out) if as_floats else out,
        programs=divide_up(num_edges, tiling.unroll * tiling.lanes),
        shape=(out.shape[1], out.shape[2]),
        tiling=tiling,
        route=route,
    )
    return keys.from_bits(result, key_type) if as_floats else result
