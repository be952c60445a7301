"""Row bounds from sorted rows, in one launch: each thread searches for one boundary between two rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.routes.base import Route
from pallas_kernels.tile import Index, Tile, launch
from pallas_kernels.tiling import WARP, Tiling, divide_up

_TILING = Tiling(lanes=4 * WARP, heads=1, width=1, warps=4, unroll=1)
# A step of the search settles this many bits, with loads that are in flight together.
_BITS = 2


def row_bounds(sorted_rows: Array, num_rows: int, *, route: Route) -> tuple[Array, Array]:
    """For each row, how many of `sorted_rows` are below it, and how many are at most it."""
    size = len(sorted_rows)

    def body(tile: Tile, rows: Any, outputs: Any) -> None:
        row, steps = tile.assigned(num_rows + 1), divide_up(size.bit_length(), _BITS)

        def advance(number: Array, passed: Array) -> Array:
            stride, reached = jnp.int32(1 << (steps - 1) * _BITS) >> number * _BITS, passed
            for multiple in range(1, 1 << _BITS):
                fits = stride <= lax.div(size - passed, jnp.int32(multiple))
                probe = Index(passed + (multiple * stride - 1), fits)
                reached += jnp.where(fits & (probe.read(rows).astype(jnp.int32) < row.at), stride, 0)
            return reached

        below = lax.fori_loop(jnp.int32(0), jnp.int32(steps), advance, jnp.zeros_like(row.at))
        for output, at in zip(outputs, (row.at, row.at - 1), strict=True):
            Index(at, row.live).within(num_rows).write(output, below)

    start, stop = launch(
        "jgs_row_bounds",
        body,
        sorted_rows,
        [jax.ShapeDtypeStruct((num_rows,), jnp.int32)] * 2,
        programs=divide_up(num_rows + 1, _TILING.lanes),
        shape=(1, 1),
        tiling=_TILING,
        route=route,
    )
    return start, stop
