"""Masked access to `[rows, H, D]` arrays from inside a Triton kernel.

An *index* is a pair of `[lanes]` vectors, a place and whether it is live. A lane that is not live reads a
given value and writes nothing. A *slab* says which of a row's heads and features a program holds.
"""

from typing import Any

import triton
import triton.language as tl

from pallas_kernels.plan import MAX_GRID_Y, Tiling, grid
from pallas_kernels.triton.launch import is_given

_MAX_GRID_Y = tl.constexpr(MAX_GRID_Y)


def tiled(count: int, shape: tuple[int, ...], tiling: Tiling, *, across_width: bool = True) -> dict[str, Any]:
    """The options of `launch` for a lane for each of `count` things, in each slab of `shape`, `(H, D)`."""
    heads, width = shape
    slabs = triton.cdiv(heads, tiling.heads) * (triton.cdiv(width, tiling.width) if across_width else 1)
    return dict(
        grid=grid(triton.cdiv(count, tiling.lanes), slabs),
        num_warps=tiling.warps,
        H=heads,
        D=width,
        LANES=tiling.lanes,
        HEADS=tiling.heads,
        WIDTH=tiling.width,
        UNROLL=tiling.unroll,
    )


@triton.jit
def own_blocks(H: tl.constexpr, D: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """This program's block of heads and block of features."""
    across: tl.constexpr = (D + WIDTH - 1) // WIDTH
    slabs: tl.constexpr = across * ((H + HEADS - 1) // HEADS)
    number = tl.program_id(1)
    if slabs == 1:
        number = 0
    elif slabs > _MAX_GRID_Y:  # the spare programs of the last layer store the last slab again
        number = tl.minimum(number + tl.program_id(2) * _MAX_GRID_Y, slabs - 1)
    return number // across, number % across


@triton.jit
def slab_at(
    head_block: tl.tensor,
    width_block: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Places within a row, which of them exist, and the length of a row. With D = 1 it has one feature."""
    heads = (head_block * HEADS + tl.arange(0, HEADS))[None, :, None]
    places = heads.to(tl.int64) * D
    exists = tl.full((1, 1, 1), True, tl.int1)
    if H % HEADS != 0:
        exists = exists & (heads < H)
    if D > 1:
        features = (width_block * WIDTH + tl.arange(0, WIDTH))[None, None, :]
        places = places + features
        if D % WIDTH != 0:
            exists = exists & (features < D)
    return places, exists, tl.full((), H * D, tl.int64)


@triton.jit
def own(count: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """This program's share of `count` things, one for each lane."""
    at = tl.program_id(0) * LANES + tl.arange(0, LANES)
    return at, at < count


@triton.jit
def within(at: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Live where `at` is at least 0 and below `count`."""
    return at, at.to(tl.uint32, bitcast=True) < count


@triton.jit
def read(array: tl.tensor, index: tl.tuple, other: tl.constexpr) -> tl.tensor:
    """From a 1-D array."""
    return tl.load(array + index[0], index[1], other)


@triton.jit
def follow(array: tl.tensor, index: tl.tuple, count: tl.tensor) -> tl.tuple:
    """The index that a 1-D array holds here. No array stands for 0, 1, 2, ..."""
    if is_given(array):
        index = within(read(array, index, -1), count)
    return index


@triton.jit
def per_lane(values: tl.tensor) -> tl.tensor:
    """Lines up `[lanes]` with a tile."""
    return values[:, None, None]


@triton.jit
def _address(array: tl.tensor, index: tl.tuple, slab: tl.tuple) -> tl.tuple:
    places, exists, row_length = slab
    return array + places + per_lane(index[0]).to(tl.int64) * row_length, per_lane(index[1]) & exists


@triton.jit
def load(array: tl.tensor, index: tl.tuple, slab: tl.tuple) -> tl.tensor:
    """The tile of the indexed rows, with 0 where there is nothing. No array gives 1, a neutral factor."""
    if is_given(array):
        pointers, mask = _address(array, index, slab)
        values = tl.load(pointers, mask, 0)
    else:
        values = tl.full((1, 1, 1), 1, tl.int32)
    return values


@triton.jit
def load_or(array: tl.tensor, index: tl.tuple, slab: tl.tuple, other: tl.tensor) -> tl.tensor:
    pointers, mask = _address(array, index, slab)
    return tl.load(pointers, mask, other)


@triton.jit
def store(
    array: tl.tensor, index: tl.tuple, slab: tl.tuple, values: tl.tensor, REREAD: tl.constexpr = False
) -> None:
    pointers, mask = _address(array, index, slab)
    # Unless the next launch reads it, a result should not push operands out of the cache.
    tl.store(
        pointers, values.to(array.dtype.element_ty), mask, eviction_policy="" if REREAD else "evict_first"
    )


@triton.jit
def keep_winners(term: tl.tensor, x: tl.tensor, weight: tl.tensor, best: tl.tensor) -> tl.tensor:
    """The term where the message `x * weight` won a max or a min, else 0."""
    return tl.where(x.to(term.dtype) * weight.to(term.dtype) == best.to(term.dtype), term, 0)
