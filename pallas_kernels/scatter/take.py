"""`take_along_axis` by loads: a program reads a tile of indices, and then the element that each one names."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.routes.base import Ref, Route
from pallas_kernels.scatter.tiling import for_take
from pallas_kernels.tile import Index, Tile, full, launch
from pallas_kernels.tiling import divide_up


def take(x: Array, indices: Array, *, route: Route) -> Array:
    """`x[a, indices[a, k, b], b]`, where axes 0 and 2 broadcast. Negative indices wrap; out of range is 0."""
    length, taken = x.shape[1], indices.shape[1]
    outer, inner = (max(x.shape[axis], indices.shape[axis]) for axis in (0, 2))
    tiling = for_take(outer, taken, inner)

    def body(tile: Tile, refs: Any, out: Ref) -> None:
        x, indices = refs
        row = tile.assigned(outer)

        def rows_of(ref: Ref) -> Index:
            return row if ref.shape[0] > 1 else Index(jnp.zeros_like(row.at), row.live)

        index = tile.load(indices, rows_of(indices))
        index = jnp.where(index < 0, index + length, index)
        (rows, _, features), mask = tile.address(out, rows_of(x))
        features = features if x.shape[2] > 1 else jnp.zeros_like(features)
        mask &= (index >= 0) & (index < length)
        value = x.load((rows, index, features), mask, full(mask.shape, 0, x.dtype))
        tile.store(out, row, value)

    return launch(
        "jgs_take",
        body,
        (x, indices),
        jax.ShapeDtypeStruct((outer, taken, inner), x.dtype),
        programs=divide_up(outer, tiling.lanes),
        shape=(taken, inner),
        tiling=tiling,
        route=route,
    )
