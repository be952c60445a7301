"""Tile sizes of the atomic kernel and of `take_along_axis`."""

from pallas_kernels.tiling import CACHE_LINE, WARP, WIDEST_LOAD, Tiling, next_power_of_two

_WARPS = 4
# Slabs one cache line wide pay only if a slab fits the L2 cache, which has 40 MB or more since Ampere, and
# the whole operand and result do not. Otherwise wider ones read the indices less often.
_L2_BYTES = 40 * 2**20
_WIDE_SLAB_BYTES = 4 * CACHE_LINE
# Tiles to a program, whose loads overlap, once there are enough tiles to fill a large GPU several times over.
_UNROLL, _MANY_TILES = 4, 8192

_TAKE_ELEMENTS = 1024  # 8 to a thread
# The axes that `take` holds in registers, and the most elements read for each one that is taken.
_SHORTEST_LOCAL_AXIS, _LONGEST_LOCAL_AXIS, _MOST_READ_PER_TAKEN = 9, 128, 4


def for_atomics(
    num_nodes: int, num_edges: int, heads: int, width: int, itemsize: int, *, packs: bool
) -> Tiling:
    """A tile in which each thread has one atomic instruction. `packs` says that one can cover 16 bytes.

    Any larger tile would be laid out for wide loads, and neighbouring threads' scalar atomics would no
    longer fall into the same sector of the cache.
    """
    by_lines = num_nodes * CACHE_LINE <= _L2_BYTES < 2 * num_nodes * heads * width * itemsize
    slab = (CACHE_LINE if by_lines else _WIDE_SLAB_BYTES) // itemsize
    tile_width = min(next_power_of_two(width), slab)
    tile_heads = min(next_power_of_two(heads), slab // tile_width)
    vector = min(WIDEST_LOAD // itemsize, width & -width) if packs else 1
    elements = _WARPS * WARP * vector
    unroll = _UNROLL if num_edges * heads * width >= _MANY_TILES * elements else 1
    return Tiling(elements // (tile_heads * tile_width), tile_heads, tile_width, _WARPS, unroll)


def for_take(outer: int, taken: int, inner: int) -> Tiling:
    """The tile of a result `[outer, taken, inner]` whose elements are loaded one by one."""
    width = min(next_power_of_two(inner), _WARPS * WARP)
    tile_taken = min(next_power_of_two(taken), _TAKE_ELEMENTS // width)
    lanes = min(next_power_of_two(outer), _TAKE_ELEMENTS // (tile_taken * width))
    return Tiling(lanes, tile_taken, width, _WARPS, unroll=1)


def for_take_in_tile(length: int, taken: int, inner: int) -> Tiling | None:
    """A tile that holds the whole axis, of `length`, that is indexed. None if that does not pay."""
    fits = _SHORTEST_LOCAL_AXIS <= length <= min(_LONGEST_LOCAL_AXIS, _MOST_READ_PER_TAKEN * taken)
    if not fits or 1 < inner <= WARP // 2:
        return None
    # It is always a whole tile, since Triton 3.6 fails an assertion on some gathers that do not fill the
    # warps.
    held, width = next_power_of_two(length), 1 if inner == 1 else WARP
    return Tiling(max(_TAKE_ELEMENTS, held * WARP) // (held * width), held, width, _WARPS, unroll=1)
