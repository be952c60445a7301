"""`take_along_axis`. A program has a tile of the result.

Where the source's axis is short, the program loads all of it, in wide loads that do not wait for the
indices, and gathers within that tile. Otherwise it loads each element that an index names.
"""

import jax
import triton
import triton.language as tl
from jax import Array

from pallas_kernels import scatter_plan
from pallas_kernels.triton.launch import launch


def take(x: Array, indices: Array, *, may_hold: bool = True) -> Array:
    """See `pallas_kernels.arrays.take`. Without `may_hold`, elements are always loaded singly."""
    length, taken = x.shape[1], indices.shape[1]
    outer, inner = (max(x.shape[axis], indices.shape[axis]) for axis in (0, 2))
    # An index that stands for a whole row gives wide loads as it is.
    plan = scatter_plan.for_take(outer, length, taken, inner, may_hold=may_hold and indices.shape[2] == inner)
    tile = plan.tiling
    return launch(
        jgs_triton_take,
        outer,
        x,
        indices,
        out_shape=jax.ShapeDtypeStruct((outer, taken, inner), x.dtype),
        grid=triton.cdiv(outer, tile.lanes) * triton.cdiv(taken, tile.heads) * triton.cdiv(inner, tile.width),
        num_warps=tile.warps,
        name="jgs_triton_take",
        LENGTH=length,
        TAKEN=taken,
        INNER=inner,
        X_HAS_OUTER=len(x) > 1,
        X_INNER=x.shape[2],
        INDICES_HAVE_OUTER=len(indices) > 1,
        INDICES_INNER=indices.shape[2],
        TILE_OUTER=tile.lanes,
        TILE_TAKEN=tile.heads,
        TILE_INNER=tile.width,
        HELD=plan.held,
    )


@triton.jit
def _places(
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
def jgs_triton_take(
    num_outer: tl.tensor,
    x: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    LENGTH: tl.constexpr,
    TAKEN: tl.constexpr,
    INNER: tl.constexpr,
    X_HAS_OUTER: tl.constexpr,
    X_INNER: tl.constexpr,
    INDICES_HAVE_OUTER: tl.constexpr,
    INDICES_INNER: tl.constexpr,
    TILE_OUTER: tl.constexpr,
    TILE_TAKEN: tl.constexpr,
    TILE_INNER: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    INNER_BLOCKS: tl.constexpr = (INNER + TILE_INNER - 1) // TILE_INNER
    TAKEN_BLOCKS: tl.constexpr = (TAKEN + TILE_TAKEN - 1) // TILE_TAKEN
    block = tl.program_id(0) // INNER_BLOCKS
    outer = (block // TAKEN_BLOCKS * TILE_OUTER + tl.arange(0, TILE_OUTER))[:, None, None]
    taken = (block % TAKEN_BLOCKS * TILE_TAKEN + tl.arange(0, TILE_TAKEN))[None, :, None]
    inner = (tl.program_id(0) % INNER_BLOCKS * TILE_INNER + tl.arange(0, TILE_INNER))[None, None, :]
    beside = (outer < num_outer) & (inner < INNER)
    live = beside & (taken < TAKEN)

    if HELD:
        axis = tl.arange(0, HELD)[None, :, None]
        held = tl.load(
            x + _places(outer, axis, inner, X_HAS_OUTER, LENGTH, X_INNER), beside & (axis < LENGTH), 0
        )
    index = tl.load(indices + _places(outer, taken, inner, INDICES_HAVE_OUTER, TAKEN, INDICES_INNER), live, 0)
    index = tl.where(index < 0, index + LENGTH, index)
    inside = (index >= 0) & (index < LENGTH)
    if HELD:
        value = tl.gather(held, tl.where(inside, index, 0), 1)
        value = tl.where(inside, value, tl.zeros_like(value))
    else:
        value = tl.load(x + _places(outer, index, inner, X_HAS_OUTER, LENGTH, X_INNER), live & inside, 0)
    tl.store(out + _places(outer, taken, inner, True, TAKEN, INNER), value, live)
