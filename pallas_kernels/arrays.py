"""`take_along_axis` by loads: a program reads a tile of indices, and then the element that each one names."""

from typing import Any

import jax
import jax.experimental.pallas.triton as plt
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import scatter_plan
from pallas_kernels.tile import Index, Ref, Tile, launch


def take(x: Array, indices: Array, *, interpret: bool) -> Array:
    """`x[a, indices[a, k, b], b]`, where axes 0 and 2 broadcast. Negative indices wrap; out of range is 0."""
    length, taken = x.shape[1], indices.shape[1]
    outer, inner = (max(x.shape[axis], indices.shape[axis]) for axis in (0, 2))
    tiling = scatter_plan.for_take(outer, length, taken, inner, may_hold=False).tiling

    def body(tile: Tile, refs: Any, out: Ref) -> None:
        x, indices = refs
        own = tile.own(outer)

        def rows_of(ref: Ref) -> Index:
            return own if ref.shape[0] > 1 else Index(jnp.zeros_like(own.at), own.live)

        places = tile.load(indices, rows_of(indices))
        places = jnp.where(places < 0, places + length, places)
        (rows, _, features), mask = tile.address(out, rows_of(x))
        features = features if x.shape[2] > 1 else jnp.zeros_like(features)
        mask &= (places >= 0) & (places < length)
        value = plt.load(x.at[rows, places, features], mask=mask, other=lax.full(mask.shape, 0, x.dtype))
        tile.store(out, own, value)

    return launch(
        "jgs_take",
        body,
        (x, indices),
        jax.ShapeDtypeStruct((outer, taken, inner), x.dtype),
        programs=pl.cdiv(outer, tiling.lanes),
        shape=(taken, inner),
        tiling=tiling,
        interpret=interpret,
    )
