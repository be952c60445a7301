"""Row bounds from sorted rows, in one launch: each thread makes the two binary searches of one row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.routes.base import Route
from pallas_kernels.tile import Index, Tile, launch, per_lane
from pallas_kernels.tiling import WARP, Tiling, divide_up

_TILING = Tiling(lanes=4 * WARP, heads=1, width=1, warps=4, unroll=1)


def row_bounds(sorted_rows: Array, num_rows: int, *, route: Route) -> tuple[Array, Array]:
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

    start, stop = launch(
        "jgs_row_bounds",
        body,
        sorted_rows,
        [jax.ShapeDtypeStruct((num_rows, 1, 1), jnp.int32)] * 2,
        programs=divide_up(num_rows, _TILING.lanes),
        shape=(1, 1),
        tiling=_TILING,
        route=route,
    )
    return start.reshape(num_rows), stop.reshape(num_rows)
