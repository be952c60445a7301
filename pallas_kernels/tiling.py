"""Tile sizes, chosen from shapes alone. `pallas_kernels.tile` defines lanes and slabs.

There are three things to know when tuning. The assembler limits programs of several warps to 32 registers and
then uses each load before it issues the next, so most tiles are one warp. Triton moves per-head scalars
between layouts through shared memory unless a program is one warp. And programs of one warp are so many that
starting them can take longer than their work, so on some graphs each walks two tiles.
"""

import dataclasses
import functools
from typing import Literal

from pallas_kernels.csr import Csr

WARP = 32
WIDEST_LOAD = 16  # bytes that one thread can load at once
SECTOR, CACHE_LINE = 32, 128  # Memory moves in sectors, and a cache line has four.

# The constants and the tiles below were measured on an H100.
_WIDE_SLAB = WARP * WIDEST_LOAD
# With this many rows, below this mean degree, starting programs is what takes the time.
_MANY_ROWS, SHORT_ROW = 1 << 16, 4
# Gathering fewer bytes does not fill the GPU, and the time is the latency of the longest run.
_FEW_BYTES = 96 << 20
# A program of one warp holds only one or two rows that are wider than a cache line. On a small graph with
# more than `_SOME_ROWS` such rows and a mean degree below `_BUSY_ROW`, starting the programs takes longer
# than their work. Fewer and larger programs then save up to half the time.
_SOME_ROWS, _BUSY_ROW = 4096, 64
# With fewer sources, slabs of twice the width still stay in the L2 cache, and are up to 8% faster.
_FEW_SOURCES = 1 << 16
# With more sources, even the narrowest slab overflows the L2 cache. Twice the width then costs nothing, and
# saves 17% of the time once `optimize` has reordered the rows.
_MANY_SOURCES = 1 << 20
# Starting a program takes 0.6 ns. Above this many, and below this mean degree, halving them gains up to 15%.
_MANY_PROGRAMS, _MEDIUM_ROW = 2048, 16
# From this mean degree on, most runs have the greatest length, and a softmax loads more edges at once.
_LONG_ROW = 256


@dataclasses.dataclass(frozen=True)
class Tiling:
    """What one program holds: `lanes` rows or edges, by `heads`, by `width` features. All powers of two."""

    lanes: int
    heads: int
    width: int
    warps: int
    unroll: int  # steps whose loads are issued before the first is used


@dataclasses.dataclass(frozen=True)
class RowTiling:
    """The work split of `pallas_kernels.rows`."""

    walk: Tiling  # of the launch that reads the edges
    merge: Tiling  # of the launch that joins the pieces
    turns: Literal[1, 2] = 1  # tiles that a program walks; with 2, one from each end of the runs
    looks_ahead: bool = False  # whether a step loads the indices of the next; up to 9% slower on short rows


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


def tiling(
    heads: int,
    width: int,
    itemsize: int,
    *,
    slab_bytes: int,
    warps: int,
    unroll: int,
    repeat: int = 1,
) -> Tiling:
    """A tile of at most `slab_bytes` a lane, with as many lanes as give each thread `repeat` of them."""
    features = max(slab_bytes // itemsize, 1)
    tile_width = min(next_power_of_two(width), features)
    tile_heads = min(next_power_of_two(heads), max(features // tile_width, 1))
    contiguous = width if width > 1 else heads
    vector = min(WIDEST_LOAD // itemsize, contiguous & -contiguous)
    threads_per_lane = min(max(tile_heads * tile_width // vector, 1), WARP)
    return Tiling(repeat * warps * WARP // threads_per_lane, tile_heads, tile_width, warps, unroll)


def for_spmm(csr: Csr, heads: int, width: int, itemsize: int, *, gathers: bool, heavy: bool) -> RowTiling:
    """`gathers` is False where each operand row is read once; `heavy` means twice the registers an edge."""
    row_bytes, degree = heads * width * itemsize, csr.num_edges / max(csr.num_rows, 1)
    short_rows = csr.num_rows >= _MANY_ROWS and degree < SHORT_ROW
    few_bytes = not heavy and csr.num_edges * row_bytes < _FEW_BYTES
    reuses_lines = gathers and not short_rows and row_bytes % CACHE_LINE == 0
    # Narrow slabs keep the gathered array in L2, and make the most of L1. That is of no use without reuse,
    # where a row shares its cache lines with others, or where everything fits.
    slab_bytes = _WIDE_SLAB
    if reuses_lines and not few_bytes:
        is_narrow = heavy or _FEW_SOURCES <= csr.num_sources < _MANY_SOURCES
        slab_bytes = CACHE_LINE if is_narrow and itemsize >= 4 else 2 * CACHE_LINE
    tile = functools.partial(tiling, heads, width, itemsize, slab_bytes=slab_bytes)
    may_pair = reuses_lines and not heavy and degree < _MEDIUM_ROW
    # Only for a single warp does the assembler spend the registers to keep eight loads in flight.
    if short_rows:
        # A half type's sums take twice the registers of its loads.
        walk = tile(warps=1, unroll=2, repeat=2 if heavy else min(itemsize, 4))
    elif heavy:
        walk = tile(warps=2, unroll=4)
    elif (
        gathers and few_bytes and row_bytes > CACHE_LINE and csr.num_rows > _SOME_ROWS and degree < _BUSY_ROW
    ):
        walk = tile(warps=4, unroll=4) if degree < _MEDIUM_ROW else tile(warps=1, unroll=4, repeat=2)
        may_pair = False
    elif row_bytes < CACHE_LINE or not gathers or few_bytes:
        walk = tile(warps=1, unroll=8)
    else:
        walk = tile(warps=1, unroll=4, repeat=2)
    programs = len(csr.schedule.first) * heads * width // (walk.lanes * walk.heads * walk.width)
    merge = for_merge(csr, heads, width, itemsize, unroll=4 if heavy else 8)
    turns: Literal[1, 2] = 2 if may_pair and programs > _MANY_PROGRAMS else 1
    return RowTiling(walk, merge, turns, looks_ahead=not short_rows)


def for_matmul(width: int) -> RowTiling:
    """Tiles of whole rows, no smaller than Triton's smallest matrix product."""
    width = max(next_power_of_two(width), 16)
    tile = Tiling(lanes=32, heads=1, width=width, warps=min(width // 8, 8), unroll=2)
    return RowTiling(walk=tile, merge=tile)


def for_shared(group: int, width: int) -> Tiling:
    """The tile of `pallas_kernels.shared_sources`, with a warp for every 32 features."""
    width = min(next_power_of_two(width), 64)
    return Tiling(lanes=group, heads=1, width=width, warps=max(width // WARP, 1), unroll=1)


def for_merge(csr: Csr, heads: int, width: int, itemsize: int, *, unroll: int) -> Tiling:
    tile = tiling(heads, width, max(itemsize, 4), slab_bytes=CACHE_LINE, warps=8, unroll=unroll)
    lanes = min(tile.lanes, csr.schedule.HUB_PIECES)  # A tile then holds at most one hub.
    return dataclasses.replace(tile, lanes=lanes, warps=max(tile.warps * lanes // tile.lanes, 1))


def for_softmax(csr: Csr, width: int, itemsize: int) -> RowTiling:
    """The walk's `heads` are the consecutive edges of a run that a lane loads at once."""
    tile = functools.partial(tiling, 1, width, itemsize, slab_bytes=CACHE_LINE, warps=1)
    if csr.num_edges < SHORT_ROW * csr.num_rows:
        walk, together = tile(unroll=4, repeat=2), 1
    elif csr.num_edges < _LONG_ROW * csr.num_rows:
        walk, together = tile(unroll=8), 2
    else:
        walk, together = tile(unroll=4), 8
    together = min(together, walk.lanes)
    walk = dataclasses.replace(walk, lanes=walk.lanes // together, heads=together)
    # The merge spends its time on exponentials, so each thread gets one element.
    merge = for_merge(csr, 1, width, itemsize, unroll=8)
    return RowTiling(walk, dataclasses.replace(merge, warps=min(merge.lanes * merge.width // WARP, 8)))


def for_edges(heads: int, width: int, itemsize: int, repeat: int = 2) -> Tiling:
    """The tile of a kernel that treats each edge by itself."""
    return tiling(heads, width, itemsize, slab_bytes=CACHE_LINE, warps=4, unroll=4, repeat=repeat)
