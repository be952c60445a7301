"""`take_along_axis` for a short axis. This is written in Triton, because a jaxpr cannot say `tl.gather`.

A program loads the whole axis, in wide loads that do not wait for the indices, and gathers within that tile.
"""

import jax
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.routes import triton_call
from pallas_kernels.routes.base import Launch
from pallas_kernels.tiling import Tiling, divide_up


def take(x: Array, indices: Array, tile: Tiling) -> Array:
    """As `pallas_kernels.scatter.take`, but `indices` does not broadcast along its last axis."""
    outer, length, (_, taken, inner) = max(len(x), len(indices)), x.shape[1], indices.shape
    programs = divide_up(outer, tile.lanes) * divide_up(taken, tile.heads) * divide_up(inner, tile.width)
    out = jax.ShapeDtypeStruct((outer, taken, inner), x.dtype)
    return triton_call.call(
        jgs_triton_take_in_tile,
        Launch("jgs_triton_take_in_tile", (programs,), tile.warps, (x, indices), outputs=[out]),
        OUTER=outer,
        LENGTH=length,
        TAKEN=taken,
        INNER=inner,
        X_HAS_OUTER=len(x) > 1,
        X_INNER=x.shape[2],
        INDICES_HAVE_OUTER=len(indices) > 1,
        TILE_OUTER=tile.lanes,
        TILE_TAKEN=tile.heads,
        TILE_INNER=tile.width,
    )[0]


@triton.jit
def _flat(
    outer: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    HAS_OUTER: tl.constexpr,
    MIDDLE: tl.constexpr,
    INNER: tl.constexpr,
) -> tl.tensor:
    """Offsets into `[outer or 1, MIDDLE, INNER]`, where axes of size 1 are broadcast."""
    rows = (outer.to(tl.int64) if HAS_OUTER else tl.zeros(outer.shape, tl.int64)) * MIDDLE + middle
    return rows * INNER + (inner if INNER > 1 else tl.zeros(inner.shape, tl.int32))


@triton.jit
def jgs_triton_take_in_tile(
    x: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    OUTER: tl.constexpr,
    LENGTH: tl.constexpr,
    TAKEN: tl.constexpr,
    INNER: tl.constexpr,
    X_HAS_OUTER: tl.constexpr,
    X_INNER: tl.constexpr,
    INDICES_HAVE_OUTER: tl.constexpr,
    TILE_OUTER: tl.constexpr,
    TILE_TAKEN: tl.constexpr,
    TILE_INNER: tl.constexpr,
) -> None:
    INNER_BLOCKS: tl.constexpr = (INNER + TILE_INNER - 1) // TILE_INNER
    TAKEN_BLOCKS: tl.constexpr = (TAKEN + TILE_TAKEN - 1) // TILE_TAKEN
    block = tl.program_id(0) // INNER_BLOCKS
    outer = (block // TAKEN_BLOCKS * TILE_OUTER + tl.arange(0, TILE_OUTER))[:, None, None]
    taken = (block % TAKEN_BLOCKS * TILE_TAKEN + tl.arange(0, TILE_TAKEN))[None, :, None]
    inner = (tl.program_id(0) % INNER_BLOCKS * TILE_INNER + tl.arange(0, TILE_INNER))[None, None, :]
    beside = (outer < OUTER) & (inner < INNER)
    live = beside & (taken < TAKEN)

    axis = tl.arange(0, TILE_TAKEN)[None, :, None]
    held = tl.load(x + _flat(outer, axis, inner, X_HAS_OUTER, LENGTH, X_INNER), beside & (axis < LENGTH), 0)
    index = tl.load(indices + _flat(outer, taken, inner, INDICES_HAVE_OUTER, TAKEN, INNER), live, 0)
    index = tl.where(index < 0, index + LENGTH, index)
    inside = (index >= 0) & (index < LENGTH)
    value = tl.gather(held, tl.where(inside, index, 0), 1)
    value = tl.where(inside, value, tl.zeros_like(value))
    tl.store(out + _flat(outer, taken, inner, True, TAKEN, INNER), value, live)
