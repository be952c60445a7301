"""Row bounds from sorted rows, in one launch: each thread makes the two binary searches of one row."""

import jax
import numpy as np
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.plan import WARP
from pallas_kernels.triton import tile
from pallas_kernels.triton.launch import launch

_WARPS = 4


def row_bounds(sorted_rows: Array, num_rows: int) -> list[Array]:
    """For each row, how many of `sorted_rows` are below it, and how many are at most it."""
    return launch(
        jgs_triton_row_bounds,
        *(sorted_rows, len(sorted_rows), num_rows),
        out_shape=[jax.ShapeDtypeStruct((num_rows,), np.int32)] * 2,
        grid=triton.cdiv(num_rows, _WARPS * WARP),
        num_warps=_WARPS,
        name="jgs_triton_row_bounds",
        STEPS=len(sorted_rows).bit_length(),
        LANES=_WARPS * WARP,
    )


@triton.jit
def jgs_triton_row_bounds(
    sorted_rows: tl.tensor,
    size: tl.tensor,
    num_rows: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    STEPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, live = tile.own(num_rows, LANES)
    start, stop = tl.zeros_like(row), tl.zeros_like(row)
    stride = 1 << (STEPS - 1)
    for _ in range(STEPS):
        start = _advance(sorted_rows, size, start, stride, row)
        stop = _advance(sorted_rows, size, stop, stride, row + 1)
        stride >>= 1
    tl.store(starts + row, start, live)
    tl.store(stops + row, stop, live)


@triton.jit
def _advance(
    sorted_rows: tl.tensor, size: tl.tensor, passed: tl.tensor, stride: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    fits = stride <= size - passed
    probed = tile.read(sorted_rows, (passed + (stride - 1), fits), 0).to(tl.int32)
    return tl.where(fits & (probed < bound), passed + stride, passed)
