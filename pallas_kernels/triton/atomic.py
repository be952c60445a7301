"""SpMM by relaxed atomics, with the work split of `pallas_kernels.atomic`."""

import numpy as np
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.messages import Winners
from pallas_kernels.plan import Tiling, grid
from pallas_kernels.triton.launch import is_given, launch


def scatter(
    out: Array,
    columns: Array | None,
    rows: Array,
    x: Array | None,
    weight: Array | None,
    winners: Winners,
    *,
    combine: str,
    flipped: bool,
    accumulator: np.dtype,
    tiling: Tiling,
) -> Array:
    """See `pallas_kernels.atomic.scatter`."""
    num_rows, heads, width = out.shape
    slabs = triton.cdiv(heads, tiling.heads) * triton.cdiv(width, tiling.width)
    any_weight = winners.weight if weight is None else weight
    arguments = (len(rows), num_rows, columns, rows, x, weight, *winners, out)
    return launch(
        jgs_triton_scatter,
        *arguments,
        out_shape=out,
        grid=grid(triton.cdiv(len(rows), tiling.unroll * tiling.lanes), slabs),
        num_warps=tiling.warps,
        name=f"jgs_triton_scatter_{combine}",
        input_output_aliases={len(arguments) - 1: 0},
        COMBINE=combine,
        FLIPPED=flipped,
        WIDE=getattr(tl, accumulator.name),
        HEADS=heads,
        WIDTH=width,
        WEIGHT_WIDTH=1 if any_weight is None else any_weight.shape[2],
        LANES=tiling.lanes,
        TILE_HEADS=tiling.heads,
        TILE_WIDTH=tiling.width,
        UNROLL=tiling.unroll,
    )


@triton.jit
def _load(
    array: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    heads: tl.tensor,
    features: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A tile of `[rows, HEADS, WIDTH]`. A width of 1 is broadcast."""
    places = (at.to(tl.int64) * HEADS + heads) * WIDTH
    if WIDTH > 1:
        places, live = places + features, live & (features < WIDTH)
    return tl.load(array + places, live, 0)


@triton.jit
def _message(
    x: tl.tensor,
    weight: tl.tensor,
    node: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    heads: tl.tensor,
    features: tl.tensor,
    WIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHT_WIDTH: tl.constexpr,
) -> tl.tensor:
    """`x[node] * weight[edge]`, where a factor that is not given is 1."""
    term = tl.full(live.shape, 1, WIDE)
    if is_given(x):
        term = _load(x, node, live, heads, features, HEADS, WIDTH).to(WIDE)
    if is_given(weight):
        factor = _load(weight, edge, live, heads, features, HEADS, WEIGHT_WIDTH).to(WIDE)
        term = term * factor if is_given(x) else factor
    return term


@triton.jit
def _key(term: tl.tensor, KEY: tl.constexpr, COMBINE: tl.constexpr) -> tl.tensor:
    """`pallas_kernels.keys.encode`."""
    key = term.to(KEY, bitcast=True)
    if term.dtype.is_floating():
        highest = tl.full(term.shape, (1 << (KEY.primitive_bitwidth - 1)) - 1, KEY)
        key = tl.where(key < 0, key ^ highest, key)
        key = tl.where(term != term, highest if COMBINE == "max" else -1 - highest, key)
    return key


@triton.jit
def jgs_triton_scatter(
    num_edges: tl.tensor,
    num_rows: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    winners_x: tl.tensor,
    winners_weight: tl.tensor,
    best: tl.tensor,
    start: tl.tensor,
    out: tl.tensor,
    COMBINE: tl.constexpr,
    FLIPPED: tl.constexpr,
    WIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHT_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    slab = tl.program_id(1) + tl.program_id(2) * tl.num_programs(1)
    WIDTH_BLOCKS: tl.constexpr = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    heads = (slab // WIDTH_BLOCKS * TILE_HEADS + tl.arange(0, TILE_HEADS))[None, :, None]
    features = (slab % WIDTH_BLOCKS * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, None, :]

    fetched: tl.tuple = ()
    for step in tl.static_range(UNROLL):
        # Indices are read as vectors: as a tile, each would be loaded once for each feature of its thread.
        at = (tl.program_id(0) * UNROLL + step) * LANES + tl.arange(0, LANES)
        edge, row = at[:, None, None], tl.load(rows + at, at < num_edges, -1)[:, None, None]
        column = tl.load(columns + at, at < num_edges, 0)[:, None, None] if is_given(columns) else row
        live = (row >= 0) & (row < num_rows) & (heads < HEADS)
        wanted = live & (features < WIDTH)
        target = out + (row.to(tl.int64) * HEADS + heads) * WIDTH + features
        term = _message(x, weight, column, edge, live, heads, features, WIDE, HEADS, WIDTH, WEIGHT_WIDTH)
        if is_given(best):
            x_at, best_at = (row, column) if FLIPPED else (column, row)
            message = _message(
                winners_x, winners_weight, x_at, edge, live, heads, features, WIDE, HEADS, WIDTH, WEIGHT_WIDTH
            )
            wanted &= message == _load(best, best_at, live, heads, features, HEADS, WIDTH).to(WIDE)
        if COMBINE != "add":
            # A row only ever improves, so even a stale value shows that a term cannot win.
            term, held = _key(term, out.dtype.element_ty, COMBINE), tl.load(target, wanted, 0)
            wanted &= term > held if COMBINE == "max" else term < held
        fetched = fetched + ((target, term, wanted),)  # noqa: RUF005 (Triton has no unpacking)

    for step in tl.static_range(UNROLL):
        target, term, wanted = fetched[step]
        if COMBINE == "add":
            tl.atomic_add(target, term, wanted, sem="relaxed")
        elif COMBINE == "max":
            tl.atomic_max(target, term, wanted, sem="relaxed")
        else:
            tl.atomic_min(target, term, wanted, sem="relaxed")
