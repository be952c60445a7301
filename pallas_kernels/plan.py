"""Tile sizes, chosen from shapes alone and shared by the Pallas and the Triton kernels."""

import dataclasses

WARP = 32
WIDEST_LOAD = 16  # bytes that one thread can load at once
CACHE_LINE = 128


@dataclasses.dataclass(frozen=True)
class Tiling:
    """What one program holds: `lanes` rows or edges, by `heads`, by `width` features. All powers of two."""

    lanes: int
    heads: int
    width: int
    warps: int
    unroll: int  # steps whose loads are issued before the first is used


@dataclasses.dataclass(frozen=True)
class RowPlan:
    """The work split of `pallas_kernels.rows`."""

    walk: Tiling  # of the launch that reads the edges
    merge: Tiling  # of the launch that joins the pieces


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def tiling(
    heads: int,
    width: int,
    itemsize: int,
    *,
    slab_bytes: int,
    warps: int,
    unroll: int,
    whole_heads: bool = False,
) -> Tiling:
    """A tile of at most `slab_bytes` a lane, with as many lanes as give each thread one load a step."""
    features = max(slab_bytes // itemsize, 1)
    tile_width = next_power_of_two(width) if whole_heads else min(next_power_of_two(width), features)
    tile_heads = min(next_power_of_two(heads), max(features // tile_width, 1))
    contiguous = width if width > 1 else heads
    vector = min(WIDEST_LOAD // itemsize, contiguous & -contiguous)
    threads_per_lane = min(max(tile_heads * tile_width // vector, 1), WARP)
    return Tiling(warps * WARP // threads_per_lane, tile_heads, tile_width, warps, unroll)


def for_rows(
    num_rows: int, num_edges: int, heads: int, width: int, itemsize: int, *, whole_heads: bool = False
) -> RowPlan:
    return RowPlan(
        walk=tiling(
            heads, width, itemsize, slab_bytes=CACHE_LINE, warps=4, unroll=4, whole_heads=whole_heads
        ),
        merge=tiling(heads, width, max(itemsize, 4), slab_bytes=CACHE_LINE, warps=8, unroll=8),
    )


def for_matmul(num_rows: int, num_edges: int, width: int, itemsize: int) -> RowPlan:
    tile = Tiling(lanes=32, heads=1, width=max(next_power_of_two(width), 16), warps=8, unroll=2)
    return RowPlan(walk=tile, merge=tile)


def for_edges(heads: int, width: int, itemsize: int) -> Tiling:
    """The tile of a kernel that treats each edge by itself."""
    tile = tiling(heads, width, itemsize, slab_bytes=CACHE_LINE, warps=4, unroll=4)
    return dataclasses.replace(tile, lanes=4 * tile.lanes)
