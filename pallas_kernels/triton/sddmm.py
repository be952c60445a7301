"""SDDMM: the dot product of each edge's ends, for each head.

The work split is that of `pallas_kernels.sddmm`: a program takes a tile of consecutive edges, adds up the
products of its slabs of features element by element, and reduces across threads once.
"""

import jax
import numpy as np
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.messages import Winners
from pallas_kernels.plan import Tiling
from pallas_kernels.triton import tile
from pallas_kernels.triton.launch import is_given, launch


def sddmm(
    columns: Array,
    rows: Array,
    places: Array | None,
    a: Array,
    b: Array,
    winners: Winners,
    *,
    flipped: bool,
    dtype: np.dtype,
    tiling: Tiling,
) -> Array:
    """`out[places[k], h] = sum(a[columns[k], h] * b[rows[k], h])`, and 0 if either index is out of range."""
    return launch(
        jgs_triton_sddmm,
        *(columns, rows, places, a, b, *winners),
        *(len(rows), len(a), len(b)),
        out_shape=jax.ShapeDtypeStruct((len(rows), a.shape[1]), dtype),
        name="jgs_triton_sddmm",
        FLIPPED=flipped,
        **tile.tiled(len(rows), a.shape[1:], tiling, across_width=False),
    )


@triton.jit
def jgs_triton_sddmm(
    columns: tl.tensor, rows: tl.tensor, places: tl.tensor, a: tl.tensor,
    b: tl.tensor, winners_x: tl.tensor, winners_weight: tl.tensor, best: tl.tensor,
    num_edges: tl.tensor, num_columns: tl.tensor, num_rows: tl.tensor,
    out: tl.tensor,
    FLIPPED: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
    LANES: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    wide: tl.constexpr = tl.float32 if out.dtype.element_ty.primitive_bitwidth < 32 else out.dtype.element_ty
    head_block, _ = tile.own_blocks(H, 1, HEADS, 1)
    heads = tile.slab_at(head_block, 0, H, 1, HEADS, 1)

    position = tile.own(num_edges, LANES)
    edge = tile.follow(places, position, num_edges)
    column, row = tile.follow(columns, position, num_columns), tile.follow(rows, position, num_rows)
    live = column[1] & row[1] & edge[1]
    column, row = (column[0], live), (row[0], live)
    weight = tile.load(winners_weight, edge, heads)

    total = tl.zeros((LANES, HEADS, WIDTH), wide)
    for width_block in tl.range(0, (D + WIDTH - 1) // WIDTH, loop_unroll_factor=UNROLL):
        slab = tile.slab_at(head_block, width_block, H, D, HEADS, WIDTH)
        term = tile.load(a, column, slab).to(wide) * tile.load(b, row, slab).to(wide)
        if is_given(best):
            x = tile.load(winners_x, row if FLIPPED else column, slab)
            term = tile.keep_winners(term, x, weight, tile.load(best, column if FLIPPED else row, slab))
        total += term
    tile.store(out, edge, heads, tl.sum(total, 2, keep_dims=True))
