"""Masked access to `[rows, H, D]` arrays from inside a kernel, and the launch of a kernel.

A *program* is one CUDA thread block. It holds a *tile* in registers, of shape `[lanes, heads, width]`. A
*lane* works on one row or one edge. The heads and features that a program covers are its *slab*. For example,
with tiles of `[8, 1, 32]`, an array of `[80, 1, 128]` takes 10 programs for each of its 4 slabs.
"""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.routes.base import Launch, Ref, Route
from pallas_kernels.tiling import Tiling, divide_up

_MAX_GRID_Y = 65535  # This is CUDA's limit.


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
        return ref.load((self.at,), self.live, full(self.at.shape, 0, ref.dtype))

    def write(self, ref: Ref, values: Array) -> None:
        """To a 1-D array that the next launch reads."""
        ref.store((self.at,), values.astype(ref.dtype), self.live, reread=True)

    def follow(self, ref: Ref, count: int) -> "Index":
        """The indices that a 1-D array holds here, live where they are at least 0 and below `count`."""
        at = ref.load((self.at,), self.live, full(self.at.shape, -1, ref.dtype))
        return Index(at, lax.bitcast_convert_type(at, jnp.uint32) < count)


def full(shape: tuple[int, ...], value: float, dtype: np.dtype) -> Array:
    """`lax.full`, also for uint64 values from 2**63 on, which Pallas cannot lower as constants."""
    if dtype != np.uint64:
        return lax.full(shape, value, dtype)
    return lax.bitcast_convert_type(lax.full(shape, np.uint64(value).astype(np.int64)), dtype)


def when(condition: Array, action: Callable[[], None]) -> None:
    """Runs `action` in the programs for which a scalar is True."""
    lax.cond(condition, action, lambda: None)


def per_lane(values: Array) -> Array:
    """Lines up `[lanes]` or `[lanes, heads]` with a tile."""
    return lax.expand_dims(values, range(values.ndim, 3))


class Tile:
    """This program's heads and features. An array whose H or D is 1 is broadcast along that axis."""

    def __init__(
        self, route: Route, tiling: Tiling, program: Array, head_block: Array, width_block: Array
    ) -> None:
        self.route, self.tiling, self.program = route, tiling, program
        self.unroll = tiling.unroll if route.unrolls else 1
        self._first = program * tiling.lanes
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

    def assigned(self, count: int) -> Index:
        """This program's share of `count` things, one for each lane."""
        at = self._first + self.lanes
        return Index(at, at < count)

    def shape_of(self, ref: Ref) -> tuple[int, int, int]:
        _, heads, width = ref.shape
        return self.tiling.lanes, self.tiling.heads if heads > 1 else 1, self.tiling.width if width > 1 else 1

    def load(self, ref: Ref | None, index: Index, *, other: float = 0) -> Any:
        """The tile of the indexed rows. None gives None."""
        if ref is None:
            return None
        indices, mask = self.address(ref, index)
        return ref.load(indices, mask, full(mask.shape, other, ref.dtype))

    def store(self, ref: Ref, index: Index, value: Array, *, reread: bool = False) -> None:
        indices, mask = self.address(ref, index)
        ref.store(indices, jnp.broadcast_to(value.astype(ref.dtype), mask.shape), mask, reread=reread)

    def address(self, ref: Ref, index: Index) -> tuple[tuple[Array, ...], Array]:
        """The three index arrays of the tile in `ref`, and the mask of the elements that exist."""
        _, heads, width = ref.shape
        mask, indices = per_lane(index.live), [per_lane(index.at)]
        for at, size, block in (
            (self._heads, heads, self.tiling.heads),
            (self._features, width, self.tiling.width),
        ):
            if size == 1:
                indices.append(jnp.zeros((1, 1, 1), jnp.int32))
                continue
            indices.append(at)
            if size % block:
                mask &= at < size
        return tuple(indices), jnp.broadcast_to(mask, jnp.broadcast_shapes(*(at.shape for at in indices)))


def launch(
    name: str,
    body: Callable[[Tile, Any, Any], None],
    inputs: Any,
    outputs: Any,
    *,
    programs: int,
    shape: tuple[int, int],
    tiling: Tiling,
    route: Route,
) -> Any:
    """Runs `body(tile, input_refs, output_refs)` in `programs` programs for each slab of `shape`, `(H, D)`.

    `inputs` and `outputs` are pytrees. If the outputs are arrays, they are updated in place. If they are
    `ShapeDtypeStruct`s, they start undefined.
    """
    input_leaves, input_tree = jax.tree.flatten(inputs)
    output_leaves, output_tree = jax.tree.flatten(outputs)
    updates = isinstance(output_leaves[0], jax.Array)
    head_blocks, width_blocks = divide_up(shape[0], tiling.heads), divide_up(shape[1], tiling.width)
    slabs = head_blocks * width_blocks
    # Slabs are the grid's slow axes, so that the programs that run together share one in the L2 cache.
    grid = programs, min(slabs, _MAX_GRID_Y), divide_up(slabs, _MAX_GRID_Y)

    def kernel(program_id: Callable[[int], Array], refs: Sequence[Ref]) -> None:
        slab = program_id(1) + program_id(2) * _MAX_GRID_Y if grid[2] > 1 else program_id(1)
        blocks = jnp.int32(width_blocks)
        tile = Tile(route, tiling, program_id(0), lax.div(slab, blocks), lax.rem(slab, blocks))
        split = len(input_leaves)
        trees = jax.tree.unflatten(input_tree, refs[:split]), jax.tree.unflatten(output_tree, refs[split:])
        if grid[2] > 1:
            when(slab < slabs, lambda: body(tile, *trees))
        else:
            body(tile, *trees)

    call = Launch(name, grid, tiling.warps, input_leaves)
    if not updates:
        return jax.tree.unflatten(output_tree, route.run(kernel, call._replace(outputs=output_leaves)))
    # XLA lets a custom call read and write slices where they lie, but then forgets what it should alias.
    updated = route.run(kernel, call._replace(updated=lax.optimization_barrier(output_leaves)))
    return jax.tree.unflatten(output_tree, lax.optimization_barrier(updated))


def product(dtype: np.dtype, *factors: Array | None) -> Array:
    """Multiplies the factors that are not None."""
    return functools.reduce(operator.mul, (factor.astype(dtype) for factor in factors if factor is not None))
