"""Row bounds from sorted rows, in one launch: each thread makes the two binary searches of one row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.plan import WARP, Tiling
from pallas_kernels.tile import Index, Tile, launch, per_lane

_TILING = Tiling(lanes=4 * WARP, heads=1, width=1, warps=4, unroll=1)


def row_bounds(sorted_rows: Array, num_rows: int, *, interpret: bool) -> list[Array]:
    """For each row, how many of `sorted_rows` are below it, and how many are at most it."""
    size = len(sorted_rows)

    def body(tile: Tile, rows: Any, outputs: Any) -> None:
        row = tile.own(num_rows)

        def advance(passed: Array, stride: Array, bound: Array) -> Array:
            probe = Index(passed + (stride - 1), stride <= size - passed)
            return jnp.where(
                probe.live & (probe.read(rows).astype(jnp.int32) < bound), passed + stride, passed
            )

        def step(number: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            stride = jnp.int32(1 << (size.bit_length() - 1)) >> number
            return advance(found[0], stride, row.at), advance(found[1], stride, row.at + 1)

        zeros = jnp.zeros_like(row.at)
        found = lax.fori_loop(jnp.int32(0), jnp.int32(size.bit_length()), step, (zeros, zeros))
        for output, bound in zip(outputs, found, strict=True):
            tile.store(output, row, per_lane(bound))

    bounds = launch(
        "jgs_row_bounds",
        body,
        sorted_rows,
        [jax.ShapeDtypeStruct((num_rows, 1, 1), jnp.int32)] * 2,
        programs=pl.cdiv(num_rows, _TILING.lanes),
        shape=(1, 1),
        tiling=_TILING,
        interpret=interpret,
    )
    return [bound.reshape(num_rows) for bound in bounds]
