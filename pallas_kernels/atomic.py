"""SpMM by atomics: each edge's message is combined into its row where it stands, in any edge order.

A program takes a few tiles of consecutive edges, so the load is balanced by construction, and issues all
their loads before its first atomic. Pallas has only acquire-release atomics, each of which is also a fence;
`pallas_kernels.triton.atomic` is the same kernel with relaxed ones.
"""

import functools
from typing import Any

import jax
import jax.experimental.pallas.triton as plt
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import keys
from pallas_kernels.messages import Winners, product
from pallas_kernels.plan import Tiling
from pallas_kernels.tile import Index, Ref, Tile, launch, per_lane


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
    interpret: bool,
) -> Array:
    """Combines `x[columns[e]] * weight[e]` into `out[rows[e]]` by "add", "max" or "min".

    Padding is out of range in `rows`. For the max or min of floats, `out` holds `pallas_kernels.keys`.
    With neither factor, the winners are counted.
    """
    num_edges, num_rows = len(rows), len(out)
    adds, key_type = combine == "add", out.dtype
    update = _add if adds else functools.partial(_improve, which=combine)

    def fetch(tile: Tile, refs: Any, out: Ref, edge: Index) -> tuple[Index, Array, Array | bool]:
        columns, rows, x, weight, winners = refs
        row = edge.follow(rows, num_rows)
        column = row if columns is None else Index(edge.read(columns), row.live)
        factors = tile.load(x, column), tile.load(weight, edge)
        term = (
            jnp.ones((1, 1, 1), accumulator)
            if x is None and weight is None
            else product(accumulator, *factors)
        )
        if winners.best is not None:
            x_at, best_at = (row, column) if flipped else (column, row)
            message = product(accumulator, tile.load(winners.x, x_at), tile.load(winners.weight, edge))
            return row, term, message == tile.load(winners.best, best_at).astype(accumulator)
        if adds:
            return row, term, True
        # A row only ever improves, so even a stale value shows that a term cannot win.
        key, held = keys.encode(term, combine), keys.from_bits(tile.load(out, row), key_type)
        return row, key, key > held if combine == "max" else key < held

    def body(tile: Tile, refs: Any, out: Ref) -> None:
        first = pl.program_id(0) * (tiling.unroll * tiling.lanes)
        places = [first + step * tiling.lanes + tile.lanes for step in range(tiling.unroll)]
        for fetched in [fetch(tile, refs, out, Index(at, at < num_edges)) for at in places]:
            update(tile, out, *fetched)

    # Before JAX 0.12 a tile's atomic max and min exist for floats only. They are made of integer atomics that
    # order all bit patterns, NaNs too, as the keys do. So the keys travel as floats, at no cost after fusion.
    result = launch(
        f"jgs_scatter_{combine}",
        body,
        (columns, rows, x, weight, winners),
        out if adds else keys.to_bits(out),
        programs=pl.cdiv(num_edges, tiling.unroll * tiling.lanes),
        shape=(out.shape[1], out.shape[2]),
        tiling=tiling,
        interpret=interpret,
    )
    return result if adds else keys.from_bits(result, key_type)


def _add(tile: Tile, out: Ref, row: Index, term: Array, wanted: Array | bool) -> None:
    (rows, *others), mask = tile.address(out, row)
    mask, term = mask & wanted, jnp.broadcast_to(term, mask.shape)
    if out.dtype.kind == "f" and not tile.interpret:
        plt.atomic_add(out, (rows, *others), term, mask=mask)
        return
    # `atomic_add` adds tiles of integers as floats before JAX 0.12, and when interpreted it keeps just one of
    # the lanes that meet in a row. This is atomic too, but has no mask, so idle lanes add 0 to various rows.
    rows = jnp.where(per_lane(row.live), rows, per_lane(lax.rem(tile.lanes, jnp.int32(out.shape[0]))))
    others = [jnp.minimum(places, size - 1) for places, size in zip(others, out.shape[1:], strict=True)]
    jax.ref.addupdate(out, (rows, *others), jnp.where(mask, term, 0))


def _improve(tile: Tile, out: Ref, row: Index, key: Array, wanted: Array | bool, *, which: str) -> None:
    indices, mask = tile.address(out, row)
    mask, key = mask & wanted, jnp.broadcast_to(key, mask.shape)
    if tile.interpret:  # its atomics take no mask, and keep just one of the lanes that meet in a row
        places = (jnp.where(mask, indices[0], out.shape[0]), *indices[1:])
        held = keys.from_bits(out[...], key.dtype)
        out[...] = keys.to_bits(getattr(held.at[places], which)(key, mode="drop"))
    else:
        getattr(plt, f"atomic_{which}")(out, indices, keys.to_bits(key), mask=mask)
