"""Adds up on the tensor cores the sources that a group of rows have in common, loading each of them once.

A program takes one run of a group's columns (`jgs._structure.SharedSources`), as many at a time as the group
has rows. It multiplies a matrix of zeros and ones, which says which row has which column, with those columns'
features. Three bfloat16 parts add up to a float32 exactly, so the product loses nothing. The partial sums go
into the carries of `pallas_kernels.rows`, whose merge launch adds them to those of the other edges.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.routes.base import Ref, Route
from pallas_kernels.tile import Index, Tile, full, launch, per_lane
from pallas_kernels.tiling import for_shared


def add_shared(shared: Any, x: Array, carries: Array, *, route: Route) -> Array:
    """Fills in the slots of the float32 `carries` that belong to the columns. `x` is `[sources, 1, D]`."""
    tiling = for_shared(shared.GROUP, x.shape[2])
    size, shape = tiling.lanes, (tiling.lanes, tiling.width)

    def body(tile: Tile, inputs: Any, out: Ref) -> None:
        shared, x = inputs
        run = Index(jnp.broadcast_to(tile.program, (size,)), tile.lanes >= 0)
        first, count = run.read(shared.first), run.read(shared.count)

        def locate(offset: Array) -> tuple[Array, Index]:
            """The members and the source of a column for each lane."""
            column = Index(first + offset, offset < count).within(shared.column.shape[0])
            return column.read(shared.members), column.follow(shared.column, x.shape[0])

        def multiply(step: Array, held: Any) -> Any:
            total, members, source = held
            features = tile.load(x, source).astype(jnp.float32)
            following = locate((step + 1) * size + tile.lanes)
            has = ((members[None, :] >> tile.lanes[:, None]) & 1).astype(jnp.float32).astype(jnp.bfloat16)
            rest = features.reshape(shape)
            for _ in range(1 if x.dtype == jnp.bfloat16 else 3):
                part = rest.astype(jnp.bfloat16)
                total += jnp.dot(
                    has, part, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32
                )
                rest -= part.astype(jnp.float32)
            return total, *following

        def add_one_by_one(_: Array) -> Array:
            def add(offset: Array, total: Array) -> Array:
                members, source = locate(jnp.broadcast_to(offset, (size,)))
                features = tile.load(x, source).astype(jnp.float32)
                return total + jnp.where(per_lane((members >> tile.lanes) & 1 != 0), features, 0)

            return lax.fori_loop(jnp.int32(0), count.max(), add, full(tile.shape_of(x), 0, out.dtype))

        steps = lax.div(count.max() + (size - 1), jnp.int32(size))
        total, *_ = lax.fori_loop(
            jnp.int32(0), steps, multiply, (full(shape, 0, out.dtype), *locate(tile.lanes))
        )
        # Zero times infinity is NaN, so a product spreads such a value to rows that do not have it.
        is_finite = (jnp.abs(total) < jnp.inf).astype(jnp.int32).min(1).min() > 0
        total = lax.cond(is_finite, lambda total: total, add_one_by_one, total.reshape(tile.shape_of(x)))
        tile.store(
            out, tile.assigned(shared.slot.shape[0]).follow(shared.slot, out.shape[0]), total, reread=True
        )

    return launch(
        "jgs_shared_sources",
        body,
        (dataclasses.replace(shared, source=None, schedule=None), x),
        carries,
        programs=len(shared.first),
        shape=x.shape[1:],  # type: ignore[arg-type]
        tiling=tiling,
        route=route,
    )
