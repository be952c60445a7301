"""A user's message as a row kernel, on the work split of `pallas_kernels.rows`.

The message comes as a function of scalars and of vectors of one width. A lane holds each of them in a tile of
its own, `[lanes, 1, 1]` or `[lanes, 1, width]`, so the three axes of a PaiNN vector are three tiles. The
kernel adds some of the function's results to its row's sums, and stores the others for the edge.

All arrays are `[rows, 1, size]`, and a *part* of one is the elements `start + stride * feature` of a row.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.csr import Csr
from pallas_kernels.reductions import State, Sum
from pallas_kernels.routes.base import Ref, Route
from pallas_kernels.rows import EdgeTerm, merge_rows, walk_rows
from pallas_kernels.tile import Index, Tile, full, launch, per_lane, when
from pallas_kernels.tiling import WARP, RowTiling, Tiling, divide_up, for_merge

_ANY_NODE = 2**31 - 1


class Part(NamedTuple):
    array: int  # The position of the array in its list.
    start: int
    stride: int  # It is 0 for a scalar.


@dataclasses.dataclass(frozen=True)
class Message:
    """`compute(loaded, sum_features, route)` maps a tile for each load to one for each sum and each store."""

    width: int
    loads: Sequence[tuple[Literal["row", "source", "edge", "shared"], Part]]
    sums: Sequence[Part]
    stores: Sequence[Part]
    compute: Callable[[Sequence[Array], Callable[[Array], Array], Route], Sequence[Array]]


def propagate(
    csr: Csr,
    message: Message,
    inputs: Sequence[Array],
    sums: Sequence[jax.ShapeDtypeStruct],
    stores: Sequence[jax.ShapeDtypeStruct],
    *,
    tiling: RowTiling,
    holds_rows: bool,
    route: Route,
) -> tuple[list[Array], list[Array]]:
    """The sums and the stored arrays, in which padding is left unwritten.

    With `holds_rows`, what is loaded at the row stays in registers. Otherwise it is loaded for each edge.
    """
    wide = [
        jnp.promote_types(each.dtype, jnp.float32) if jnp.issubdtype(each.dtype, jnp.floating) else each.dtype
        for each in sums
    ]

    def address(tile: Tile, index: Index, part: Part) -> tuple[tuple[Array, ...], Array]:
        zero, mask = jnp.zeros((1, 1, 1), jnp.int32), per_lane(index.live)
        if not part.stride:
            return (per_lane(index.at), zero, zero + part.start), mask
        mask = mask & (tile.features < message.width) if message.width % tile.tiling.width else mask
        places = part.start + part.stride * tile.features
        return (per_lane(index.at), zero, places), jnp.broadcast_to(mask, tile_shape(tile, part))

    def tile_shape(tile: Tile, part: Part) -> tuple[int, int, int]:
        return tile.tiling.lanes, 1, tile.tiling.width if part.stride else 1

    def load(tile: Tile, refs: Sequence[Ref], index: Index, part: Part) -> Array:
        indices, mask = address(tile, index, part)
        return refs[part.array].load(indices, mask, full(mask.shape, 0, refs[part.array].dtype))

    def store(
        tile: Tile, refs: Sequence[Ref], index: Index, parts: Sequence[Part], tiles: Any, reread: bool = False
    ) -> None:
        for part, values in zip(parts, tiles, strict=True):
            ref, (indices, mask) = refs[part.array], address(tile, index, part)
            ref.store(indices, jnp.broadcast_to(values.astype(ref.dtype), mask.shape), mask, reread=reread)

    def begin(tile: Tile, refs: Any, outputs: Any, row: Index) -> EdgeTerm:
        fixed = {"row": row, "shared": Index(jnp.zeros_like(row.at), row.live)}
        held = {
            each: load(tile, refs, fixed[each[0]], each[1])
            for each in message.loads
            if holds_rows and each[0] in fixed
        }

        def fetch(source: Index, edge: Index) -> list[Array]:
            indices = fixed | {"source": source, "edge": edge}
            return [
                held[each] if each in held else load(tile, refs, indices[each[0]], each[1])
                for each in message.loads
            ]

        def sum_features(values: Array) -> Array:
            if message.width % tile.tiling.width:
                values = jnp.where(tile.features < message.width, values, 0)
            return values.sum(2, keepdims=True, dtype=values.dtype)

        def compute(loaded: list[Array], edge: Index) -> State:
            results, count = message.compute(loaded, sum_features, tile.route), len(message.sums)
            store(tile, outputs[1], edge, message.stores, results[count:])
            terms = zip(message.sums, results[:count], strict=True)
            return tuple(
                jnp.where(jnp.broadcast_to(per_lane(edge.live), tile_shape(tile, part)), term, 0)
                for part, term in terms
            )

        return EdgeTerm(fetch, compute)

    (totals, stored), carries = walk_rows(
        "jgs_propagate",
        csr,
        inputs,
        (list(sums), list(stores)),
        [(each.shape[1:], dtype) for each, dtype in zip(sums, wide, strict=True)],
        reduction=Sum(len(message.sums)),
        begin=begin,
        start=lambda tile, carries: tuple(
            full(tile_shape(tile, part), 0, wide[part.array]) for part in message.sums
        ),
        keep=lambda tile, carries, slot, state: store(tile, carries, slot, message.sums, state, reread=True),
        finish=lambda tile, refs, outputs, row, state: store(tile, outputs[0], row, message.sums, state),
        shape=(1, message.width),
        tiling=tiling,
        route=route,
    )
    return [_merge(csr, *each, route) for each in zip(totals, carries, strict=True)], stored


def _merge(csr: Csr, total: Array, carry: Array, route: Route) -> Array:
    """Adding up carries takes no notice of the parts, so it is done on whole rows."""

    def finish(tile: Tile, inputs: Any, out: Ref, row: Index, state: State) -> None:
        tile.store(out, row, state[0])

    shape = 1, total.shape[2]
    tiling = for_merge(csr, *shape, carry.dtype.itemsize, unroll=4)
    return merge_rows(
        "jgs_propagate", csr, (), total, (carry,), Sum(), finish, shape=shape, tiling=tiling, route=route
    )


def fill_unvisited(array: Array, destinations: Array, is_void: Array, *, route: Route) -> Array:
    """Writes zeros into the padding's rows and any rows after the last edge, and touches no other.

    If `is_void`, an int32 `[1]`, is set, no edge was visited, and every row of floats becomes NaN.
    """
    rows, _, size = array.shape
    tiling = Tiling(lanes=4 * WARP, heads=1, width=min(1 << (size - 1).bit_length(), WARP), warps=4, unroll=1)

    def body(tile: Tile, refs: Any, out: Ref) -> None:
        edge = tile.own(rows)
        void = Index(jnp.zeros_like(edge.at), edge.live).read(refs[1]) != 0
        unvisited = edge.where(~edge.within(refs[0].shape[0]).follow(refs[0], _ANY_NODE).live | void)
        value = jnp.where(per_lane(void), jnp.nan if jnp.issubdtype(array.dtype, jnp.floating) else 0, 0)

        def fill(block: Array, _: None) -> None:
            tile.at_width_block(block).store(out, unvisited, value)

        blocks = jnp.int32(0), jnp.int32(divide_up(size, tiling.width))
        when(unvisited.live.astype(jnp.int32).max() > 0, lambda: lax.fori_loop(*blocks, fill, None))

    programs = divide_up(rows, tiling.lanes)
    return launch(
        "jgs_fill",
        body,
        (destinations, is_void),
        array,
        programs=programs,
        shape=(1, 1),
        tiling=tiling,
        route=route,
    )
