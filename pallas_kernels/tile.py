"""Masked access to `[rows, H, D]` arrays from inside a kernel, and the launch of a kernel."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas.triton as plt
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.plan import MAX_GRID_Y, Tiling, grid

Ref = Any


class Index(NamedTuple):
    """A row or an edge for each lane. Lanes that are not live read 0 and write nothing."""

    at: Array  # [lanes] int32
    live: Array  # [lanes] bool

    def within(self, count: int) -> "Index":
        return Index(self.at, self.live & (self.at >= 0) & (self.at < count))

    def where(self, condition: Array) -> "Index":
        return Index(self.at, self.live & condition)

    def read(self, ref: Ref) -> Array:
        """From a 1-D array."""
        return plt.load(ref.at[self.at], mask=self.live, other=0)

    def follow(self, ref: Ref, count: int) -> "Index":
        """The indices that a 1-D array holds here, live where they are at least 0 and below `count`."""
        at = plt.load(ref.at[self.at], mask=self.live, other=-1)
        return Index(at, lax.bitcast_convert_type(at, jnp.uint32) < count)


def full(shape: tuple[int, ...], value: float, dtype: np.dtype) -> Array:
    """`lax.full`, also for uint64 values from 2**63 on, which Pallas cannot lower as constants."""
    if dtype != np.uint64:
        return lax.full(shape, value, dtype)
    return lax.bitcast_convert_type(lax.full(shape, np.uint64(value).astype(np.int64)), dtype)


def per_lane(values: Array) -> Array:
    """Lines up `[lanes]` with a tile."""
    return values[:, None, None]


class Tile:
    """This program's heads and features. An array whose H or D is 1 is broadcast along that axis."""

    def __init__(
        self, tiling: Tiling, head_block: Array | int, width_block: Array | int, interpret: bool
    ) -> None:
        self.tiling, self.interpret = tiling, interpret
        self._first = pl.program_id(0) * tiling.lanes
        self.lanes = lax.iota(jnp.int32, tiling.lanes)
        self._heads = (head_block * tiling.heads + lax.iota(jnp.int32, tiling.heads))[None, :, None]
        self._features = self._features_of(width_block)

    def at_lane_block(self, block: Array) -> "Tile":
        moved = copy.copy(self)
        moved._first = block * self.tiling.lanes
        return moved

    def at_width_block(self, block: Array | int) -> "Tile":
        moved = copy.copy(self)
        moved._features = self._features_of(block)
        return moved

    def _features_of(self, block: Array | int) -> Array:
        return (block * self.tiling.width + lax.iota(jnp.int32, self.tiling.width))[None, None, :]

    def own(self, count: int) -> Index:
        """This program's share of `count` things, one for each lane."""
        at = self._first + self.lanes
        return Index(at, at < count)

    def shape_of(self, ref: Ref) -> tuple[int, int, int]:
        _, heads, width = ref.shape
        return self.tiling.lanes, self.tiling.heads if heads > 1 else 1, self.tiling.width if width > 1 else 1

    def load(self, ref: Ref | None, index: Index, *, feature: int | None = None, other: float = 0) -> Any:
        """The tile of the indexed rows, or just one `feature` of each head. None gives None."""
        if ref is None:
            return None
        indices, mask = self.address(ref, index, feature)
        return plt.load(ref.at[indices], mask=mask, other=full(mask.shape, other, ref.dtype))

    def store(
        self,
        ref: Ref | None,
        index: Index,
        value: Array | None,
        *,
        feature: int | None = None,
        reread: bool = False,
    ) -> None:
        if ref is None or value is None:
            return
        # When interpreted, a masked lane writes back what it read, which could undo a live lane's write.
        if self.interpret:
            index = Index(jnp.where(index.live, index.at, ref.shape[0]), index.live)
        indices, mask = self.address(ref, index, feature)
        value = jnp.broadcast_to(value.astype(ref.dtype), mask.shape)
        # A result should not push operands out of the cache.
        plt.store(ref.at[indices], value, mask=mask, eviction_policy=None if reread else "evict_first")

    def address(self, ref: Ref, index: Index, feature: int | None = None) -> tuple[tuple[Array, ...], Array]:
        """The three index arrays of the tile in `ref`, and the mask of the elements that exist."""
        _, heads, width = ref.shape
        mask, indices = per_lane(index.live), [per_lane(index.at)]
        for places, size, block, fixed in (
            (self._heads, heads, self.tiling.heads, None),
            (self._features, width, self.tiling.width, feature),
        ):
            if size == 1 or fixed is not None:
                indices.append(jnp.full((1, 1, 1), fixed or 0, jnp.int32))
                continue
            indices.append(places)
            if size % block:
                mask &= places < size
        return tuple(indices), jnp.broadcast_to(
            mask, jnp.broadcast_shapes(*(places.shape for places in indices))
        )


def launch(
    name: str,
    body: Callable[[Tile, Any, Any], None],
    inputs: Any,
    outputs: Any,
    *,
    programs: int,
    shape: tuple[int, int],
    tiling: Tiling,
    interpret: bool,
) -> Any:
    """Runs `body(tile, input_refs, output_refs)` in `programs` programs for each slab of `shape`, `(H, D)`.

    `inputs` and `outputs` are pytrees. An output that is an array is updated in place; one that is a
    `ShapeDtypeStruct` starts undefined.
    """
    input_leaves, input_tree = jax.tree.flatten(inputs)
    output_leaves, output_tree = jax.tree.flatten(outputs)
    updated = [place for place, leaf in enumerate(output_leaves) if isinstance(leaf, jax.Array)]
    head_blocks, width_blocks = pl.cdiv(shape[0], tiling.heads), pl.cdiv(shape[1], tiling.width)
    slabs = head_blocks * width_blocks
    layered = slabs > MAX_GRID_Y

    def kernel(*refs: Ref) -> None:
        slab = pl.program_id(1) + pl.program_id(2) * MAX_GRID_Y if layered else pl.program_id(1)
        blocks = jnp.int32(width_blocks)
        tile = Tile(tiling, lax.div(slab, blocks), lax.rem(slab, blocks), interpret)
        results = jax.tree.unflatten(output_tree, refs[len(input_leaves) + len(updated) :])

        @pl.when(slab < slabs if layered else True)
        def _() -> None:
            body(tile, jax.tree.unflatten(input_tree, refs[: len(input_leaves)]), results)

    results = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in output_leaves],
        grid=grid(programs, slabs),
        input_output_aliases={len(input_leaves) + order: place for order, place in enumerate(updated)},
        compiler_params=plt.CompilerParams(num_warps=tiling.warps, num_stages=1),
        interpret=interpret,
        name=name,
    )(*input_leaves, *(output_leaves[place] for place in updated))
    return jax.tree.unflatten(output_tree, results)
